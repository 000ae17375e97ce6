"""The fast path against transformers, gates against their formulas, and the bridge."""

import math

import pytest
import torch

import sparse_circuits as sc
import tiny
from sparse_circuits.analyses.controls import noise_control, random_control, threshold_control
from sparse_circuits.core.attention import Layout, Projections, attend
from sparse_circuits.models.sampling import sample
from sparse_circuits.support import runtime
from sparse_circuits.support.texts import read_texts

IDS = torch.randint(1, 900, (2, 11), generator=torch.Generator().manual_seed(0))
VARIANTS = [(family, {}) for family in tiny.EVERY_FAMILY] + [
    ("gpt_neox", {"use_parallel_residual": False}),
    ("gpt2", {"scale_attn_weights": False, "scale_attn_by_inverse_layer_idx": True}),
    ("olmo", {"clip_qkv": 0.5}),
    ("llama", {"head_dim": 16}),
]


@pytest.mark.parametrize(("family", "changes"), VARIANTS)
def test_logits_and_patterns_match_transformers(family, changes):
    hf = tiny.hf_model(family, **changes)
    hf.set_attn_implementation("eager")
    model, theirs = (
        sc.load_model(hf, tokenizer=tiny.tokenizer(), device="cpu"),
        hf(IDS, output_attentions=True),
    )
    assert model.is_fast
    torch.testing.assert_close(model.logits(IDS), theirs.logits, atol=1e-4, rtol=0)
    torch.testing.assert_close(model.patterns(IDS), torch.stack(theirs.attentions, 1))


def test_a_given_model_is_left_unchanged():
    hf = tiny.hf_model("llama").train()
    before = {name: value.clone() for name, value in hf.state_dict().items()}
    tiny.gated(sc.load_model(hf, tokenizer=tiny.tokenizer())).to_transformer_lens()
    sc.load_model(hf, tokenizer=tiny.tokenizer(), dtype="bfloat16")
    assert hf.training
    assert all(p.requires_grad for p in hf.parameters())
    torch.testing.assert_close(dict(hf.state_dict()), before, atol=0, rtol=0)


def test_bfloat16_keeps_rotary_angles_and_metrics_exact():
    model = tiny.load("llama", dtype="bfloat16")
    assert model.network.blocks[0].rotary.inv_freq.dtype == torch.float32
    assert model.logits(IDS).dtype == torch.float32


@pytest.mark.parametrize("kind", ["budget", "paper"])
def test_gates_follow_their_formulas(kind):
    model = tiny.load("gpt2", kind)
    block, ids = model.network.blocks[0], IDS[0]
    x = block.norm1(model.network.embed(ids, torch.arange(len(ids))))
    q, k, _ = block.maps["qkv"](x).view(len(ids), 3, tiny.HEADS, -1).unbind(1)
    gate, expected = block.gate, torch.zeros(tiny.HEADS, len(ids), len(ids), dtype=torch.float64)
    for h in range(tiny.HEADS):
        for i in range(len(ids)):
            s = k[: i + 1, h] @ q[i, h] / math.sqrt(q.shape[-1])
            for j, p in enumerate(s.softmax(0)):
                if kind == "paper":
                    expected[h, i, j] = p * (s[j] + gate.bias > 0)
                    continue
                g = p.log() + gate.b[h] + gate.u[h] @ x[i] + gate.v[h] @ x[j] + gate.c[h] * (j == 0)
                expected[h, i, j] = (gate.gain[h] * p * (gate.alpha[h] * g > 0)).item()
    found = model.patterns(ids)[0, 0]
    assert 0 < expected.count_nonzero() < tiny.HEADS * 66
    assert torch.equal(found == 0, expected == 0)
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("gate", [None, "budget", "paper"])
@pytest.mark.parametrize("family", tiny.EVERY_FAMILY)
def test_the_bridge_gives_the_same_logits(family, gate):
    model = tiny.load(family, gate, "float32")
    before = model.logits(IDS)
    bridge = model.to_transformer_lens()
    bridge.reset_hooks()
    torch.testing.assert_close(bridge(IDS), before, atol=1e-4, rtol=0)
    assert torch.equal(model.logits(IDS), before)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_cached_generation_keeps_the_gates(family):
    model, ids = tiny.load(family, "budget", "float32"), IDS[:1, :4]
    for _ in range(8):
        ids = torch.cat([ids, model.logits(ids)[:, -1:].argmax(-1)], 1)
    bridge = model.to_transformer_lens()
    options = {"max_new_tokens": 8, "do_sample": False, "stop_at_eos": False, "verbose": False}
    for cached in (True, False):
        assert torch.equal(bridge.generate(ids[:, :4], use_past_kv_cache=cached, **options), ids)


