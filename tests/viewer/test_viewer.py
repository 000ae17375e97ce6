"""The saved page: its file, and in a real browser with the network off."""

import base64
import re
import zlib
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import sparse_circuits as sc
import tiny
from sparse_circuits import viewer
from sparse_circuits.analyses.trace_results import Neuron
from sparse_circuits.cli import main
from sparse_circuits.viewer.data import LEVELS, as_data

MARKUP = "</script><b>$x$ <!-- {data} \\ & \n"
PROMPT = " Mary went to the store"
TEXTS = [row[0] for row in tiny.ROWS]


@pytest.fixture(scope="module")
def models():
    return [tiny.load(gate=gate) for gate in (None, "budget")]


@pytest.fixture(scope="module")
def traces(models):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("sparse_circuits.analyses.tracer.LEAST_DIVERGENCE", 1e-6)
        return [sc.trace(model, PROMPT) for model in models]


@pytest.fixture
def show(chromium, tmp_path):
    """Opens a view's saved page. It must raise no error, and ask for nothing."""
    opened = []

    def show(*given, **options):
        path = sc.view(*given, **options).save(tmp_path / f"{len(opened)}.html")
        opened.append(tiny.opened(chromium, path))
        page = opened[-1][0]
        page.set_viewport_size({"width": 1366, "height": 768})
        page.get_by_role("region").first.wait_for()
        return page

    yield show
    for page, problems in opened:
        page.context.close()
        assert problems == []


def retold(trace, text, **changes):
    """The trace, as if it were of another text with as many tokens."""
    model = tiny.load()
    tokens = model.labels(model.encode(text))
    question = replace(trace.question, text=text)
    patterns = np.zeros((*model.shape, len(tokens), len(tokens)))
    fields = {"tokens": tokens, "corrupt_tokens": tokens, "patterns": patterns} | changes
    return replace(trace, question=question, **fields)


def shown_number(card, name):
    text = card.locator(f"[data-fact={name}]").inner_text().replace("\N{MINUS SIGN}", "-")
    return float(text.rstrip("%")) / (100 if "%" in text else 1)


def test_a_packed_pattern_keeps_its_weights_and_which_are_closed(traces):
    for trace, patterns in zip(traces, as_data(traces, {}, {}, {})["patterns"], strict=True):
        assert len(patterns) == len({*traces[0].heads, *traces[1].heads})
        for head, (top, packed) in patterns.items():
            levels = np.frombuffer(zlib.decompress(base64.b64decode(packed)), np.uint8)
            weights = trace.patterns[*map(int, head.split("."))][np.tril_indices(len(trace.tokens))]
            assert ((levels == 0) == (weights == 0)).all()
            assert top * (levels / LEVELS) ** 2 == pytest.approx(weights, abs=0.035 * top)


def test_every_module_is_served():
    served = {*viewer.MODULES, "explorer"}
    assert {path.stem for path in viewer.FOLDER.glob("*.js")} == served
    names = re.findall(r"^(?:async )?(?:function|const) (\w+)", viewer.script("explorer"), re.M)
    assert len(names) == len(set(names))


def test_a_notebook_gets_a_picture_where_no_script_runs(traces):
    bundle = sc.view(traces)._repr_mimebundle_()
    assert base64.b64decode(bundle["image/png"]).startswith(b"\x89PNG")
    assert bundle["image/png"] in bundle["text/html"]


@pytest.mark.parametrize("given", [[], [None], "text", 3])
def test_what_is_no_trace_is_refused(given):
    with pytest.raises(sc.InputError, match="Give"):
        sc.view(given)


def test_the_command_writes_a_page_but_never_over_another(folders, tmp_path, capsys):
    command = ["trace", folders[1], "--prompt", "Mary went to", "--out", str(tmp_path)]
    assert main(command) == main(command) == 0
    assert "<title>Trace: Mary went to</title>" in (tmp_path / "trace.html").read_text()
    (tmp_path / "trace.html").write_text("mine")
    assert main(command) == 2
    assert "trace.html would be replaced" in capsys.readouterr().err
    assert (tmp_path / "trace.html").read_text() == "mine"


def test_options_that_fit_no_trace_are_refused(traces, models):
    profiles = sc.profile_heads(models[1], TEXTS)
    for options, cause in [
        ({"profiles": profiles}, "No trace is of gated"),
        ({"profiles": pd.DataFrame()}, "Give what sc.profile_heads returns"),
        ({"opens_on": {PROMPT: "other"}}, "Unknown model"),
        ({"notes": {"other": "A note."}}, "Unknown prompt"),
    ]:
        with pytest.raises(sc.InputError, match=cause):
            sc.view(traces[0], **options)


