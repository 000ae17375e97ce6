"""What clients do with an exported folder, each checked against the library's own numbers."""

import copy
import json
import pickle
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import transformers as tf
from safetensors.torch import load_file
from torch._subclasses import FakeTensorMode

import sparse_circuits as sc
import tiny
from sparse_circuits.core import gates
from sparse_circuits.models import export

TEXTS = [row[0] for row in tiny.ROWS]
CONTEXT = 24
RELEASED = tiny.ROOT / "tests" / "released" / "v2" / "export"


def close(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0, check_dtype=False)


def reloaded(folder, **options):
    return tf.AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True, **options)


def tokenizer_of(folder, **options):
    return tf.AutoTokenizer.from_pretrained(folder, trust_remote_code=True, **options)


@pytest.fixture(scope="module", autouse=True)
def _code_is_cached_in_a_scratch_folder(tmp_path_factory):
    def forget_cached_code():  # Python would go on looking for it in the earlier folder
        for name in [name for name in sys.modules if name.startswith("transformers_modules")]:
            del sys.modules[name]

    forget_cached_code()
    with pytest.MonkeyPatch.context() as patch:
        cache = str(tmp_path_factory.mktemp("modules"))
        patch.setattr(tf.dynamic_module_utils, "HF_MODULES_CACHE", cache)
        patch.syspath_prepend(cache)
        yield
    forget_cached_code()


@pytest.fixture(scope="module")
def model():
    return replace(tiny.load("gpt2", "budget", "float32"), context=CONTEXT)


@pytest.fixture(scope="module")
def folder(model, tmp_path_factory):
    return model.save_pretrained(tmp_path_factory.mktemp("in_use"))


@pytest.fixture(scope="module")
def hf(folder):
    return reloaded(folder)


@pytest.fixture(scope="module")
def batch(folder):
    return tokenizer_of(folder)(TEXTS, padding=True, return_tensors="pt")


@pytest.fixture(scope="module")
def ids(model):
    return torch.tensor([model.encode(TEXTS[0])])


def test_an_export_of_the_last_release_opens(tmp_path):
    expected = json.loads((RELEASED / "expected.json").read_text())
    old = sc.load_model(RELEASED / "model")
    again = sc.load_model(old.save_pretrained(tmp_path))
    running = sc.load_model(reloaded(RELEASED / "model"), tokenizer=old.tokenizer)
    for each in (old, again, running):
        assert (each.context, each.window) == (expected["context"], 64)
        close(each.logits(each.encode(expected["text"]))[0], torch.tensor(expected["logits"]))


@pytest.mark.parametrize("stock", [tf.GPT2LMHeadModel, tf.GPT2Model])
def test_a_stock_class_fails_and_names_the_gates(folder, hf, tmp_path, stock):
    hf.save_pretrained(tmp_path)
    for each in (folder, tmp_path):
        with pytest.raises(ValueError, match="would leave out its gates"):
            stock.from_pretrained(each, attn_implementation="eager")


def test_a_text_gets_exactly_one_bos(model, folder):
    tokenizer, bos = tokenizer_of(folder), tiny.END
    texts = [TEXTS[0], bos + TEXTS[1], 3 * bos + TEXTS[2], f"a{bos}b", bos, ""]
    rows = [model.encode(text) for text in texts]
    assert [tokenizer.encode(text) for text in texts] == rows
    assert tokenizer(texts)["input_ids"] == rows
    padded = tokenizer(texts, padding=True, return_offsets_mapping=True, return_tensors="pt")
    assert padded["offset_mapping"].shape[:2] == padded["input_ids"].shape
    for found, mask, row in zip(padded["input_ids"], padded["attention_mask"], rows, strict=True):
        assert found[mask.bool()].tolist() == row
        assert mask[-1]
    cut = tokenizer(texts, truncation=True, max_length=3)["input_ids"]
    assert cut == [row[:3] for row in rows]
    unchanged = [model.encode(text, bos=False) for text in texts]
    assert tokenizer(texts, add_special_tokens=False)["input_ids"] == unchanged
    # The recipe for perplexity relies on this, since the harness adds the BOS token itself.
    assert tokenizer_of(folder, add_bos_token=False)(texts)["input_ids"] == unchanged


@pytest.mark.parametrize("start", ["", "{{ bos_token }}"])
@pytest.mark.parametrize("bos", [tiny.END, None])
def test_a_chat_gets_exactly_the_tokens_of_its_template(model, tmp_path, start, bos):
    original = copy.deepcopy(tiny.tokenizer())
    original.bos_token = bos
    original.chat_template = start + "{% for m in messages %}{{ m.content }}{% endfor %}"
    exported = tokenizer_of(replace(model, tokenizer=original).save_pretrained(tmp_path))
    chat = [{"role": "user", "content": TEXTS[0]}]
    expected = original.apply_chat_template(chat)["input_ids"]
    assert exported.apply_chat_template(chat)["input_ids"] == expected
    assert exported.encode(TEXTS[0]) == model.encode(TEXTS[0])


