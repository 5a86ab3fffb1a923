"""Imports go one way: tests, then benchmarks and examples, then slotmap."""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def imports(file):
    """In full, wherever in the file they stand."""
    package = file.relative_to(ROOT).parent.parts
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            parent = package[: len(package) - node.level + 1] if node.level else ()
            for alias in node.names:
                yield ".".join(filter(None, (*parent, node.module, alias.name)))


@pytest.mark.parametrize(
    ("folder", "barred", "allowed"),
    [
        ("slotmap", ("tests.", "benchmarks.", "examples."), ()),
        ("examples", ("tests.", "benchmarks."), ()),
        ("benchmarks", ("tests.", "pytest."), ()),
        ("benchmarks/models", ("benchmarks.",), ("benchmarks.models.",)),
        ("tests", ("benchmarks.",), ("benchmarks.models.",)),
    ],
)
def test_a_folder_imports_only_what_it_may(folder, barred, allowed):
    files = set((ROOT / folder).rglob("*.py")) - set(ROOT.glob("tests/benchmarks/*.py"))
    found = [(str(file), f"{name}.") for file in files for name in imports(file)]
    assert found
    assert [(f, n) for f, n in found if n.startswith(barred) and not n.startswith(allowed)] == []
