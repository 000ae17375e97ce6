"""Ordinary calls that could give a wrong number without a word, or a raw exception."""

import errno
import inspect
import json
import math
import re
import shutil

import numpy as np
import pytest
import torch

import sparse_circuits as sc
import tiny
from sparse_circuits.cli import main
from sparse_circuits.files import SCRATCH

IDS = torch.arange(5, 20)[None]
SMALL = {"steps": 2, "batch": 2, "context": 32, "rank": 2}


@pytest.mark.parametrize("family", ["gpt2", "gpt_neox", "qwen2", "gemma2"])
def test_compatibility_mode_keeps_a_sparse_model(family):
    model = tiny.load(family, "budget", "float32")
    before, bridge = model.logits(IDS), model.to_transformer_lens()
    bridge.enable_compatibility_mode(disable_warnings=True)
    torch.testing.assert_close(
        bridge(IDS).log_softmax(-1), before.log_softmax(-1), atol=1e-4, rtol=0
    )
    assert torch.equal(model.logits(IDS), before)


def test_a_loaded_circuit_is_ranked_by_all_its_scores(tmp_path):
    model, task = tiny.load(), tiny.task(tiny.load())
    graph = sc.attribute_edges(model, task)
    graph.top(0).to_json(tmp_path / "importances.json")
    loaded = sc.load_circuit(tmp_path / "importances.json")
    assert sc.mib_scores(model, task, loaded) == sc.mib_scores(model, task, graph)
    ours, theirs = (sc.faithfulness_curve(model, task, g, grid=5) for g in (graph, loaded))
    assert (ours.x.tolist(), ours.mean.tolist()) == (theirs.x.tolist(), theirs.mean.tolist())


def test_few_prompts_give_no_interval_and_no_verdict():
    model, task = tiny.planted()
    result = sc.compare(model, model, task[0])
    assert np.isnan(result.interval).all()
    assert (result.ratio, result.verdict) == (1, "open")
    assert "at least 20 prompts), on 1 prompt." in repr(result)


def test_a_corrupt_prompt_that_keeps_the_answer_has_nothing_to_explain(gpt2):
    row = tiny.RECORDS[0] | {"corrupt": tiny.ROWS[0][0].replace("drink", "book")}
    task, quick = sc.load_task([row], gpt2), {"ranking": "random", "grid": 3}
    with pytest.raises(sc.InputError, match=r"nothing to explain.*scores \d\.\d+.*force=True"):
        sc.compare(gpt2, gpt2, task, **quick)
    result = sc.compare(gpt2, gpt2, task, force=True, **quick)
    assert "nothing to explain" in repr(result)
    assert "ratio" not in repr(result)


def test_two_adapters_of_one_base_have_their_own_names(folders, tmp_path):
    copy = shutil.copytree(folders[1], tmp_path / "other")
    assert sc.load_model(copy).name != sc.load_model(folders[1]).name


def test_the_cache_sees_an_edit_of_a_handed_over_model(tmp_path):
    hf = tiny.hf_model("gpt2")
    model = sc.load_model(hf, tokenizer=tiny.tokenizer(), device="cpu")
    task, matrix = tiny.task(model), hf.transformer.h[1].attn.c_proj.weight.data
    for edit in (lambda: None, matrix[:8].zero_, matrix.neg_, lambda: matrix.copy_(matrix.flip(1))):
        edit()
        cached, fresh = (sc.score_task(model, task, cache=c).clean for c in (tmp_path, None))
        assert cached.tolist() == fresh.tolist()


def test_masses_of_other_prompts_cannot_be_paired():
    first, second = (sc.mediation(tiny.load(), [row[0]]) for row in tiny.ROWS[:2])
    with pytest.raises(sc.InputError, match="different prompts"):
        first.against(second)


