"""A model that is handed to TransformerLens keeps its logits, or is refused."""

import pytest
import torch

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
