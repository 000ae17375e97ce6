"""The oracle of traces: plain hooks on the transformers model."""

import torch
import transformers as tf

import sparse_circuits as sc
import tiny
from sparse_circuits.models.model import sharing_weights

PLACE = ["layer", "head", "query", "key"]


def logits_by_hand(model, pair, live, ablation="corrupt", seen=None):
    """With only `live` [layer, head, query, key], by an attention function for transformers.

    `seen` gets each layer's pattern and values.
    """
    hf, inputs, corrupt = sharing_weights(model._hf), {}, {}
    seen = {} if seen is None else seen

    def attention(module, q, k, v, mask, scaling, softcap=None, sliding_window=None, **_):
        layer, at = module.layer_idx, torch.arange(q.shape[2])
        k, v = (x[0].repeat_interleave(q.shape[1] // x.shape[1], 0) for x in (k, v))
        scores = q[0] @ k.mT * scaling
        scores = softcap * torch.tanh(scores / softcap) if softcap else scores
        distance = at[:, None] - at
        p = scores.masked_fill((distance < 0) | (distance >= (sliding_window or 999)), -1e30)
        p, gate, x = p.softmax(-1), model.network.blocks[layer].gate, inputs[module][0]
        if gate:
            g = p.log() + gate.b + (gate.u @ x.T)[..., None] + (gate.v @ x.T)[:, None]
            p = gate.gain * p * (g + gate.c * (at == 0) > 0)
        seen[layer] = p, v
        messages = p[..., None] * v[:, None]  # [head, query, key, d_head]
        other = corrupt.setdefault(layer, messages)
        if other is not messages:
            other = other if ablation == "corrupt" else other * (at == 0)[:, None, None]
            messages = torch.where(torch.tensor(live[layer])[..., None], messages, other)
        return messages.sum(2).transpose(0, 1)[None], None

    def remember(module, args, kwargs):
        inputs[module] = args[0] if args else kwargs["hidden_states"]

    tf.AttentionInterface.register("by_hand", attention)
    hf.set_attn_implementation("by_hand")
    for module in hf.modules():
        if type(module).__name__.endswith("Attention"):
            module.register_forward_pre_hook(remember, with_kwargs=True)
    hf(torch.tensor([pair.corrupt]))
    return hf(torch.tensor([pair.clean])).logits[0, -1]


def traced(model, **options):
    """The first pair that has something to explain, and its trace."""
    task = sc.load_task([*tiny.RECORDS, *map(tiny.swapped, tiny.RECORDS)], model)
    found = sc.trace(model, task, **options).each
    return next((p, t) for p, t in zip(task.pairs, found, strict=True) if t is not None)