def test_longrope_is_refused_past_its_switch():
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 12}
    rope |= {"short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "factor": 4.0}
    model = sc.load_model(tiny.hf_model("llama", rope_parameters=rope), tokenizer=tiny.tokenizer())
    with pytest.raises(sc.InputError, match="context window of 12"):
        tiny.task(model)
    assert len(sc.load_task(tiny.RECORDS[1:], model)) == 2


def test_a_bridge_that_disagrees_with_transformers_is_refused():
    hf = tiny.hf_model("gpt2", scale_attn_weights=False)
    model = sc.load_model(hf, tokenizer=tiny.tokenizer())
    with pytest.raises(sc.InputError, match="other logits than transformers"):
        sc.patch_heads(model, tiny.task(model), plain=True)


def test_a_run_resumes_neither_in_another_dtype_nor_from_a_damaged_checkpoint(
    tmp_path, monkeypatch
):
    settings = SMALL | {"checkpoint_every": 1}
    with monkeypatch.context() as patch:
        patch.setattr("sparse_circuits.train.loop.rate_factor", lambda _, step: 1 / (1 - step))
        with pytest.raises(ZeroDivisionError):
            sc.sparsify(tiny.load(dtype="float32"), tmp_path, **settings)
    with pytest.raises(sc.InputError, match="dtype was 'float32' and is now 'bfloat16'"):
        sc.sparsify(tiny.load(dtype="bfloat16"), tmp_path, **settings)
    file = tmp_path / "checkpoint.safetensors"
    file.write_bytes(file.read_bytes()[:-4096] + bytes(4096))
    with pytest.raises(sc.InputError, match=r"damaged.*delete it"):
        sc.sparsify(tiny.load(dtype="float32"), tmp_path, **settings)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_gradients_work_whatever_the_callers_mode(tmp_path, mode):
    with mode():
        model = sc.load_model(tiny.hf_model("llama"), tokenizer=tiny.tokenizer())
        task = tiny.task(model)
        sparse = sc.sparsify(model, tmp_path, **SMALL)
        assert sc.attribute_edges(sparse, task).scores.any()
        assert sc.patch_heads(sparse, task, method="gradient").values.any()
        assert sc.mediation(sparse, [tiny.ROWS[0][0]]).links


NOT_ANALYSES = {
    "InputError",
    "Study",
    "load_circuit",
    "load_model",
    "load_task",
    "plot",
    "view",
    "sparsify",
    *("ablate", "edit", "patch", "steer"),
}


@pytest.mark.parametrize("name", sorted(set(sc.__all__) - NOT_ANALYSES))
def test_a_name_in_place_of_a_model_is_refused(name):
    parameters = inspect.signature(getattr(sc, name)).parameters.values()
    needed = [p for p in parameters if p.default is p.empty and p.kind is not p.VAR_KEYWORD]
    with pytest.raises(sc.InputError, match=f"^{name} cannot take .*a model from load_model"):
        getattr(sc, name)(*["gpt2"] * len(needed))


def test_numpy_numbers_and_a_lone_skill_work(tmp_path):
    model, numbers = tiny.load(), {name: np.int64(value) for name, value in SMALL.items()}
    card = sc.sparsify(model, tmp_path, np.float32(0.5), rehearse="ioi", **numbers).card
    assert (card["rehearsed"], card["rank"]) == (["ioi"], 2)
    task = sc.load_task("ioi", model, np.int64(2), np.int32(1))
    curve = sc.explained_effect(model, task, ranking="random", seed=np.int64(1), grid=np.int8(4))
    assert curve.prompts == 2
    assert len(sc.attribute_edges(model, task, steps=np.int64(2)).top(np.int64(30))) > 0
    assert sc.measure(model, ["The key"], context=np.int64(3)).density == 1


def test_a_token_without_an_embedding_is_named():
    tokenizer = tiny.tokenizer().__class__(tokenizer_object=tiny.tokenizer().backend_tokenizer)
    tokenizer.bos_token = tiny.END
    tokenizer.add_tokens([f"<new{n}>" for n in range(9)])
    model = sc.load_model(tiny.hf_model("gpt2"), tokenizer=tokenizer)
    with pytest.raises(sc.InputError, match=r"'<new8>' has no embedding.*resize"):
        sc.measure(model, ["The <new8> key"])


def test_a_full_disk_is_one_line_and_a_resume_leaves_nothing_hidden(tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr("os.fsync", full)
        with pytest.raises(
            sc.InputError, match=f"^Cannot write to the folder {tmp_path} .No space"
        ):
            sc.sparsify(tiny.load(), tmp_path, **SMALL)
    (tmp_path / f"{SCRATCH}of-a-killed-run").mkdir()
    sc.sparsify(tiny.load(), tmp_path, **SMALL)
    assert {path.name for path in tmp_path.rglob(".*")} <= {".sparse-circuits.lock"}


def test_a_users_metric_is_not_judged_by_its_sign(recwarn):
    task = tiny.task(tiny.load(), metric=lambda x, row: x.log_softmax(0)[row["answer_ids"][0]])
    scores = sc.score_task(tiny.load(), task)
    assert (scores.clean < 0).all()
    assert math.isnan(scores.accuracy)
    assert not recwarn


@pytest.mark.parametrize(("family", "gate"), [("gpt2", "budget"), ("gemma3_text", None)])
def test_generate_follows_the_logits(family, gate):
    model, prompt = tiny.load(family, gate), tiny.ROWS[2][0]
    ids = model.encode(prompt)
    for _ in range(9):
        ids.append(int(model.logits(ids)[0, -1, : model.vocab].argmax()))
    assert prompt + model.generate(prompt, tokens=9) == model.tokenizer.decode(ids[1:])
    first, again, other = (model.generate(prompt, 9, 1.0, seed) for seed in (0, 0, 1))
    assert first == again != other


@pytest.mark.parametrize("family", tiny.GEMMAS)
def test_gemma_is_refused_by_name_where_heads_do_not_add_up(family):
    model = tiny.load(family)
    for analyse in (
        lambda: sc.attribute_edges(model, tiny.task(model)),
        lambda: sc.head_statistics(model),
    ):
        with pytest.raises(sc.InputError, match=family):
            analyse()


def test_compare_names_its_heads_and_can_skip_the_loss(folders, tmp_path, capsys):
    command = ["compare", *folders, "--task", "ioi", "-n", "2", "--force", "--no-loss"]
    assert main([*command, "--out", str(tmp_path)]) == 0
    models = [sc.load_model(folder) for folder in folders]
    head = sc.compare(*models, sc.load_task("ioi", models[0], 2)).dense.heads().iloc[0]
    assert f"keep each: {head['layer']:.0f}.{head['head']:.0f} (" in capsys.readouterr().out
    panel = json.loads((tmp_path / "explained_effect.json").read_text())["headline"]["panels"][
        "IOI"
    ]
    assert "loss" not in panel["price"]


def test_the_manual_lists_every_public_name():
    manual = (tiny.ROOT / "docs" / "api.md").read_text()
    assert set(re.findall(r"\bsc\.(\w+)", manual)) == set(sc.__all__)
    assert all(getattr(sc, name).__name__ == name for name in sc.__all__)


def test_two_task_files_of_one_name_get_their_own_titles(tmp_path):
    files = [tmp_path / folder / "task.json" for folder in "ab"]
    for file in files:
        file.parent.mkdir()
        file.write_text(json.dumps(tiny.RECORDS))
    tasks = sc.Study("mine", {"out": str(tmp_path), "__annotations__": {"out": str}}).tasks(
        files, tiny.load(), 2
    )
    assert [task.title for task in tasks] == ["task", "task (2)"]
