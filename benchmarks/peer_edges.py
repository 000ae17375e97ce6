"""auto-circuit's times, for `edges.py`. It needs older packages, so it has its own environment.

    python3 -m venv runs/peer
    runs/peer/bin/pip install --no-deps auto-circuit==1.0.1 transformer-lens==2.16.1
    echo "$PWD"/.venv/lib/*/site-packages > "$(echo runs/peer/lib/*/site-packages)/ours.pth"
    runs/peer/bin/pip install 'transformers<5' 'pyarrow<21' 'datasets<4' einops ordered-set \\
        plotly vscode-tqdm blobfile beartype better-abc fancy-einsum jaxtyping wandb typeguard \\
        sentencepiece
    AUTO_CIRCUIT_PYTHON=runs/peer/bin/python .venv/bin/python benchmarks/edges.py gradients

The third line lets it share our torch.
"""

import json
import sys
import time

import torch
from auto_circuit.data import PromptDataLoader, PromptDataset
from auto_circuit.prune_algos.mask_gradient import mask_gradient_prune_scores
from auto_circuit.prune_algos.subnetwork_probing import subnetwork_probing_prune_scores
from auto_circuit.utils.graph_utils import patchable_model
from transformer_lens import HookedTransformer
from transformers import AutoModelForCausalLM, AutoTokenizer

NAME = "openai-community/gpt2"
torch.optim.adam = sys.modules["torch.optim.adam"]  # it uses this name, which torch now hides


def main() -> None:
    given = json.load(sys.stdin)
    columns = [list(map(torch.tensor, column)) for column in zip(*given["pairs"], strict=True)]
    prompts = PromptDataset(*columns)
    whole, parts = (
        PromptDataLoader(prompts, None, 0, batch_size=size)
        for size in (len(prompts), given["batch"])
    )
    hf, tokenizer = AutoModelForCausalLM.from_pretrained(NAME), AutoTokenizer.from_pretrained(NAME)
    hooked = HookedTransformer.from_pretrained(
        "gpt2", hf_model=hf, tokenizer=tokenizer, device="cpu"
    )
    for switch in ("use_attn_result", "use_attn_in", "use_split_qkv_input", "use_hook_mlp_in"):
        setattr(hooked.cfg, switch, True)
    model = patchable_model(
        hooked.eval().requires_grad_(False), True, "last_seq", separate_qkv=True
    )

    arguments = (model, whole, None, "logit", "avg_diff")
    scores = mask_gradient_prune_scores(*arguments, mask_val=0.0)  # EAP, which also warms up
    flat = torch.cat([part.flatten() for part in scores.values()])
    times = [time.perf_counter()]
    mask_gradient_prune_scores(*arguments, integrated_grad_samples=given["steps"] - 1)
    times.append(time.perf_counter())
    subnetwork_probing_prune_scores(
        model, parts, None, epochs=1, tree_optimisation=True, faithfulness_target="answer"
    )
    times.append(time.perf_counter())
    found = {"eap_ig": times[1] - times[0], "update": (times[2] - times[1]) / len(parts)}
    print("\n" + json.dumps(found | {"sorted_eap_scores": flat.abs().sort().values.tolist()}))


if __name__ == "__main__":
    main()
