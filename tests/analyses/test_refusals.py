"""Calls that would give a wrong number are refused, and no bad argument raises a raw exception."""

import functools
import inspect
import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
import transformers as tf

import sparse_circuits as sc
import tiny

PLACE = ["layer", "head", "query", "key"]


def handed(hf):
    return sc.load_model(hf, tokenizer=tiny.tokenizer(), device="cpu")


def test_shares_of_a_task_that_the_model_fails_need_force():
    model, task = tiny.planted()
    graph = sc.attribute_edges(model, task)
    pairs = (replace(p, answers=p.wrong_answers, wrong_answers=p.answers) for p in task.pairs)
    reversed_task = replace(task, pairs=tuple(pairs))
    for analyse in (
        lambda t, **k: sc.explained_effect(model, t, **k),
        lambda t, **k: sc.compare(model, model, t, over="attention-edges", **k),
        lambda t, **k: sc.compare(model, model, t, over="circuit-edges", **k),
        lambda t, **k: sc.trace(model, t, **k),
        lambda t, **k: sc.evaluate_circuit(model, t, [(0, 1)], **k),
        lambda t, **k: sc.faithfulness_curve(model, t, graph, **k),
        lambda t, **k: sc.mib_scores(model, t, graph, **k),
    ):
        analyse(task, force=False)
        with pytest.raises(sc.InputError, match=r"cannot do.*force=True"):
            analyse(reversed_task, force=False)
    assert sc.explained_effect(model, reversed_task, force=True).needed() == 2


def test_an_effect_of_the_wrong_sign_is_nothing_to_explain():
    model, _ = tiny.planted()
    assert len(sc.trace(model, " Mary went to", " John went to", "Mary", "John")) == 2
    with pytest.raises(sc.InputError, match="nothing to explain"):
        sc.trace(model, " Mary went to", " John went to", "John", "Mary", force=True)


@pytest.mark.parametrize(
    "place",
    [
        (100, 0, 3, 1),
        (0, 4, 3, 1),
        (0, 0, 9, 1),
        (0, -1, 3, 1),
        (0, 0, 1, 3),
        "0131",
        (0.5, 1, 3, 1),
    ],
)
def test_attention_edges_that_do_not_exist_are_refused(place):
    model, task = tiny.planted()
    with pytest.raises(sc.InputError, match=r"^edges has"):
        sc.trace(model, task[0], edges=pd.DataFrame([list(place)], columns=PLACE))


@pytest.mark.parametrize(
    ("kind", "level", "message"),
    [
        ("threshold", 1e-5, "nearest has"),
        ("random", 1e-5, "no mask can have"),
        ("noise", -1, "level=-1"),
        ("noise", 1000, "nearest has"),
        ("random", 2, "at most 1"),
    ],
)
def test_a_control_that_cannot_have_its_level_is_refused(kind, level, message):
    with pytest.raises(sc.InputError, match=message):
        sc.control(tiny.load(dtype="float32"), kind, level)


class Lora(torch.nn.Linear):
    __module__ = "peft.tuners.lora.layer"


@pytest.mark.parametrize(
    ("alter", "message"),
    [
        (lambda layer: layer.register_forward_hook(lambda *args: args[2] + 1), "forward hook"),
        (lambda layer: layer.mlp.register_forward_pre_hook(lambda *_: None), "forward hook"),
        (lambda layer: setattr(layer.self_attn.q_proj, "__class__", Lora), "unmerged"),
        (lambda layer: setattr(layer.mlp, "forward", lambda x: 2 * x), "replaced"),
        (lambda layer: torch.nn.utils.parametrizations.weight_norm(layer.mlp.up_proj), "replaced"),
        (lambda layer: layer.to("meta"), "offloaded"),
    ],
)
def test_a_model_that_is_more_than_its_weights_is_refused(alter, message):
    hf = tiny.hf_model("llama")
    hf(torch.tensor([[1, 2]]), output_hidden_states=True)  # transformers adds hooks of its own
    assert handed(hf).is_fast
    alter(hf.model.layers[1])
    with pytest.raises(sc.InputError, match=f"At model.layers.1.*{message}"):
        handed(hf)


def test_a_quantised_folder_is_refused(tmp_path):
    tiny.save("llama", tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "gptq", "bits": 4}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(sc.InputError, match="is quantised"):
        sc.load_model(tmp_path)


