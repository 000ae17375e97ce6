"""The explorer, by its widgets and in a real browser."""

import contextlib
import os
import secrets
import shutil
import socket
import subprocess
import sys
import time

import nbformat
import pandas as pd
import pytest

import sparse_circuits as sc
import tiny
from sparse_circuits.files import NOTEBOOKS
from sparse_circuits.notebook.explorer import EXAMPLE, TYPED, Explorer, TracePanel
from sparse_circuits.notebook.plan import plan


@pytest.fixture
def parameters(folders, tmp_path):
    values = {"dense": folders[0], "sparse": folders[1], "force": True, "out": str(tmp_path)}
    return plan(["explore"], "quick", None, [])["explore"] | values | {"cache": str(tmp_path)}


def test_controls_redraw_and_a_mistake_hides_the_old_result(parameters):
    explorer = Explorer(parameters)
    explorer.run()
    curves, attention = explorer.curves.value, explorer.attention.value
    explorer.threshold.value = 0.5
    explorer.head.value = (explorer.head.value + 1) % 4
    assert "heads for 0.5 " in explorer.summary.value
    assert explorer.curves.value != curves
    assert explorer.attention.value != attention

    explorer.task.value, explorer.typed["corrupt"].value = TYPED, "<b>short"
    explorer.button.click()
    assert "unequal lengths" in explorer.status.value
    assert "<b>" not in explorer.status.value
    assert explorer.results.layout.display == "none"
    with pytest.raises(sc.InputError):
        explorer.current()


def test_an_interrupted_run_says_so_and_saves_nothing(parameters, monkeypatch):
    def stop():
        raise KeyboardInterrupt

    explorer = Explorer(parameters)
    explorer.run()
    monkeypatch.setattr(explorer, "analyse", stop)
    explorer.button.click()
    assert "was stopped" in explorer.status.value
    assert explorer.save() is None


def test_switching_an_attention_edge_off_runs_the_model_without_it(parameters, tmp_path):
    model, _ = tiny.planted()
    model._hf.save_pretrained(tmp_path / "planted")
    model.tokenizer.save_pretrained(tmp_path / "planted")
    panel = TracePanel(parameters | dict.fromkeys(["dense", "sparse"], str(tmp_path / "planted")))
    for field, text in zip(
        panel.typed.values(), [" Mary went to", " John went to", "", ""], strict=True
    ):
        field.value = text
    panel.run()
    panel.off.value = True
    assert [trace.explained for trace in panel.shown] == pytest.approx([1, 0.5], abs=0.05)
    assert len(pd.read_csv(panel.save() / "trace.csv")) == 3
    panel.off.value = False
    assert len(panel.shown[1]) == 2
    assert panel.save().name == "trace-2"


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
def test_a_new_user_in_chromium(tmp_path):
    playwright = pytest.importorskip("playwright.sync_api")
    chromium = shutil.which("chromium") or shutil.which("google-chrome")
    if not chromium:
        pytest.skip("needs chromium on the PATH")
    nbformat.write(nbformat.read(NOTEBOOKS / "explore.ipynb", 4), tmp_path / "explore.ipynb")
    with jupyter_lab(tmp_path) as url, playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=chromium)
        page = browser.new_page(viewport={"width": 1300, "height": 2600})
        page.set_default_timeout(300_000)
        page.goto(url)
        page.get_by_text("| Idle").wait_for()
        page.get_by_role("menuitem", name="Run", exact=True).click()
        page.locator(".lm-Menu").get_by_text("Run All Cells", exact=True).click()
        form = page.locator(".jupyter-widget-tab")

        def field(label):
            return form.get_by_label(label, exact=True).locator("visible=true")

        def press(name):
            form.get_by_role("button", name=name).click()

        def expect(text, role=None):
            found = form.get_by_role(role).filter(has_text=text) if role else form.get_by_text(text)
            found.locator("visible=true").first.wait_for()

        expect("Sparse GPT-2: with 5 attention edges live")
        page.get_by_text("The logits differ from ours").nth(1).wait_for(state="attached")
        pattern = form.locator("img.widget-image").nth(1)
        before = pattern.screenshot()
        field("attention edge").select_option(index=1)
        form.get_by_text("switch this attention edge off").click()
        expect("Sparse GPT-2: with 4 attention edges live")
        assert pattern.screenshot() != before
        press("Save")
        expect("Saved in")
        page.screenshot(path=tmp_path / "traces.png")
        field("clean prompt").fill("")
        expect("This result is old", "alert")
        press("Run")
        expect("The field “clean prompt” is empty", "alert")
        field("dense model").fill("")
        press("Run")
        expect("The field “dense model” is empty", "alert")

        form.get_by_text("Count heads").click()
        field("task").select_option("greater-than")
        field("prompts").fill("2")
        field("prompts").press("Tab")
        press("Run")
        expect("Patching heads")  # the progress bar
        page.get_by_role("menuitem", name="Kernel", exact=True).click()
        page.locator(".lm-Menu").get_by_text("Interrupt Kernel", exact=True).click()
        expect("The run was stopped", "alert")
        assert form.get_by_role("button", name="Save").is_disabled()
        press("Run")
        expect("on 2 prompts")
        expect("nats")
        form.locator(".widget-slider", has_text="threshold").locator(".noUi-handle").press(
            "ArrowLeft"
        )
        expect("heads for 0.89 and")
        for number in (1, 2):
            press("Save")
            expect(f"heads-{number}")
        page.screenshot(path=tmp_path / "heads.png")
        readout = form.locator(".widget-slider", has_text="threshold").locator(".widget-readout")
        readout.fill("0.23")
        readout.press("Enter")
        expect("falls back")
        field("task").select_option(TYPED)
        field("corrupt prompt").fill(EXAMPLE["clean"].replace("drink", "book"))
        form.get_by_text("force a doubtful task").click()
        press("Run")
        expect("Warning: There is nothing to explain", "alert")
    saved = tmp_path / "runs" / "quick"
    assert len(pd.read_csv(saved / "trace-1" / "trace.csv").query("model == 'Sparse GPT-2'")) == 4
    written = {path.name for path in (saved / "heads-2").iterdir()}
    assert written >= {"curves.png", "curves.json", "pattern.png", "prompts.csv", "heads.csv"}
