"""The benchmarks and tools are too slow to run here, but they must not lose what they import.

Nor may the pages lose what they link to.
"""

import ast
import graphlib
import importlib.util
import pkgutil
import re

import pytest

import tiny

SCRIPTS = [*tiny.ROOT.glob("benchmarks/*.py"), *tiny.ROOT.glob("tools/*.py")]
PAGES = sorted([*tiny.ROOT.glob("*.md"), *tiny.ROOT.glob("docs/*.md")])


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
    assert order.index("sparse_circuits.core.network") < order.index("sparse_circuits.core.run")


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_a_pages_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]