def test_the_page_explains_itself_and_a_card_shows_the_traces_numbers(traces, show):
    page = show(traces)
    assert "A trace is a small set of them" in page.locator(".sc-introduction").inner_text()
    for trace, panel in zip(traces, page.get_by_role("region").all(), strict=True):
        for run, probability in trace.probabilities.items():
            text = panel.locator(f"[data-run={run}]").inner_text()
            assert float(text[:-1]) == pytest.approx(100 * probability, abs=0.51)
        assert "whole model with all of the trace off" in panel.inner_text()
        assert panel.locator(".sc-edge").count() == len(trace)
        named = panel.locator(".sc-edge:not(.sc-weak)")
        rows = named.evaluate_all("all => all.map((node) => +node.dataset.row)")
        assert set(rows) == set(trace.strongest(24).index)

        row = next(row for row in reversed(rows) if row in set(trace.links["target"]))
        panel.locator(f"[data-row='{row}'] .sc-target").click()
        edge, card = trace.edges.loc[row], page.get_by_role("complementary")
        assert f"Head {edge['layer']}.{edge['head']} in {trace.model}" in card.inner_text()
        assert "The trace without this one arrow" in card.inner_text()
        for name in ("weight", "effect", "direct", "without", "cost"):
            assert shown_number(card, name) == pytest.approx(edge[name], abs=0.006)
        assert ("learned gain" in card.inner_text()) == ("gated" in trace.model)
        own = trace.links[(trace.links[["source", "target"]] == row).any(axis=1)]
        assert panel.locator(".sc-link").count() == len(own)
        assert panel.locator(".sc-lit").count() == len({row, *own["source"], *own["target"]})
        for link in card.locator(".sc-chip").all_inner_texts():
            assert re.fullmatch(r"\d\.\d: \S+ reads \S+", link)
        for figure in (card.locator("figure").nth(at) for at in range(2)):
            assert figure.locator(".sc-scale").text_content().startswith("Weight: 0 0.")
            assert figure.locator("text", has_text="store").count() == 2
        page.keyboard.press("Escape")
        assert panel.locator(".sc-dim").count() == 0


def test_cards_tell_of_lone_arrows_stand_ins_profiles_and_mlps(traces, models, show):
    edges = traces[0].edges[:1].assign(effect=0.9, cost=0.0, without=1.0)
    step = {"layer": 2, "position": 5, "token": " store", "without": 1e-4, "direct": 0.4}
    mlps = pd.DataFrame([step | {"says": "Tokyo", "neurons": [Neuron(7, 0.1, "Kyoto")]}])
    trace = replace(traces[0], edges=edges, links=traces[0].links[:0], mlps=mlps)
    profiles, (head,) = sc.profile_heads(models[0], TEXTS), trace.heads
    kept = as_data([trace], {trace.model: profiles}, {}, {})["profiles"]
    assert list(kept[trace.model]) == ["{}.{}".format(*head)]

    page = show(trace, profiles=profiles)
    card = page.get_by_role("complementary")
    page.locator("[data-row='0'] .sc-target").click()
    assert "It needs no other single attention edge. Others stand in" in card.inner_text()
    examples = profiles.examples(head)["text"].str.replace(r"[][]", "", regex=True)
    assert card.locator(".sc-profile li").all_text_contents() == examples.tolist() != []
    page.locator("[data-step='0'] .sc-target").click()
    assert "MLP 2 in" in card.inner_text()
    assert "Neuron 7 writes 10%, and says “Kyoto”" in card.inner_text()
    assert shown_number(card, "direct") == 0.4


@pytest.mark.parametrize(("width", "height"), [(1366, 768), (950, 600), (390, 700)])
def test_a_card_is_in_view_and_does_not_hide_its_arrow(traces, show, width, height):
    page = show(traces)
    page.set_viewport_size({"width": width, "height": height})
    page.evaluate("new Promise((done) => requestAnimationFrame(() => setTimeout(done)))")
    for panel, trace in zip(page.get_by_role("region").all(), traces, strict=True):
        arrow = panel.locator(f"[data-row='{trace.strongest().index[0]}'] .sc-target")
        arrow.click()
        page.locator(".sc-open[style]").wait_for()
        card = page.get_by_role("complementary").bounding_box()
        assert 0 <= card["x"] <= width - card["width"]
        assert 0 <= card["y"] <= height - card["height"]
        arrow.click(trial=True, timeout=5000)  # which fails if something covers it
        page.get_by_role("button", name="Close the card").click()
    assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_a_prompt_is_shown_as_typed_and_its_labels_can_be_read(traces, show):
    text = "“猫”, he\xad said "
    says = [",, extraordinarily-long-word, Mary"] * len(traces[0])
    page = show(retold(traces[0], text, edges=traces[0].edges.assign(says=says)))
    assert page.locator(".sc-prompt").text_content() == f"{text[:-1]}␣"
    axis = page.locator(".sc-frame .sc-token").evaluate_all(
        "all => all.map((node) => node.firstChild.data)"
    )
    assert {"(start)", "猫 [1/3]", "comma ,", "space ␣"} <= set(axis)
    assert not re.search("<[0-9a-f]{2}|\xad", "".join(axis))
    labels = page.locator(".sc-edge .sc-label").all_text_contents()
    assert {label.split(" ", 1)[1] for label in labels} == {"“Mary”"}


