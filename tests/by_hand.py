"""The oracle of traces: plain hooks on the transformers model, with each message written out."""

import numpy as np
import torch
import transformers as tf

import sparse_circuits as sc
import tiny
from sparse_circuits.models.families import describe
from sparse_circuits.models.model import sharing_weights

PLACE = ["layer", "head", "query", "key"]


class ByHand:
    """Runs the prompt `ids`, where attention edges that are not live send their mean message.

    `references` are its twin or its copies. Those with a query before `start` are always live.
    """

    def __init__(self, model, ids, references, start):
        self.model, self.hf, self.ids, self.start = model, sharing_weights(model._hf), ids, start
        self.inputs, self.live, self.anchors, self.mlp = {}, None, {}, None
        tf.AttentionInterface.register("by_hand", self.attention)
        self.hf.set_attn_implementation("by_hand")
        for module in self.hf.modules():
            if type(module).__name__.endswith("Attention"):
                module.register_forward_pre_hook(self.remember, with_kwargs=True)
        for layer, block in enumerate(describe(self.hf).blocks):
            last = block.after_mlp or block.maps["down"]
            last.register_forward_hook(lambda _, __, out, layer=layer: self.at_mlp(layer, out))

        self.run(ids)
        self.others = [dict(self.run(other)[1]) for other in references]
        self.means = [self.mean_messages(layer) for layer in range(model.shape[0])]

    @classmethod
    def of(cls, model, trace):
        question = trace.question
        return cls(model, question.pair.clean, question.references, question.start)

    def remember(self, module, args, kwargs):
        self.inputs[module] = args[0] if args else kwargs["hidden_states"]

    def at_mlp(self, layer, output):
        self.seen["mlp", layer] = output[0].clone()
        if self.mlp and self.mlp[0] == layer:
            mean = torch.stack([seen["mlp", layer] for seen in self.others]).mean(0)
            output[0, self.mlp[1]] = mean[self.mlp[1]]

    def attention(self, module, q, k, v, mask, scaling, softcap=None, sliding_window=None, **_):
        layer, at = module.layer_idx, torch.arange(q.shape[2])
        k, v = (x[0].repeat_interleave(q.shape[1] // x.shape[1], 0) for x in (k, v))
        scores = q[0] @ k.mT * scaling
        scores = softcap * torch.tanh(scores / softcap) if softcap else scores
        distance = at[:, None] - at
        p = scores.masked_fill((distance < 0) | (distance >= (sliding_window or 999)), -1e30)
        p, gate, x = p.softmax(-1), self.model.network.blocks[layer].gate, self.inputs[module][0]
        if gate:
            g = p.log() + gate.b + (gate.u @ x.T)[..., None] + (gate.v @ x.T)[:, None]
            p = gate.gain * p * (g + gate.c * (at == 0) > 0)
        anchor = self.anchors.setdefault(layer, v[:, :1] * (gate is None))
        self.seen[layer] = p, v - anchor
        messages = p[..., None] * (v - anchor)[:, None]  # [head, query, key, d_head]
        if self.live is not None:
            is_live = torch.tensor(self.live[layer]) | (at < self.start)[:, None]
            messages = torch.where(is_live[..., None], messages, self.means[layer])
        return (anchor + messages.sum(2)).transpose(0, 1)[None], None

    def mean_messages(self, layer):
        if not self.others:
            return torch.zeros((), dtype=torch.float64)
        p, u = (torch.stack(x) for x in zip(*(seen[layer] for seen in self.others), strict=True))
        mean_u = (p[..., None] * u[:, :, None]).sum((0, 2)) / p.sum((0, 2))[..., None]
        is_mostly_open = (p == 0).double().mean(0) < 0.5
        return (p.mean(0) * is_mostly_open)[..., None] * mean_u.nan_to_num()[:, None]

    @torch.no_grad()
    def run(self, ids, live=None, mlp=None):
        """The last log probabilities, and each layer's pattern and values."""
        self.live, self.mlp, self.seen = live, mlp, {}
        tf.AttentionInterface.register("by_hand", self.attention)
        return self.hf(torch.tensor([ids])).logits[0, -1].log_softmax(-1), self.seen

    def log_probs(self, live=None, mlp=None):
        """With only `live` [layer, head, query, key], or with `mlp` (layer, position) replaced."""
        return self.run(self.ids, live, mlp)[0]

    def logit_diff(self, pair, live):
        log_probs = self.log_probs(live)
        return float(log_probs[pair.answers[0]] - log_probs[pair.wrong_answers[0]])

    def divergence(self, live):
        whole = self.log_probs()
        return float(whole.exp() @ (whole - self.log_probs(live)))

    def explained(self, live):
        return 1 - self.divergence(live) / self.divergence(np.zeros_like(live))


def mask(trace, edges=None):
    """The trace's attention edges, or those of the table `edges`."""
    live = np.zeros(trace.patterns.shape, bool)
    live[*(trace.edges if edges is None else edges)[PLACE].to_numpy(int).T] = True
    return live


def traced(model, **options):
    """The first pair that has something to explain, and its trace."""
    task = sc.load_task([*tiny.RECORDS, *map(tiny.swapped, tiny.RECORDS)], model)
    for index, pair in enumerate(task.pairs):
        try:
            return pair, sc.trace(model, task[index], force=True, **options)
        except sc.InputError as error:
            if "nothing to explain" not in str(error):
                raise
    raise AssertionError("No pair has anything to explain.")
