"""Profiles of heads, against a count by hand."""

import numpy as np
import pytest

import sparse_circuits as sc
import tiny

TEXTS = [
    " Mary and John and Mary and John went to the store",
    " the key near the key near the gate",
]


@pytest.mark.parametrize(("family", "gate"), [("gpt2", "budget"), ("llama", None), ("olmo2", None)])
def test_a_profile_counts_the_reads_of_each_head(family, gate):
    model = tiny.load(family, gate)
    profiles, rows = sc.profile_heads(model, TEXTS), [model.encode(text) for text in TEXTS]
    patterns = [model.patterns(ids)[0].numpy() for ids in rows]
    assert len(profiles) == tiny.LAYERS * tiny.HEADS
    for row in profiles.itertuples():
        reads = [
            (ids, q, k, own[row.layer, row.head, q, k])
            for ids, own in zip(rows, patterns, strict=True)
            for q in range(len(ids))
            for k in range(1, q + 1)
            if own[row.layer, row.head, q, k] > (0 if gate else 0.2)
        ]
        assert row.rate == pytest.approx(len(reads) / sum(len(ids) - 1 for ids in rows))
        assert row.distance == np.median([q - k for _, q, k, _ in reads])
        shares = {
            "itself": np.mean([k == q for _, q, k, _ in reads]),
            "previous": np.mean([k == q - 1 for _, q, k, _ in reads]),
            "duplicate": np.mean([k < q and ids[k] == ids[q] for ids, q, k, _ in reads]),
            "induction": np.mean([ids[k - 1] == ids[q] for ids, q, k, _ in reads]),
        }
        assert [getattr(row, rule) for rule in shares] == pytest.approx(list(shares.values()))
        best = max(shares, key=shares.get)
        assert row.name == (best if shares[best] > 0.5 else "")
        example = profiles.examples((row.layer, row.head)).iloc[0]
        assert example["weight"] == pytest.approx(max(weight for *_, weight in reads))
        assert f"[{example['read']}]" in example["text"]


def test_a_head_that_reads_nothing_has_a_row_and_no_examples():
    profiles = sc.profile_heads(sc.control(tiny.load(), "random", 0.004), [" to"])
    idle = profiles[profiles["rate"] == 0].iloc[0]
    assert (idle["name"], idle["tokens"]) == ("", [])
    assert profiles.examples((idle["layer"], idle["head"])).empty
    with pytest.raises(sc.InputError, match="not a head"):
        profiles.examples((9, 9))


def test_gpt2s_published_heads_get_their_names(gpt2):
    texts = [" one red fox saw two blue hens near" * 3, " Ann met Bob by a cold grey lake," * 3]
    names = sc.profile_heads(gpt2, texts).set_index(["layer", "head"])["name"]
    assert [names[4, 11], names[3, 0], names[5, 5]] == ["previous", "duplicate", "induction"]