def draws(length, batch):
    return torch.rand(length, batch, 1, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("family", ["gpt2", "qwen2", "gemma3_text"])
def test_sampling_and_packing_give_the_plain_states(family):
    network = tiny.load(family, "budget").network
    ids, states = sample(network, IDS[:, :3], draws(9, len(IDS)), 1.0)
    torch.testing.assert_close(states, network.hidden(ids))
    packed = network.hidden(ids.view(1, -1), layout=Layout.joined(torch.arange(9).repeat(1, 2)))
    torch.testing.assert_close(packed.view_as(states), states)


def test_samples_follow_the_model():
    model = tiny.load("gpt2", dtype="float32")
    ids, _ = sample(model.network, IDS[:1, :1].expand(3000, 1), draws(2, 3000), 0.2)
    expected = (model.logits(IDS[:1, :1])[0, 0] / 0.2).softmax(0)
    found = ids[:, 1].bincount(minlength=len(expected)) / 3000
    assert expected.max() > 0.1
    assert (found - expected).abs().max() < 0.03


@pytest.mark.parametrize("gate", [None, "budget"])
def test_measure_counts_what_logits_and_patterns_show(gate):
    model, texts = tiny.load("llama", gate), [row[0] for row in tiny.ROWS]
    rows = [torch.tensor(model.encode(text)[:12]) for text in texts]
    losses = [-model.logits(r)[0, :-1].log_softmax(-1).gather(1, r[1:, None]) for r in rows]
    opened = sum(model.patterns(r).count_nonzero().item() for r in rows)
    quality = sc.measure(model, texts, context=12)
    assert quality.loss == pytest.approx(torch.cat(losses).mean().item())
    assert quality.density == opened / sum(12 * len(r) * (len(r) + 1) / 2 for r in rows)
    assert quality.edges_per_token == opened / sum(map(len, rows))


def test_weight_noise_costs_the_loss_asked_for_and_spares_the_dense_model():
    dense, sample = tiny.load(), list(read_texts(None))[::4]
    before = sc.measure(dense, sample).loss
    noisy = noise_control(dense, 0.01)
    assert sc.measure(noisy, sample).loss - before == pytest.approx(0.01, rel=0.03)
    assert sc.measure(dense, sample).loss == before
    assert noisy.digest != dense.digest


@pytest.mark.parametrize("control", [threshold_control, random_control])
def test_controls_have_the_density_asked_for(control):
    dense = tiny.load("gpt2", dtype="float32")
    assert sc.measure(control(dense, 0.05)).density == pytest.approx(0.05, rel=0.1)
    assert not dense.is_sparse


def test_batches_are_halved_when_memory_runs_out():
    def work(part):
        if part.stop - part.start > 2:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return list(range(part.start, part.stop))

    assert list(runtime.in_batches(work, 5, 64)) == [[0, 1], [2, 3], [4]]


@pytest.mark.parametrize("ids", [[[0.5]], [[10**6]], [[-1]], [], "text", [[1] * 129]])
def test_bad_ids_are_refused(ids):
    with pytest.raises(sc.InputError):
        tiny.load().logits(ids)


@pytest.mark.parametrize("gate", ["budget", "paper"])
def test_the_bridges_gate_reads_scores_that_a_hook_returns(gate):
    bridge = tiny.load("gpt2", gate, "float32").to_transformer_lens()
    returned, in_place = (
        bridge.run_with_hooks(IDS, fwd_hooks=[("blocks.1.attn.hook_attn_scores", edit)])
        for edit in (lambda x, hook: x / 4, lambda x, hook: x.div_(4))
    )
    torch.testing.assert_close(returned, in_place)
    assert not torch.allclose(returned, bridge(IDS), atol=1e-2)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
@pytest.mark.parametrize("inputs", [["hook_q_input", "hook_k_input"], ["hook_attn_in"]])
def test_the_bridges_gate_reads_patched_inputs(family, inputs):
    bridge = tiny.load(family, "budget", "float32").to_transformer_lens()
    (bridge.set_use_split_qkv_input if inputs[1:] else bridge.set_use_attn_in)(True)
    _, other = bridge.run_with_cache(IDS[1:])
    patches = [(f"blocks.1.attn.{name}", lambda x, hook: other[hook.name]) for name in inputs]
    with bridge.hooks(fwd_hooks=patches):
        _, patched = bridge.run_with_cache(IDS[:1])
    pattern = "blocks.1.attn.hook_pattern"
    torch.testing.assert_close(patched[pattern], other[pattern])


def test_one_query_reads_shared_keys_and_values_without_copying_them():
    """A copy for each new token would take nearly all the time of sampling."""
    rng = torch.Generator().manual_seed(0)
    q = torch.randn(2, 1, 6, 64, generator=rng)
    k, v = torch.randn(2, 2, 2, 80, 64, generator=rng)[..., :50, :].transpose(2, 3)  # as cached
    layout = Layout.causal(50, q.device, first_query=49)
    with torch.profiler.profile(profile_memory=True) as profile:
        z = attend(Projections(q, k, v, None, None), layout, None, scale=0.125)
    assert 0 < max(event.self_cpu_memory_usage for event in profile.events()) < k.nbytes / 4
    plain = (x.transpose(1, 2) for x in (q, k, v))
    expected = torch.nn.functional.scaled_dot_product_attention(*plain, enable_gqa=True)
    torch.testing.assert_close(z, expected.transpose(1, 2))
