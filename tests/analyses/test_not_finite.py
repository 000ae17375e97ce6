"""A NaN or an infinity in a model is refused. It never passes for a loss of 0 or an empty trace."""

import math

import pytest

import sparse_circuits as sc
import tiny

PROMPT, HEAD = tiny.ROWS[0][0], (1, 0)
CALLS = {
    "trace": lambda model: sc.trace(model, PROMPT),
    "trace of a list": lambda model: sc.trace(model, [PROMPT, PROMPT]),
    "trace of an answer": lambda model: sc.trace(model, PROMPT, answer="Mary"),
    "trace of a pair": lambda model: sc.trace(model, *tiny.ROWS[0]),
    "patch_heads": lambda model: sc.patch_heads(model, tiny.task(model)),
    "mediation": lambda model: sc.mediation(model, [PROMPT]),
    "measure": lambda model: sc.measure(model, [PROMPT]),
    "generate": lambda model: model.generate(PROMPT, 2),
    "sample": lambda model: model.generate(PROMPT, 2, temperature=1),
    "head_statistics": lambda model: sc.head_statistics(model, [HEAD]),
    "salient_tokens": lambda model: sc.salient_tokens(model, HEAD),
    "relation_scores": lambda model: sc.relation_scores(model, [("Mary", "John")], [HEAD]),
}


def loaded(hf):
    return sc.load_model(hf, tokenizer=tiny.tokenizer(), device="cpu")


def spoil(hf, name, value):
    """Spoil the row of "Mary" in a table of tokens, and the first row of any other matrix."""
    (mary,) = tiny.tokenizer().encode(" Mary")
    hf.get_parameter(f"{name}.weight").data[0 if "layers" in name else mary] = value


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_a_weight_that_only_some_prompts_use_is_refused_on_loading(value):
    hf = tiny.hf_model("llama")
    spoil(hf, "model.embed_tokens", value)
    with pytest.raises(sc.InputError, match=r"not finite.*weights"):
        loaded(hf)


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize(
    "name", ["model.embed_tokens", "model.layers.1.self_attn.o_proj", "lm_head"]
)
def test_a_shared_weight_that_is_spoilt_after_loading_is_refused(name, call):
    model = loaded(hf := tiny.hf_model("llama"))
    spoil(hf, name, math.nan)
    with pytest.raises(sc.InputError, match=r"not finite.*weights"):
        CALLS[call](model)


def test_an_edit_that_divides_by_zero_generates_no_text():
    edit = sc.edit("resid", layer=1, function=lambda value: value / 0)
    with pytest.raises(sc.InputError, match=r"Edit of resid, layer=1.*not finite"):
        tiny.load().generate(PROMPT, 2, edits=edit)
