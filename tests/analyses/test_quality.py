"""The KL divergence and the agreement with a dense model, and where they are shown."""

import json
import shutil

import pandas as pd
import pytest
import torch

import measure_model
import sparse_circuits as sc
import tables
import tiny
from sparse_circuits.analyses.controls import with_noise, with_threshold
from sparse_circuits.models.adapter import read_card
from sparse_circuits.models.identity import weights_hash

TEXTS = [row[0] for row in tiny.ROWS]


def test_kl_and_agreement_equal_a_plain_computation(tmp_path):
    model = with_threshold(tiny.load(), 0.05)
    # Both share one cache, which must tell them apart.
    for dense in (tiny.load(), with_noise(tiny.load(), 0.2, seed=0)):
        rows = [torch.tensor([dense.encode(text)]) for text in TEXTS]
        p = torch.cat([dense._hf(ids).logits[0, :-1] for ids in rows]).softmax(-1)
        q = torch.cat([model.logits(ids)[0, :-1] for ids in rows]).softmax(-1)
        found = sc.measure(model, TEXTS, dense=dense, cache=tmp_path)
        assert found.kl == pytest.approx((p * (p / q).log()).sum(-1).mean().item())
        assert found.agreement == (p.argmax(-1) == q.argmax(-1)).sum().item() / len(p)
        assert 0 < found.agreement < 1
        assert found.dense_loss == pytest.approx(sc.measure(dense, TEXTS).loss)
    alone = sc.measure(model, TEXTS, cache=tmp_path)
    assert (alone.loss, alone.kl, alone.agreement) == (found.loss, None, None)
    assert list(alone.summary()) == ["loss", "density", "edges_per_token"]


def test_padding_rows_of_the_vocabulary_are_left_out_where_they_differ():
    hf = tiny.hf_model("gpt2")
    hf.resize_token_embeddings(len(tiny.tokenizer()))
    unpadded = sc.load_model(hf, tokenizer=tiny.tokenizer(), dtype="float64", device="cpu")
    found = sc.measure(unpadded, TEXTS, dense=tiny.load())
    assert (found.kl, found.agreement) == pytest.approx((0, 1))


def test_a_dense_model_with_other_tokens_is_refused():
    tokenizer = type(tiny.tokenizer()).from_pretrained(tiny.ROOT / "tests/released/v1/adapter/base")
    tokenizer.add_tokens(["<new>"])
    other = sc.load_model(tiny.hf_model("gpt2"), tokenizer=tokenizer)
    with pytest.raises(sc.InputError, match="different tokenizers"):
        sc.measure(tiny.load(), TEXTS, dense=other)


def test_a_new_card_has_both(folders):
    dense, sparse = map(sc.load_model, folders)
    found, stated = sc.measure(sparse, dense=dense), sparse.card["quality"]
    assert (stated["kl"], stated["agreement"]) == pytest.approx((found.kl, found.agreement))


def test_the_tool_completes_a_released_card_and_the_table_shows_it(tmp_path, monkeypatch):
    folder = tmp_path / "data" / "adapters" / "new"
    shutil.copytree(tiny.ROOT / "tests" / "released" / "v1" / "adapter", folder)
    (text := tmp_path / "text.jsonl").write_text(json.dumps(TEXTS))
    monkeypatch.setattr("sparse_circuits.support.texts.EVALUATION", text)
    measure_model.main([str(folder), str(text), "--no-skills", "--cache", str(tmp_path / "cache")])
    assert not (folder / "skills.csv").exists()

    dense, card = sc.load_model(folder / "base"), read_card(folder)
    found = sc.measure(sc.load_model(folder), dense=dense)
    assert card["base"]["weights_hash"] == weights_hash(dense.stored)
    for stated in (card["quality"], pd.read_csv(folder / "held_out.csv").iloc[0]):
        numbers = [stated["kl"], stated["agreement"]]
        assert numbers == pytest.approx([found.kl, found.agreement], rel=1e-4)

    shutil.copy(tiny.ROOT / "data" / "adapters" / "sparse-gpt2" / "skills.csv", folder)
    monkeypatch.setattr(tables, "ROOT", tmp_path)
    column = dict(tables.models())
    assert column["KL, evaluation text"] == f"{found.kl:.2f}"
    assert column["agreement, held-out text"] == f"{found.agreement:.0%}"
