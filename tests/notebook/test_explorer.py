"""The explorer: by its methods, in Chromium over a stand-in for the kernel, and in JupyterLab."""

import contextlib
import functools
import json
import os
import secrets
import socket
import subprocess
import sys
import threading
import time
from dataclasses import replace

import nbformat
import numpy as np
import pandas as pd
import pytest

import sparse_circuits as sc
import tiny
from sparse_circuits.notebook import explorer as module
from sparse_circuits.support.files import NOTEBOOKS

expect = pytest.importorskip("playwright.sync_api").expect
expect.set_options(timeout=60_000)
PROMPT = " Mary went to"
SHOWN = "explorer.wait(); sc.view(explorer.traces)"  # a view that is no widget

# What anywidget gives the script, with `kernel` as the way to Python and back.
FRONT_END = """async ([source, state]) => {
  const listeners = {};
  const model = {
    get: (name) => state[name],
    on: (event, listener) => listeners[event] = listener,
    async send(message) {
      for (const reply of await kernel(message)) {
        if (reply.method === "custom") listeners["msg:custom"](reply.content);
        Object.assign(state, reply.state);
        for (const name in reply.state) listeners[`change:${name}`]();
      }
    },
  };
  const url = URL.createObjectURL(new Blob([source], { type: "text/javascript" }));
  (await import(url)).default.render({ model, el: document.body });
}"""


@pytest.fixture(autouse=True)
def _little_text(monkeypatch):
    texts = [row[0] for row in tiny.ROWS]
    monkeypatch.setattr("sparse_circuits.analyses.questions.read_texts", lambda _: texts)
    monkeypatch.setattr(module, "profile_heads", functools.partial(sc.profile_heads, texts=texts))


@pytest.fixture
def settings(tmp_path):
    return {"threshold": 0.9, "seed": 0, "force": False, "cache": None, "out": tmp_path}


@pytest.fixture
def explorer(settings, monkeypatch):
    def search(goal, seed=0, rounded=None):
        """Only two attention edges of this model do anything, so their gradients find them."""
        every = np.arange(len(goal.edges))
        return np.sort(np.argsort(-abs(goal.edges.integrated_gradients(every, 2)))[:2])

    monkeypatch.setattr("sparse_circuits.core.goal.Goal.search", search)
    monkeypatch.setattr("sparse_circuits.core.goal.Goal.sketch", search)
    model, _ = tiny.planted()
    dense = replace(model, name="dense")
    made = module.Explorer(
        lambda name: [dense, replace(model, name=name)], ["sparse", "other"], settings.copy
    )
    yield made
    made.wait()


def traced(explorer, *given, **options):
    explorer.trace(*given, **options)
    explorer.wait()
    return explorer.traces


def opened(chromium, explorer, is_alive=lambda: True):
    """Show the widget as Colab would: whatever a thread sends is lost."""
    outbox = []

    def send(message, buffers=None):
        if threading.current_thread() is threading.main_thread():
            outbox.append(message)

    def kernel(message):
        if is_alive():
            explorer._obey(explorer, message, [])
        replies, outbox[:] = outbox[:], []
        return json.loads(json.dumps(replies))

    explorer._send = send
    page = chromium.new_context(viewport={"width": 1366, "height": 768}, offline=True).new_page()
    page.expose_function("kernel", kernel)
    page.set_content(f"<!doctype html><style>{module.style()}</style><body>")
    state = explorer.get_state(["asked", "offers", "page", "status"])
    page.evaluate(FRONT_END, [module.script("explorer").replace("= 700;", "= 50;"), state])
    return page


def type_in(page, text, key="Enter"):
    field = page.get_by_label("Prompt", exact=True)
    field.fill(text)
    field.press(key)


def until_done(page, explorer, is_begun):
    while not is_begun() or explorer.status["progress"]:
        page.wait_for_timeout(30)
    expect(page.get_by_role("button", name="Stop")).to_be_disabled()


def hold(monkeypatch, *steps):
    """Make each step, a model's name and whether it is rough, wait for its event."""
    events, real = {step: threading.Event() for step in steps}, module.find_trace

    def find(model, request, settings, is_rough):
        if event := events.get((model.name, is_rough)):
            assert event.wait(60)
        return real(model, request, settings, is_rough)

    monkeypatch.setattr(module, "find_trace", find)
    return events.values()


def test_switching_off_runs_the_model_again_and_is_saved_where_out_is_now(explorer, settings):
    traced(explorer, PROMPT, " John went to")
    assert "No answer was given, so it is ' Mary'" in explorer.status["notes"][0]
    explorer.toggle(1, 0)
    assert [trace.explained for trace in explorer.traces] == pytest.approx([1, 0.5], abs=0.05)
    settings["out"] /= "later"
    folder = explorer.save()
    assert folder.parent.name == "later"
    assert pd.read_csv(folder / "trace.csv")["off"].tolist() == [False, False, True, False]
    used = json.loads((folder / "trace.json").read_text())["parameters"]
    assert list(used) == ["prompt", "corrupt", "threshold", "seed", "tolerance"]
    explorer.restore()
    assert explorer.traces[1].explained == pytest.approx(1, abs=1e-4)