def test_clients_are_told_the_context(model, folder, hf):
    assert json.loads((folder / "config.json").read_text())["n_positions"] == CONTEXT
    assert hf.config.max_position_embeddings == tokenizer_of(folder).model_max_length == CONTEXT
    longer, ids = reloaded(folder, sparse_context=40), torch.arange(40)[None]
    assert longer.config.max_position_embeddings == 40
    close(longer(ids).logits, sc.load_model(folder, context=40).logits(ids))
    assert sc.load_model(folder).window == model.window


def test_the_context_leaves_scaled_rotary_embeddings_as_they_are(tmp_path, ids):
    rope = {"rope_type": "yarn", "factor": None, "original_max_position_embeddings": 32}
    dense = tiny.hf_model("llama", rope_parameters=rope | {"rope_theta": 1e4})
    model = sc.load_model(dense, tokenizer=tiny.tokenizer(), gate="paper", context=CONTEXT)
    folder = model.save_pretrained(tmp_path)
    close(reloaded(folder)(ids).logits, model.logits(ids))
    close(sc.load_model(folder).logits(ids), model.logits(ids))


def test_generation_ends_with_the_context(model, folder, hf, ids):
    pipe = tf.pipeline("text-generation", model=str(folder), trust_remote_code=True, device="cpu")
    found = pipe(TEXTS[0], do_sample=False, return_tensors=True)[0]["generated_token_ids"]
    expected = ids[0].tolist()
    while len(expected) < CONTEXT:
        expected.append(int(model.logits(expected)[0, -1].argmax()))
    assert found == expected

    padded = tokenizer_of(folder)(TEXTS, padding="max_length", max_length=30, return_tensors="pt")
    new = expected[ids.shape[1] :]
    assert hf.generate(**padded, max_new_tokens=99)[0, 30:].tolist() == new
    embedded = hf.get_input_embeddings()(ids)
    assert hf.generate(inputs_embeds=embedded, max_new_tokens=99)[0].tolist() == new
    assert hf.generate(ids, max_new_tokens=99, num_beams=2).shape[1] == CONTEXT


@pytest.mark.parametrize("side", ["left", "right"])
def test_padding_is_not_scored(model, folder, hf, side):
    losses = []
    for row in map(model.encode, TEXTS):
        log_p = model.logits(row)[0, :-1].log_softmax(-1)
        losses += [-log_p[at, token] for at, token in enumerate(row[1:])]
    batch = tokenizer_of(folder)(TEXTS, padding=True, padding_side=side, return_tensors="pt")
    ids = batch["input_ids"]
    for labels in (ids, ids.masked_fill(batch["attention_mask"] == 0, -100)):
        close(hf(**batch, labels=labels).loss, torch.stack(losses).mean())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_changes_nothing_and_narrow_weights_are_refused(folder, hf, batch, dtype):
    expected = hf(**batch).logits
    with torch.autocast("cpu", dtype):
        assert torch.equal(hf(**batch).logits, expected)
        assert hf.base_model(**batch).last_hidden_state.isfinite().all()
    with pytest.raises(ValueError, match=r"gates.*float32"):
        reloaded(folder, dtype=dtype)(**batch)


@pytest.mark.parametrize("family", ["gpt2", "gemma2"])
def test_an_export_of_a_bfloat16_model_gives_the_librarys_logits(tmp_path, ids, family):
    wide = tiny.load(family, "budget", "float32").to_transformers()
    model = sc.load_model(wide, tokenizer=tiny.tokenizer(), dtype="bfloat16")
    folder = model.save_pretrained(tmp_path)
    for hf in (reloaded(folder), model.to_transformers()):
        close(hf(ids).logits, model.logits(ids))
    stored = load_file(folder / "model.safetensors")
    assert {x.dtype for name, x in stored.items() if "edge_gate" not in name} == {torch.bfloat16}


def test_offloaded_layers_give_the_same_logits(folder, hf, batch, tmp_path):
    places = {f"transformer.{name}": "cpu" for name in ("wte", "wpe", "ln_f")}
    places |= {"lm_head": "cpu", "transformer.h": "disk"}
    offloaded = reloaded(folder, device_map=places, offload_folder=tmp_path)
    close(offloaded(**batch).logits, hf(**batch).logits)
    assert offloaded.transformer.h[0].attn.edge_gate.u.is_meta


