"""Head patching and the explained effect: fast against plain, and against planted answers."""

import numpy as np
import pytest
import torch

import sparse_circuits as sc
import tiny
from sparse_circuits.analyses.controls import with_threshold
from sparse_circuits.analyses.recorders import HeadRecorder, PlainHeadRecorder
from sparse_circuits.core import replay
from sparse_circuits.core.heads import order_heads
from sparse_circuits.models import kernels
from sparse_circuits.support import runtime

EXACT = {"atol": 2e-5, "rtol": 0}  # transformers takes some softmaxes and norms in float32


@pytest.mark.parametrize("gate", [None, "budget"])
@pytest.mark.parametrize("family", tiny.EVERY_FAMILY)
def test_fast_and_plain_paths_agree(family, gate):
    model = tiny.load(family, gate)
    task = tiny.task(model)
    for direction in ("noise", "denoise"):
        fast, plain = (
            sc.patch_heads(model, task, direction, plain=p).values for p in (False, True)
        )
        assert abs(fast).max() > 0.05
        np.testing.assert_allclose(fast, plain, **EXACT)
    fast, plain = (
        sc.explained_effect(model, task, ranking="random", plain=p, force=True)
        for p in (False, True)
    )
    np.testing.assert_allclose(
        fast.values * fast.gains.mean(), plain.values * plain.gains.mean(), **EXACT
    )


@pytest.mark.parametrize("seed", range(6))
def test_any_masks_give_the_plain_result(seed):
    rng = np.random.default_rng(seed)
    model = tiny.load(tiny.FAMILIES[seed % 5])
    model = with_threshold(model, 0.45) if seed % 2 else tiny.gated(model, "paper", seed)
    task = tiny.task(model, bos=seed < 3, metric=["logit-diff", "prob-diff"][seed % 2])
    masks = rng.random((20, tiny.LAYERS * tiny.HEADS)) < rng.random((20, 1)) ** 2
    sets, results = [np.flatnonzero(~mask) for mask in masks], []
    for kind in (HeadRecorder, PlainHeadRecorder):
        recorder = kind(model, task, ["corrupt", "mean", "zero"][seed % 3])
        with torch.no_grad():
            results.append(recorder.map_parts("", lambda heads: {"m": heads.metrics(sets)}))
    for fast, plain in zip(*results, strict=True):
        np.testing.assert_allclose(fast["m"], plain["m"], **EXACT)


def patched_by_hand(hf, clean, corrupt, heads):
    """The last logits with `heads` patched, by PyTorch hooks on the transformers model."""
    outs, saved = [layer.attn.c_proj for layer in hf.transformer.h], []
    hooks = [m.register_forward_pre_hook(lambda _, args: saved.append(args[0])) for m in outs]
    hf(torch.tensor([corrupt]))
    for hook in hooks:
        hook.remove()

    def patch(module, args):
        z, layer = args[0].clone(), outs.index(module)
        for head in (h for in_layer, h in heads if in_layer == layer):
            z[..., 8 * head : 8 * head + 8] = saved[layer][..., 8 * head : 8 * head + 8]
        return z

    hooks = [m.register_forward_pre_hook(patch) for m in outs]
    logits = hf(torch.tensor([clean])).logits[0, -1]
    for hook in hooks:
        hook.remove()
    return logits.detach()


def test_the_curve_follows_its_definition():
    model, hf = tiny.load(), tiny.hf_model("gpt2").double()
    task, every = tiny.task(model), list(np.ndindex(model.shape))
    kept = []
    for pair in task.pairs:

        def metric(heads, pair=pair):
            logits = patched_by_hand(hf, pair.clean, pair.corrupt, heads)
            return (logits[pair.answers[0]] - logits[pair.wrong_answers[0]]).item()

        ranked = sorted(every, key=lambda head: -abs(metric([head]) - metric([])))
        kept.append([metric(ranked[k:]) for k in range(len(every) + 1)])
    gains = np.array(kept) - np.array(kept)[:, :1]
    curve = sc.explained_effect(model, task, force=True)
    np.testing.assert_allclose(curve.values, gains / gains[:, -1].mean(), atol=1e-8)
    assert curve.x.tolist() == list(range(13))


@pytest.mark.parametrize("ranking", ["per-prompt", "shared", "signed", "iterative", "gradient"])
def test_a_planted_circuit_is_found(ranking):
    model, task = tiny.planted()
    fit_on, task = task[:1] if ranking == "shared" else None, task[1:]
    curve = sc.explained_effect(model, task, ranking=ranking, fit_on=fit_on, force=False)
    assert curve.needed(1.0) == curve.needed(0.9, lasting=True) == 2
    assert curve.mean[1] == pytest.approx(0.5, abs=0.02)
    assert sorted(curve.heads().to_numpy().tolist()) == [[0, 1, 1.0], [2, 3, 1.0]]
    assert curve.share == pytest.approx(1)
    assert (curve.scores.accuracy, curve.warnings) == (1, [])
    assert np.count_nonzero(sc.patch_heads(model, task).values) == 2 * len(task)


