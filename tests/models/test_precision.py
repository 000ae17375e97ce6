"""Products in bfloat16, and weights in bfloat16, against float32 arithmetic."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import sparse_circuits as sc
import tiny
from sparse_circuits.models import kernels
from sparse_circuits.notebook.prose import measured_price, price
from sparse_circuits.notebook.publish import provenance


def error(found, truth):
    found, truth = (np.nan_to_num(np.asarray(x, float)) for x in (found, truth))
    return np.linalg.norm(found - truth) / np.linalg.norm(truth)


def fast(model):
    return replace(model, precision="fast")


@pytest.mark.parametrize("family", tiny.EVERY_FAMILY)
def test_fast_patching_is_near_exact_patching(family):
    model = tiny.load(family)
    task = tiny.task(model)
    for options in ({}, {"direction": "denoise"}, {"ablation": "mean"}):
        exact, rounded = (sc.patch_heads(m, task, **options).values for m in (model, fast(model)))
        assert 0 < error(rounded, exact) < 0.02
        assert (rounded[exact == 0] == 0).all()
    exact, rounded = (
        sc.explained_effect(m, task, ranking="random", force=True) for m in (model, fast(model))
    )
    assert error(rounded.values * rounded.gains.mean(), exact.values * exact.gains.mean()) < 0.03


def test_a_sparse_model_is_never_rounded():
    model = tiny.load(gate="budget")
    task = tiny.task(model)
    assert (sc.patch_heads(fast(model), task).values == sc.patch_heads(model, task).values).all()


def test_fast_patching_of_gpt2(gpt2):
    task = sc.load_task("ioi", gpt2, 1)
    assert 0 < error(*(sc.patch_heads(m, task).values for m in (fast(gpt2), gpt2))) < 0.02


def test_the_two_precisions_share_no_cached_effects(tmp_path):
    model = tiny.load()
    task = tiny.task(model)
    sc.patch_heads(fast(model), task, cache=tmp_path)
    exact = sc.patch_heads(model, task).values
    assert (sc.patch_heads(model, task, cache=tmp_path).values == exact).all()


def test_it_is_fast_only_where_it_pays(folders, monkeypatch):
    def chosen(**options):
        return provenance(sc.load_model(folders[0], **{"precision": "auto"} | options))["precision"]

    monkeypatch.setattr(kernels, "has_fast_bf16", lambda device: True)
    assert (chosen(), chosen(precision="fast")) == ("exact", "exact")  # it is tiny
    monkeypatch.setattr(kernels, "NARROWEST", 1)
    assert (chosen(), chosen(precision="fast")) == ("fast", "fast")
    assert (chosen(precision="exact"), chosen(dtype="float64")) == ("exact", "exact")
    assert sc.load_model(folders[0]).precision == "exact"
    assert sc.load_model(folders[1], precision="fast").precision == "exact"  # it is sparse
    with pytest.raises(sc.InputError, match="float32 or bfloat16"):
        chosen(dtype="float64", precision="fast")
    monkeypatch.setattr(kernels, "has_fast_bf16", lambda device: False)
    assert (chosen(), chosen(precision="fast")) == ("exact", "exact")


@pytest.mark.parametrize("family", tiny.EVERY_FAMILY)
def test_bfloat16_weights_give_the_results_of_float32_arithmetic(family):
    narrow = tiny.load(family, dtype="bfloat16")
    assert {weights.dtype for weights in narrow._hf.parameters()} == {torch.bfloat16}
    hf = tiny.hf_model(family)
    for weights in hf.parameters():
        weights.data = weights.data.bfloat16().float()
    wide, text = sc.load_model(hf, tokenizer=tiny.tokenizer()), tiny.ROWS[0][0]
    task = tiny.task(wide)
    analyses = [
        lambda model: model.logits(model.encode(text)),
        lambda model: sc.patch_heads(model, task).values,
        lambda model: sc.patch_heads(model, task, method="gradient").values,
        lambda model: sc.patch_paths(model, task).values,
        lambda model: sc.mediation(model, [text]).heads.mean,
    ]
    if "gemma" not in family:
        analyses += [
            lambda model: sc.attribute_edges(model, task).scores,
            lambda model: sc.head_statistics(model)[["input_skewness", "output_space"]],
        ]
    for analyse in analyses:
        assert error(analyse(narrow), analyse(wide)) < 1e-3
    assert (
        error(sc.patch_heads(fast(narrow), task).values, sc.patch_heads(wide, task).values) < 0.02
    )
    assert narrow.generate(text) == wide.generate(text)


def test_no_float32_copy_of_a_bfloat16_matrix_is_kept_for_the_backward_pass():
    network, kept = tiny.load("llama", dtype="bfloat16").network, []
    resid = network.embed(torch.arange(3)[None], None).requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.shape) or x, lambda x: x):
        network.blocks[0].mlp(resid)
    assert kept
    assert all(len(shape) != 2 for shape in kept)


def test_a_shipped_models_price_comes_from_its_card(gpt2, sparse_gpt2, monkeypatch):
    monkeypatch.setattr("sparse_circuits.notebook.prose.measure", None)
    assert price(gpt2, sparse_gpt2, None)["loss"] == sparse_gpt2.card["quality"]["loss"]


def test_any_other_price_is_measured(folders):
    dense, sparse = map(sc.load_model, folders)
    sparse.card["quality"]["loss"] = 0
    assert price(dense, sparse, None)["loss"] == measured_price(dense, sparse, None)["loss"] > 0


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("family", ["gpt2", "qwen3"])
def test_any_weight_that_is_edited_in_place_is_followed(family, dtype):
    hf, ids = tiny.hf_model(family), torch.arange(9)[None]
    for weights in hf.parameters():
        weights.data = weights.data.to(getattr(torch, dtype))
    model = sc.load_model(hf, tokenizer=tiny.tokenizer(), dtype=dtype)
    before = model.logits(ids)
    for weights in hf.parameters():
        weights.data.mul_(1.5)
    fresh = sc.load_model(hf, tokenizer=tiny.tokenizer(), dtype=dtype)
    assert torch.equal(model.logits(ids), fresh.logits(ids))
    assert not torch.equal(model.logits(ids), before)
