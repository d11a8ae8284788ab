"""Prints the installed Python package's public names, so that a change to them shows in review.

python xtask/python_api.py > api/python.txt
"""

import importlib
import inspect
import re
from collections.abc import Iterator
from typing import Any

MODULES = "anyshmem", "anyshmem.functional", "anyshmem.mock", "anyshmem.moe", "anyshmem.triton"


def describe(path: str, value: Any) -> Iterator[str]:
    # A Triton function keeps the Python one.
    value = getattr(value, "fn", value)
    if inspect.isclass(value):
        yield f"class {path}"
        for name in sorted({*vars(value), *inspect.get_annotations(value)}):
            if not name.startswith("_") or name == "__init__":
                yield from describe(f"{path}.{name}", getattr(value, name, None))
    elif inspect.isroutine(value):
        signature = inspect.signature(value)
        bare = [it.replace(annotation=it.empty) for it in signature.parameters.values()]
        yield re.sub(r"<object object at \w+>", "...", f"def {path}{inspect.Signature(bare)}")
    else:
        yield path


for module in map(importlib.import_module, MODULES):
    for name in sorted(module.__all__):
        print(*describe(f"{module.__name__}.{name}", getattr(module, name)), sep="\n")
