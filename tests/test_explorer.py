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
import pytest

import sparse_circuits as sc
from sparse_circuits.report.explorer import TYPED, Explorer
from sparse_circuits.report.parameters import plan
from sparse_circuits.storage.files import NOTEBOOKS


def test_controls_redraw_and_a_mistake_hides_the_old_result(folders, tmp_path):
    values = {"dense": folders[0], "sparse": folders[1], "force": True, "cache": str(tmp_path)}
    explorer = Explorer(plan(["explore"], "quick", None, [])["explore"] | values)
    curves, attention = explorer.curves.value, explorer.attention.value
    explorer.threshold.value = 0.5
    explorer.head.value = (explorer.head.value + 1) % 4
    assert "heads for 0.5 " in explorer.summary.value
    assert explorer.curves.value != curves
    assert explorer.attention.value != attention

    explorer.task.value, explorer.typed["corrupt"].value = TYPED, "<b>short"
    explorer.button.click()
    assert "unequal lengths" in explorer.status.value
    assert explorer.results.layout.display == "none"
    with pytest.raises(sc.InputError):
        explorer.current()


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
def test_a_slider_changes_the_result_in_chromium(tmp_path):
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
        page.get_by_text("heads for 0.9 and").first.wait_for()
        page.get_by_text("The logits differ from ours").nth(1).wait_for(state="attached")
        picture = page.locator("img.widget-image").first
        before = picture.screenshot()
        page.locator(".widget-slider", has_text="threshold").locator(".noUi-handle").press(
            "ArrowLeft"
        )
        page.get_by_text("heads for 0.89 and").wait_for()
        page.wait_for_timeout(2000)
        page.screenshot(path=tmp_path / "explorer.png")
        assert picture.screenshot() != before
