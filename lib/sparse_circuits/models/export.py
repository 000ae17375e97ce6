"""Turn a sparse model into a transformers model, write it to a folder, and take it back.

The classes of an exported model are in `modeling_sparse.py` and `tokenization_sparse.py`. An
exported folder carries copies of both, and of `core/gates.py`. The library reads such a folder
with its own classes, and never runs those copies.
"""

import copy
import html
import re
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel
from safetensors import SafetensorError
from tokenizers.processors import TemplateProcessing
from torch import Tensor, nn
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from .. import __version__
from ..core.gates import GATES, Gate
from ..core.network import Network
from ..support.atomic import staged, writable_folder
from ..support.checks import Count, Number, PathLike, validated
from ..support.errors import InputError, check_choice
from ..support.files import DATA, check_version
from ..support.runtime import check_room, own_bars
from . import modeling_sparse
from .adapter import Card, trained_length
from .families import FAMILIES
from .modeling_sparse import PREFIX, TYPE_PREFIX, attention_layers, place_tokens, rotary_embeddings
from .tokenization_sparse import SparseTokenizer

# In version 1, `max_position_embeddings` is the architecture's window. From version 2 on it is the
# context, and `sparse_window` is the window.
VERSION = 2
# These fields of a configuration describe its own class and file, and not the model.
CLASS_FIELDS = ("model_type", "architectures", "auto_map")
FILE_FIELDS = ("transformers_weights", "_name_or_path")
SHARD_SIZE = "2GB"  # weights on a GPU pass through the host's memory one shard at a time


class _Record(BaseModel):
    """The field `sparse` of an exported model's configuration."""

    name: str
    gate: str
    gate_bias: Number
    card: Card | None


def sparse_class(model_type: str) -> Any:
    """Return the library's own class for an exported model of that family."""
    family = model_type.removeprefix(TYPE_PREFIX)
    check_choice("family of a sparse model", family, FAMILIES)
    return getattr(modeling_sparse, PREFIX + MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[family])


def is_exported(settings: dict[str, Any], where: object) -> bool:
    """Return whether a configuration is an exported model's. Refuse one that is damaged."""
    if not str(settings.get("model_type")).startswith(TYPE_PREFIX):
        return False
    check_version(settings.get("sparse"), VERSION, where)
    record = validated(_Record, settings["sparse"], where)
    check_choice("gate", record.gate, GATES)
    validated(Count | None, settings.get("sparse_context", ""), f"The sparse_context of {where}")
    if settings["sparse"]["version"] > 1:
        validated(Count, settings.get("sparse_window"), f"The sparse_window of {where}")
    return True


def to_transformers(
    hf: Any,
    network: Network,
    name: str,
    card: dict[str, Any],
    context: int | None,
    shares_weights: bool = False,
) -> Any:
    """Return a transformers model with the weights of `hf` and the gates of `network`.

    The result has weights of its own, in float32 or wider. With `shares_weights`, it has the very
    tensors of `hf` and takes no further memory, which is enough for `save`.
    """
    record = _record(network, name, card)
    cls = sparse_class(hf.config.model_type)
    left_out = CLASS_FIELDS + FILE_FIELDS
    settings = {key: value for key, value in hf.config.to_dict().items() if key not in left_out}
    settings |= {"sparse": record, "sparse_context": context}
    with torch.device("meta"):  # the modules, without any weights yet
        exported = cls(cls.config_class(**settings))
    exported.generation_config = copy.deepcopy(hf.generation_config)

    tensors = _tensors(hf, network)
    dtype = torch.promote_types(hf.dtype, torch.float32)
    exported.config.dtype = dtype
    distinct = {id(tensor): tensor.detach() for tensor in tensors.values()}  # tied weights are one
    if not shares_weights:
        needed = dtype.itemsize * sum(tensor.numel() for tensor in distinct.values())
        way_out = "Use save_pretrained, which needs no copy."
        check_room(f"A copy of {name} for transformers", needed, hf.device, way_out)
        for key, tensor in distinct.items():
            is_narrow = tensor.is_floating_point() and tensor.itemsize < 4
            distinct[key] = tensor.to(dtype) if is_narrow else tensor.clone()
    _fill(exported, {path: distinct[id(tensor)] for path, tensor in tensors.items()})

    # Gemma keeps the scale of its embedding in the weights' dtype, which may have rounded it.
    embedding = exported.get_input_embeddings()
    if hasattr(embedding, "scalar_embed_scale"):
        scale = embedding.scalar_embed_scale
        embedding.embed_scale = torch.tensor(scale, dtype=dtype, device=hf.device)
    return exported.eval()


