"""The saved page: its file, and in a real browser with the network off."""

import base64
import zlib
from dataclasses import replace

import numpy as np
import pytest

import sparse_circuits as sc
import tiny
from sparse_circuits.cli import main
from sparse_circuits.viewer import as_data

MARKUP = "</script><b>$x$ <!-- {data} \\ & \n"


@pytest.fixture(scope="module")
def traces():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("sparse_circuits.analyses.tracer.LEAST_DIVERGENCE", 1e-6)
        return [
            sc.trace(tiny.load(gate=gate), " Mary went to the store") for gate in (None, "budget")
        ]


def test_a_packed_pattern_keeps_which_attention_edges_are_closed(traces):
    for trace, panel in zip(traces, as_data(traces), strict=True):
        assert len(panel["patterns"]) == len({*traces[0].heads, *traces[1].heads})
        for head, packed in panel["patterns"].items():
            levels = np.frombuffer(zlib.decompress(base64.b64decode(packed)), np.uint8)
            weights = trace.patterns[*map(int, head.split("."))][np.tril_indices(len(trace.tokens))]
            assert ((levels == 0) == (weights == 0)).all()
            assert (levels / 255) ** 2 == pytest.approx(weights.clip(0, 1), abs=0.01)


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


def test_a_card_shows_the_traces_numbers(traces, chromium, tmp_path):
    page, problems = tiny.opened(chromium, sc.view(traces).save(tmp_path / "trace.html"))
    for trace, panel in zip(traces, page.get_by_role("region").all(), strict=True):
        assert panel.locator(".sc-edge").count() == len(trace)
        row = trace.links["target"].min() if len(trace.links) else 0
        panel.locator("[data-row='0'] .sc-target").click()
        for _ in range(row):
            page.keyboard.press("ArrowDown")
        edge, card = trace.edges.loc[row], page.get_by_role("complementary")
        assert f"Head {edge['layer']}.{edge['head']} in {trace.model}" in card.inner_text()
        for name in ("weight", "effect", "direct", "without"):
            text = card.locator(f"[data-fact={name}]").inner_text()
            shown = float(text.rstrip("%")) / (100 if "%" in text else 1)
            assert shown == pytest.approx(edge[name], abs=0.0051)
        own = trace.links[(trace.links[["source", "target"]] == row).any(axis=1)]
        assert panel.locator(".sc-link").count() == len(own)
        assert panel.locator(".sc-lit").count() == len({row, *own["source"], *own["target"]})
        assert card.locator("canvas").count() == 2
        page.keyboard.press("Escape")
        assert panel.locator(".sc-dim").count() == 0
    assert problems == []


def test_a_prompt_stays_text_and_a_menu_chooses_among_several(traces, chromium, tmp_path):
    (pair,), tokens = traces[0].task.pairs, [MARKUP] * len(traces[0].tokens)
    task = replace(traces[0].task, pairs=(replace(pair, row={"clean": MARKUP}),))
    texts = {"tokens": tokens, "corrupt_tokens": tokens, "model": MARKUP, "prediction": MARKUP}
    odd = replace(traces[0], task=task, edges=traces[0].edges.assign(says=MARKUP), **texts)
    page, problems = tiny.opened(chromium, sc.view([odd, traces]).save(tmp_path / "trace.html"))
    page.get_by_role("application").press("Home")
    assert page.locator("[data-fact=says]").text_content() == MARKUP
    assert MARKUP.replace("\n", "↵") in page.locator(".sc-prompt").text_content()
    assert page.locator("b", has_text="$x$").count() == 0
    page.get_by_label("Prompt", exact=True).select_option(index=1)
    assert page.get_by_role("region").count() == 2
    assert problems == []
