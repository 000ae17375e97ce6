"""`sc.run`, the edits and path patching, against plain hooks on the transformers model."""

import itertools

import numpy as np
import pytest
import torch
import transformers as tf

import sparse_circuits as sc
import tiny
from sparse_circuits.models.families import describe
from sparse_circuits.models.model import sharing_weights

PROMPT, OTHER = tiny.ROWS[1][:2]


class ByHand:
    """The transformers model, with an attention function of its own and PyTorch's hooks.

    `changes` maps (site, layer) to a function that may alter that value in place.
    """

    def __init__(self, model):
        self.hf, self.model = sharing_weights(model._hf), model
        self.blocks = describe(self.hf).blocks
        tf.AttentionInterface.register("edits_by_hand", self.attention)
        self.hf.set_attn_implementation("edits_by_hand")
        layers = next(m for m in self.hf.modules() if isinstance(m, torch.nn.ModuleList))
        for at, (layer, block) in enumerate(zip(layers, self.blocks, strict=True)):
            layer.register_forward_pre_hook(self.before("resid", at))
            block.maps["down"].register_forward_pre_hook(self.before("neurons", at))
            block.norm1.register_forward_hook(self.after("normalised", at))
            block.neuron_input.register_forward_hook(self.after("preactivations", at))
            (block.after_mlp or block.maps["down"]).register_forward_hook(self.after("mlp", at))
            written = block.after_attention or block.maps["out"]
            written.register_forward_hook(self.after("attention", at))

    def at(self, site, layer, value):
        value = value.clone()
        self.changes.get((site, layer), lambda _: None)(value)
        self.seen[site, layer] = value
        return value

    def before(self, site, layer):
        return lambda _, args: (self.at(site, layer, args[0][0])[None], *args[1:])

    def after(self, site, layer):
        return lambda _, args, output: self.at(site, layer, output[0])[None]

    def attention(self, module, q, k, v, mask, scaling, softcap=None, sliding_window=None, **_):
        layer, at = module.layer_idx, torch.arange(q.shape[2])
        k, v = (x.repeat_interleave(tiny.HEADS // x.shape[1], 1) for x in (k, v))
        q, k, v = (
            self.at(f"rotated {n}", layer, x[0]) for n, x in zip("qkv", (q, k, v), strict=True)
        )
        scores, distance = q @ k.mT * scaling, at[:, None] - at
        scores = softcap * torch.tanh(scores / softcap) if softcap else scores
        is_hidden = (distance < 0) | (distance >= (sliding_window or 999))
        p = self.at("scores", layer, scores).masked_fill(is_hidden, -1e30).softmax(-1)
        if gate := self.model.network.blocks[layer].gate:
            x = self.seen["normalised", layer]
            query, key = (
                self.at("q term", layer, gate.u @ x.T),
                self.at("k term", layer, gate.v @ x.T),
            )
            g = p.log() + gate.b + query[..., None] + key[:, None] + gate.c * (at == 0)
            p = gate.gain * p * self.at("open", layer, (g > 0).to(p))
        return self.at("z", layer, (self.at("pattern", layer, p) @ v).transpose(0, 1))[None], None

    def __call__(self, ids, changes=None):
        self.changes, self.seen = changes or {}, {}
        ids = self.model.encode(ids) if isinstance(ids, str) else ids
        return self.hf(torch.tensor([ids])).logits[0], self.seen


def shallow():
    return sc.load_model(tiny.hf_model("llama", num_hidden_layers=2), tokenizer=tiny.tokenizer())


def assert_same(ours, theirs):
    torch.testing.assert_close(ours, theirs.to(ours), atol=2e-5, rtol=0)


@pytest.mark.parametrize("gate", [None, "budget"])
@pytest.mark.parametrize("family", tiny.EVERY_FAMILY)
def test_each_edit_equals_plain_hooks(family, gate):
    model = tiny.load(family, gate)
    by_hand, source, vector = ByHand(model), sc.run(model, OTHER), torch.linspace(-2, 2, tiny.WIDTH)
    (plain, _), (_, other) = by_hand(PROMPT), by_hand(OTHER)
    cases = [
        (sc.ablate("z", layer=1, head=[1, 3], pos=-1), "z", lambda x: x[-1, 1::2].zero_()),
        (sc.ablate("pattern", 1, pos=4, key=[0, 2]), "pattern", lambda x: x[:, 4, 0:3:2].zero_()),
        (sc.ablate("scores", layer=1, head=2), "scores", lambda x: x[2].zero_()),
        (sc.edit("q", 1, 0, function=torch.zeros_like), "rotated q", lambda x: x[0].zero_()),
        (sc.ablate("v", layer=1, pos=0), "rotated v", lambda x: x[:, 0].zero_()),
        (sc.ablate("v", layer=1, head=1), "rotated v", lambda x: x[1].zero_()),
        (sc.ablate("attention", layer=1), "attention", lambda x: x.zero_()),
        (
            sc.patch("resid", layer=1, source=source, pos=7),
            "resid",
            lambda x: x[7].copy_(other["resid", 1][7]),
        ),
        (sc.patch("mlp", layer=1, source=source), "mlp", lambda x: x.copy_(other["mlp", 1])),
        (sc.steer("resid", layer=1, vector=vector), "resid", lambda x: x.add_(vector)),
        (sc.edit("neurons", layer=1, function=torch.abs), "neurons", lambda x: x.abs_()),
        (
            sc.edit("preactivations", 1, pos=3, function=torch.neg),
            "preactivations",
            lambda x: x[3].neg_(),
        ),
    ]
    if gate:
        cases.append(
            (sc.edit("open", 1, 2, function=torch.ones_like), "open", lambda x: x[2].fill_(1))
        )
        cases.append((sc.steer("gate_logits", 1, 2, vector=1e4), "open", lambda x: x[2].fill_(1)))
    for edit, site, change in cases:
        run, (logits, seen) = sc.run(model, PROMPT, [edit]), by_hand(PROMPT, {(site, 1): change})
        assert_same(run.logits, logits)
        assert_same(run["pattern", 2], seen["pattern", 2])
        assert not torch.allclose(logits, plain, atol=1e-3), edit


@pytest.mark.parametrize("family", ["gpt2", "olmo", "gemma2"])
def test_a_norms_scale_can_be_read_and_set(family):
    model = tiny.load(family)
    run, resid = sc.run(model, PROMPT), sc.run(model, PROMPT)["resid", 1]
    centred = resid if family == "gemma2" else resid - resid.mean(-1, keepdim=True)
    assert run["attention_scale", 1][:, 0].tolist() == pytest.approx(
        centred.square().mean(-1).rsqrt().tolist(), 1e-3
    )
    shift = model.network.blocks[1].norm1(torch.zeros_like(resid))
    doubled = ByHand(model)(PROMPT, {("normalised", 1): lambda x: x.mul_(2).sub_(shift)})[0]
    assert_same(
        sc.run(model, PROMPT, sc.edit("attention_scale", 1, function=lambda s: 2 * s)).logits,
        doubled,
    )


def test_a_run_shows_its_values_its_top_tokens_and_the_lens():
    model = tiny.load("llama", "budget")
    run, (logits, seen) = sc.run(model, PROMPT), ByHand(model)(PROMPT)
    for site in ("resid", "z", "open", "attention", "neurons", "mlp"):
        assert_same(run[site].double(), torch.stack([seen[site, layer] for layer in range(3)]))
    probs, ids = logits[-1].softmax(0)[: model.vocab].topk(3)
    assert run.top(3)["token"].tolist() == model.pieces(ids)
    assert run.top(3)["probability"].tolist() == pytest.approx(probs.tolist(), 1e-4)
    silent = [sc.ablate(site, layer=[1, 2]) for site in ("attention", "mlp")]
    assert run.lens().iloc[0].tolist() == pytest.approx(
        sc.run(model, PROMPT, silent).top(1).iloc[0].tolist()
    )
    assert run.lens().iloc[-1].tolist() == pytest.approx(run.top(1).iloc[0].tolist())


def test_edits_compose_in_their_order():
    model = tiny.load()
    zero, add = sc.ablate("mlp", 0), sc.steer("mlp", 0, vector=1.0)
    assert (sc.run(model, PROMPT, [zero, add])["mlp", 0] == 1).all()
    assert (sc.run(model, PROMPT, [add, zero])["mlp", 0] == 0).all()


def test_no_edit_lets_a_token_read_a_later_one():
    model, edit = tiny.load(), sc.edit("pattern", function=torch.ones_like)
    first, second = (sc.run(model, text, edit).logits[:5] for text in (PROMPT, OTHER))
    assert_same(first, second)


@pytest.mark.parametrize("family", ["gpt2", "gemma2"])
def test_gradients_pass_through_edits(family):
    model, direction = tiny.load(family), torch.linspace(-1, 1, tiny.WIDTH).double()

    def logit(size):
        run = sc.run(model, PROMPT, sc.steer("resid", 0, pos=3, vector=size * direction))
        return run.logits[-1, 9], run

    size = torch.zeros((), dtype=torch.float64, requires_grad=True)
    value, run = logit(size)
    by_size, by_resid = torch.autograd.grad(value, [size, run["resid", 0]])
    assert by_size.item() == pytest.approx(
        (logit(1e-3)[0] - logit(-1e-3)[0]).item() / 2e-3, abs=2e-3
    )
    assert (by_resid[3] @ direction).item() == pytest.approx(by_size.item())


@pytest.mark.parametrize(("family", "gate"), [("gpt2", "budget"), ("gemma3_text", None)])
def test_generating_with_edits_follows_the_runs(family, gate):
    model = tiny.load(family, gate)
    last, source = len(model.encode(PROMPT)) - 1, sc.run(model, OTHER)
    steering = sc.steer("resid", 1, vector=torch.linspace(-3, 3, tiny.WIDTH))
    centring = sc.edit("mlp", function=lambda x: 9 * (x - x.mean(0)))
    cases = [
        ([steering, sc.ablate("pattern", key=0)], None),
        ([centring], None),
        ([sc.ablate("resid", 1, pos=-1)], [sc.ablate("resid", 1, pos=last)]),
        (
            [sc.patch("resid", 1, source=source)],
            [sc.patch("resid", 1, pos=range(last + 1), source=source)],
        ),
    ]
    for edits, in_a_run in cases:
        ids = model.encode(PROMPT)
        for _ in range(6):
            ids.append(
                int(sc.run(model, ids, in_a_run or edits).logits[-1, : model.vocab].argmax())
            )
        assert PROMPT + model.generate(PROMPT, 6, edits=edits) == model.tokenizer.decode(ids[1:])
    assert model.generate(PROMPT, 6, edits=steering) != model.generate(PROMPT, 6)


def test_a_patch_takes_each_runs_own_last_position():
    model = tiny.load()
    source = sc.run(model, " to a")
    run = sc.run(model, PROMPT, sc.patch("final", pos=-1, source=source))
    assert_same(run.logits[-1], source.logits[-1])


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda: sc.ablate("resdi"), "Did you mean 'resid'"),
        (lambda: sc.ablate("open"), "site of this model"),
        (lambda: sc.ablate("mlp_output_scale"), "site of this model"),
        (lambda: sc.ablate("z", layer=3), "no layer 3"),
        (lambda: sc.ablate("z", head=[0, 4]), "no head 4"),
        (lambda: sc.ablate("k", head=4), "no head 4"),
        (
            lambda: sc.ablate("z", [1, 1, 2], [3, 2, 0]),
            r"both lists.*zip\(layers, heads\).*product",
        ),
        (lambda: sc.ablate("pattern", 1, pos=range(3), key=np.arange(2)), "both lists"),
        (lambda: sc.ablate("mlp", (1, 2)), "list of numbers"),
        (lambda: sc.ablate("z", (1, 2), head=0), "list of numbers"),
        (lambda: sc.ablate("z", (0, 1, 2)), r"\(layer, head\) cannot take"),
        (lambda: sc.ablate("z", pos=torch.tensor([True, False])), "cannot take pos"),
        (lambda: sc.steer("resid", 1, vector=torch.nan), "Edit of resid, layer=1.*not finite"),
        (lambda: sc.steer("mlp", 0, vector=torch.inf), "Edit of mlp, layer=0.*not finite"),
        (lambda: sc.patch("resid", source=sc.run(shallow(), PROMPT)), "another size"),
        (lambda: sc.ablate("z", pos=99), "no pos 99"),
        (lambda: sc.ablate("z", pos=-99), "no pos -99"),
        (lambda: sc.ablate("z", pos=1.5), "cannot take pos"),
        (lambda: sc.ablate("mlp", head=0), "Leave head= out"),
        (lambda: sc.ablate("final", layer=0), "Leave the layer out"),
        (lambda: sc.ablate("pattern", pos=2, key=3), "key after its pos"),
        (lambda: sc.steer("resid", vector=[1.0, 2.0]), r"vector is \[2\]"),
        (lambda: sc.edit("z", function=lambda x: None), "has to give a tensor"),
        (lambda: sc.edit("z", function=lambda x: x[..., :3]), "has to give a tensor"),
        (lambda: sc.patch("z", source=sc.run(tiny.load("llama"), " to")), "source run has 2"),
        (lambda: "z", "an edit from"),
    ],
)
def test_what_does_not_exist_is_refused(edit, message):
    for use in (sc.run, lambda model, text, edits: model.generate(text, 2, edits=edits)):
        with pytest.raises(sc.InputError, match=message):
            use(tiny.load("llama"), PROMPT, [edit()])