def test_a_study_shows_a_dense_model_alone_and_follows_its_parameters(tmp_path, monkeypatch):
    monkeypatch.setattr(sc.Study, "load", lambda _, name: tiny.planted()[0])
    variables = {"dense": "planted", "sparse": "", "force": False, "out": str(tmp_path)}
    explorer = sc.Study("explore", variables).explorer()
    forced = []
    monkeypatch.setattr(
        "sparse_circuits.notebook.requests.trace",
        lambda *x, **y: forced.append(y["force"]) or sc.trace(*x, **y),
    )
    variables["force"] = True
    assert len(traced(explorer, PROMPT, " John went to")) == 1
    assert forced == [True, True]


def test_a_stopped_search_shows_nothing_more(explorer, monkeypatch):
    (dense,) = hold(monkeypatch, ("dense", True))
    explorer.trace(PROMPT, answer="Mary")
    search = explorer._search
    while not explorer.traces:
        time.sleep(0.01)
    explorer.stop()
    dense.set()
    search.join()
    assert [trace.model for trace in explorer.traces] == ["sparse"]
    assert explorer.status == {"progress": "", "notes": ["The search was stopped."], "errors": []}


def test_rough_comes_first_a_click_only_selects_and_nothing_moves(explorer, chromium, monkeypatch):
    sparse_faithful, dense_faithful = hold(monkeypatch, ("sparse", False), ("dense", False))
    (dense_rough,) = hold(monkeypatch, ("dense", True))
    page = opened(chromium, explorer)
    page.get_by_text("A corrupt prompt and answers").click()
    page.get_by_label("Corrupt prompt").fill(" John went to")
    type_in(page, PROMPT, "Shift+Enter")
    dense, sparse = (page.get_by_role("region", name=name) for name in ("dense", "sparse"))
    expect(sparse).to_contain_text("a rough trace")
    expect(page.get_by_label("Prompt", exact=True)).to_have_value(PROMPT)
    expect(dense).to_contain_text("being found")
    arrow = sparse.locator("[data-row='0'] .sc-target")
    place = arrow.bounding_box()
    dense_rough.set()
    expect(dense).to_contain_text("a rough trace")
    assert arrow.bounding_box() == place

    sparse_faithful.set()
    expect(sparse).not_to_contain_text("a rough trace")
    arrow.click()
    place, card = arrow.bounding_box(), page.get_by_role("complementary")
    dense_faithful.set()
    until_done(page, explorer, lambda: True)
    assert "off" not in explorer.traces[1].edges
    expect(card).to_contain_text("off sends what it sends on the corrupt prompt")
    expect(card).to_contain_text("This head in ordinary text")

    switch = card.get_by_role("button", name="Switch it")
    button = switch.bounding_box()
    switch.click()
    expect(sparse).to_contain_text("(1 switched off)")
    expect(card).to_contain_text("found before any arrow was switched off")
    assert (arrow.bounding_box(), switch.bounding_box()) == (place, button)
    page.mouse.click(place["x"] + place["width"] / 2, place["y"] + place["height"] / 2)
    page.keyboard.press("Enter")
    expect(sparse.locator(".sc-off")).to_have_count(0)
    expect(card).not_to_contain_text("found before")
    assert arrow.bounding_box() == place


def test_clicking_a_word_varies_it_and_a_menu_chooses_the_model(explorer, chromium):
    traced(explorer, PROMPT, answer="Mary")
    page = opened(chromium, explorer)

    def click(word, varied, **options):
        page.locator(".sc-prompt").get_by_role("button", name=word).click(**options)
        until_done(page, explorer, lambda: [t.varied for t in explorer.traces] == [varied] * 2)

    click("went", [2])
    expect(page.locator(".sc-empty").first).to_contain_text("does not depend on “went”")
    click("Mary", [1, 2], modifiers=["Shift"])
    click("Mary", [1])
    expect(page.locator(".sc-prompt [aria-pressed=true]")).to_have_text([" Mary"])
    expected = sc.trace(explorer.models[1], PROMPT, answer="Mary", vary="Mary")
    pd.testing.assert_frame_equal(explorer.traces[1].edges, expected.edges)
    click("Mary", [1, 2, 3])

    dense = explorer.traces[0]
    page.get_by_label("Sparse model", exact=True).select_option("other")
    until_done(page, explorer, lambda: explorer.models[1].name == "other")
    expect(page.get_by_role("region", name="other").locator(".sc-edge")).to_have_count(len(dense))
    assert explorer.traces[0] is dense


