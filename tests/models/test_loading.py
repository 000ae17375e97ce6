"""Loading models and adapters, and every way that it is refused."""

import json
import re
import shutil
import types
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import transformers
from huggingface_hub import errors as hub

import sparse_circuits as sc
import tiny
from sparse_circuits.models import sources
from sparse_circuits.models.families import describe
from sparse_circuits.support import runtime


@pytest.fixture
def adapter(folders, tmp_path):
    return Path(shutil.copytree(folders[1], tmp_path / "adapter"))


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_an_adapter_on_the_wrong_base_is_refused(adapter):
    with pytest.raises(sc.InputError, match="trained on other weights"):
        sc.load_model(adapter, base=tiny.hf_model("gpt2", seed=1), tokenizer=tiny.tokenizer())


def test_an_adapter_leaves_a_loaded_base_dense(folders):
    dense, ids = sc.load_model(folders[0]), [[0, 5, 6, 7]]
    before = dense.logits(ids)
    assert torch.equal(
        sc.load_model(folders[1], base=dense).logits(ids), sc.load_model(folders[1]).logits(ids)
    )
    assert torch.equal(dense.logits(ids), before)


@pytest.mark.parametrize("name", ["card.json", "weights.safetensors"])
def test_a_cut_off_file_is_refused(adapter, name):
    (adapter / name).write_bytes((adapter / name).read_bytes()[:-40])
    with pytest.raises(sc.InputError, match="cut off"):
        sc.load_model(adapter)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"version": 3}, "Upgrade"),
        ({"version": None}, "no valid version"),
        ({"base": {}}, "lacks a field"),
        ({"rank": 10**9}, "rank=1000000000"),
        ({"rank": 3}, "does not fit"),
        ({"sha256": "0"}, "damaged"),
    ],
)
def test_a_wrong_card_is_refused(adapter, changes, message):
    edit(adapter / "card.json", **changes)
    with pytest.raises(sc.InputError, match=message):
        sc.load_model(adapter)


def test_other_libraries_cannot_load_an_adapter_without_its_gates(adapter):
    assert not (adapter / "adapter_config.json").exists()  # the file that peft looks for
    with pytest.raises((OSError, ValueError)):
        transformers.AutoModelForCausalLM.from_pretrained(adapter)


def test_a_failure_is_refused_in_the_hubs_own_words(monkeypatch):
    def fail(*_, **__):
        raise OSError("You are trying to access a gated repo.")

    monkeypatch.setattr(transformers.PreTrainedConfig, "get_config_dict", fail)
    with pytest.raises(sc.InputError, match=r"'someone/something': You are trying to access a"):
        sc.load_model("someone/something")


