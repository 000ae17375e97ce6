"""Rewrite `requirements.lock` from `pyproject.toml`, for every supported platform. Needs uv."""

import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
TORCH = "torch==2.13.0"
HEADER = (
    "# Exact versions for Python 3.11 to 3.13 on Linux and macOS. `make lock` writes this file.\n"
)

# torch's CUDA build pins its own CUDA packages, and its CPU build must not be made to fetch them.
LEFT_TO_TORCH = ("nvidia-", "cuda-", "triton")

command = "uv pip compile pyproject.toml --all-extras --universal --python-version 3.11 -c -"
resolved = subprocess.run(
    [*command.split(), "--no-header", "--no-annotate", "--quiet"],
    cwd=ROOT,
    input=TORCH,
    stdout=subprocess.PIPE,
    text=True,
    check=True,
)
lines = [line for line in resolved.stdout.splitlines(True) if not line.startswith(LEFT_TO_TORCH)]
(ROOT / "requirements.lock").write_text(HEADER + "".join(lines))
