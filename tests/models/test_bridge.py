"""A model that is handed to TransformerLens keeps its logits, or is refused."""

import subprocess
import sys

import pytest
import torch
import transformers as tf

import sparse_circuits as sc
import tiny

IDS = torch.arange(5, 20)[None]


@pytest.mark.parametrize("family", ["gpt2", "gpt_neox", "qwen2", "gemma2"])
def test_compatibility_mode_keeps_a_sparse_model(family):
    model = tiny.load(family, "budget", "float32")
    before, bridge = model.logits(IDS), model.to_transformer_lens()
    bridge.enable_compatibility_mode(disable_warnings=True)
    torch.testing.assert_close(
        bridge(IDS).log_softmax(-1), before.log_softmax(-1), atol=1e-4, rtol=0
    )
    assert torch.equal(model.logits(IDS), before)


def test_a_bridge_that_disagrees_with_transformers_is_refused():
    hf = tiny.hf_model("gpt2", scale_attn_weights=False)
    model = sc.load_model(hf, tokenizer=tiny.tokenizer())
    with pytest.raises(sc.InputError, match="other logits than transformers"):
        sc.patch_heads(model, tiny.task(model), plain=True)


SIZES = {
    "vocab_size": len(tiny.tokenizer()),
    "hidden_size": 32,
    "intermediate_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
}


def handed(hf):
    return sc.load_model(hf.eval(), tokenizer=tiny.tokenizer())


def test_a_model_with_a_vision_tower_never_starts_an_installer(monkeypatch):
    tower = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    tower |= {"num_attention_heads": 1, "image_size": 14, "patch_size": 7}
    config = tf.Gemma3Config(text_config=SIZES, vision_config=tower, mm_tokens_per_image=1)
    model, started = handed(tf.Gemma3ForConditionalGeneration(config)), []
    monkeypatch.setitem(sys.modules, "torchvision", None)
    monkeypatch.setattr(subprocess, "check_call", lambda command, **_: started.append(command))
    with pytest.raises(sc.InputError, match=r"multimodal.*text-only"):
        sc.patch_heads(model, tiny.task(model))
    assert started == []


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("lfm2", SIZES | {"layer_types": ["conv", "full_attention"]}, "is a hybrid"),
        ("mamba", {"vocab_size": 4000, "hidden_size": 16, "num_hidden_layers": 2}, "no attention"),
    ],
)
@torch.no_grad()
def test_a_model_without_heads_in_every_layer_is_scored_and_not_patched(family, changes, message):
    hf = tf.AutoModelForCausalLM.from_config(tf.AutoConfig.for_model(family, **changes))
    model = handed(hf)
    task = tiny.task(model)
    logits, pair = hf(torch.tensor([task.pairs[1].clean])).logits[0, -1], task.pairs[1]
    expected = float(logits[pair.answers[0]] - logits[pair.wrong_answers[0]])
    assert sc.score_task(model, task).clean[1] == pytest.approx(expected, abs=1e-4)
    assert "2 layers" in repr(model)
    with pytest.raises(sc.InputError, match=message):
        sc.patch_heads(model, task)
