"""The three examples of docs/architecture.md, each added as that page says."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch

import sparse_circuits as sc
import tiny
from sparse_circuits.core import attribution, gates, metrics

PAGE = (tiny.ROOT / "docs" / "architecture.md").read_text()
GATE, METHOD, METRIC = re.findall(r"```python\n(.*?)```", PAGE, re.S)


@pytest.fixture
def add(monkeypatch):
    def run_in(module, table, name, example):
        monkeypatch.setitem(table, name, None)  # so that it is taken out after the test
        exec(example, dict(vars(module)))

    return run_in


def test_a_new_gate_is_trained_saved_and_exported(add, folders, tmp_path, monkeypatch):
    add(gates, gates.GATES, "near", GATE)
    (tmp_path / "gates.py").write_text(Path(gates.__file__).read_text() + GATE)
    monkeypatch.setattr(gates, "__file__", str(tmp_path / "gates.py"))  # an export copies this

    trained = sc.sparsify(folders[0], tmp_path / "run", gate="near", steps=2, batch=2, device="cpu")
    assert all(block.gate.slope.any() for block in trained.network.blocks)
    ids = torch.arange(1, 9)[None]
    for folder in (tmp_path / "run", trained.save_pretrained(tmp_path / "export")):
        loaded = sc.load_model(folder, device="cpu")
        assert type(loaded.network.blocks[0].gate).__name__ == "NearGate"
        torch.testing.assert_close(loaded.logits(ids), trained.logits(ids))


def test_a_new_method_ranks_circuit_edges(add):
    add(attribution, attribution.METHODS, "halfway", METHOD)
    model, task = tiny.load(), tiny.task(tiny.load())
    halfway = sc.attribute_edges(model, task, "halfway")

    # EAP-IG takes the fraction 0 with one step, and the mean of 0 and a half with two.
    one, two = (sc.attribute_edges(model, task, "eap-ig", steps=n).scores for n in (1, 2))
    np.testing.assert_allclose(halfway.scores, 2 * two - one, atol=1e-9)
    assert sc.faithfulness_curve(model, task, halfway, force=True).mean[-1] == pytest.approx(1)


def test_a_new_metric_scores_and_patches(add):
    add(metrics, metrics.METRICS, "worst-case", METRIC)
    model = tiny.load()
    row = {name: tiny.RECORDS[0][name] for name in ("clean", "corrupt")}
    row |= {"answers": [" Mary", " John"], "wrong_answers": [" is", " are"]}
    task = sc.load_task([row], model, metric="worst-case")

    (pair,), logits = task.pairs, sc.run(model, row["clean"]).logits[-1]
    by_hand = logits[list(pair.answers)].min() - logits[list(pair.wrong_answers)].max()
    assert sc.score_task(model, task).clean.item() == pytest.approx(float(by_hand))
    assert sc.patch_heads(model, task).values.any()
