"""Training reads all of the user's passages, and its card counts what it read."""

import pytest

import sparse_circuits as sc
import tiny
from sparse_circuits.train.data import Batches
from sparse_circuits.train.recipe import make_recipe

TEXTS = [row[0] for row in tiny.ROWS]
MIXED = {"batch": 4, "rank": 2, "context": 48, "short_context": 16, "long_share": 0.25}


def rows_read(model, recipe, text, folder):
    """Every row of every step, without its padding."""
    batches = Batches(model, recipe, text, folder, 0)
    each = [batches[step] for step in range(recipe.steps)]
    return [b.ids[row][b.weights[row] > 0].tolist() for b in each for row in range(recipe.batch)]


def test_passages_longer_than_a_row_are_read_whole_and_kept_apart(tmp_path):
    model = tiny.load(dtype="float32")
    words = [word for word in model.pieces(range(model.vocab)) if word[1:].isalpha()]
    words = [word for word in words if word[0] == " " and len(model.encode(word)) == 2]
    texts = ["".join(words[start : start + 45]) for start in range(0, 180, 45)]
    owner = {token: text for text in texts for token in model.encode(text, bos=False)}
    assert len(owner) == 180
    recipe = make_recipe(MIXED | {"own_rows": True, "steps": 2, "passes": 1})
    rows = rows_read(model, recipe, texts, tmp_path)
    assert sorted(token for row in rows for token in row[1:]) == sorted(owner)
    assert all(row[0] == model.bos and len({owner[t] for t in row[1:]}) == 1 for row in rows)


@pytest.mark.parametrize("extra", [{}, {"rehearse": "ioi", "short_context": 40}])
def test_a_card_counts_no_padding_even_after_a_resume(tmp_path, monkeypatch, extra):
    model, text = tiny.load(dtype="float32"), [TEXTS[2], TEXTS[1], " to"]
    settings = MIXED | {"own_rows": True, "steps": 7, "pool": 2} | extra
    rows = rows_read(model, make_recipe(settings), text, tmp_path)
    with monkeypatch.context() as patch:
        tiny.stop_after(patch, 5)
        with pytest.raises(KeyboardInterrupt):
            sc.sparsify(model, tmp_path / "run", text=text, checkpoint_every=1, **settings)
    sparse = sc.sparsify(model, tmp_path / "run", text=text, validation=TEXTS)
    assert sparse.card["tokens_seen"] == sum(map(len, rows))
    sentences = [part for row in rows for part in model.tokenizer.decode(row).split(tiny.END)]
    assert sparse.context == max(len(model.encode(sentence)) for sentence in sentences)


@pytest.mark.parametrize("text", [None, TEXTS * 9])
def test_a_long_share_of_zero_gives_no_long_row(tmp_path, text):
    settings = MIXED | {"long_share": 0, "steps": 2}
    assert make_recipe(settings).lengths == [16] * 4
    model = tiny.load(dtype="float32")
    sparse = sc.sparsify(model, tmp_path, text=text, validation=TEXTS, **settings)
    assert (sparse.context, sparse.card["tokens_seen"]) == (16, 2 * 4 * 16)


def test_any_long_share_above_zero_gives_a_long_row():
    assert make_recipe(MIXED | {"long_share": 0.01}).lengths == [48, 16, 16, 16]


def test_truncating_needs_own_rows():
    with pytest.raises(sc.InputError, match="goes with own_rows"):
        make_recipe({"truncate": True})
