"""The manual agrees with the code."""

import re

import sparse_circuits as sc
import tiny


def test_the_manual_lists_every_public_name():
    manual = (tiny.ROOT / "docs" / "api.md").read_text()
    assert set(re.findall(r"\bsc\.(\w+)", manual)) == set(sc.__all__)
    assert all(getattr(sc, name).__name__ == name for name in sc.__all__)
