"""What can be known of the checkpoint that a model was loaded from. Nothing here goes to the network."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from transformers import AutoTokenizer
from transformers.utils.hub import cached_file

from ..kinds import Trainer
from ..torch.tensors import plain_name
from . import layout
from .language_model import base_model, output_layer


def was_loaded(model: Any) -> bool:
    """Whether the model's weights still show that they came from a checkpoint."""
    base = base_model(model)
    backbone = getattr(base, "base_model", base)
    return any(came_from_a_file(weight) for weight in backbone.parameters())


def newly_initialised(model: Any) -> list[torch.Tensor]:
    """The weights of a head that the checkpoint did not have. A backbone's own, such as a pooler, may go unused."""
    base = base_model(model)
    backbone = getattr(base, "base_model", base)
    if backbone is base:
        return []
    known_parts = [part for part in (backbone, output_layer(model)) if part is not None]
    head: dict[str, torch.Tensor] = {}
    for prefix, part in base.named_children():
        if part not in known_parts:
            head.update(part.named_parameters(prefix))
    if not head or all(weight.requires_grad for weight in backbone.parameters()):
        return []
    known = {id(weight) for part in known_parts for weight in part.parameters()}
    head = {name: weight for name, weight in head.items() if id(weight) not in known}
    if was_loaded(model):
        return [weight for weight in head.values() if not came_from_a_file(weight)]
    published = _published_names(model)  # older releases leave no mark on the weights
    if not published:
        return []
    return [weight for name, weight in head.items() if plain_name(name).replace(".base_layer", "") not in published]


def published_vocabulary(model: Any) -> int | None:
    """How many tokens the model had before a script resized it. A resize leaves the backbone's own count as it was."""
    config = _published_json(model, "config.json")
    text_config = config.get("text_config") or config
    if size := text_config.get("vocab_size"):
        return int(size)
    backbone = getattr(base_model(model), "base_model", model)
    size = vars(backbone).get("vocab_size")
    return size if isinstance(size, int) else None


def published_weight_files(model: Any) -> list[Path]:
    """The files from which the model's weights were loaded, if they are on this disk."""
    config = _published_file(model, "config.json")
    return layout.pretrained_files(config.parent) if config else []


def stop_tokens(trainer: Trainer, aligned: bool) -> list[int] | None:
    """The tokens at which generation stops; `None` if tokens do not decide that.

    `train()` adds the tokenizer's end token to those of the model. `aligned` says that it has already done so.
    """
    config = getattr(base_model(trainer.model), "generation_config", None)
    if config is None or getattr(config, "stop_strings", None):
        return None
    tokens = token_ids(config.eos_token_id)
    if not aligned:
        tokenizer = getattr(trainer.processing_class, "tokenizer", trainer.processing_class)
        tokens += token_ids(getattr(tokenizer, "eos_token_id", None))
    return list(dict.fromkeys(tokens))


def published_stops(model: Any) -> list[int]:
    """The tokens at which generation stops according to the checkpoint's own files."""
    config = _published_json(model, "generation_config.json") or _published_json(model, "config.json")
    return token_ids(config.get("eos_token_id"))


def token_ids(tokens: Any) -> list[int]:
    """A setting such as `eos_token_id` as a list. It may hold one token, several or none."""
    if not isinstance(tokens, list | tuple):
        tokens = [tokens]
    return [int(token) for token in tokens if token is not None]


def origin(model: Any) -> str:
    """The folder or the name on the Hub that the model or its config was loaded from; empty if there is none."""
    return str(getattr(getattr(base_model(model), "config", None), "name_or_path", None) or "")


def published_tokenizer(model: Any) -> Any:
    """The tokenizer that came with the checkpoint; `None` unless it is on this disk and needs no code of its own."""
    files = (_published_file(model, name) for name in ("tokenizer.json", "tokenizer_config.json"))
    if file := next(filter(None, files), None):
        with suppress(Exception):  # some of its files or libraries may be missing
            return AutoTokenizer.from_pretrained(file.parent, local_files_only=True, trust_remote_code=False)
    return None


def published_tensor_files(model: Any) -> dict[str, Path]:
    """The file of each of the checkpoint's tensors, if those are safetensors on this disk."""
    if file := _published_file(model, "model.safetensors"):
        return dict.fromkeys(_published_names(model), file)
    shard_of = _published_json(model, "model.safetensors.index.json").get("weight_map", {})
    files = {shard: _published_file(model, shard) for shard in set(shard_of.values())}
    return {name: file for name, shard in shard_of.items() if (file := files[shard])}


def came_from_a_file(weight: torch.Tensor) -> bool:
    """Whether the weight bears the mark that transformers 5 gives those that it loads."""
    return bool(getattr(weight, "_is_hf_initialized", False))


def _published_json(model: Any, name: str) -> dict[str, Any]:
    file = _published_file(model, name)
    if file is None:
        return {}
    return dict(json.loads(file.read_bytes()))


def _published_names(model: Any) -> set[str]:
    """The names of the checkpoint's tensors."""
    file = _published_file(model, "model.safetensors")
    if file is None:
        return set(_published_json(model, "model.safetensors.index.json").get("weight_map", ()))
    with safe_open(file, framework="pt", backend="pread") as opened:
        return set(opened.keys())


def _published_file(model: Any, name: str) -> Path | None:
    """One of the files that the model was loaded with, if it is on this disk."""
    config = getattr(base_model(model), "config", None)
    source = origin(model)
    if not source:
        return None
    with suppress(OSError, ValueError):
        if file := cached_file(source, name, revision=getattr(config, "_commit_hash", None), local_files_only=True):
            return Path(file)
    return None
