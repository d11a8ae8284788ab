"""Defines operators that return a new tensor, and that a compiler keeps in order, backward too."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch._higher_order_ops.effects import _EffectType, _register_effectful_op
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from ._operators import _library, _order

Operator: TypeAlias = Callable[..., Tensor]

_TAGS = (torch.Tag.pt2_compliant_tag,)
_ops = torch.ops.anyshmem
_last_results: weakref.WeakKeyDictionary[object, Tensor] = weakref.WeakKeyDictionary()

_library.define("follow(Tensor(a!) order, Tensor result) -> ()", tags=_TAGS)
_library.impl("follow", lambda order, result: None, "CompositeExplicitAutograd")
torch.library.register_fake("anyshmem::follow", lambda order, result: None, lib=_library)


def define(
    name: str,
    parameters: str,
    run: Operator,
    fake: Operator,
    keep: Callable[..., None] | None = None,
    gradient: Callable[..., object] | None = None,
) -> tuple[Operator, Operator]:
    """Gives how to call it in a forward pass, and in a backward one. Its schema is private.

    `keep` and `gradient` see one more input, before the others.
    """
    _library.define(f"{name}(Tensor? order, {parameters}) -> Tensor", tags=_TAGS)
    _library.define(f"{name}_in_order(Tensor(a!) order, {parameters}) -> Tensor", tags=_TAGS)
    plain, ordered = getattr(_ops, name).default, getattr(_ops, f"{name}_in_order")

    def in_order(order: Tensor, *arguments: Any) -> Tensor:
        """An operator with a gradient may write nothing. So it reads `order`, and another writes that."""
        result: Tensor = plain(order, *arguments)
        if mode := get_proxy_mode():
            # A checkpoint has asked for the call to be made again, which fails for one with an effect.
            calls = (node for node in reversed(mode.tracer.graph.nodes) if plain in node.args)
            for call in itertools.islice(calls, 1):
                call.meta.pop("recompute", None)
        _ops.follow(order, result.detach())
        return result

    def forward(*arguments: Any) -> Tensor:
        result: Tensor = (ordered if torch.compiler.is_compiling() else plain)(_order, *arguments)
        return result

    def backward(*arguments: Any) -> Tensor:
        """Inductor ignores the order of effects, so in a trace each call takes the last one's result."""
        mode = get_proxy_mode()
        result: Tensor = plain(_last_results.get(mode.tracer) if mode else None, *arguments)
        if mode:
            _last_results[mode.tracer] = result.detach()
        return result

    _library.impl(name, lambda order, *arguments: run(*arguments), "CompositeExplicitAutograd")
    _library.impl(f"{name}_in_order", in_order, "CompositeImplicitAutograd")
    torch.library.register_fake(plain, lambda order, *arguments: fake(*arguments), lib=_library)
    if gradient is not None:
        torch.library.register_autograd(plain, gradient, setup_context=keep, lib=_library)
    # No call is then dropped, or computed a second time.
    _register_effectful_op(plain, _EffectType.ORDERED)
    return forward, backward
