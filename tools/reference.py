"""Write `docs/reference.md` from the public docstrings. A test checks that it is current."""

import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path

import sparse_circuits as sc
from sparse_circuits.support.files import write_text

PAGE = Path(__file__).parents[1] / "docs" / "reference.md"
OPENING = """# Reference

These are the names of `import sparse_circuits as sc`. `tools/reference.py` builds this page from
their docstrings, which `sc.trace?` also shows in Jupyter. [Another page](api.md) lists what each
result holds, the commands and the file formats.

An *attention edge* is one token reading one token through one head. In a *sparse* model, a learned
*gate* closes nearly all of them, and a *dense* model is an ordinary one. A part of a model is
*live* if it works as usual, and is not ablated. [Methods](methods.md) defines the other terms, such
as [gates](methods.md#sparse-attention), [ablations](methods.md#ablations),
[traces](methods.md#traces) and [roles](methods.md#mechanisms). [Tasks](tasks.md) defines the
metrics."""


def signature(name: str) -> str:
    """Return how to call a public name, without the types."""
    if name == "InputError":
        return ""
    parameters = inspect.signature(getattr(sc, name)).parameters.values()
    bare = [each.replace(annotation=inspect.Parameter.empty) for each in parameters]
    return f"`sc.{name}{inspect.Signature(bare)}`"


def bullets(arguments: str, indent: str = "") -> Iterator[str]:
    """Yield a line for each argument. Under one such as `**settings`, each keyword gets its own."""
    for entry in re.split(r"\n(?=\S)", textwrap.dedent(arguments)):
        first, _, further = entry.partition("\n")
        has_keywords = first.startswith("**") and re.match(r" +\w+: ", further)
        names, _, text = " ".join((first if has_keywords else entry).split()).partition(": ")
        yield f"{indent}- `{names}`: {text}"
        if has_keywords:
            yield from bullets(further, indent + "  ")


def as_markdown(paragraph: str) -> str:
    """Convert one paragraph of a docstring, which may be a section such as "Args:"."""
    title, _, rest = paragraph.partition("\n")
    if title == "Args:":
        return "\n".join(bullets(rest))
    if title == "Returns:":
        return f"**Returns.** {' '.join(rest.split())}"
    if title == "Example:":
        return f"```pycon\n{textwrap.dedent(rest)}\n```"
    return paragraph


def page() -> str:
    parts = [OPENING]
    for name in sorted(sc.__all__, key=str.lower):
        paragraphs = str(inspect.getdoc(getattr(sc, name))).split("\n\n")
        parts += [f"## {name}", signature(name), *map(as_markdown, paragraphs)]
    return "\n\n".join(filter(None, parts)) + "\n"


if __name__ == "__main__":
    write_text(PAGE, page())
