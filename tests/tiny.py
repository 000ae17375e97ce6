"""Tiny random models of every family, and a tokenizer that knows some built-in tasks' words."""

import copy
import functools
import json
import re
import sys
import warnings
from dataclasses import replace
from pathlib import Path

import matplotlib.pyplot as plt
import nbformat
import pytest
import torch
import transformers as tf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

import sparse_circuits as sc
from sparse_circuits.models.adapter import Adapter
from sparse_circuits.support.files import DATA
from sparse_circuits.train import loop

ROOT = Path(__file__).parents[1]
FAMILIES = ["gpt2", "gpt_neox", "llama", "qwen2", "olmo", "mistral", "qwen3"]
GEMMAS = ["gemma2", "gemma3_text"]  # on the fast path too, but some analyses refuse them
EVERY_FAMILY = FAMILIES + GEMMAS
LAYERS, HEADS, WIDTH = 3, 4, 32
TASKS = ["agreement", "docstring", "greater-than", "induction", "ioi-long", "ioi"]
END = "<|endoftext|>"

# Prompts of different lengths, which first differ at different positions.
ROWS = [
    (
        "When Mary and John went to the store, John gave a drink to",
        "When Alice and Paul went to the store, Kate gave a drink to",
        "Mary",
        "John",
    ),
    (
        "Sarah and David met, and David gave a book to",
        "Sarah and David met, and Sarah gave a book to",
        "Sarah",
        "David",
    ),
    ("The key near the old gate", "The dog near the old door", "is", "are"),
]
RECORDS = [dict(zip(["clean", "corrupt", "answer", "wrong_answer"], r, strict=True)) for r in ROWS]


def swapped(row):
    """The row with its answers exchanged. A random model's effect may have either sign."""
    return row | {"answer": row["wrong_answer"], "wrong_answer": row["answer"]}


def shared(name):
    """A reference file that is kept beside the checkout. Skips the test where it is absent."""
    path = ROOT.parent / "shared" / name
    if not path.exists():
        pytest.skip(f"{name} is not at hand")
    return path


@functools.cache
def tokenizer():
    files = [DATA / "tasks" / f"{name}.json" for name in TASKS]
    files += sorted(DATA.glob("rehearsal/*.json"))
    text = json.dumps([json.loads(path.read_text()) for path in files] + ROWS)
    text = text.replace('"roles"', "")  # a field's name, which no prompt has
    words = [
        lead + word for word in sorted(set(re.findall("[A-Za-z]+", text))) for lead in ("", " ")
    ]
    numbers = [f"{n:02}" for n in range(100)] + [f" {n}" for n in range(11, 19)]
    bpe = Tokenizer(models.BPE())
    bpe.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    bpe.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=4000, special_tokens=[END], initial_alphabet=alphabet, show_progress=False
    )
    bpe.train_from_iterator([*words, *numbers, " None"], trainer)
    return tf.PreTrainedTokenizerFast(tokenizer_object=bpe, bos_token=END, eos_token=END)


def hf_model(family, seed=0, **changes):
    """Every weight, bias and norm is random, and the embedding has padding rows."""
    sizes = {
        "vocab_size": len(tokenizer()) + 5,
        "hidden_size": WIDTH,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": HEADS,
        "max_position_embeddings": 128,
        "bos_token_id": 0,
        "eos_token_id": 0,
    }
    if family != "gpt2":
        sizes["intermediate_size"] = 48
    if family in ("llama", "qwen2", "mistral", "qwen3", *GEMMAS):
        sizes |= {"num_key_value_heads": 2, "head_dim": WIDTH // HEADS}
    if family in ("mistral", "qwen3", *GEMMAS):  # every test's prompts reach past the window
        sizes["sliding_window"] = 5
    if family in ("qwen3", *GEMMAS):
        sizes["layer_types"] = ["sliding_attention", "full_attention", "sliding_attention"]
    if family == "qwen3":
        sizes["use_sliding_window"] = True
    if family in GEMMAS:
        sizes |= {"query_pre_attn_scalar": 12, "final_logit_softcapping": 4.0}
    if family == "gemma2":
        sizes |= {"attn_logit_softcapping": 2.0, "attn_implementation": "eager"}
    config = tf.AutoConfig.for_model(family, **(sizes | changes))
    torch.manual_seed(seed)
    model = tf.AutoModelForCausalLM.from_config(config)
    for name, parameter in model.named_parameters():
        is_gain = parameter.ndim == 1 and name.endswith("weight")
        parameter.data = 0.2 * torch.randn_like(parameter) + is_gain
    return model.eval()


def gated(model, gate="budget", seed=0):
    """`model` with random gates and a random LoRA, merged as a loaded adapter's are."""
    own = sc.load_model(
        model._hf, tokenizer=model.tokenizer, dtype=model._hf.dtype, device=model.device
    )
    adapter = Adapter(own.network, gate, 1.5 if gate == "budget" else 0.1, rank=2)
    rng = torch.Generator().manual_seed(seed)
    for parameter in adapter.parameters():
        parameter.data += 0.1 * torch.randn(parameter.shape, generator=rng).to(parameter)
    return replace(own, name=f"gated {model.name}", _network=adapter.merged(own.network))


@functools.cache
def load(family="gpt2", gate=None, dtype="float64", device="cpu"):
    model = sc.load_model(hf_model(family), tokenizer=tokenizer(), dtype=dtype, device=device)
    return gated(model, gate) if gate else model


TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}: {{ m.content }}>\n{% endfor %}"
    "{% if add_generation_prompt %}<assistant:{% endif %}"
)


