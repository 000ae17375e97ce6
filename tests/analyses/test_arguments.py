"""The forms that arguments may take, and the modes in which a caller may be."""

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
