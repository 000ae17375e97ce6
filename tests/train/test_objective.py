"""The loss against its formula, a gate from outside the library, and the estimate of the cost."""

import pytest
import torch

import sparse_circuits as sc
import tiny
from sparse_circuits.core.gates import GATES, BudgetGate
from sparse_circuits.core.sites import Tape
from sparse_circuits.models.adapter import Adapter
from sparse_circuits.train import cost
from sparse_circuits.train.data import Batches
from sparse_circuits.train.objective import Objective
from sparse_circuits.train.recipe import make_recipe

SMALL = {"steps": 2, "batch": 2, "context": 16, "rank": 2}


def test_the_gradient_is_that_of_the_written_loss(tmp_path):
    model, recipe = tiny.load(), make_recipe(SMALL)
    batch = Batches(model, recipe, None, tmp_path, 0)[0]
    adapter = Adapter(model.network, recipe.gate, 1.5, 2)
    Objective(model.network, adapter, recipe, False).backward(batch, 0.3, 0)

    student, logits = adapter.attached(model.network), Tape()

    def hard_with_soft_gradient(layer, is_open):
        soft = logits[layer].sigmoid()
        return soft + (is_open.double() - soft).detach()

    states = student.hidden(batch.ids, {"gate_logits": logits, "open": hard_with_soft_gradient})
    sparse, dense = (
        (student.unembed(each, batch.columns) + batch.offsets).log_softmax(-1)
        for each in (states, batch.teacher)
    )
    kl = (dense.exp() * (dense - sparse)).sum(-1).mean()
    loss = kl + 0.3 * logits.stack().sigmoid().sum().log()
    parameters = list(adapter.parameters())
    torch.testing.assert_close([p.grad for p in parameters], torch.autograd.grad(loss, parameters))


class SteepGate(BudgetGate):
    def logits(self, *arguments):
        return 2 * super().logits(*arguments)


def test_a_registered_gate_trains_and_loads(tmp_path, monkeypatch):
    dense, settings = tiny.load(dtype="float32"), SMALL | {"validation": [tiny.ROWS[0][0]]}
    with monkeypatch.context() as patch:
        patch.setitem(GATES, "steep", SteepGate)
        sparse = sc.sparsify(dense, tmp_path, gate="steep", **settings)
    gate = sparse.network.blocks[0].gate
    assert (type(gate), sparse.card["gate"]) == (SteepGate, "steep")
    assert gate.u.any()
    with pytest.raises(sc.InputError, match=r"'steep'.*Unknown gate"):
        sc.load_model(tmp_path, base=dense)


def test_the_cost_adds_up_over_stages(monkeypatch):
    monkeypatch.setattr(cost, "matmul_flops", lambda device, dtype: 1000.0)
    recipe = make_recipe(SMALL | {"rank": None, "passes": 1})
    found = cost.training_cost(100, 1, [recipe, recipe], torch.device("cpu"))
    assert found.flops == 2 * 64 * (300 + 101 + 3)
    assert found.seconds == pytest.approx(found.flops / (1000 * cost.EFFICIENCY))
