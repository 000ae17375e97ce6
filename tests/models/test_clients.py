"""The recipes of docs/exchange.md, in an environment that does not have this package."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import sparse_circuits as sc
import tiny

pytestmark = pytest.mark.slow
PAGE = (tiny.ROOT / "docs" / "exchange.md").read_text()
TEXTS = [row[0] for row in tiny.ROWS]


def block(having):
    (found,) = (code for code in re.findall(r"```\w+\n(.*?)```", PAGE, re.S) if having in code)
    return found


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    """Runs a command beside an exported GPT-2. TEST_CLIENTS names an environment to reuse."""
    folder = tmp_path_factory.mktemp("clients")
    prefix = Path(os.environ.get("TEST_CLIENTS") or folder / "env")
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    variables |= {"PATH": f"{prefix / 'bin'}:{os.environ['PATH']}", "HF_HOME": str(folder / "hf")}

    def run(*command):
        subprocess.run(command, cwd=folder, env=variables, check=True)
        return folder

    if not prefix.exists():
        run(sys.executable, "-m", "venv", prefix)
        run("pip", "install", "-q", f"torch=={torch.__version__}")
        run("sh", "-c", block("pip install"))
    run("python", "-c", "import importlib.util as u; assert not u.find_spec('sparse_circuits')")
    sc.load_model("sparse-gpt2").save_pretrained(folder / "sparse-gpt2-hf")
    return run


LOGITS = f"""
batch = tokenizer({TEXTS}, padding=True, return_tensors="pt")
ids, mask = batch["input_ids"], batch["attention_mask"]
cache = model(ids[:, :-1], attention_mask=mask[:, :-1]).past_key_values
cached = model(ids[:, -1:], attention_mask=mask, past_key_values=cache).logits[:, 0]
found = {{"padded": model(**batch).logits[mask.bool()], "cached": cached}}
"""
SAVE = "\nfrom safetensors.torch import save_file; save_file(found, 'found.safetensors')"


@pytest.mark.parametrize("name", ["sparse-gpt2", "sparse-smollm2"])
def test_transformers_gives_our_logits(client, tmp_path, name):
    model = sc.load_model(name)
    code = block("AutoTokenizer").replace("sparse-gpt2-hf", str(model.save_pretrained(tmp_path)))
    found = load_file(client("python", "-c", code + LOGITS + SAVE) / "found.safetensors")
    ours = [model.logits(model.encode(text))[0] for text in TEXTS]
    torch.testing.assert_close(found["padded"], torch.cat(ours), atol=1e-3, rtol=0)
    last = torch.stack([logits[-1] for logits in ours])
    torch.testing.assert_close(found["cached"], last, atol=1e-3, rtol=0)


def harness(client, task):
    """Run the recipe for a task. Return the samples of the sparse model, and of the dense one."""
    folder = client("mkdir", "-p", "tasks")
    (folder / "questions.jsonl").write_text(block('"choices"'))
    (folder / "tasks" / f"{task}.yaml").write_text(block(f"task: {task}"))
    client("sh", "-ec", block(f"--tasks {task}"))
    found = []
    for name in ("sparse-gpt2-hf", "openai-community__gpt2"):
        (samples,) = folder.glob(f"results/{name}/samples_{task}_*.jsonl")
        first, second = map(json.loads, samples.read_text().splitlines())
        found.append([first, second])
    return found


def test_the_evaluation_harness_gives_our_probabilities(client, sparse_gpt2, gpt2):
    for model, samples in zip((sparse_gpt2, gpt2), harness(client, "mine"), strict=True):
        for sample in samples:
            ours = sc.run(model, sample["doc"]["prompt"]).logits[-1].log_softmax(0)
            ids = [model.encode(f" {choice}")[1] for choice in sample["doc"]["choices"]]
            theirs = [float(log_prob) for log_prob, _ in sample["filtered_resps"]]
            assert theirs == pytest.approx(ours[ids].tolist(), abs=1e-3)


def test_the_evaluation_harness_gives_our_likelihood_of_a_text(client, sparse_gpt2, gpt2):
    for model, samples in zip((sparse_gpt2, gpt2), harness(client, "perplexity"), strict=True):
        for sample in samples:
            ids = model.encode(sample["doc"]["prompt"])
            log_p = model.logits(ids)[0].log_softmax(-1)
            ours = float(log_p[range(len(ids) - 1), ids[1:]].sum())
            assert float(sample["filtered_resps"][0]) == pytest.approx(ours, abs=1e-2)


SCAN = """
with model.scan("One, two,"):
    shape = nnsight.save(attention.edge_gate.output.shape)
assert shape[-2:] == 2 * (len(model.tokenizer.encode("One, two,")),)
"""


def test_an_nnsight_intervention_gives_our_logits(client, sparse_gpt2):
    code = "import nnsight\n" + block("import LanguageModel") + SCAN
    code += "found = {'logits': logits[0], 'open': is_open[0]}"
    found = load_file(client("python", "-c", code + SAVE) / "found.safetensors")
    ours = sc.run(sparse_gpt2, TEXTS[0], edits=[sc.ablate("z", layer=9, head=9)])
    torch.testing.assert_close(found["logits"], ours.logits, atol=1e-3, rtol=0)
    assert torch.equal(found["open"].bool(), ours["open", 9].bool())