@pytest.mark.parametrize("site", ["q", "k"])
@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_a_query_or_key_takes_its_gate_term_along(family, site):
    model = tiny.load(family, "budget")
    by_hand, source = ByHand(model), sc.run(model, OTHER)
    (_, other), places = by_hand(OTHER), [(f"rotated {site}", 1), (f"{site} term", 1)]
    taking = {place: lambda x, place=place: x[1].copy_(other[place][1]) for place in places}
    patched = sc.run(model, PROMPT, sc.patch(site, 1, 1, source=source))
    assert_same(patched.logits, by_hand(PROMPT, taking)[0])
    zeroing = dict.fromkeys(places, lambda x: x[1].zero_())
    assert_same(sc.run(model, PROMPT, sc.ablate(site, 1, 1)).logits, by_hand(PROMPT, zeroing)[0])
    assert torch.equal(patched[site, 1][:, 1], source[site, 1][:, 1])


def test_heads_as_a_trace_gives_them_and_indices_as_tensors():
    model = tiny.load()

    def logits(*edits):
        return sc.run(model, PROMPT, edits).logits

    one, other = sc.ablate("z", layer=2, head=1), sc.ablate("z", layer=0, head=3)
    assert torch.equal(logits(sc.ablate("z", (2, 1))), logits(one))
    assert torch.equal(logits(sc.ablate("z", [(2, 1), (0, 3)])), logits(one, other))
    assert torch.equal(logits(sc.ablate("z", torch.tensor(2), torch.tensor([1]))), logits(one))
    as_list, as_tensor = (sc.ablate("mlp", 1, pos=kind([2, 5])) for kind in (list, torch.tensor))
    assert torch.equal(logits(as_tensor), logits(as_list))


