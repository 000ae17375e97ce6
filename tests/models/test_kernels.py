"""The faster products, against torch's own."""

import numpy as np
import pytest
import torch

import sparse_circuits as sc
import tiny
from sparse_circuits.analyses import traces
from sparse_circuits.core import search
from sparse_circuits.models import kernels

TEXTS = [row[0] for row in tiny.ROWS]


def use_onednn(monkeypatch, pays):
    if not torch.backends.mkldnn.is_available():
        pytest.skip("needs oneDNN")
    monkeypatch.setattr(kernels, "onednn_pays", lambda _, dtype: pays and dtype == torch.float32)


@pytest.mark.parametrize("family", tiny.EVERY_FAMILY)
def test_a_run_and_its_two_derivatives_do_not_depend_on_the_kernel(monkeypatch, family):
    model, found = tiny.load(family, dtype="float32"), []
    for pays in (False, True):
        use_onednn(monkeypatch, pays)
        vector = torch.ones(tiny.WIDTH).cumsum(0).cos().requires_grad_()
        logits = sc.run(model, TEXTS[0], [sc.steer("resid", 1, vector=vector)]).logits
        (first,) = torch.autograd.grad(logits[-1].logsumexp(0), vector, create_graph=True)
        (second,) = torch.autograd.grad(first.square().sum(), vector)
        found.append((logits, first, second, model.generate(TEXTS[0], 5)))
    (*plain, text), (*quick, quick_text) = found
    torch.testing.assert_close(quick, plain, atol=1e-4, rtol=1e-3)
    assert quick_text == text


@pytest.mark.parametrize("gate", [None, "budget"])
@pytest.mark.parametrize("family", ["gpt2", "gpt_neox", "qwen3", "gemma2"])
def test_a_trace_that_was_sought_in_bfloat16_has_exact_numbers(monkeypatch, family, gate):
    model = tiny.load(family, gate, dtype="bfloat16")
    options = {"vary": "key", "texts": TEXTS, "threshold": 0.7}
    monkeypatch.setattr(traces, "bfloat16_pays", lambda network: True)
    monkeypatch.setattr("sparse_circuits.core.goal.HARMLESS_MISFIT", np.inf)
    monkeypatch.setattr("sparse_circuits.analyses.tracer.LEAST_DIVERGENCE", 1e-4)
    found = sc.trace(model, TEXTS[2], **options)
    measured = sc.trace(model, TEXTS[2], edges=found, **options)
    assert found.explained == pytest.approx(measured.explained, abs=1e-4)
    assert found.explained > 0.7 - 1e-4
    assert found.divergence <= 0.15


@pytest.mark.parametrize("harms", [False, True])
def test_rounding_that_harms_is_not_used_for_the_search(monkeypatch, harms):
    planted, task = tiny.planted()
    model = sc.load_model(planted._hf, tokenizer=planted.tokenizer, dtype="bfloat16")
    monkeypatch.setattr(traces, "bfloat16_pays", lambda network: True)
    if harms:
        other = tiny.load(dtype="float32").network
        monkeypatch.setattr(traces, "in_bfloat16", lambda network: other)
    used, run = [], search.Search.run

    def noting(self):
        used.append(self.edges.network.blocks[0].maps["out"].weight)
        return run(self)

    monkeypatch.setattr(search.Search, "run", noting)
    assert sorted(sc.trace(model, task[0]).heads) == [(0, 1), (2, 3)]
    assert [weights.dtype for weights in used] == [torch.float32 if harms else torch.bfloat16]


def test_a_rough_trace_is_small_and_its_numbers_are_exact():
    model, options = tiny.load(), {"texts": TEXTS}
    rough = sc.trace(model, TEXTS[0], rough=True, **options)
    measured = sc.trace(model, TEXTS[0], edges=rough, **options)
    assert 0 < len(rough) <= 24
    assert rough.mlps.empty
    assert (rough.explained, rough.divergence) == pytest.approx(
        (measured.explained, measured.divergence)
    )
