"""Installed copies, in fresh environments outside the checkout."""

import json
import os
import shutil
import subprocess
import sys

import pytest

import tiny

pytestmark = pytest.mark.slow
ENVIRONMENT = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}


def run(*command, cwd=None):
    subprocess.run(list(map(str, command)), cwd=cwd, env=ENVIRONMENT, check=True)


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    """Shared, so that only the first copy does the arithmetic."""
    return os.environ.get("TEST_RESULT_CACHE") or tmp_path_factory.mktemp("cache")


def draws_the_figure(prefix, folder, cache):
    folder.mkdir()
    command = [
        prefix / "bin" / "sparse-circuits",
        "figures",
        "explained_effect",
        "--preset",
        "quick",
    ]
    run(*command, "-p", "cache", cache, cwd=folder)
    record = json.loads((folder / "runs" / "quick" / "explained_effect.json").read_text())
    return list(record["headline"]["panels"]) == ["Greater Than", "IOI"]


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_a_pip_install_draws_the_figure(tmp_path, cache, source):
    package = f"git+{tiny.ROOT.as_uri()}"
    if source == "wheel":
        run(sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", tmp_path, tiny.ROOT)
        (package,) = tmp_path.glob("*.whl")
    run(sys.executable, "-m", "venv", tmp_path / "env")
    # As for a user who already has torch: the second command must keep it.
    for wanted in ("torch==2.13.0", package):
        run(tmp_path / "env" / "bin" / "pip", "install", "-q", "--no-compile", wanted)
    assert draws_the_figure(tmp_path / "env", tmp_path / "empty", cache)


def test_the_conda_environment_draws_the_figure(tmp_path, cache):
    conda = shutil.which("micromamba") or shutil.which("mamba") or shutil.which("conda")
    if not conda:
        pytest.skip("needs conda, mamba or micromamba")
    run("git", "clone", "-q", tiny.ROOT, tmp_path / "clone")
    run(
        conda,
        "env",
        "create",
        "-y",
        "-q",
        "-p",
        tmp_path / "env",
        "-f",
        "environment.yml",
        cwd=tmp_path / "clone",
    )
    assert draws_the_figure(tmp_path / "env", tmp_path / "empty", cache)