def test_remote_code_does_not_run_unasked(tmp_path):
    (tmp_path / "code.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = {"model_type": "custom", "auto_map": {"AutoConfig": "code.Config"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(sc.InputError, match="trust_remote_code"):
        sc.load_model(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_pickled_weights_are_never_read(tmp_path):
    tiny.save("gpt2", tmp_path)
    (tmp_path / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(sc.InputError, match="pickled"):
        sc.load_model(tmp_path)


def test_a_folder_without_a_tokenizer_is_refused(tmp_path):
    tiny.hf_model("gpt2").save_pretrained(tmp_path)
    with pytest.raises(sc.InputError, match="tokenizer"):
        sc.load_model(tmp_path)


def test_a_model_that_cannot_fit_is_refused_from_its_configuration(tmp_path, monkeypatch):
    transformers.OlmoConfig().save_pretrained(tmp_path)  # 7B, with no weights to read
    monkeypatch.setattr(runtime, "free_bytes", lambda device: 16 * 2**30)
    with pytest.raises(sc.InputError, match=r"needs 25.7 GiB, and 16.0 GiB is free"):
        sc.load_model(tmp_path)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ("./no/such/folder", {}, "not a folder with a model"),
        (3, {}, "Cannot load a int"),
        ("gpt2", {"device": "quantum"}, "not available"),
        ("gpt2", {"dtype": "float16"}, "Unknown dtype"),
    ],
)
def test_bad_arguments_are_refused(model, options, message):
    with pytest.raises(sc.InputError, match=message):
        sc.load_model(model, **options)


def test_a_cpu_build_beside_a_gpu_is_flagged(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.setattr(shutil, "which", lambda name: name)
    with pytest.warns(UserWarning, match="cannot use it.*CUDA build"):
        assert runtime.pick_device(None).type == "cpu"


@pytest.mark.parametrize(
    ("kind", "status", "message"),
    [
        (hub.HfHubHTTPError, 429, "The hub says no"),
        (hub.RevisionNotFoundError, 404, "The hub says no"),
        (hub.RemoteEntryNotFoundError, 404, "no safetensors weights"),
        (hub.LocalEntryNotFoundError, None, "The hub says no"),
    ],
)
def test_the_real_cause_is_named_when_weights_do_not_come(monkeypatch, kind, status, message):
    def fail(*_, **__):
        response = types.SimpleNamespace(headers={}, request=None, status_code=status)
        said = "The hub says no."
        raise kind(said, response=response) if status else kind(said)

    config = tiny.hf_model("gpt2").config.to_dict()
    monkeypatch.setattr(
        transformers.PreTrainedConfig, "get_config_dict", lambda *_, **__: (dict(config), {})
    )
    monkeypatch.setattr(sources, "hf_hub_download", fail)
    with pytest.raises(sc.InputError, match=message):
        sc.load_model("someone/something", revision="step7")


@pytest.mark.parametrize("route", ["config", "index"])
def test_no_file_can_point_to_a_pickle(tmp_path, route):
    tiny.save("gpt2", tmp_path)
    (tmp_path / "model.safetensors").rename(tmp_path / "adapter_model.bin")
    if route == "config":
        edit(tmp_path / "config.json", transformers_weights="adapter_model.bin")
    else:
        index = {"metadata": {}, "weight_map": {"lm_head.weight": "adapter_model.bin"}}
        (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(sc.InputError, match="pickled"):
        sc.load_model(tmp_path)


def test_a_folder_with_a_peft_adapter_is_refused(tmp_path):
    tiny.save("gpt2", tmp_path)
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.raises(sc.InputError, match="Merge it"):
        sc.load_model(tmp_path)


def test_a_hub_model_records_its_commit(monkeypatch, folders):
    monkeypatch.setattr(sources, "KNOWN", {})  # so that nothing pins it
    for revision in (None, "main"):
        model = sc.load_model("openai-community/gpt2", revision=revision)
        assert re.fullmatch("[0-9a-f]{40}", model.revision)
    with pytest.raises(sc.InputError, match="name on the hub"):
        sc.load_model(folders[0], revision="main")


def test_two_adapters_of_one_base_have_their_own_names(folders, tmp_path):
    copy = shutil.copytree(folders[1], tmp_path / "other")
    assert sc.load_model(copy).name != sc.load_model(folders[1]).name


def test_longrope_is_refused_past_its_switch():
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 12}
    rope |= {"short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "factor": 4.0}
    model = sc.load_model(tiny.hf_model("llama", rope_parameters=rope), tokenizer=tiny.tokenizer())
    with pytest.raises(sc.InputError, match="context window of 12"):
        tiny.task(model)
    assert len(sc.load_task(tiny.RECORDS[1:], model)) == 2


def test_a_token_without_an_embedding_is_named():
    tokenizer = tiny.tokenizer().__class__(tokenizer_object=tiny.tokenizer().backend_tokenizer)
    tokenizer.bos_token = tiny.END
    tokenizer.add_tokens([f"<new{n}>" for n in range(9)])
    model = sc.load_model(tiny.hf_model("gpt2"), tokenizer=tokenizer)
    with pytest.raises(sc.InputError, match=r"'<new8>' has no embedding.*resize"):
        sc.measure(model, ["The <new8> key"])


class WithoutFloat64(torch.Tensor):
    """Stands in for a tensor on MPS."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        result = super().__torch_function__(function, types, args, kwargs)
        if function is torch.Tensor.cpu:
            return result.as_subclass(torch.Tensor)
        if isinstance(result, cls) and result.as_subclass(torch.Tensor).dtype == torch.float64:
            raise TypeError("MPS has no float64.")
        return result


def test_the_load_check_needs_no_float64_on_the_device():
    model = tiny.load(dtype="float32")
    assert model.agrees_with(lambda ids: model.logits(ids).as_subclass(WithoutFloat64))
    with pytest.raises(TypeError, match="MPS"):
        torch.ones(1).as_subclass(WithoutFloat64).double()


def test_a_configuration_with_a_wrong_type_is_refused(tmp_path):
    config = Path(tiny.save("llama", tmp_path), "config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"hidden_size": 32.0}))
    with pytest.raises(sc.InputError, match="hidden_size"):
        sc.load_model(tmp_path)


@pytest.mark.parametrize("layers", [1, 2])
@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_the_bfloat16_load_check_notices_missing_layers(monkeypatch, family, layers):
    def cut_short(hf):
        return replace(describe(hf), blocks=describe(hf).blocks[:layers])

    monkeypatch.setattr("sparse_circuits.models.load.describe", cut_short)
    assert not sc.load_model(
        tiny.hf_model(family), tokenizer=tiny.tokenizer(), dtype="bfloat16"
    ).is_fast


def test_weights_are_read_straight_onto_the_device(folders, monkeypatch):
    real, places = transformers.AutoModelForCausalLM.from_pretrained, []
    monkeypatch.setattr(
        transformers.AutoModelForCausalLM,
        "from_pretrained",
        lambda *args, **options: places.append(options["device_map"]) or real(*args, **options),
    )
    assert sc.load_model(folders[0], device="cpu").is_fast
    assert places == [torch.device("cpu")]