def _record(network: Network, name: str, card: dict[str, Any]) -> dict[str, Any]:
    """Return the field `sparse` of the exported configuration."""
    gate: Any = network.blocks[0].gate
    kind = next((kind for kind, cls in GATES.items() if type(gate) is cls), None)
    if kind is None:
        raise InputError(f"{name} has no trained gates to export. Give a sparse model.")
    card = copy.deepcopy(card)
    if card and Path(card["base"]["source"]).is_absolute():  # a path means nothing elsewhere
        card["base"]["source"] = Path(card["base"]["source"]).name
    return {
        "version": VERSION,
        "name": name,
        "gate": kind,
        "gate_bias": gate.bias,
        "card": card or None,
    }


def _tensors(hf: Any, network: Network) -> dict[str, Tensor]:
    """Return every parameter and buffer of the export by its path, without copying any."""
    tensors = dict(hf.named_parameters(remove_duplicate=False))
    tensors |= dict(hf.named_buffers(remove_duplicate=False))
    paths = {module: path for path, module in hf.named_modules()}
    for attention, block in zip(attention_layers(hf), network.blocks, strict=True):
        for linear in block.maps.values():
            if linear.bias is None:  # in an export, every linear map has a bias
                tensors[f"{paths[linear]}.bias"] = linear.weight.new_zeros(linear.out_features)
        gate: Any = block.gate
        prefix = f"{paths[attention]}.edge_gate"
        tensors |= dict(gate.named_parameters(prefix)) | dict(gate.named_buffers(prefix))
    return tensors


def _fill(empty: nn.Module, tensors: dict[str, Tensor]) -> None:
    """Put `tensors` into a model on the meta device. A tensor at two paths stays one parameter."""
    parameters: dict[int, nn.Parameter] = {}
    for path, module in empty.named_modules():
        for name, _ in list(module.named_parameters(recurse=False)):
            tensor = tensors[f"{path}.{name}"]
            setattr(module, name, parameters.setdefault(id(tensor), nn.Parameter(tensor)))
        for name, _ in list(module.named_buffers(recurse=False)):
            setattr(module, name, tensors[f"{path}.{name}"])


def take_gates(hf: Any) -> tuple[list[Gate], dict[str, Any]]:
    """Turn an exported model into its stock class, in place. Return its gates and its record."""
    config, fields = hf.config, vars(hf.config)
    record = fields.pop("sparse") | {"context": fields.pop("sparse_context")}
    config.max_position_embeddings = fields.pop("sparse_window", config.max_position_embeddings)

    # The model's gates may be of a folder's own classes, so only their weights are kept.
    gates: list[Gate] = []
    for attention in attention_layers(hf):
        gate = GATES[record["gate"]](
            config.num_attention_heads, config.hidden_size, float(record["gate_bias"])
        )
        gate.load_state_dict(attention._modules.pop("edge_gate").state_dict(), assign=True)
        gates.append(gate.requires_grad_(False))
        attention.__class__ = attention.stock

    # Undo the rest of what `GatedModel` and `GatedConfig` add.
    hooks = hf.base_model._forward_pre_hooks
    for key in [key for key, hook in hooks.items() if hook.__name__ == place_tokens.__name__]:
        del hooks[key]
    for rotary in rotary_embeddings(hf):
        rotary.config = config
    for name in CLASS_FIELDS:
        fields.pop(name, None)
    hf.__class__, config.__class__ = hf.stock, config.stock
    config._attn_implementation = "sdpa"
    return gates, record


def exported_tokenizer(source: str, revision: str | None) -> SparseTokenizer:
    """Read the tokenizer of an exported folder with the library's own class."""
    tokenizer = SparseTokenizer.from_pretrained(source, revision=revision)
    # Unless it sees this, TransformerLens loads the tokenizer again, and asks to run its code.
    tokenizer._add_bos_token = tokenizer.num_special_tokens_to_add() > 0
    return tokenizer


