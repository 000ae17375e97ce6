"""The benchmarks and tools are too slow to run here, but they must not lose what they import."""

import ast
import graphlib
import importlib.util
import pkgutil

import pytest

import tiny

SCRIPTS = [*tiny.ROOT.glob("benchmarks/*.py"), *tiny.ROOT.glob("tools/*.py")]


@pytest.mark.parametrize("script", sorted(SCRIPTS), ids=lambda path: path.name)
def test_a_script_imports_only_names_that_exist(script):
    for node in ast.walk(ast.parse(script.read_text("utf-8"))):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("sparse_circuits"):
            for alias in node.names:
                assert pkgutil.resolve_name(f"{node.module}.{alias.name}") is not None


def test_the_library_has_no_import_cycle():
    """Imports inside functions count too."""
    root, needs = tiny.ROOT / "lib", {}
    for path in root.rglob("*.py"):
        name = ".".join(path.relative_to(root).with_suffix("").parts)
        package, needs[name] = name.rpartition(".")[0], set()
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.level:
                home = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                needs[name] |= {home, f"{home}.__init__", *(f"{home}.{a.name}" for a in node.names)}
    order = list(graphlib.TopologicalSorter(needs).static_order())
    assert order.index("sparse_circuits.model.network") < order.index("sparse_circuits.runs")