def test_a_users_text_stays_text(traces, show):
    edges = traces[0].edges.assign(says=MARKUP)
    odd = retold(traces[0], MARKUP, edges=edges, prediction=MARKUP)
    page = show(replace(odd, model=MARKUP), notes={MARKUP: MARKUP})
    page.get_by_role("application").press("Home")
    assert page.locator("[data-fact=says]").text_content() == MARKUP
    assert page.locator(".sc-remark").text_content() == MARKUP
    assert page.locator(".sc-prompt").text_content() == MARKUP.replace("\n", "↵")
    assert page.locator("b:not([data-fact])", has_text="$x$").count() == 0


def test_an_entry_opens_on_its_model_and_has_a_link(traces, show):
    three = [*traces, replace(traces[1], model="third")]
    text = " John went to the store"
    other = [retold(trace, text) for trace in three]
    page = show([three, other], opens_on={text: "third"})

    def shown():
        page.get_by_role("region").first.wait_for()
        return page.locator(".sc-prompt").text_content(), page.locator("h3").all_inner_texts()

    names = [trace.model for trace in three]
    assert shown() == (PROMPT, names)
    page.get_by_label("Prompt", exact=True).select_option(index=1)
    assert shown() == (text, names[::2])
    page.get_by_label("Model", exact=True).select_option(names[1])
    page.reload()
    assert shown() == (text, names[:2])
    page.goto(page.url.split("#")[0] + "#prompt=99&model=x")
    page.get_by_text("Mary", exact=True).first.wait_for()
    assert shown() == (PROMPT, names)


def test_a_chat_is_folded_and_each_token_of_its_answer_has_a_scene(show, monkeypatch):
    # A random model's attention may as well lower an answer. Here that gets a trace too.
    monkeypatch.setattr("sparse_circuits.core.metrics.Likelihood.is_signed", False)
    chat = [{"role": "user", "content": "Mary gave"}]
    edges = pd.DataFrame({"layer": [1], "head": [0], "query": [5], "key": [4]})
    each = sc.trace(tiny.chat_model(), chat, answer=" went to", vary="gave", edges=edges)
    empty = {"edges": each[1].edges[:0], "links": each[1].links[:0], "mlps": each[1].mlps[:0]}
    page = show([each[0], replace(each[1], depends=False, needs_attention=False, **empty)])
    assert page.locator(".sc-prompt").text_content() == "⋯ Mary gave⋯"
    assert page.locator(".sc-prompt .sc-varied").all_text_contents() == [" gave"]
    assert page.locator(".sc-frame .sc-stripe").count() == 1
    assert page.locator(".sc-frame .sc-token").count() < len(each[0].tokens)
    answer = page.get_by_role("group", name="A token of the answer").get_by_role("button")
    assert answer.all_inner_texts() == ["went", "to"]
    answer.last.click()
    assert "does not depend on “gave”" in page.locator(".sc-empty").inner_text()


def synthetic(trace, rng, size, links, density):
    """A trace of GPT-2's shape on 16 tokens, whose numbers are random and so compress badly."""
    edges = trace.edges.sample(size, replace=True, random_state=rng).reset_index(drop=True)
    numbers = {name: rng.random(size) ** 4 for name in ("effect", "weight", "direct", "without")}
    query = rng.integers(1, 16, size)
    places = {"layer": rng.integers(12, size=size), "head": rng.integers(12, size=size)}
    edges = edges.assign(query=query, key=rng.integers(query), **places, **numbers)
    ends = pd.DataFrame(rng.integers(size, size=(2 * links, 2)), columns=["source", "target"])
    ends = ends[edges["layer"].to_numpy()[ends].dot([-1, 1]) > 0]
    ends = ends.assign(kind=rng.choice(["why", "what"], len(ends)), change=rng.random(len(ends)))
    weights, draws = rng.random((2, 12, 12, 16, 16))
    patterns = np.tril(weights * (draws < density)).astype(np.float16)
    edges = edges.assign(cost=rng.random(size) ** 4)
    return replace(trace, edges=edges, links=ends.reset_index(drop=True), patterns=patterns)


def test_an_entry_of_a_large_gallery_takes_under_a_twentieth_of_3_mb(traces, tmp_path):
    rng, found = np.random.default_rng(0), []
    trace = retold(traces[0], " Mary" + " went" * 14)
    for model, (size, links) in enumerate([(500, 5000), (200, 1500), (200, 1500), (60, 200)]):
        for varied, share in (((1,), 4), (trace.question.varied, 1)):
            own = synthetic(trace, rng, size // share, links // share, 0.15 if model else 1)
            own.edges.attrs = {"varied": varied} if share > 1 else {}
            question = replace(own.question, varied=varied)
            found.append(replace(own, model=f"{model}", model_digest=f"{model}", question=question))
    fixed, profiles = len(viewer.script() + viewer.style()), 100_000  # GPT-2's are 13 kB a model
    entry = sc.view(found).save(tmp_path / "entry.html").stat().st_size - fixed
    assert fixed + profiles + 20 * entry < 3e6