def test_a_model_that_reads_ahead_is_refused():
    t5 = tf.T5ForConditionalGeneration(tf.T5Config(d_model=8, d_ff=8, num_layers=1, vocab_size=99))
    for hf in (tiny.hf_model("roberta"), tiny.hf_model("llama", is_causal=False), t5):
        with pytest.raises(sc.InputError, match="not a causal"):
            handed(hf)


@pytest.mark.parametrize("family", ["llama", "olmo", "qwen2"])
def test_a_stray_setting_is_ignored_as_transformers_ignores_it(family):
    hf = tiny.hf_model(family, sliding_window=40, **({} if family == "olmo" else {"clip_qkv": 0.1}))
    ids, model = torch.arange(100)[None], handed(hf)
    assert model.is_fast
    torch.testing.assert_close(
        model.logits(ids), hf(ids, use_cache=False).logits, atol=1e-4, rtol=0
    )


def test_a_loaded_model_does_not_take_another_dtype_or_device(folders, tmp_path):
    dense = sc.load_model(folders[0], device="cpu")
    assert sc.load_model(folders[1], base=dense, device="cpu", dtype="float32").is_sparse
    for option in ({"dtype": "bfloat16"}, {"device": "meta"}):
        with pytest.raises(sc.InputError, match="already loaded"):
            sc.load_model(folders[1], base=dense, **option)
        with pytest.raises(sc.InputError, match="already loaded"):
            sc.sparsify(dense, tmp_path, **option)


def test_a_file_with_the_opposite_sign_is_refused_until_it_is_flipped(tmp_path):
    model, task, file = tiny.load(), tiny.task(tiny.load()), tmp_path / "circuit.json"
    graph = sc.attribute_edges(model, task)
    replace(graph, scores=-graph.scores).top(10).to_json(file)
    with pytest.raises(sc.InputError, match="flip=True"):
        sc.mib_scores(model, task, sc.load_circuit(file))
    flipped = sc.load_circuit(file, flip=True)
    assert sc.mib_scores(model, task, flipped, force=True) == sc.mib_scores(
        model, task, graph, force=True
    )


def test_mibs_own_file_has_the_opposite_sign(gpt2):
    circuit = sc.load_circuit(tiny.shared("reference/mib_ioi_circuit.json"))
    with pytest.raises(sc.InputError, match="flip=True"):
        sc.mib_scores(gpt2, sc.load_task("ioi", gpt2, 2), circuit)


def test_a_stored_circuit_knows_the_prompts_that_it_was_learned_on(tmp_path):
    model, task = tiny.planted()
    sc.attribute_edges(model, task, "learned", updates=1).top(9).to_json(tmp_path / "a.json")
    with pytest.raises(sc.InputError, match="learned on 4 of these 4"):
        sc.evaluate_circuit(model, task, sc.load_circuit(tmp_path / "a.json"), force=False)


def test_what_is_too_large_is_refused_by_a_stated_limit(gpt2, tmp_path):
    with pytest.raises(sc.InputError, match="limit for tracing GPT-2, which is 527"):
        sc.trace(gpt2, " a" + " to" * 998, " the" + " to" * 998, "Mary", "John")
    with pytest.raises(sc.InputError, match="1,024 tokens"):
        gpt2.generate("word " * 2_000_000)
    with pytest.raises(sc.InputError, match=r"grid=.*10000"):
        sc.explained_effect(tiny.load(), tiny.task(tiny.load()), grid=10**9)
    sizes = {"n_layers": 8192, "n_heads": 1, "d_model": 8, "parallel_attn_mlp": False}
    (tmp_path / "deep.json").write_text(json.dumps({"cfg": sizes, "edges": {}}))
    with pytest.raises(sc.InputError, match=r"n_layers=8192.*256"):
        sc.load_circuit(tmp_path / "deep.json")


def test_a_lone_name_works_and_an_unknown_option_is_named():
    model, task = tiny.load(), tiny.task(tiny.load())
    assert sc.skills(model, names="ioi", n=2)["skill"].tolist() == ["ioi"]
    for options in ({"metric": "kl"}, {"over": "attention-edges", "plain": True}):
        with pytest.raises(sc.InputError, match=f"argument '{list(options)[-1]}'. It takes: model"):
            sc.compare(model, model, task, **options, force=True)


BAD = [
    None,
    -1,
    1.5,
    float("nan"),
    10**30,
    "",
    "?",
    b"x",
    [],
    [None],
    {"a": 1},
    object(),
    np.zeros((2, 2)),
]


