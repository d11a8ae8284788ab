"""Arguments for each form of the fused norm."""

import anyshmem
import torch

FORMS = ["in place", "out", "1 + weight", "static", "per token", "per group"]
GROUP = 64


def random(seed, shape, dtype):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def x_of(pe, shape, dtype, seed=0):
    return random(100 * seed + 2 + pe, shape, dtype)


def arguments(form, shape, dtype=torch.bfloat16, seed=0):
    found = {
        "x": x_of(anyshmem.rank(), shape, dtype, seed),
        "residual": random(100 * seed, shape, dtype),
        "weight": random(100 * seed + 1, shape[-1], dtype),
    }
    fp8, groups = torch.zeros(shape, dtype=torch.float8_e4m3fn), shape[-1] // GROUP
    found |= {
        "in place": {},
        "out": {"out": torch.zeros(shape, dtype=dtype), "eps": 0.25},
        "1 + weight": {"weight_bias": 1.0},
        # Small enough that some values saturate.
        "static": {"out": fp8, "scale": torch.tensor(0.005)},
        "per token": {"out": fp8, "scale_out": torch.zeros(*shape[:-1], 1)},
        "per group": {
            "out": fp8,
            "scale_out": torch.zeros(*shape[:-1], groups),
            "group_size": GROUP,
        },
    }[form]
    return with_tensors(found, lambda tensor: tensor.to(anyshmem.device()))


def with_tensors(arguments, change):
    return {
        name: change(value) if torch.is_tensor(value) else value
        for name, value in arguments.items()
    }


def symmetric(tensor):
    return anyshmem.zeros(tensor.shape, tensor.dtype).copy_(tensor)


def bits(tensor):
    return tensor.reshape(-1).view(torch.uint8).cpu()


def check_same_bits(found, expected):
    for name, tensor in expected.items():
        if torch.is_tensor(tensor):
            assert torch.equal(bits(found[name]), bits(tensor)), name