@functools.cache
def chat_model():
    """Its template opens with no beginning-of-sequence token."""
    words = copy.deepcopy(tokenizer())
    words.chat_template = TEMPLATE
    return sc.load_model(hf_model("llama"), tokenizer=words, dtype="float64")


def task(model, **options):
    return sc.load_task(RECORDS, model, **options)


def save(family, folder, **changes):
    hf_model(family, **changes).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return str(folder)


def stock_checkpoint(dense, folder):
    """Train with the paper's gate, and save the weights as its authors do: with no word of it.

    A stock OLMo has no biases, so those of training are dropped. Gives that sparse model.
    """
    options = {"gate": "paper", "gate_bias": 1e-9, "rank": None, "steps": 3, "batch": 2}
    sparse = sc.sparsify(dense, f"{folder}-run", **options)
    for block in sparse.network.blocks:
        for linear in block.maps.values():
            linear.bias = None
    sparse._hf.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return sparse


def launcher(processes):
    """The start of a command line: alone, or under torchrun on this machine."""
    local = "--rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0 --local-addr=127.0.0.1"
    torchrun = f"torch.distributed.run {local} --nproc-per-node={processes} -m".split()
    return [sys.executable, "-m", *(torchrun if processes > 1 else []), "sparse_circuits"]


def run_cells(notebook, values, times=1):
    """Run each code cell `times` in this process, with `values` in place of the parameters."""
    variables = {}
    with warnings.catch_warnings():
        for cell in nbformat.read(notebook, 4).cells:
            for _ in range(times if cell.cell_type == "code" else 0):
                exec(cell.source, variables)
                plt.close("all")
            if "parameters" in cell.metadata.get("tags", []):
                variables |= {name: value for name, value in values.items() if name in variables}
    return variables


def planted():
    """Only heads 0.1 and 2.3 write anything. Each copies the first word towards the answer."""
    hf = hf_model("gpt2", tie_word_embeddings=False)
    mary, john = (tokenizer().encode(name)[0] for name in (" Mary", " John"))
    for name, parameter in hf.named_parameters():
        parameter.data.fill_(float("ln_" in name and name.endswith("weight")))
    body = hf.transformer
    body.wte.weight.data[:, 4:6] = torch.tensor([5.0, -5.0])
    body.wte.weight.data[[mary, john], :2] = torch.tensor([[1.0, -1.0], [-1.0, 1.0]])
    for layer, head in [(0, 1), (2, 3)]:
        body.h[layer].attn.c_attn.weight.data[0, 2 * WIDTH + 8 * head] = 1
        body.h[layer].attn.c_proj.weight.data[8 * head, 2:4] = torch.tensor([1.0, -1.0])
    hf.lm_head.weight.data[[mary, john], 2] = torch.tensor([1.0, -1.0])
    model = sc.load_model(hf, tokenizer=tokenizer())
    rows = [
        {"clean": f" {a}{rest}", "corrupt": f" {b}{rest}", "answer": a, "wrong_answer": b}
        for a, b in [("Mary", "John"), ("John", "Mary")]
        for rest in (" went to", " gave a drink to")
    ]
    return model, sc.load_task(rows, model)


def stop_after(monkeypatch, steps):
    """Interrupt training once that many steps are done."""
    real = loop.rate_factor

    def factor(recipe, step):
        if step == steps:
            raise KeyboardInterrupt
        return real(recipe, step)

    monkeypatch.setattr(loop, "rate_factor", factor)


def opened(chromium, path):
    """A saved page with the network off, and a list that collects its errors and requests."""
    page, problems = chromium.new_context(offline=True).new_page(), []
    page.on("pageerror", lambda error: problems.append(error))
    page.on("request", lambda request: request.url.startswith("file:") or problems.append(request))
    page.goto(path.as_uri())
    return page, problems
