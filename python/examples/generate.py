"""Generates text from a language model whose layers are split over the ranks, on each backend in turn.

pip install transformers
anyshmem run -n 2 -- python3 python/examples/generate.py

Only the backend's name differs between the runs. The model may be any that is built like Llama.
"""

import argparse
import os
import statistics
import time
from typing import Any

import anyshmem  # noqa: F401
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers import AutoModelForCausalLM, AutoTokenizer


def load_split(name: str, mesh: DeviceMesh) -> Any:
    model: Any = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model.to(mesh.device_type)
    columns, rows = ["mlp.gate_proj", "mlp.up_proj"], ["mlp.down_proj"]
    # A head cannot be split, so otherwise every rank computes all the attention.
    if model.config.num_key_value_heads % mesh.size() == 0:
        columns += ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"]
        rows += ["self_attn.o_proj"]
    plan: Any = {part: ColwiseParallel() for part in columns} | {
        part: RowwiseParallel() for part in rows
    }
    for layer in model.model.layers:
        parallelize_module(layer, mesh, plan, src_data_rank=None)
    return model


def generate(model: Any, prompt: Any, count: int) -> tuple[list[int], float]:
    """The new tokens, and how many came in a second."""
    start = time.perf_counter()
    tokens = model.generate(**prompt, do_sample=False, min_new_tokens=count, max_new_tokens=count)
    return tokens[0, -count:].tolist(), count / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("prompt", nargs="?", default="Shared memory is faster than sockets because")
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="or a folder"
    )
    parser.add_argument("--backends", nargs="+", default=["anyshmem", "gloo"])
    parser.add_argument("--tokens", type=int, default=48)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    if min(args.tokens, args.rounds) < 1:
        parser.error("--tokens and --rounds must be at least 1")

    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group(args.backends[0])
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // dist.get_world_size()))

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    prompt = tokenizer(args.prompt, return_tensors="pt").to(device)
    models = {
        backend: load_split(
            args.model, DeviceMesh.from_group(dist.new_group(backend=backend), device)
        )
        for backend in args.backends
    }
    for model in models.values():
        generate(model, prompt, 2)
    # Taking turns spreads the machine's moods over all backends.
    rounds = [
        {backend: generate(model, prompt, args.tokens) for backend, model in models.items()}
        for _ in range(args.rounds)
    ]
    if dist.get_rank() == 0:
        for backend in models:
            text = tokenizer.decode(rounds[0][backend][0])
            rates = [each[backend][1] for each in rounds]
            print(f"{backend}: {args.prompt}{text}")
            print(
                f"{backend}: {statistics.median(rates):.1f} tokens a second "
                f"({min(rates):.1f} to {max(rates):.1f})\n"
            )
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