def test_a_score_may_be_minus_infinity():
    hiding = sc.steer("scores", 1, pos=4, key=2, vector=-torch.inf)
    assert (sc.run(tiny.load(), PROMPT, hiding)["pattern", 1][:, 4, 2] == 0).all()


def test_the_lens_reads_any_position():
    model, ids = tiny.load(), tiny.load().encode(PROMPT)
    earlier, shorter = sc.run(model, ids).lens(pos=3), sc.run(model, ids[:4]).lens()
    assert earlier["token"].tolist() == shorter["token"].tolist()
    assert earlier["probability"].tolist() == pytest.approx(shorter["probability"].tolist())


def path_by_hand(by_hand, pair, sender, receivers, via):
    (plain, clean), (_, corrupt) = by_hand(pair.clean), by_hand(pair.corrupt)
    held = {layer: clean["z", layer].clone() for layer in range(tiny.LAYERS)}
    held[sender[0]][:, sender[1]] = corrupt["z", sender[0]][:, sender[1]]
    logits, sent = by_hand(
        pair.clean, {("z", at): lambda x, z=z: x.copy_(z) for at, z in held.items()}
    )

    def taking(site, layer):
        heads = [head for at, head in receivers if at == layer]
        return lambda x: x.__setitem__(heads, sent[site, layer][heads])

    if via:
        places = itertools.product([f"rotated {via}", f"{via} term"], range(tiny.LAYERS))
        logits, _ = by_hand(pair.clean, {place: taking(*place) for place in places})
    change = (logits - plain)[-1]
    return (change[pair.answers[0]] - change[pair.wrong_answers[0]]).item()


