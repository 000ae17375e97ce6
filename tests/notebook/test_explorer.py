"""The explorer, by its methods and in JupyterLab."""

import contextlib
import json
import os
import secrets
import socket
import subprocess
import sys
import threading
import time

import nbformat
import pandas as pd
import pytest

import sparse_circuits as sc
import tiny
from sparse_circuits.notebook import explorer as module
from sparse_circuits.support.files import NOTEBOOKS
from sparse_circuits.support.runtime import bar

SHOWN = 'sc.view(sc.trace(explorer.models[1], "From 1914 to"))'  # a view that is no widget


@pytest.fixture
def explorer(tmp_path):
    model, _ = tiny.planted()
    settings = {"threshold": 0.9, "seed": 0, "force": False, "cache": None, "out": tmp_path}
    return module.Explorer([model, model], settings)


def test_switching_off_runs_the_model_again_and_is_saved(explorer):
    explorer.trace(" Mary went to", " John went to")
    explorer.wait()
    assert "No answer was given, so it is ' Mary'" in explorer.status["notes"][0]
    explorer.toggle(1, 0)
    assert [trace.explained for trace in explorer.traces] == pytest.approx([1, 0.5], abs=0.05)
    assert explorer.panels[1]["edges"]["off"] == [True, False]
    folder = explorer.save()
    assert str(folder) in explorer.status["notes"][-1]
    assert pd.read_csv(folder / "trace.csv")["off"].tolist() == [False, False, True, False]
    assert '"off":[true,false]' in (folder / "trace.html").read_text()
    used = json.loads((folder / "trace.json").read_text())["parameters"]
    assert list(used) == ["prompt", "corrupt", "threshold", "seed"]
    explorer.restore()
    assert explorer.traces[1].explained == pytest.approx(1, abs=1e-4)
    assert explorer.save().name == "trace-2"


def test_a_mistake_hides_the_old_result_and_is_named(explorer):
    explorer.trace(" Mary went to", answer="Mary")
    explorer.wait()
    assert len(explorer.panels) == 2
    explorer.trace(" Mary went to", " John")
    explorer.wait()
    assert (explorer.panels, explorer.status["progress"]) == ([], "")
    (error,) = explorer.status["errors"]
    assert "unequal lengths" in error
    with pytest.raises(sc.InputError, match="no trace to save"):
        explorer.save()


def test_the_sparse_trace_can_be_used_meanwhile_and_a_stopped_search_shows_nothing(
    explorer, monkeypatch
):
    begun, go_on, real = threading.Event(), threading.Event(), module.trace

    def slow_for_the_second(*given, **options):
        if explorer.panels:
            for _ in bar(range(2), "Working"):
                begun.set()
                assert go_on.wait(60)
        return real(*given, **options)

    monkeypatch.setattr(module, "trace", slow_for_the_second)
    explorer.trace(" Mary went to", answer="Mary")
    search = explorer._search
    assert begun.wait(60)
    assert explorer.status["progress"].endswith("Working, 0%…")
    explorer.toggle(1, 0)
    explorer.stop()
    go_on.set()
    search.join()
    assert [(p["side"], p["edges"]["off"]) for p in explorer.panels] == [(1, [True, False])]
    assert explorer.status == {"progress": "", "notes": ["The search was stopped."]}


@contextlib.contextmanager
def jupyter_lab(folder):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port, token = free.getsockname()[1], secrets.token_hex()
    flags = [
        f"--port={port}",
        "--ip=127.0.0.1",
        f"--IdentityProvider.token={token}",
        "--no-browser",
        "--allow-root",
    ]
    offline = [
        "--LabApp.news_url=",
        "--LabApp.extension_manager=readonly",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    ]
    home = {name: str(folder / "home") for name in ("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR")}
    server = subprocess.Popen(
        [sys.executable, "-m", "jupyterlab", *flags, *offline], cwd=folder, env=os.environ | home
    )
    try:
        for _ in range(240):
            with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                break
            time.sleep(0.25)
        yield f"http://127.0.0.1:{port}/lab/tree/explore.ipynb?token={token}"
    finally:
        server.terminate()
        server.wait()


@pytest.mark.slow
def test_a_new_user_in_jupyter_lab(tmp_path, chromium):
    from playwright.sync_api import expect

    notebook = nbformat.read(NOTEBOOKS / "explore.ipynb", 4)
    notebook.cells[-2:] = [nbformat.v4.new_code_cell(SHOWN)]
    nbformat.write(notebook, tmp_path / "explore.ipynb")
    expect.set_options(timeout=400_000)
    with jupyter_lab(tmp_path) as url:
        page = chromium.new_page(viewport={"width": 1440, "height": 2200})
        page.set_default_timeout(400_000)
        page.on("dialog", lambda dialog: dialog.accept())
        page.goto(url)
        page.get_by_text("| Idle").wait_for()
        page.get_by_role("menuitem", name="Run", exact=True).click()
        page.locator(".lm-Menu").get_by_text("Run All Cells", exact=True).click()
        view = page.locator(".sc-view", has=page.locator(".sc-form"))
        prompt, status = view.get_by_label("Prompt", exact=True), view.get_by_role("status")
        sparse = view.get_by_role("region", name="Sparse GPT-2")
        expect(page.locator("[data-sc-view] .sc-edge[data-row='0']")).to_be_visible()

        prompt.fill("")
        prompt.press("Enter")
        expect(view.get_by_role("alert")).to_contain_text("The prompt is empty")
        prompt.press_sequentially("The capital of France is the city of")
        prompt.press("Enter")
        expect(sparse).to_contain_text("Paris")
        assert view.get_by_role("region").count() == 1
        expect(status).to_contain_text("GPT-2: Ranking")
        before = sparse.locator(".sc-tops").inner_text()
        sparse.locator("[data-row='0'] .sc-target").click()
        expect(sparse).to_contain_text("(1 switched off)")
        assert sparse.locator(".sc-tops").inner_text().split()[-1] != before.split()[-1]
        expect(view.get_by_role("region")).to_have_count(2)
        sparse.get_by_role("application").press("ArrowDown")
        page.keyboard.press("Enter")
        expect(sparse.locator(".sc-off")).to_have_count(2)
        view.get_by_role("button", name="Save").click()
        expect(status).to_contain_text(f"Saved in {tmp_path.resolve()}")
        page.screenshot(path=tmp_path / "lab.png")

        page.get_by_role("menuitem", name="File", exact=True).click()
        page.locator(".lm-Menu").get_by_text("Save Notebook", exact=True).click()
        page.get_by_text("Saving completed").wait_for()
        page.reload()
        expect(sparse.locator(".sc-off")).to_have_count(2)
        expect(prompt).to_have_value("The capital of France is the city of")
        view.get_by_role("button", name="Restore all").click()
        expect(sparse.locator(".sc-off")).to_have_count(0)
        assert sparse.locator(".sc-tops").inner_text() == before
        page.close()
    assert pd.read_csv(tmp_path / "runs" / "quick" / "trace-1" / "trace.csv")["off"].sum() == 2
