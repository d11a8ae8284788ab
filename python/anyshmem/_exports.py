"""Keeps an exported program from writing over what peers have put in symmetric memory."""

from __future__ import annotations

import functools
from types import ModuleType

from ._imports import when_imported


@functools.cache
def install() -> None:
    when_imported("torch", _hook)


def _hook(torch: ModuleType) -> None:
    from . import _aot_inductor, _torch_script, _write_backs

    _write_backs.install()
    _aot_inductor.install()
    _torch_script.install()