@pytest.mark.parametrize("via", [None, "q", "k", "v"])
@pytest.mark.parametrize(
    ("family", "gate"),
    [("gpt2", "budget"), ("gpt_neox", None), ("qwen3", "budget"), ("gemma2", None)],
)
def test_path_patching_equals_plain_hooks(family, gate, via):
    model, receivers = tiny.load(family, gate), [(1, 2), (2, 0), (2, 3)]
    task, by_hand = tiny.task(model)[1:], ByHand(model)
    found = sc.patch_paths(model, task, receivers if via else "logits", via).values
    senders = list(np.ndindex(model.shape))
    expected = [[path_by_hand(by_hand, p, s, receivers, via) for s in senders] for p in task.pairs]
    assert abs(found).max() > 1e-3
    np.testing.assert_allclose(found.reshape(2, -1), expected, atol=2e-5)


def test_the_name_movers_queries_hear_the_published_s_inhibition_heads(gpt2):
    task = sc.load_task("ioi", gpt2, 3, corruption="subject swapped")
    effects = sc.patch_paths(gpt2, task, [(9, 9), (9, 6), (10, 0)], "q").values.mean(0)
    strongest = {divmod(int(index), 12) for index in np.argsort(effects, axis=None)[:4]}
    assert strongest == {(7, 3), (7, 9), (8, 6), (8, 10)}


@pytest.mark.parametrize("ablation", ["mean", "zero"])
def test_layers_and_paths_take_an_ablation(ablation):
    model = tiny.load()
    task = tiny.task(model)
    pair, runs = task.pairs[0], [sc.run(model, pair.corrupt) for pair in task.pairs]

    def effect(site, layer, **where):
        mean = torch.cat([run[site, layer][1:] for run in runs]).mean(0) * (ablation == "mean")
        edit = sc.edit(site, layer, **where, function=lambda _: mean[where.get("head", ...)])
        change = (sc.run(model, pair.clean, edit).logits - sc.run(model, pair.clean).logits)[-1]
        return (change[pair.answers[0]] - change[pair.wrong_answers[0]]).item()

    layers = sc.patch_layers(model, task, "mlp", ablation=ablation).values
    assert layers[0, 1, 3] == pytest.approx(effect("mlp", 1, pos=3))
    paths = sc.patch_paths(model, task, ablation=ablation).values
    assert paths[0, 2, 1] == pytest.approx(effect("z", 2, head=1, pos=-1))  # no head comes later
