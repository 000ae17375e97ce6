"""The benchmarks and tools are too slow to run here, but they must not lose what they import."""

import ast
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