def test_mistakes_keep_the_traces_and_messages_go_with_their_causes(explorer, chromium):
    before, alive = traced(explorer, PROMPT, " John went to"), [True]
    page = opened(chromium, explorer, lambda: alive)
    alert, arrows = page.get_by_role("alert"), page.locator(".sc-frame .sc-edge")
    for text, cause in (("", "The prompt is empty"), (" Mary went", "unequal lengths")):
        type_in(page, text)
        expect(alert).to_contain_text(cause)
        expect(arrows).to_have_count(4)
        assert explorer.traces == before

    page.get_by_label("Corrupt prompt").fill("")
    type_in(page, f"{PROMPT} ")
    expect(alert).to_have_count(0)
    expect(page.locator(".sc-prompt")).to_have_text(f"{PROMPT}␣")
    page.get_by_role("button", name="Drop the space").click()
    until_done(page, explorer, lambda: [t.text for t in explorer.traces] == [PROMPT] * 2)
    expect(page.locator(".sc-space")).to_have_count(0)

    alive.clear()
    type_in(page, PROMPT)
    expect(alert).to_contain_text("If it was restarted")
    alive.append(True)
    page.get_by_role("button", name="Trace", exact=True).click()
    expect(alert).to_have_count(0)


def test_a_chat_model_answers_and_a_click_traces_one_token(settings, chromium, monkeypatch):
    model = tiny.chat_model()
    monkeypatch.setattr(type(model), "generate", lambda *_: " went to")
    # A random model's attention may as well lower an answer. Here that gets a trace too.
    monkeypatch.setattr("sparse_circuits.core.metrics.Likelihood.is_signed", False)
    # A random model needs most of its attention edges, so a search for them would be slow.
    monkeypatch.setattr("sparse_circuits.core.goal.Goal.search", lambda *_: np.arange(3))
    explorer = module.Explorer(lambda _: [model], [], settings.copy)
    traced(explorer, "Mary gave", vary="gave")
    page = opened(chromium, explorer)
    expect(page.locator(".sc-prompt")).to_have_text("⋯ Mary gave⋯")
    answer = page.get_by_role("group", name="A token of the answer").get_by_role("button")
    expect(answer).to_have_text(["went", "to"])
    answer.last.click()
    until_done(page, explorer, lambda: explorer._scene.request.token == 1)
    chat = [{"role": "user", "content": "Mary gave"}]
    expected = sc.trace(model, chat, answer=" went to", vary="gave")[1]
    (found,) = explorer.traces
    assert (found.question, found.prediction) == (expected.question, " to")
    pd.testing.assert_frame_equal(found.edges, expected.edges)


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
        server.kill()  # Asked politely, it can wait for ever for a kernel that is restarting.
        server.wait()


@pytest.mark.slow
def test_a_new_user_in_jupyter_lab(tmp_path, chromium, folders):
    notebook = nbformat.read(NOTEBOOKS / "explore.ipynb", 4)
    notebook.cells[1].source += f"\ndense, sparse, prompt = *{folders!r}, 'Mary went to'"
    notebook.cells[-2:] = [nbformat.v4.new_code_cell(SHOWN)]
    nbformat.write(notebook, tmp_path / "explore.ipynb")
    with jupyter_lab(tmp_path) as url:
        page = chromium.new_page(viewport={"width": 1366, "height": 768})
        page.set_default_timeout(400_000)
        page.on("dialog", lambda dialog: dialog.accept())

        def choose(menu, item):
            page.get_by_role("menuitem", name=menu, exact=True).click()
            page.locator(".lm-Menu").get_by_text(item, exact=True).click()

        page.goto(url)
        page.get_by_text("| Idle").wait_for()
        choose("Run", "Run All Cells")
        page.locator("[data-sc-view] .sc-panel").first.wait_for(state="attached")
        view = page.locator(".sc-live")
        sparse, card = view.get_by_role("region").last, view.get_by_role("complementary")
        view.locator(".sc-prompt").get_by_role("button", name="Mary").click()
        expect(view.locator(".sc-question")).to_contain_text("depends on “Mary”")
        expect(view.get_by_role("button", name="Stop")).to_be_disabled()
        sparse.locator("[data-row='0'] .sc-target").click()
        expect(card).to_be_in_viewport(ratio=0.99)
        card.get_by_role("button", name="Switch it off").click()
        expect(sparse).to_contain_text("(1 switched off)")
        page.screenshot(path=tmp_path / "lab.png")
        view.get_by_role("button", name="Save").click()
        expect(view.get_by_role("status")).to_contain_text(f"Saved in {tmp_path.resolve()}")

        choose("File", "Save Notebook")
        page.get_by_text("Saving completed").wait_for()
        page.reload()
        expect(sparse.locator(".sc-off")).to_have_count(1)
        prompt = view.get_by_label("Prompt", exact=True)
        expect(prompt).to_have_value("Mary went to")

        choose("Kernel", "Restart Kernel…")
        page.locator(".jp-Dialog .jp-mod-accept").click()
        page.wait_for_timeout(2000)
        prompt.press("Enter")
        expect(view.get_by_role("alert")).to_contain_text("If it was restarted")
        page.close()
    assert pd.read_csv(tmp_path / "runs" / "quick" / "trace-1" / "trace.csv")["off"].sum() == 1