def test_an_export_can_be_pickled(model, folder, ids):
    for hf in (reloaded(folder), model.to_transformers()):
        close(pickle.loads(pickle.dumps(hf))(ids).logits, model.logits(ids))


def test_a_dry_run_gives_the_shapes(hf):
    with FakeTensorMode(allow_non_fake_inputs=True):
        assert hf(torch.zeros(2, 5, dtype=torch.long)).logits.shape[:2] == (2, 5)


def test_a_static_cache_can_be_filled_in_chunks(hf, batch):
    found = hf.generate(
        **batch, max_new_tokens=4, cache_implementation="static", prefill_chunk_size=3
    )
    assert torch.equal(found, hf.generate(**batch, max_new_tokens=4, use_cache=False))


def test_a_cache_from_elsewhere_is_refused_by_a_gate_that_keeps_numbers_in_it(hf, ids):
    def prefix():  # as prefix tuning makes it
        keys = torch.ones(1, tiny.HEADS, 3, tiny.WIDTH // tiny.HEADS)
        return tf.DynamicCache([(keys, keys)] * tiny.LAYERS)

    with pytest.raises(ValueError, match=r"gate.*prefix tuning"):
        hf(ids, past_key_values=prefix())
    dense = tiny.hf_model("gpt2")
    all_open = sc.load_model(dense, tokenizer=tiny.tokenizer(), gate="paper", gate_bias=1e3)
    found = all_open.to_transformers()(ids, past_key_values=prefix()).logits
    close(found, dense(ids, past_key_values=prefix()).logits)


def test_saving_copies_no_weight_and_to_transformers_shares_none(model, tmp_path, monkeypatch):
    def addresses(*modules):
        return {weights.data_ptr() for module in modules for weights in module.parameters()}

    own, saved = addresses(model._hf, *(block.gate for block in model.stored.blocks)), []
    monkeypatch.setattr(export, "save", lambda exported, *_: saved.append(exported))
    model.save_pretrained(tmp_path)
    assert addresses(*saved) == own
    assert not any(weights.requires_grad for weights in model._hf.parameters())
    copied = model.to_transformers()
    assert not addresses(copied) & own
    assert copied.lm_head.weight is copied.transformer.wte.weight


def test_a_users_text_stays_text_on_the_card(model, tmp_path):
    named = replace(model, name="a<b>c *d* [e](f)\n# {g}&amp;")
    card = (named.save_pretrained(tmp_path) / "README.md").read_text()
    assert "\n# a&lt;b&gt;c \\*d\\* \\[e\\](f) \\# {g}&amp;amp;\n" in card


NEW_GATE = """

class NearGate(PaperGate):
    reads_positions = True

    def __init__(self, heads, width, bias):
        super().__init__(heads, width, bias)
        self.slope = nn.Parameter(torch.zeros(heads, 1, 1))

    def logits(self, scores, log_p, queries, keys):
        distance = queries[:, None, :, None] - keys[:, None, None, :]
        return scores + self.bias - self.slope * distance


GATES["near"] = NearGate
"""


def test_a_new_gate_is_one_class_and_one_line(folder, ids, tmp_path, monkeypatch):
    source = Path(gates.__file__).read_text()
    assert (folder / "gates.py").read_text() == source

    # Add the gate to a copy of core/gates.py, and to the module that is already imported.
    (tmp_path / "gates.py").write_text(source + NEW_GATE)
    monkeypatch.setattr(gates, "__file__", str(tmp_path / "gates.py"))
    monkeypatch.setitem(gates.GATES, "near", None)  # so that it is taken out after the test
    exec(NEW_GATE, dict(vars(gates)))

    model = tiny.gated(tiny.load("llama"), "near")
    folder, expected = model.save_pretrained(tmp_path / "near"), model.logits(ids)
    close(sc.load_model(folder, dtype="float64").logits(ids), expected)
    hf = reloaded(folder)
    cache = hf(ids[:, :-2]).past_key_values
    close(hf(ids[:, -2:], past_key_values=cache).logits, expected[:, -2:])


def test_an_unknown_gate_is_refused_by_the_exports_own_code(folder, hf):
    with pytest.raises(ValueError, match="Unknown gate 'other'"):
        reloaded(folder, sparse=hf.config.sparse | {"gate": "other"})


def test_an_export_goes_to_transformer_lens_without_its_code(model, folder, ids, monkeypatch):
    monkeypatch.setattr("builtins.input", lambda *_: pytest.fail("It asked to run the code."))
    close(sc.load_model(folder).to_transformer_lens()(ids), model.logits(ids))