@functools.cache
def valid_calls():
    model, task = tiny.planted()
    graph, one = sc.attribute_edges(model, task), task[0]
    on_task = [
        "score_task",
        "patch_heads",
        "patch_layers",
        "patch_paths",
        "explained_effect",
        "attribute_edges",
    ]
    calls = dict.fromkeys([*on_task, "trace"], (model, one))
    calls |= {name: (model, one, graph.top(3)) for name in ("evaluate_circuit", "mib_scores")}
    return calls | {
        "faithfulness_curve": (model, one, graph, 0.9),
        "compare": (model, model, one),
        "run": (model, " to"),
        "decoy": (model, []),
        "profile_heads": (model, [" Mary went to"]),
        "view": (sc.trace(model, one),),
        "control": (model, "random", 0.5),
        "head_patterns": (model, " to", [(0, 0)]),
        "head_statistics": (model, [(0, 0)]),
        "salient_tokens": (model, (0, 0)),
        "relation_scores": (model, [("Mary", "John")], [(0, 0)]),
        "mediation": (model, [" Mary went to"]),
        "measure": (model, [" Mary went to"]),
        "skills": (model, None, ["ioi"], 1),
        "load_task": (tiny.RECORDS, model),
        "load_circuit": (tiny.ROOT / "tests" / "released" / "v1" / "circuit.json",),
    }


# The few of those values that do mean something for a parameter. Any default does too.
TWO_HEADS = repr(np.zeros((2, 2)))
MEANINGFUL = {
    "cache": ["''", "'?'"],
    "circuit": ["[]", TWO_HEADS],
    "corruption": ["''"],
    "edits": ["[]"],
    "heads": ["None", TWO_HEADS],
    "profiles": ["[]"],
    "prompt": ["''", "'?'"],
    "tolerance": ["None", "1.5", repr(10**30)],
    "traces": ["[]", "[None]"],
}
BUT_NOT = {("trace", "prompt", "''"), ("view", "traces", "[]"), ("view", "traces", "[None]")}
BUT_NOT |= {("mib_scores", "circuit", value) for value in MEANINGFUL["circuit"]}


@pytest.mark.parametrize("name", valid_calls())
def test_every_bad_argument_is_refused(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # some of these are valid names of a cache
    function = getattr(sc, name)
    parameters = inspect.signature(function).parameters
    for parameter in parameters.keys() - {"force"}:
        valid = [repr(parameters[parameter].default), *MEANINGFUL.get(parameter, [])]
        for value in BAD:
            given = dict(zip(parameters, valid_calls()[name], strict=False)) | {parameter: value}
            given |= {"force": True} if "force" in parameters else {}
            first = given.pop(next(iter(parameters)))
            if repr(value) not in valid or (name, parameter, repr(value)) in BUT_NOT:
                with pytest.raises(sc.InputError):
                    function(first, **given)
            elif parameter != "cache":  # which has tests of its own
                assert function(first, **given) is not None


def test_a_corrupt_prompt_that_keeps_the_answer_has_nothing_to_explain(gpt2):
    row = tiny.RECORDS[0] | {"corrupt": tiny.ROWS[0][0].replace("drink", "book")}
    task, quick = sc.load_task([row], gpt2), {"ranking": "random", "grid": 3}
    with pytest.raises(sc.InputError, match=r"nothing to explain.*scores \d\.\d+.*force=True"):
        sc.compare(gpt2, gpt2, task, **quick)
    result = sc.compare(gpt2, gpt2, task, force=True, **quick)
    assert "nothing to explain" in repr(result)
    assert "ratio" not in repr(result)


def test_one_prompt_with_a_clear_effect_is_evaluated(gpt2):
    """Its twin keeps over half of the metric, and still differs by far more than rounding."""
    task = sc.load_task("ioi", gpt2, 16)
    scores = sc.score_task(gpt2, task)
    share = scores.corrupt / scores.clean
    index = int(np.flatnonzero((scores.clean > 0) & (share > 0.5) & (share < 0.75))[0])
    every_head = list(np.ndindex(gpt2.shape))
    assert sc.evaluate_circuit(gpt2, task[index], every_head).faithfulness == pytest.approx(1, 1e-3)


def test_prompts_without_twins_cannot_be_patched():
    model, _ = tiny.planted()
    task = sc.trace(model, " Mary went to", answer="Mary").task
    for analyse in (sc.patch_heads, sc.patch_layers, sc.score_task, sc.attribute_edges):
        with pytest.raises(sc.InputError, match="no corrupt twins"):
            analyse(model, task)
