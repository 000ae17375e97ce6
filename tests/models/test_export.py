"""Sparse models as transformers models, and weights that were trained with the paper's gate."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
import transformers as tf

import sparse_circuits as sc
import tiny
from sparse_circuits.models.tokenization_sparse import SparseTokenizer

TEXTS = [row[0] for row in tiny.ROWS]
KINDS = [(family, "budget") for family in tiny.EVERY_FAMILY] + [("olmo", "paper")]


def close(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0, check_dtype=False)


@pytest.fixture(scope="module")
def exported(folders, tmp_path_factory):
    return sc.load_model(folders[1]).save_pretrained(tmp_path_factory.mktemp("exported"))


@pytest.mark.parametrize(("family", "gate"), KINDS)
def test_an_export_pads_caches_and_comes_back(tmp_path, family, gate):
    model = tiny.load(family, gate)
    hf, rows = model.to_transformers(), [model.encode(text) for text in TEXTS]
    expected = [model.logits(row)[0] for row in rows]
    folder = model.save_pretrained(tmp_path)
    tokenizer = SparseTokenizer.from_pretrained(folder)
    assert tokenizer(TEXTS)["input_ids"] == rows

    for side in ("right", "left"):
        batch = tokenizer(TEXTS, padding=True, padding_side=side, return_tensors="pt")
        logits = hf(**batch).logits
        for found, mask, wanted in zip(logits, batch["attention_mask"], expected, strict=True):
            close(found[mask.bool()], wanted)
    ids, mask = batch["input_ids"], batch["attention_mask"]
    cache = hf(ids[:, :-3], attention_mask=mask[:, :-3], use_cache=True).past_key_values
    late = hf(ids[:, -3:], attention_mask=mask, past_key_values=cache).logits
    close(late, torch.stack([wanted[-3:] for wanted in expected]))
    cache = hf(torch.tensor([rows[0][:-3]]), use_cache=True).past_key_values
    unmasked = hf(torch.tensor([rows[0][-3:]]), past_key_values=cache).logits
    close(unmasked[0], expected[0][-3:])  # only the cache tells these tokens' positions
    patterns = hf(torch.tensor(rows[:1]), output_attentions=True).attentions
    close(torch.stack(patterns, 1), model.patterns(rows[0]))

    back = sc.load_model(folder, dtype="float64")
    again = sc.load_model(hf, tokenizer=tokenizer, dtype="float64")
    for each in (back, again):
        assert each.name == model.name
        close(each.logits(rows[0])[0], expected[0])
    close(hf(torch.tensor(rows[:1])).logits[0], expected[0])  # it is left as it was


@pytest.mark.parametrize("family", ["gpt2", "gpt_neox", "gemma2"])
def test_generation_is_the_same_with_any_cache(family):
    model = tiny.load(family, "budget")
    hf, rows = model.to_transformers(), [model.encode(text) for text in TEXTS]
    longest = max(map(len, rows))
    ids = torch.tensor([[0] * (longest - len(row)) + row for row in rows])
    mask = torch.tensor([[0] * (longest - len(row)) + [1] * len(row) for row in rows])
    for _ in range(5):
        rows = [[*row, int(model.logits(row)[0, -1].argmax())] for row in rows]

    def generated(**options):
        options |= {"max_new_tokens": 5, "eos_token_id": None, "pad_token_id": 0}
        return hf.generate(ids, attention_mask=mask, **options)[:, -5:].tolist()

    for options in ({}, {"use_cache": False}, {"cache_implementation": "static"}):
        assert generated(**options) == [row[-5:] for row in rows]
    assert generated(num_beams=3) == generated(num_beams=3, use_cache=False)


CLIENT = """
import json, sys, torch, transformers as tf
sys.modules["sparse_circuits"] = None
folder, text = sys.argv[1:]
try:
    tf.AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=False)
    sys.exit("It loaded without its code.")
except ValueError:
    pass
ids = tf.AutoTokenizer.from_pretrained(folder, trust_remote_code=True)(text, return_tensors="pt")
found = []
for options in ({}, {"attn_implementation": "eager"}, {"attn_implementation": "sdpa"}):
    model = tf.AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True, **options)
    model.set_attn_implementation("eager")
    found.append(model(**ids).logits[0, -1].tolist())
