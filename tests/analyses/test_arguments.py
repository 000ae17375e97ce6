"""The forms that arguments may take, and the modes in which a caller may be."""

import contextlib
import inspect

import numpy as np
import pytest
import torch

import sparse_circuits as sc
import tiny

SMALL = {"steps": 2, "batch": 2, "context": 32, "rank": 2}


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
    "load_mechanism",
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
    curve = sc.explained_effect(
        model, task, ranking="random", seed=np.int64(1), grid=np.int8(4), force=True
    )
    assert curve.prompts == 2
    assert len(sc.attribute_edges(model, task, steps=np.int64(2)).top(np.int64(30))) > 0
    assert sc.measure(model, ["The key"], context=np.int64(3)).density == 1


@contextlib.contextmanager
def rounded_products():
    """On a CPU, this setting is what TF32 is on a GPU."""
    torch.set_float32_matmul_precision("medium")
    try:
        yield
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("mode", [lambda: torch.autocast("cpu", torch.bfloat16), rounded_products])
def test_results_are_exact_whatever_the_callers_precision(folders, mode):
    def results():
        model, seen = sc.load_model(folders[1]), []
        task, text = tiny.task(model), tiny.ROWS[0][0]
        spy = sc.edit("mlp", 0, function=lambda x: seen.append(precisions()) or x)
        run = sc.run(model, text, spy)
        assert seen == [(False, False)]
        effects = sc.patch_heads(model, task).values
        return effects, run.logits, model.logits(task.pairs[0].clean), run.top()["probability"]

    def precisions():
        backends = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul
        is_rounded = any(backend.fp32_precision in ("tf32", "bf16") for backend in backends)
        return is_rounded, torch.is_autocast_enabled("cpu")

    exact = results()
    with mode():
        assert any(precisions())
        for ours, theirs in zip(results(), exact, strict=True):
            np.testing.assert_array_equal(ours, theirs)
