"""Kernels that Triton's own interpreter gets wrong or cannot run. Each runs on every backend."""

import anyshmem
import anyshmem.triton as shmem
import torch
import triton
import triton.language as tl

CASES = []


def case(function):
    CASES.append(function)
    return function


def sample(count, dtype):
    values = torch.randn(count, generator=torch.Generator().manual_seed(count)) * 3
    return values.to(dtype).to(anyshmem.device())


@shmem.jit
def arithmetic(out, a, b, factor):
    at = tl.arange(0, 256)
    x, y = tl.load(a + at), tl.load(b + at)
    tl.store(out + at, x + y)
    tl.store(out + 256 + at, x * y)
    tl.store(out + 512 + at, tl.where(x < y, -x, tl.abs(y)))
    tl.store(out + 768 + at, x * factor)
    tl.store(out + 1024 + at, tl.maximum(x, y) - 0.5)
    tl.store(out + 1280 + at, x.to(tl.int32).to(x.dtype))
    tl.store(out + 1536 + at, tl.load(a + at, mask=at < 9, other=-1.25))


@case
def half_types_round_as_pytorchs_do():
    for dtype in torch.bfloat16, torch.float16:
        x, y = sample(512, dtype).view(2, 256)
        out, padded = x.new_empty(7, 256), torch.cat([x[:9], x.new_full([247], -1.25)])
        arithmetic[(1,)](out, x, y, 0.1)
        scaled, cut = (x.float() * 0.1).to(dtype), x.int().to(dtype)
        chosen = torch.where(x < y, -x, y.abs())
        assert torch.equal(
            out, torch.stack([x + y, x * y, chosen, scaled, x.maximum(y) - 0.5, cut, padded])
        )


@shmem.jit
def quantise(out, x):
    at = tl.arange(0, 64)
    tl.store(out + at, (tl.load(x + at) * 100).to(tl.float8e4nv))


@case
def fp8_rounds_to_the_nearest_and_saturates():
    x = sample(64, torch.float32)
    out = torch.empty_like(x, dtype=torch.float8_e4m3fn)
    quantise[(1,)](out, x)
    assert torch.equal(out.float(), (x * 100).clamp(-448, 448).to(out.dtype).float())
    assert out.float().abs().max() == 448


@triton.jit
def larger(a, b):
    chosen = tl.where(a > b, a, b)
    return chosen


@shmem.jit
def reductions(out, total):
    values = (tl.arange(0, 16) - 4).to(tl.bfloat16)
    tl.store(out, tl.sum(values))
    tl.store(out + 1, values.min())
    tl.store(out + 2, tl.reduce(values, 0, larger))
    tl.store(out + 3, tl.argmax(values, 0))
    tl.store(out + 4, tl.sum(tl.cumsum(values, 0).to(tl.float32)))
    tl.atomic_add(total + tl.arange(0, 2), tl.full((2,), 1.5, tl.bfloat16))


@case
def bfloat16_is_reduced_as_numbers():
    out, total = sample(5, torch.float32), sample(2, torch.bfloat16).fill_(1)
    reductions[(1,)](out, total)
    assert (out.tolist(), total.tolist()) == ([56, -4, 11, 15, 136], [2.5, 2.5])


@shmem.jit
def control(out, limit, is_on, scale: tl.int64, WIDTH: tl.constexpr = 8):
    at = tl.arange(0, WIDTH)
    place = tl.program_id(0) + tl.num_programs(0) * (tl.program_id(1) + 3 * tl.program_id(2))
    total = tl.zeros((WIDTH,), tl.int64)
    for step in range(1, limit):
        total += step.to(tl.int64) * scale
    for step in tl.static_range(2):
        total += tl.sum(tl.arange(0, 2 << step))
    if is_on and not limit < 0:
        total += min(at, limit)
    tl.store(out + place * WIDTH + at, total + place)


@case
def loops_conditions_and_grids_mean_what_they_do_to_the_compiler():
    out = sample(12 * 8, torch.int64).view(12, 8)
    control[lambda named: (2, 3, named["WIDTH"] // 4)](out, 4, True, 1 << 30, num_warps=1)
    expected = (6 << 30) + 7 + torch.arange(8).clamp(max=4) + torch.arange(12)[:, None]
    assert torch.equal(out.cpu(), expected)


@shmem.jit
def take_turns(turn, order):
    """The last program goes first."""
    mine = tl.num_programs(0) - 1 - tl.program_id(0)
    while tl.atomic_add(turn, 0) != mine:
        pass
    tl.store(order + mine, tl.program_id(0))
    tl.debug_barrier()
    tl.atomic_add(turn, 1)


@case
def programs_wait_for_later_ones():
    turn, order = sample(1, torch.int32).zero_(), sample(6, torch.int32)
    take_turns[(6,)](turn, order)
    assert order.tolist() == [5, 4, 3, 2, 1, 0]


@shmem.jit
def multiples(out, count):
    for index in range(count.to(tl.int64)):
        tl.store(out + index, index * (1 << 30))


@case
def a_loops_variable_has_the_type_of_its_bounds():
    out = torch.zeros(4, dtype=torch.int64, device=anyshmem.device())
    multiples[(1,)](out, 4)
    assert out.tolist() == [index << 30 for index in range(4)]
