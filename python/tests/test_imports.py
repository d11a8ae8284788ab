"""The package's files import each other one way, also inside functions and for type checking."""

import ast
import graphlib
import importlib.util
from pathlib import Path

import anyshmem
import pytest


def imports(root):
    """For each module of the package in this folder, those of its modules that it imports."""
    files = {
        ".".join(path.relative_to(root.parent).with_suffix("").parts): path
        for path in [*root.rglob("*.py"), *root.rglob("*.pyi")]
    }
    graph = {name.removesuffix(".__init__"): set() for name in files}
    for name, path in files.items():
        found = graph[name.removesuffix(".__init__")]
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                found.update(alias.name for alias in node.names if alias.name in graph)
            elif isinstance(node, ast.ImportFrom):
                relative = "." * node.level + (node.module or "")
                base = importlib.util.resolve_name(relative, name.rpartition(".")[0])
                named = (f"{base}.{alias.name}" for alias in node.names if base in graph)
                found.update(module if module in graph else base for module in named)
    return graph


def test_the_package_has_no_cycle():
    graph = imports(Path(anyshmem.__file__).parent)
    assert "anyshmem._operators" in graph["anyshmem._collectives"]
    graphlib.TopologicalSorter(graph).prepare()


@pytest.mark.parametrize(
    "back",
    [
        "def call():\n from . import upper",
        "if TYPE_CHECKING:\n from .upper import Name",
        "import package.upper",
        "from . import Name",
    ],
)
def test_a_cycle_is_found(tmp_path, back):
    root = tmp_path / "package"
    root.mkdir()
    (root / "__init__.py").write_text("from .upper import Name")
    (root / "upper.py").write_text("from . import lower")
    (root / "lower.py").write_text(back)
    with pytest.raises(graphlib.CycleError):
        graphlib.TopologicalSorter(imports(root)).prepare()
