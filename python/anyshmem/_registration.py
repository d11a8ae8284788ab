"""Makes "anyshmem" a backend of `torch.distributed`, whichever of the two is imported first."""

from __future__ import annotations

from types import ModuleType
from typing import Any

from ._imports import when_imported


def install() -> None:
    when_imported("torch.distributed.distributed_c10d", _register)


def _register(c10d: ModuleType) -> None:
    c10d.Backend.register_backend("anyshmem", _create, extended_api=True, devices=["cpu", "cuda"])


def _create(options: Any, pg_options: object) -> object:
    """`pg_options` is ignored, so that a program that tunes NCCL with it still runs."""
    from ._distributed.group import create

    return create(options)
