"""Mediation against finite differences on a frozen model written out in full."""

import subprocess
import sys

import numpy as np
import pytest
import torch

import sparse_circuits as sc
import tiny
from sparse_circuits.analyses.controls import with_threshold
from sparse_circuits.analyses.mediation import trace_links

PROMPT = "The key near the old gate is"


class FrozenByHand:
    """It keeps every bias and constant, and gets its norms by differentiating the real ones."""

    def __init__(self, model, ids):
        self.blocks, self.seen = model.network.blocks, {}
        norms = [(b.norm1, b.norm2, b.after_attention, b.after_mlp) for b in self.blocks]
        modules = [*filter(None, sum(norms, ())), *(b.maps["down"] for b in self.blocks)]
        hooks = [
            m.register_forward_hook(lambda m, x, y: self.seen.update({m: (x[0][0], y[0])}))
            for m in modules
        ]
        self.patterns = model.patterns(ids)[0]
        for hook in hooks:
            hook.remove()

    def norm(self, module, x):
        if module is None:
            return x
        centred = (
            (lambda v: v)
            if "RMS" in type(module).__name__
            else lambda v: v - v.mean(-1, keepdim=True)
        )
        real, output = self.seen[module]
        shift = module(torch.zeros_like(real))
        return shift + (output - shift) / centred(real) * centred(x)

    def preactivation(self, patterns, source, target, factor):
        resid = self.seen[self.blocks[0].norm1][0]
        for layer, block in enumerate(self.blocks):
            x = self.norm(block.norm1, resid)
            v = block.per_head(lambda linear, x=x: linear(x))[2]
            z = [patterns[layer, h] @ v[:, h * v.shape[1] // tiny.HEADS] for h in range(tiny.HEADS)]
            mid = resid + self.norm(block.after_attention, block.maps["out"](torch.cat(z, -1)))
            if layer == target[0]:
                x = self.norm(block.norm2, resid if block.parallel else mid)
                return block.maps.get("gate", block.maps["up"])(x)[-1, target[1]].item()
            neurons = self.seen[block.maps["down"]][0].clone()
            if layer == source[0]:
                neurons[source[1], source[2]] *= factor
            resid = mid + self.norm(block.after_mlp, block.maps["down"](neurons))

    def w(self, patterns, source, target):
        return self.preactivation(patterns, source, target, 1) - self.preactivation(
            patterns, source, target, 0
        )


@pytest.mark.parametrize("gate", [None, "budget"])
@pytest.mark.parametrize("family", tiny.EVERY_FAMILY)
def test_shares_match_finite_differences(family, gate):
    model = tiny.load(family, gate)
    ids = torch.tensor(model.encode(PROMPT))
    sources, targets, strengths, shares = trace_links(model, ids)
    shares = torch.stack(list(shares))
    frozen, rng = FrozenByHand(model, ids), np.random.default_rng(0)
    assert len(sources) == 12
    assert (shares[:, frozen.patterns == 0] == 0).all()
    for link in range(0, 12, 3):
        source, target, c = sources[link], targets[link], shares[link]
        assert 0 < source[1] < len(ids) - 1
        assert source[0] < target[0]
        w = frozen.w(frozen.patterns, source, target)
        assert strengths[link].item() == pytest.approx(w, abs=1e-5)
        for index in [
            *c.abs().flatten().topk(4).indices.tolist(),
            *rng.integers(c.numel(), size=3),
        ]:
            closed = frozen.patterns.clone()
            closed.view(-1)[index] = 0
            assert c.flatten()[index].item() == pytest.approx(
                w - frozen.w(closed, source, target), abs=1e-5
            )


def test_targets_are_the_neurons_that_move_the_top_logit_most():
    model, hf = tiny.load(), tiny.hf_model("gpt2").double()
    ids, neurons = torch.tensor(model.encode(PROMPT)), []
    for layer in hf.transformer.h:
        layer.mlp.act.register_forward_hook(lambda _, __, output: neurons.append(output))
    grads = torch.autograd.grad(hf(ids[None]).logits[0, -1].max(), neurons)
    importance = (torch.cat(neurons) * torch.cat(grads))[1:, -1].abs()
    expected = [
        divmod(i + importance.shape[1], importance.shape[1])
        for i in importance.flatten().topk(4).indices.tolist()
    ]
    assert trace_links(model, ids)[1][::3].tolist() == [list(pair) for pair in expected]


def test_curves_are_sorted_cumulative_shares(tmp_path):
    model, prompts = tiny.load("llama"), [PROMPT, tiny.ROWS[0][0]]
    sc.mediation(model, prompts, cache=tmp_path)
    mass = sc.mediation(model, prompts, cache=tmp_path)
    c = next(trace_links(model, torch.tensor(model.encode(PROMPT)))[3]).abs()
    for curve, parts in ((mass.edges, c), (mass.heads, c.sum((2, 3)))):
        expected = (parts.flatten().sort(descending=True).values.cumsum(0) / c.sum()).numpy()
        shown = min(len(expected), len(curve.x))
        np.testing.assert_allclose(curve.values[0, :shown], expected[:shown])
        np.testing.assert_allclose(curve.values[:, -1], 1)
        assert curve.x[0] == 1
    assert mass.edges.prompt.tolist() == [0] * 12 + [1] * 12
    assert mass.bos_share == 0


@pytest.mark.parametrize("limit", [5, 4096])
def test_a_link_lists_its_largest_shares(monkeypatch, limit):
    monkeypatch.setattr("sparse_circuits.analyses.mediation.EVERY_INDEX", limit)
    model = tiny.load("llama")
    edges = sc.mediation(model, [PROMPT]).links[0].edges
    c = next(trace_links(model, torch.tensor(model.encode(PROMPT)))[3]).numpy()
    assert abs(edges["share"]).tolist() == sorted(abs(c[c != 0]), reverse=True)[:limit]
    places = edges[["layer", "head", "query", "key"]].to_numpy().T
    assert c[*places].tolist() == edges["share"].tolist()


def test_links_without_mass_are_dropped_and_counted():
    mass = sc.mediation(with_threshold(tiny.load(), 2.0), [PROMPT])
    assert (mass.links, mass.dropped) == ([], 12)


@pytest.mark.parametrize("prompts", [[], ["a"], "not a list", [3]])
def test_unusable_prompts_are_refused(prompts):
    with pytest.raises(sc.InputError):
        sc.mediation(tiny.load(), prompts)


def test_a_prompt_too_long_for_the_memory_is_refused_at_once(monkeypatch):
    model = tiny.load()
    monkeypatch.setattr("sparse_circuits.support.runtime.free_bytes", lambda device: 2**20)
    with pytest.raises(sc.InputError, match="Use shorter prompts"):
        sc.mediation(model, [PROMPT * 15])


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_500_tokens_take_under_4_gib():
    program = (
        "import sparse_circuits as sc;"
        "sc.mediation(sc.load_model('gpt2', device='cpu'), [' The road was long.' * 100]);"
        "print(open('/proc/self/status').read())"  # getrusage would count pytest's own peak too
    )
    status = subprocess.check_output([sys.executable, "-c", program], text=True)
    peak = int(status.split("VmHWM:")[1].split()[0]) / 2**20
    print(f"{peak:.2f} GiB")
    assert peak < 4
