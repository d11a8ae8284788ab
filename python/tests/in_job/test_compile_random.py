"""Seeded random programs, over views of every kind of tensor, compiled and eager.

`COMPILE_SEEDS=200` runs more of them.
"""

import os
import random

import anyshmem
import pytest
import torch

pytestmark = pytest.mark.usefixtures("fresh_compiler")

SEEDS = int(os.environ.get("COMPILE_SEEDS", "12"))
TENSORS = ("symmetric", "symmetric_tail", "ordinary", "ordinary_tail", "temporary")
ROWS, COLUMNS = 6, 12


def view(choose, name, row):
    """One whole row of a tensor, as int32."""
    start = row * COLUMNS
    return choose(
        [
            f"{name}[{row}]",
            f"{name}[{row}:{row + 1}].flatten()",
            f"{name}.view(-1)[{start}:{start + COLUMNS}]",
            f"{name}.view(-1, 3)[{start // 3}:{(start + COLUMNS) // 3}].view(-1)",
            f"{name}.T[:, {row}]",
            f"{name}.unbind()[{row}]",
            f"{name}.view(torch.int16)[{row}].view(torch.int32)",
            f"{name}[{row}].detach()",
        ]
    )


def statement(chance, n):
    choose = chance.choice
    (to, source), rows = (choose(TENSORS) for _ in range(2)), chance.sample(range(ROWS), 2)
    dst, src, part = view(choose, to, rows[0]), view(choose, source, rows[1]), COLUMNS // n
    return choose(
        [
            f"anyshmem.all_reduce({dst})",
            f"anyshmem.all_reduce({to}[{min(rows)}:{max(rows)}], op='max')",
            f"anyshmem.all_reduce({dst}.view(torch.uint8)[3:], op='xor')",
            f"anyshmem.all_reduce({dst}, {src})",
            f"anyshmem.broadcast({dst}, root={n - 1})",
            f"anyshmem.all_to_all({dst}, {src})",
            f"anyshmem.all_gather({dst}, {src}[:{part}])",
            f"anyshmem.reduce_scatter({dst}[{part}:{2 * part}], {src})",
            f"{dst}.add_({src} % 7)",
            f"{to}[{rows[0]}, 1::2] = {src}[::2] + 1",
            f"results.append({src} * 3)",
            f"results.append({dst})",
        ]
    )


def program(seed, n):
    chance = random.Random(seed)
    lines = [
        f"def program({', '.join(TENSORS[:-1])}):",
        "results, temporary = [], ordinary + 1",
        *(statement(chance, n) for _ in range(8)),
        "return [*results, temporary]",
    ]
    return "\n    ".join(lines)


def run(function, mode, device, is_symmetric):
    def values(rows, salt):
        generator = torch.Generator().manual_seed(4 * anyshmem.rank() + salt)
        found = torch.randint(100, (rows, COLUMNS), generator=generator, dtype=torch.int32)
        is_shared = is_symmetric and salt < 2
        return (
            anyshmem.zeros(found.shape, found.dtype).copy_(found) if is_shared else found.to(device)
        )

    with mode():
        wholes = [values(ROWS + 2 * (salt % 2), salt) for salt in range(4)]
        results = function(*(whole[-ROWS:] if len(whole) > ROWS else whole for whole in wholes))
        return [tensor.tolist() for tensor in (*results, *wholes)]


@pytest.mark.parametrize("seed", range(SEEDS))
def test_compiled_code_gives_what_eager_code_gives(seed, n, device):
    source, scope = program(seed, n), {"anyshmem": anyshmem, "torch": torch, "__name__": __name__}
    exec(source, scope)
    backend = "inductor" if seed % 6 == 0 else "aot_eager"
    mode = (torch.enable_grad, torch.inference_mode, torch.no_grad)[seed // 2 % 3]
    compiled = torch.compile(scope["program"], fullgraph=True, backend=backend)
    for is_symmetric in False, True:
        expected = run(scope["program"], mode, device, is_symmetric)
        assert run(compiled, mode, device, is_symmetric) == expected, source
