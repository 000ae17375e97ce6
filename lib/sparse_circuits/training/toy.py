"""A toy transformer, trained from scratch on short texts of one length, one token a character."""

from collections.abc import Sequence
from pathlib import Path

import torch
import torch.nn.functional as F
import transformers
from tokenizers import Tokenizer, decoders, models

from ..checks import Count, Whole, checked
from ..errors import InputError
from ..models.families import describe
from ..models.model import Model
from ..progress import bar
from ..storage.files import staged

BOS, BATCH, RATE, HEAD_WIDTH = "<s>", 128, 3e-3, 16
FILES = ("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json")


def _tokenizer(texts: Sequence[str]) -> transformers.PreTrainedTokenizerFast:
    pieces = [BOS, *sorted(set("".join(texts)))]
    characters = Tokenizer(models.BPE({piece: n for n, piece in enumerate(pieces)}, merges=[]))
    characters.decoder = decoders.Fuse()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=characters, bos_token=BOS)


def _check_lengths(texts: Sequence[str]) -> None:
    if len({len(text) for text in texts}) != 1:
        raise InputError("A toy model's texts must be equally long. Pad numbers with zeros.")


@torch.enable_grad()
@checked
def train_toy(
    texts: Sequence[str], folder: Path, layers: Count, heads: Count, steps: Count, seed: Whole
) -> None:
    """Train a GPT-2 of that shape by next-token loss, and save it in `folder`."""
    _check_lengths(texts)
    tokenizer = _tokenizer(texts)
    ids = torch.tensor(tokenizer([BOS + text for text in texts])["input_ids"])
    config = transformers.GPT2Config(
        vocab_size=len(tokenizer),
        n_positions=ids.shape[1],
        n_embd=heads * HEAD_WIDTH,
        n_layer=layers,
        n_head=heads,
        bos_token_id=0,
        eos_token_id=0,
    )
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        hf = transformers.GPT2LMHeadModel(config)
        batches = torch.randint(len(ids), (steps, BATCH))
    network = describe(hf)
    assert network is not None
    optimiser = torch.optim.AdamW(hf.parameters(), RATE, (0.9, 0.98), weight_decay=0.1, fused=True)
    for step, rows in enumerate(bar(batches, "Training a toy model")):
        optimiser.param_groups[0]["lr"] = RATE * min(1, (step + 1) / 50, 3 * (1 - step / steps))
        logits = network.unembed(network.hidden(ids[rows, :-1]))
        optimiser.zero_grad()
        F.cross_entropy(logits.mT, ids[rows, 1:]).backward()
        torch.nn.utils.clip_grad_norm_(hf.parameters(), 1.0)
        optimiser.step()
    with staged(folder) as scratch:
        hf.save_pretrained(scratch)
        tokenizer.save_pretrained(scratch)


def score_endings(model: Model, texts: Sequence[str], tokens: int) -> dict[str, float]:
    """The loss on each text's last `tokens`, and the share of texts with all of those right."""
    _check_lengths(texts)
    ids = torch.tensor([model.encode(text) for text in texts], device=model.device)
    logits, endings = model.logits(ids)[:, -tokens - 1 : -1], ids[:, -tokens:]
    return {
        "loss": F.cross_entropy(logits.mT, endings).item(),
        "accuracy": (logits.argmax(-1) == endings).all(1).float().mean().item(),
    }
