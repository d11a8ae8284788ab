"""The options of a call, which PyTorch's methods take as one object or one by one."""

from __future__ import annotations

from datetime import timedelta
from typing import Any, NamedTuple

from torch.distributed import ReduceOp


class Terms(NamedTuple):
    is_async: bool = True
    op: ReduceOp = ReduceOp(ReduceOp.SUM)
    root: int = 0
    timeout: timedelta | None = None


def terms_of(*values: Any, **named: Any) -> Terms:
    terms = Terms()
    for value in (*values, *named.values()):
        if hasattr(value, "asyncOp"):
            op, root = getattr(value, "reduceOp", terms.op), getattr(value, "rootRank", 0)
            terms = Terms(value.asyncOp, op, root, max(value.timeout, timedelta(0)))
        elif isinstance(value, ReduceOp.RedOpType):
            terms = terms._replace(op=ReduceOp(value))
        elif isinstance(value, ReduceOp):
            terms = terms._replace(op=value)
        elif isinstance(value, int):
            terms = terms._replace(root=value)
        elif isinstance(value, timedelta):
            terms = terms._replace(timeout=value)
        elif value is not None:
            raise TypeError(f"expected a call's options, op, root or timeout, not {value!r}")
    return terms