@pytest.mark.parametrize("gate", [None, "budget"])
def test_a_prompt_does_not_depend_on_its_batch(gate, monkeypatch):
    model = tiny.load("llama", gate)
    task = tiny.task(model)
    effects, curve, scores = (
        sc.patch_heads(model, task),
        sc.explained_effect(model, task, force=True),
        sc.score_task(model, task),
    )
    monkeypatch.setattr(runtime, "batch_size", lambda *_: 3)
    for index in range(len(task)):
        alone = sc.explained_effect(model, task[index], force=True)
        np.testing.assert_allclose(
            sc.patch_heads(model, task[index]).values[0], effects.values[index], atol=1e-10
        )
        np.testing.assert_allclose(
            alone.values[0] * alone.gains[0], curve.values[index] * curve.gains.mean(), atol=1e-10
        )
        assert alone.scores.clean[0] == pytest.approx(scores.clean[index])
        assert alone.scores.corrupt[0] == pytest.approx(scores.corrupt[index])


def test_patching_computes_no_row_twice():
    masks, first = np.eye(6, dtype=bool).reshape(6, 3, 2), np.array([[0, 3], [1, 1], [0, 0]])
    levels, _ = replay.plan(masks, np.arange(4)[:, None] >= first[:, None])
    assert [len(level.parent) for level in levels] == [4 + 4 + 1, 9 + 3 + 3, 7]
    # A head that differs at one position, as in a sparse model, costs one row in its own layer.
    levels, _ = replay.plan(masks, np.arange(4)[:, None] == first[:, None])
    assert [len(level.parent) for level in levels] == [4 + 1 + 1, 9 + 1 + 1, 7]


def test_ties_go_by_size_then_index():
    effects, sizes = np.array([9e-6, -1, 0, 0, 0.5]), np.array([1.0, 0, 2, 2, 0])
    assert order_heads(effects, sizes).tolist() == [1, 4, 2, 3, 0]
    assert order_heads(effects, sizes, signed=True).tolist() == [1, 2, 3, 0, 4]


def test_a_coarse_grid_is_refined_to_the_same_crossing():
    model = sc.load_model(
        tiny.hf_model("olmo", num_hidden_layers=8), tokenizer=tiny.tokenizer(), dtype="float64"
    )
    whole, coarse = (
        sc.explained_effect(model, tiny.task(model), grid=grid, force=True) for grid in (None, 5)
    )
    assert len(coarse.x) < len(whole.x)
    np.testing.assert_allclose(coarse.mean, whole.mean[coarse.x], atol=1e-9)
    assert coarse.needed() - 1 in coarse.x


def test_the_gradient_estimate_is_exact_for_small_changes():
    hf = tiny.hf_model("llama").double()
    task = tiny.task(tiny.load())[1]
    a, b = (
        ids[task.pairs[0].first_difference] for ids in (task.pairs[0].clean, task.pairs[0].corrupt)
    )
    table = hf.get_input_embeddings().weight.data
    table[b] = table[a] + 1e-3 * table[b]
    model = sc.load_model(hf, tokenizer=tiny.tokenizer(), dtype="float64")
    exact, estimate = (sc.patch_heads(model, task, method=m) for m in ("exact", "gradient"))
    assert "Estimated" in repr(estimate)
    np.testing.assert_allclose(estimate.values, exact.values, atol=0.02 * abs(exact.values).max())


def test_other_architectures_take_the_plain_path(capsys):
    model = sc.load_model(tiny.hf_model("olmo2"), tokenizer=tiny.tokenizer())
    assert "more slowly" in capsys.readouterr().err
    curve = sc.explained_effect(model, tiny.task(model), force=True)
    np.testing.assert_allclose(
        curve.scores.clean, sc.score_task(model, tiny.task(model)).clean, atol=1e-4
    )
    patched = sc.patch_heads(model, tiny.task(model), ablation="zero").values
    assert np.count_nonzero(patched) == patched.size
    np.testing.assert_allclose(
        curve.gains[:2], (curve.scores.clean - curve.scores.corrupt)[:2], atol=1e-4
    )
    with pytest.raises(sc.InputError, match="olmo2"):
        sc.attribute_edges(model, tiny.task(model))


def test_heads_that_carry_nothing_are_refused():
    model = with_threshold(tiny.load(), 2.0)
    task = tiny.task(model, metric=lambda logits, row: logits[5])[:2]
    with pytest.raises(sc.InputError, match=r"carry none of.*force=True"):
        sc.explained_effect(model, task, force=False)
    curve = sc.explained_effect(model, task, force=True)
    with pytest.raises(sc.InputError, match="no effect to explain"):
        curve.needed()


def test_different_tokenizers_are_refused():
    other = tiny.tokenizer().train_new_from_iterator(["other words"], 300)
    model, stranger = tiny.load(), sc.load_model(tiny.hf_model("gpt2"), tokenizer=other)
    with pytest.raises(sc.InputError, match="different tokenizers"):
        sc.compare(model, stranger, tiny.task(model))
    with pytest.raises(sc.InputError, match="another tokenizer"):
        sc.score_task(stranger, tiny.task(model))


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize("gate", [None, "budget"])
@pytest.mark.parametrize("family", tiny.EVERY_FAMILY)
def test_packed_weights_give_the_same_effects(monkeypatch, family, gate):
    model = tiny.load(family, gate, dtype="float32")
    effects = []
    for pays in (False, True):
        monkeypatch.setattr(kernels, "onednn_pays", lambda *_, pays=pays: pays)
        assert (kernels.on_best_kernel(model.network) is not model.network) == pays
        effects.append(sc.patch_heads(model, tiny.task(model)).values)
    np.testing.assert_allclose(*effects, atol=1e-4)
    monkeypatch.setattr(kernels, "free_bytes", lambda device: 0)
    assert not kernels.on_best_kernel(model.network).blocks[0].maps["out"].packs
