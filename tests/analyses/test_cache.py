"""The result cache: it resumes, and is never stale."""

import subprocess
import sys
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import sparse_circuits as sc
import tiny
from sparse_circuits.analyses import cache as chunks
from sparse_circuits.analyses.code_version import code_version, describe_module
from sparse_circuits.analyses.controls import with_threshold
from sparse_circuits.analyses.recorders import CircuitRecorder, HeadRecorder
from sparse_circuits.core import heads


@pytest.fixture
def recorded(monkeypatch):
    """The pairs that were really run."""
    pairs, record = [], HeadRecorder.parts
    monkeypatch.setattr(HeadRecorder, "parts", lambda e, p: (pairs.extend(p), record(e, p))[1])
    return pairs


def test_only_new_prompts_are_run(tmp_path, recorded):
    model = tiny.load()
    task = tiny.task(model)
    sc.explained_effect(model, task[:2], cache=tmp_path, force=True)
    recorded.clear()
    resumed = sc.explained_effect(model, task, threshold=0.5, cache=tmp_path, force=True)
    assert set(recorded) == {task.pairs[2]}
    np.testing.assert_allclose(
        resumed.values, sc.explained_effect(model, task, force=True).values, atol=1e-9
    )


def test_whatever_changes_a_result_changes_its_key(tmp_path):
    base = tiny.load()
    models = [base, tiny.load("llama"), tiny.gated(base), tiny.gated(base, seed=1)]
    models += [with_threshold(base, 0.1), with_threshold(base, 0.2)]
    cases = [(model, tiny.task(base), {}) for model in models]
    for options in (
        {"metric": "prob-diff"},
        {"bos": False},
        {"metric": lambda x, _: x[1]},
        {"metric": lambda x, _: x[2]},
    ):
        cases.append((base, tiny.task(base, **options), {}))
    for options in ({"ablation": "zero"}, {"ablation": "mean"}, {"ranking": "signed"}, {"grid": 4}):
        cases.append((base, tiny.task(base), options))
    cases.append((base, tiny.task(base)[:2], {"ablation": "mean"}))
    for model, task, options in cases:
        cached, fresh = (
            sc.explained_effect(model, task, cache=c, **options, force=True)
            for c in (tmp_path, None)
        )
        np.testing.assert_allclose(cached.values, fresh.values, atol=1e-9)


def test_new_code_or_a_damaged_entry_is_computed_again(tmp_path, recorded, monkeypatch):
    model = tiny.load()
    sc.patch_heads(model, tiny.task(model), cache=tmp_path)
    next(tmp_path.iterdir()).write_bytes(b"cut")
    sc.patch_heads(model, tiny.task(model), cache=tmp_path)
    assert len(recorded) == 4
    monkeypatch.setattr(chunks, "code_version", lambda: "edited")
    sc.patch_heads(model, tiny.task(model), cache=tmp_path)
    assert len(recorded) == 7


def test_two_runs_can_share_a_cache(tmp_path):
    model = tiny.load()
    task = tiny.task(model)
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lambda _: sc.patch_heads(model, task, cache=tmp_path), range(2))
    np.testing.assert_allclose(first.values, second.values, atol=1e-9)
    assert len(list(tmp_path.iterdir())) == len(task)


def described(source):
    module = types.ModuleType("mine")
    exec(source, vars(module))
    return describe_module(module)


def test_the_key_follows_code_and_not_its_prose_or_layout():
    first = described('def f():\n    """Old."""\n    return 1\n')
    assert described('"""Top."""\n\ndef f():  # Why.\n    """New."""\n    return (1)\n') == first


@pytest.mark.parametrize(
    "source",
    [
        "def f(): return {}",
        "def f(x): return einsum('a b, b c -> a c', x) if {} else x",
        "def f(x): return einsum('a b -> b {}', x)",
        "def f(x={}): return x",
        "def f(): return lambda: {}",
        "LIMIT = {}",
        "TABLE = dict(a=lambda: {})",
        "class A:\n    size = {}",
        "class A:\n    @property\n    def f(self): return {}",
        "import functools\n@functools.cache\ndef f(): return {}",
    ],
)
def test_any_change_to_loaded_code_changes_the_key(source):
    assert described(source.format(0)) != described(source.format(1))


def test_the_key_changes_within_a_process_and_is_the_same_in_another(monkeypatch):
    program = "from sparse_circuits.analyses.code_version import *; print(code_version())"
    sc.patch_heads(tiny.load(), tiny.task(tiny.load()))
    before = code_version()
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == before
    monkeypatch.setattr(heads.order_heads, "__code__", (lambda a, b, signed: a).__code__)
    assert code_version() != before


def test_the_cache_sees_an_edit_of_a_handed_over_model(tmp_path):
    hf = tiny.hf_model("gpt2")
    model = sc.load_model(hf, tokenizer=tiny.tokenizer(), device="cpu")
    task, matrix = tiny.task(model), hf.transformer.h[1].attn.c_proj.weight.data
    for edit in (lambda: None, matrix[:8].zero_, matrix.neg_, lambda: matrix.copy_(matrix.flip(1))):
        edit()
        cached, fresh = (sc.score_task(model, task, cache=c).clean for c in (tmp_path, None))
        assert cached.tolist() == fresh.tolist()


def test_free_memory_decides_neither_the_parts_of_an_attribution_nor_their_keys(
    tmp_path, monkeypatch
):
    model = tiny.load()
    task = sc.load_task("ioi", model, 23)
    monkeypatch.setattr(chunks, "code_version", lambda: "the same, though patched below")
    for size in (3, 50):
        monkeypatch.setattr(CircuitRecorder, "batch_size", lambda *_, size=size, **__: size)
        sc.attribute_edges(model, task, "eap", cache=tmp_path)
        assert len(list(tmp_path.iterdir())) == 2
