"""Installed copies, in fresh environments outside the checkout."""

import json
import os
import shutil
import subprocess
import sys

import pandas as pd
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


def check_drawings(prefix, folder, cache, chromium):
    folder.mkdir()
    command, out = prefix / "bin" / "sparse-circuits", folder / "runs" / "quick"
    quick = ["--preset", "quick", "-p", "cache", cache]
    run(command, "figures", "explained_effect", *quick, cwd=folder)
    record = json.loads((out / "explained_effect.json").read_text())
    assert list(record["headline"]["panels"]) == ["Greater Than", "IOI"]

    prompts = ["--clean", 'The opposite of "large" is "', "--corrupt", 'The opposite of "hot" is "']
    answers = ["--answer", "small", "--wrong-answer", "cold"]
    run(command, "trace", "gpt2", "sparse-gpt2", *prompts, *answers, "--out", out, cwd=folder)
    sizes = pd.read_csv(out / "trace.csv")["model"].value_counts()
    assert 0 < sizes["Sparse GPT-2"] < sizes["GPT-2"]
    assert (out / "trace.png").exists()
    page, problems = tiny.opened(chromium, out / "trace.html")
    drawn = [panel.locator(".sc-edge").count() for panel in page.get_by_role("region").all()]
    assert (drawn, problems) == ([sizes["GPT-2"], sizes["Sparse GPT-2"]], [])

    chat = ["--chat", "--prompt", "Name a city in Japan, in one word.", "--vary", "Japan"]
    instruct = "HuggingFaceTB/SmolLM2-135M-Instruct"
    run(command, "trace", instruct, *chat, "--tolerance", 0.5, "--out", "chat", cwd=folder)
    edges = pd.read_csv(folder / "chat" / "trace.csv")
    assert "Japan" in set(edges["key_token"].str.strip())


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_a_pip_install_draws_a_figure_and_a_trace(tmp_path, cache, chromium, source):
    package = f"git+{tiny.ROOT.as_uri()}"
    if source == "wheel":
        run(sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", tmp_path, tiny.ROOT)
        (package,) = tmp_path.glob("*.whl")
    run(sys.executable, "-m", "venv", tmp_path / "env")
    # As for a user who already has torch: the second command must keep it.
    for wanted in ("torch==2.13.0", package):
        run(tmp_path / "env" / "bin" / "pip", "install", "-q", "--no-compile", wanted)
    check_drawings(tmp_path / "env", tmp_path / "empty", cache, chromium)


def test_the_conda_environment_draws_a_figure_and_a_trace(tmp_path, cache, chromium):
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
    check_drawings(tmp_path / "env", tmp_path / "empty", cache, chromium)
