"""A sparse model as a transformers model, whose classes are in `modeling_sparse.py`, and back."""

import copy
from pathlib import Path
from typing import Any, Literal

import transformers
from pydantic import BaseModel
from safetensors import SafetensorError
from tokenizers.processors import TemplateProcessing
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from .. import __version__
from ..core.gates import GATES, Gate
from ..core.network import Network
from ..support.checks import Count, Number, PathLike, validated
from ..support.errors import InputError, check_choice
from ..support.files import DATA, check_version, staged, writable_folder
from ..support.runtime import own_bars
from . import modeling_sparse
from .adapter import Card, trained_length
from .families import FAMILIES
from .modeling_sparse import PREFIX, TYPE_PREFIX, attention_layers, place_tokens

VERSION = 1
# What a configuration says about its own class and file, and not about the model.
BOOKKEEPING = ("model_type", "architectures", "auto_map", "transformers_weights", "_name_or_path")


class _Record(BaseModel):
    """The field `sparse` of an exported model's configuration."""

    name: str
    gate: Literal["budget", "paper"]
    gate_bias: Number
    card: Card | None


def sparse_class(model_type: str) -> Any:
    """Our own copy of the class that an exported model of that family names."""
    family = model_type.removeprefix(TYPE_PREFIX)
    check_choice("family of a sparse model", family, FAMILIES)
    return getattr(modeling_sparse, PREFIX + MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[family])


def is_exported(settings: dict[str, Any], where: object) -> bool:
    """Whether a configuration is an exported model's. One that is damaged is refused."""
    if not str(settings.get("model_type")).startswith(TYPE_PREFIX):
        return False
    check_version(settings.get("sparse"), VERSION, where)
    validated(_Record, settings["sparse"], where)
    validated(Count | None, settings.get("sparse_context", ""), f"The sparse_context of {where}")
    return True


def to_transformers(
    hf: Any,
    network: Network,
    name: str,
    card: dict[str, Any],
    context: int | None,
    shares_weights: bool = False,
) -> Any:
    """`hf`, with the gates of `network`."""
    gates: list[Any] = [block.gate for block in network.blocks]
    kind = next((kind for kind, gate in GATES.items() if isinstance(gates[0], gate)), None)
    if kind is None:
        raise InputError(f"{name} has no trained gates to export. Give a sparse model.")
    card = copy.deepcopy(card)
    if card and Path(card["base"]["source"]).is_absolute():  # a path means nothing elsewhere
        card["base"]["source"] = Path(card["base"]["source"]).name
    gate_bias = card["gate_bias"] if card else getattr(gates[0], "bias", 0.0)
    record = {"version": VERSION, "name": name, "gate": kind, "gate_bias": gate_bias}

    cls = sparse_class(hf.config.model_type)
    settings = {k: v for k, v in hf.config.to_dict().items() if k not in BOOKKEEPING}
    settings |= {"sparse": record | {"card": card or None}, "sparse_context": context}
    state = hf.state_dict()
    paths = {module: path for path, module in hf.named_modules()}
    for attention, block in zip(attention_layers(hf), network.blocks, strict=True):
        for linear in block.maps.values():
            if linear.bias is None:
                state[f"{paths[linear]}.bias"] = linear.weight.new_zeros(linear.out_features)
        state |= block.gate.state_dict(prefix=f"{paths[attention]}.edge_gate.")  # type: ignore[union-attr]
    with own_bars():
        exported = cls.from_pretrained(
            None,
            config=cls.config_class(**settings),
            state_dict={key: tensor.clone() for key, tensor in state.items()},
            dtype=hf.dtype,
            use_kernels=False,
            generation_config=copy.deepcopy(hf.generation_config),
        )
    return exported.to(hf.device)


def take_gates(hf: Any) -> tuple[list[Gate], dict[str, Any]]:
    """Turn an exported model into its stock class, in place. Gives its gates and its record."""
    config, gates = hf.config, list[Gate]()
    record = vars(config).pop("sparse") | {"context": vars(config).pop("sparse_context")}
    for attention in attention_layers(hf):
        gate = GATES[record["gate"]](
            config.num_attention_heads, config.hidden_size, float(record["gate_bias"])
        )
        gate.load_state_dict(attention._modules.pop("edge_gate").state_dict(), assign=True)
        gates.append(gate.requires_grad_(False))
        attention.__class__ = attention.stock
    hooks = hf.base_model._forward_pre_hooks
    for key in [key for key, hook in hooks.items() if hook.__name__ == place_tokens.__name__]:
        del hooks[key]
    for name in BOOKKEEPING[:3]:
        vars(config).pop(name, None)
    hf.__class__, config.__class__ = hf.stock, config.stock
    config._attn_implementation = "sdpa"
    return gates, record


def _with_bos(tokenizer: Any, bos: int) -> Any:
    """A copy that starts every text with BOS, as training did, and that can pad."""
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise InputError("This tokenizer cannot be exported. Load one that has a tokenizer.json.")
    backend, first = copy.deepcopy(tokenizer.backend_tokenizer), tokenizer.decode([bos])
    backend.post_processor = TemplateProcessing(
        single=["BOS", "$A"],
        pair=["BOS", "$A", "$B:1"],
        special_tokens=[{"id": "BOS", "ids": [bos], "tokens": [first]}],
    )
    special = {"bos_token": first, "pad_token": tokenizer.eos_token or first}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        chat_template=tokenizer.chat_template,
        model_max_length=tokenizer.model_max_length,
        padding_side="left",
        **special | tokenizer.special_tokens_map,
    )


def _model_card(config: Any) -> str:
    record, card, facts = config.sparse, config.sparse["card"], []
    if card:
        facts.append(
            f"It was post-trained from `{card['base']['source']}`, whose licence applies, on "
            f"{card['tokens_seen']:,} tokens in rows of up to {trained_length(card)}."
        )
        if card["rehearsed"]:
            facts.append(f"Its training rehearsed these tasks: {', '.join(card['rehearsed'])}.")
    if card and "quality" in card:
        facts.append(
            "On its evaluation text, {density:.2%} of its attention edges are open, and its loss "
            "is {loss:.2f} nats, against the dense model's {dense_loss:.2f}.".format(
                **card["quality"]
            )
        )
    if config.sparse_context:
        facts.append(
            f"It refuses more than {config.sparse_context} tokens, unless `from_pretrained` is "
            "given a larger `sparse_context`."
        )
    text = (DATA / "model_card.md").read_text("utf-8")
    return text.format(**record, facts=" ".join(facts), release=__version__)


def save(exported: Any, tokenizer: Any, bos: int, out: PathLike) -> Path:
    folder, tokenizer = writable_folder(out), _with_bos(tokenizer, bos)
    if any(not path.name.startswith(".") for path in folder.iterdir()):
        raise InputError(f"{folder} holds other files. Choose a new or empty folder.")
    with staged(folder) as scratch, own_bars():
        try:
            exported.save_pretrained(scratch)
        except SafetensorError as error:
            raise InputError(f"Cannot write to {folder} ({error}). Make room there.") from error
        tokenizer.save_pretrained(scratch)
        (scratch / "README.md").write_text(_model_card(exported.config), "utf-8")
    return folder