model.save_pretrained("again")
print(json.dumps(found))
"""


def test_it_loads_without_this_package_and_only_with_its_gates(folders, exported, tmp_path):
    model = sc.load_model(folders[1])
    command = ["env", f"HF_MODULES_CACHE={tmp_path}", sys.executable, "-c", CLIENT]
    printed = subprocess.check_output([*command, exported, TEXTS[0]], cwd=tmp_path)
    expected = model.logits(ids := model.encode(TEXTS[0]))[0, -1]
    close(torch.tensor(json.loads(printed)), expected.expand(3, -1))
    saved_again = sc.load_model(tmp_path / "again", tokenizer=model.tokenizer)
    close(saved_again.logits(ids)[0, -1], expected)


def test_reading_back_keeps_the_card_and_runs_none_of_the_folders_code(folders, exported, tmp_path):
    folder = shutil.copytree(exported, tmp_path / "copy")
    for code in folder.glob("*.py"):
        code.write_text("raise SystemExit")
    model, back = sc.load_model(folders[1]), sc.load_model(folder, trust_remote_code=True)
    assert (back.context, back.card["stages"]) == (model.context, model.card["stages"])
    card = (folder / "README.md").read_text()
    assert f"{model.card['quality']['density']:.2%} of its attention edges" in card
    assert folders[0] not in card + (folder / "config.json").read_text()
    assert sc.load_model(back.save_pretrained(tmp_path / "second")).digest == back.digest


def test_an_export_refuses_what_its_model_refuses():
    hf = replace(tiny.load("gpt2", "budget"), context=6).to_transformers()
    ids = torch.arange(7)[None]
    assert hf(ids, attention_mask=ids > 0).logits.shape[1] == 7  # padding does not count
    with pytest.raises(ValueError, match=r"takes 6 tokens.*sparse_context"):
        hf(ids)


def test_gates_stay_exact_in_a_bfloat16_model(folders, exported):
    ours, theirs = sc.load_model(folders[1]), sc.load_model(exported, dtype="bfloat16")
    assert torch.equal(ours.network.blocks[0].gate.u, theirs.network.blocks[0].gate.u)


def test_an_export_replaces_nothing(exported, tmp_path):
    (tmp_path / "README.md").write_text("Mine.")
    with pytest.raises(sc.InputError, match="holds other files"):
        sc.load_model(exported).save_pretrained(tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["Mine."]
    for model in (tiny.load(), sc.control(tiny.load(), "random", 0.5)):
        with pytest.raises(sc.InputError, match="no trained gates"):
            model.save_pretrained(tmp_path / "new")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"version": 3}, "Upgrade"),
        ({"gate": "other"}, "Unknown gate"),
        ({"card": {}}, "lacks a field"),
        ({"gate": "paper"}, "does not fit"),
    ],
)
def test_a_damaged_export_is_refused(exported, tmp_path, changes, message):
    config = shutil.copytree(exported, tmp_path / "copy") / "config.json"
    settings = json.loads(config.read_text())
    config.write_text(json.dumps(settings | {"sparse": settings["sparse"] | changes}))
    with pytest.raises(sc.InputError, match=message):
        sc.load_model(config.parent)


@pytest.fixture(scope="module")
def paper_gated(tmp_path_factory):
    root = tmp_path_factory.mktemp("paper")
    return tiny.stock_checkpoint(tiny.save("olmo", root / "dense"), root / "stock"), root / "stock"


def test_plain_weights_take_the_papers_gate(paper_gated):
    trained, folder = paper_gated
    ids = trained.encode(TEXTS[0])
    hf = tf.AutoModelForCausalLM.from_pretrained(folder)
    for source, options in ((folder, {}), (hf, {"tokenizer": tiny.tokenizer()})):
        model = sc.load_model(source, gate="paper", **options)
        close(model.logits(ids), trained.logits(ids))
    close(model.to_transformers()(torch.tensor([ids])).logits, trained.logits(ids))
    dense = sc.load_model(folder).logits(ids)
    assert (dense - trained.logits(ids)).abs().max() > 0.1
    close(sc.load_model(folder, gate="paper", gate_bias=1000).logits(ids), dense)


@pytest.mark.parametrize(
    "place", ["sparse-olmo7b", "hub/models--flodraye--sparse-olmo7b/snapshots/0a"]
)
def test_a_copy_of_the_authors_weights_brings_its_gate(paper_gated, tmp_path, place):
    trained, folder = paper_gated
    folder, ids = shutil.copytree(folder, tmp_path / place), trained.encode(TEXTS[0])
    hf = tf.AutoModelForCausalLM.from_pretrained(folder)
    for model in (sc.load_model(folder), sc.load_model(hf, tokenizer=tiny.tokenizer())):
        close(model.logits(ids), trained.logits(ids))


def test_a_gate_is_refused_where_it_does_not_belong(folders, exported):
    for source in (folders[1], exported):
        with pytest.raises(sc.InputError, match="brings its own gate"):
            sc.load_model(source, gate="paper")
    with pytest.raises(sc.InputError, match="goes with gate="):
        sc.load_model(folders[0], gate_bias=1.0)
    with pytest.raises(sc.InputError, match="budget gate has learned weights"):
        sc.load_model(folders[0], gate="budget")
    with pytest.raises(sc.InputError, match="Unknown gate 'papr'"):
        sc.load_model(folders[0], gate="papr")
    with pytest.raises(sc.InputError, match="already sparse"):
        sc.load_model(folders[1], base=exported)
