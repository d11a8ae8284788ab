"""The fused norm gives the same bits compiled as eagerly."""

import pytest
import torch
from anyshmem import all_reduce_rms_norm
from norms import FORMS, arguments, check_same_bits, symmetric, with_tensors

pytestmark = pytest.mark.usefixtures("fresh_compiler")


def every_form(calls):
    for call in calls:
        all_reduce_rms_norm(**call)


@pytest.mark.parametrize(
    "backend, place, forms",
    [
        ("inductor", torch.clone, ["in place", "per group"]),
        ("aot_eager", torch.clone, FORMS),
        ("aot_eager", symmetric, FORMS),
    ],
)
def test_every_form_writes_its_arguments(backend, place, forms):
    eager = [arguments(form, (2, 3, 128)) for form in forms]
    traced = [with_tensors(call, place) for call in eager]
    every_form(eager)
    torch.compile(every_form, fullgraph=True, backend=backend)(traced)
    for found, expected in zip(traced, eager, strict=True):
        check_same_bits(found, expected)


def layers(x, weight, cache):
    """The compiler drops copies where it can, and must not where two arguments would then meet."""
    first = x * 2
    residual, hidden = first.clone(), torch.empty_like(x)
    all_reduce_rms_norm(first, residual, weight, out=hidden)
    kept = residual.clone()
    all_reduce_rms_norm(hidden, residual, weight, 1e-5)
    fp8, scales = torch.empty_like(x, dtype=torch.float8_e4m3fn), x.new_empty(len(x), 1).float()
    all_reduce_rms_norm(hidden, cache[1], weight, out=fp8, scale_out=scales)
    return {"kept": kept, "residual": residual, "fp8": fp8, "scales": scales, "cache": cache}


def test_layers_with_any_number_of_rows():
    compiled = torch.compile(layers, fullgraph=True, dynamic=True)
    for rows in 3, 5:
        x, residual, weight = arguments("in place", (rows, 128)).values()
        cache = torch.stack([residual] * 3)
        check_same_bits(compiled(x, weight, cache.clone()), layers(x, weight, cache))


@pytest.mark.parametrize(
    "message, residual",
    [(r"residual has shape \[4, 64\]", lambda x: x.view(4, 64) + 1), ("overlap", lambda x: x)],
)
def test_a_mistake_is_named_as_in_eager_code(message, residual):
    call = arguments("out", (2, 128))
    with pytest.raises(ValueError, match=message):
        torch.compile(every_form, backend="aot_eager")([call | {"residual": residual(call["x"])}])
