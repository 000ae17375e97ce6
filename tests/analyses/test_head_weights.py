"""Head statistics against the direct vocabulary-by-vocabulary product, in float64."""

import numpy as np
import pytest
import torch

import sparse_circuits as sc
import tiny
from sparse_circuits.core import argmax, maps


def direct(model, layer, head, first_mlp=True):
    """e, e W_VO and U, from the transformers modules themselves."""
    hf, vocab, d = model._hf, len(model.tokenizer), tiny.WIDTH // tiny.HEADS
    kind, e = hf.config.model_type, hf.get_input_embeddings().weight[:vocab]
    layers = hf.transformer.h if kind == "gpt2" else hf.base_model.layers
    if layer and first_mlp:
        e = layers[0].mlp(
            (layers[0].ln_2 if kind == "gpt2" else layers[0].post_attention_layernorm)(e)
        )
    if kind == "gpt2":
        attention = layers[layer].attn
        w_v, w_o = (
            attention.c_attn.weight[:, 2 * tiny.WIDTH + head * d :][:, :d],
            attention.c_proj.weight,
        )
    elif kind == "gpt_neox":
        attention = layers[layer].attention
        w_v, w_o = (
            attention.query_key_value.weight[(3 * head + 2) * d :][:d].T,
            attention.dense.weight.T,
        )
    else:
        attention = layers[layer].self_attn
        start = head // attention.num_key_value_groups * d
        w_v, w_o = attention.v_proj.weight[start : start + d].T, attention.o_proj.weight.T
    mapped = e @ (w_v @ w_o[head * d : head * d + d])
    return e.numpy(), mapped.numpy(), hf.get_output_embeddings().weight[:vocab].numpy()


@pytest.mark.parametrize("gate", [None, "budget"])
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_statistics_equal_the_direct_product(family, gate):
    model, heads = tiny.load(family, gate), [(0, 1), (1, 3), (2, 2)]
    for first_mlp in (True, False):
        frame = sc.head_statistics(model, heads, first_mlp=first_mlp)
        assert list(frame) == ["layer", "head", "input_skewness", "output_space"]
        for layer, head, skewness, space in frame.itertuples(index=False):
            e, mapped, u = direct(model, layer, head, first_mlp)
            saliency = np.linalg.norm(mapped, axis=1) / np.linalg.norm(e, axis=1)
            tops = (mapped @ (u / np.linalg.norm(u, axis=1, keepdims=True)).T).argmax(1)
            assert skewness == pytest.approx(
                (((saliency - saliency.mean()) / saliency.std()) ** 3).mean()
            )
            assert space == len(set(tops)) / len(e)


def test_float32_gives_the_same_statistics():
    single, double = (sc.head_statistics(tiny.load(dtype=d)) for d in ("float32", "float64"))
    np.testing.assert_allclose(single, double, atol=1e-4)


@pytest.mark.parametrize("screen", [False, True])
@pytest.mark.parametrize("seed", range(12))
def test_tiles_of_any_size_find_the_argmax(seed, screen):
    """Whole numbers multiply exactly in float32. Many scores tie, or differ by less than a
    bfloat16 can show."""
    rng, large = np.random.default_rng(seed), 500 * (seed % 3)
    shapes = [(rng.integers(1, 200), 5) for _ in "st"]
    sources, targets = (
        torch.tensor(rng.integers(-3, 4, s) + large * rng.integers(-1, 2, s)).float()
        for s in shapes
    )
    tile = tuple(rng.integers(1, 70, 2).tolist())
    assert torch.equal(
        argmax.top_targets(sources, targets, tile, screen), (sources @ targets.T).argmax(1)
    )


def test_a_stopped_run_resumes_at_the_next_head(tmp_path, monkeypatch):
    model, calls, real = tiny.load(), [], maps.top_targets

    def stop_at_the_fifth(*arguments, **options):
        calls.append(1)
        if len(calls) == 5:
            raise KeyboardInterrupt
        return real(*arguments, **options)

    monkeypatch.setattr(maps, "top_targets", stop_at_the_fifth)
    with pytest.raises(KeyboardInterrupt):
        sc.head_statistics(model, cache=tmp_path)
    resumed = sc.head_statistics(model, cache=tmp_path)
    assert len(calls) == 13
    assert resumed.equals(sc.head_statistics(model))


def test_salient_tokens_and_relations_equal_the_direct_product():
    model = tiny.load("llama")
    e, mapped, u = direct(model, 1, 2)
    table, salient = mapped @ u.T, sc.salient_tokens(model, (1, 2), tokens=3, targets=2)
    tokens = np.argsort(-np.linalg.norm(mapped, axis=1) / np.linalg.norm(e, axis=1))[:3]
    assert salient["token"].tolist() == model.pieces(tokens)
    assert salient["targets"].tolist() == [model.pieces(np.argsort(-table[t])[:2]) for t in tokens]

    names = ["Mary", "John", "Alice", "Paul", "Kate", "David", "Sarah", "Emma"]
    ids = [model.encode(" " + name)[1] for name in names]
    ranks = np.array([(table[a] > table[a, b]).sum() for a, b in zip(ids, ids[::-1], strict=True)])
    for k in (ranks[0], ranks[0] + 1):
        row = sc.relation_scores(
            model, list(zip(names, names[::-1], strict=True)), [(1, 2)], k=k
        ).iloc[0]
        assert (row["score"], row["suppression"]) == (
            (ranks < k).mean(),
            (ranks >= len(e) - k).mean(),
        )


def test_a_relation_file_is_read_and_long_words_are_counted(tmp_path):
    (tmp_path / "pairs.csv").write_text("Source;Target\nMary;John\nZzyzx;John\n")
    with pytest.warns(UserWarning, match="Left out 1 of 2"):
        assert sc.relation_scores(tiny.load(), tmp_path / "pairs.csv").attrs["pairs"] == 1


@pytest.mark.parametrize("heads", [[], [(3, 0)], [(0, -1)], (0, 3), ["0.3"]])
def test_unknown_heads_are_refused(heads):
    with pytest.raises(sc.InputError, match="not a head"):
        sc.head_statistics(tiny.load(), heads)