def _sparse_tokenizer(tokenizer: Any, bos: int, context: int) -> SparseTokenizer:
    """Return a copy that starts every text with one BOS, as training did, and that can pad."""
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise InputError("This tokenizer cannot be exported. Load one that has a tokenizer.json.")
    bos_token = tokenizer.convert_ids_to_tokens(bos)
    backend = copy.deepcopy(tokenizer.backend_tokenizer)
    backend.post_processor = TemplateProcessing(
        single=["BOS", "$A"],
        pair=["BOS", "$A", "$B:1"],
        special_tokens=[{"id": "BOS", "ids": [bos], "tokens": [bos_token]}],
    )
    needed = {"bos_token": bos_token, "pad_token": tokenizer.eos_token or bos_token}
    added = [name for name in needed if name not in tokenizer.special_tokens_map]
    return SparseTokenizer(
        tokenizer_object=backend,
        chat_template=_without_tokens(tokenizer.chat_template, added),
        model_max_length=context,
        padding_side="left",
        **needed | tokenizer.special_tokens_map,
    )


def _without_tokens(template: Any, names: list[str]) -> Any:
    """Return a chat template that still writes nothing for the special tokens in `names`."""
    if isinstance(template, dict):  # a tokenizer may have several, by name
        return {key: _without_tokens(each, names) for key, each in template.items()}
    for name in names:
        if template and name in template:
            template = f"{{% set {name} = '' %}}{template}"
    return template


def _as_text(text: object) -> str:
    """Escape a user's text, so that Markdown shows it as it is, on one line."""
    line = " ".join(str(text).split())
    return html.escape(re.sub(r"([\\`*_\[\]#~$|])", r"\\\1", line), quote=False)


def _model_card(config: Any) -> str:
    """Return the README of an exported folder."""
    record, card = config.sparse, config.sparse["card"]
    facts = []
    if card:
        facts.append(
            f"It was post-trained from {_as_text(card['base']['source'])}, whose licence applies, "
            f"on {card['tokens_seen']:,} tokens in rows of up to {trained_length(card)}."
        )
        if card["rehearsed"]:
            tasks = _as_text(", ".join(card["rehearsed"]))
            facts.append(f"Its training rehearsed these tasks: {tasks}.")
    if card and "quality" in card:
        quality = card["quality"]
        facts.append(
            f"On its evaluation text, {quality['density']:.2%} of its attention edges are open, "
            f"and its loss is {quality['loss']:.2f} nats, against the dense model's "
            f"{quality['dense_loss']:.2f}."
        )
    if config.max_position_embeddings < config.sparse_window:
        facts.append(
            f"It takes up to {config.max_position_embeddings} tokens, unless `from_pretrained` is "
            "given a larger `sparse_context`."
        )
    template = (DATA / "model_card.md").read_text("utf-8")
    return template.format(
        name=_as_text(record["name"]),
        gate=_as_text(record["gate"]),
        facts=" ".join(facts),
        release=__version__,
    )


def save(exported: Any, tokenizer: Any, bos: int, out: PathLike) -> Path:
    """Write an exported model, its code, its tokenizer and its card into an empty folder."""
    folder, config = writable_folder(out), exported.config
    tokenizer = _sparse_tokenizer(tokenizer, bos, config.max_position_embeddings)
    if any(not path.name.startswith(".") for path in folder.iterdir()):
        raise InputError(f"{folder} holds other files. Choose a new or empty folder.")
    with staged(folder) as scratch, own_bars():
        try:
            exported.save_pretrained(scratch, max_shard_size=SHARD_SIZE)
        except SafetensorError as error:
            raise InputError(f"Cannot write to {folder} ({error}). Make room there.") from error
        # Weights in bfloat16 stay so on disk. Clients compute in float32, as the library does.
        config.dtype = torch.promote_types(exported.dtype, torch.float32)
        config.save_pretrained(scratch)
        tokenizer.save_pretrained(scratch)
        (scratch / "README.md").write_text(_model_card(config), "utf-8")
    return folder
