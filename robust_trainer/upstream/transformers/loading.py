"""What `from_pretrained` would make of saved tensors, worked out without building a model that holds any.

What `from_pretrained` leaves known about a model's origin. Nothing here goes to the network.
"""

import copy
import json
import re
from collections.abc import Callable, Iterator, Mapping, Set
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from torch import nn
from transformers import PreTrainedModel
from transformers.utils.hub import cached_file

from .. import peft
from ..kinds import Trainer
from ..torch.tensors import aliases, plain_name
from ..versions import TRANSFORMERS_5
from . import language_model
from .language_model import base_model, output_layer

Readers = Mapping[str, Callable[[], torch.Tensor]]
Loaded = Iterator[tuple[str, Callable[[], torch.Tensor]]]


def as_loaded(model: nn.Module, stored: Readers, places: Mapping[str, torch.Tensor]) -> Loaded:
    """The stored tensors under the names that a load gives them, and fused or split as it would."""
    if not isinstance(model, PreTrainedModel):  # the script builds it, with the same wrappers, and loads a state dict
        return ((plain_name(name), read) for name, read in stored.items())
    return _converted(model, stored, places) if TRANSFORMERS_5 else _renamed(model, stored, places)


def _converted(model: Any, stored: Readers, places: Mapping[str, torch.Tensor]) -> Loaded:
    from transformers import conversion_mapping, core_model_loading

    core: Any = core_model_loading
    rules: list[Any] = conversion_mapping.get_model_conversion_mapping(model)
    usual = [each.source_patterns for each in rules]
    # A model that needed a `key_mapping` is saved under the names that it came with.
    given = [each for each in getattr(model, "_weight_conversions", None) or () if each.source_patterns not in usual]
    renamings = [each for each in copy.deepcopy(given) + rules if isinstance(each, core.WeightRenaming)]
    converters = [each for each in rules if isinstance(each, core.WeightConverter)]
    by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
    fused: dict[str, Any] = {}
    for key in sorted(stored, key=core.dot_natural_key):
        name, pattern = core.rename_source_key(key, renamings, converters, model.base_model_prefix, places)
        if name not in places or pattern is None:
            yield name if name in places else key, stored[key]
        else:
            fused[name] = fused.get(name) or copy.deepcopy(by_pattern[pattern])
            fused[name].add_tensor(name, key, pattern, stored[key])
    for first, converter in fused.items():
        try:
            made = converter.convert(first, model=model, config=model.config)
        except (RuntimeError, ValueError, LookupError):  # its parts do not fit together, so a load fails too
            yield from ((key, stored[key]) for key in sorted(converter.layer_targets[first]))
            continue
        while made:
            name, value = made.popitem()
            yield name, (value[0] if isinstance(value, list) else value).detach


def _renamed(model: Any, stored: Readers, places: Mapping[str, torch.Tensor]) -> Loaded:
    prefix, rules = f"{model.base_model_prefix}.", model._checkpoint_conversion_mapping.items()
    for key, read in stored.items():
        name = model._fix_state_dict_key_on_load(key)[0]
        name = next((re.sub(pattern, new, name) for pattern, new in rules if re.search(pattern, name)), name)
        yield next((each for each in (name, prefix + name, name.removeprefix(prefix)) if each in places), key), read


class Blueprint(NamedTuple):
    """The model that a load builds from a configuration.

    Attributes:
        shapes: Those of its parameters, by name.
        ties: For each of them, the names that share its values.
    """

    shapes: dict[str, tuple[int, ...]]
    ties: dict[str, list[str]]


_NUMBER = re.compile(r"\.\d+\.")
_SET_BY_A_SAVE = ("architectures", "dtype")
_LATEST: dict[tuple[type, str], Blueprint | None] = {}


def blueprint(model: Any) -> Blueprint | None:
    """`None` unless transformers' own code builds the whole model from its configuration alone."""
    kind = next((cls for cls in type(model).__mro__ if not cls.__module__.startswith("torch.distributed.")), object)
    if not kind.__module__.startswith("transformers.models.") or peft.configs(model):
        return None
    if getattr(model, "is_quantized", False) or not language_model.is_text_only(model):
        return None
    key = kind, repr(model.config.to_dict() | dict.fromkeys(_SET_BY_A_SAVE))
    if key not in _LATEST:
        _LATEST.clear()
        _LATEST[key] = _build(kind, model)
    return _LATEST.get(key)


def _build(kind: Any, model: Any) -> Blueprint | None:
    config = copy.deepcopy(model.config)
    config._attn_implementation, config.dtype = "eager", model.dtype
    try:
        with torch.device("meta"):
            weights = dict(kind(config).named_parameters(remove_duplicate=False))
    except Exception:  # it takes further arguments, or computes with real values
        return None
    return Blueprint({name: tuple(each.shape) for name, each in weights.items()}, aliases(weights))


def misfits(
    model: nn.Module, weights: Mapping[str, torch.Tensor], trained: list[str], stored: Set[str] = frozenset()
) -> dict[str, str]:
    """The weights in which a model that is built from the configuration differs from this one, and how.

    A save keeps tied weights under one of their names. `stored` has those that it kept.
    """
    if (built := blueprint(model)) is None:
        return {}
    tied, found = aliases(weights), {}
    for name in trained:
        shape = tuple(getattr(weights[name], "ds_shape", weights[name].shape))
        if name not in built.shapes:
            # What a script has added under a name of its own, it also builds and loads itself.
            if _NUMBER.sub(".0.", name) in built.shapes and built.shapes.keys().isdisjoint(tied[name]):
                found[name] = "has no place in it"
        elif shape != built.shapes[name]:
            found[name] = f"has the shape {list(built.shapes[name])} in it"
        elif stored.isdisjoint(built.ties[name]) and (others := stored & {*tied[name]}):
            found[name] = f"is not tied to {min(others)} there, and would be random"
        elif not TRANSFORMERS_5 and (others := {*built.ties[name]} - {*tied[name]}):  # later, a load unties them
            found[name] = f"is overwritten by {min(others)}, to which it is tied there"
    # A script may drop a pooler, and a load then makes one up that nothing uses.
    absent = [name for name in built.shapes if weights.keys().isdisjoint(built.ties[name]) and "pooler" not in name]
    return found | dict.fromkeys(absent, "is not in the trained model, and would be random")


def was_loaded(model: Any) -> bool:
    """Whether its weights still show that they came from a checkpoint."""
    base = base_model(model)
    return any(map(_came_from_a_file, getattr(base, "base_model", base).parameters()))


def newly_initialised(model: Any) -> list[torch.Tensor]:
    """The weights of a head that the checkpoint did not have. A backbone's own, such as a pooler, may go unused."""
    base = base_model(model)
    backbone = getattr(base, "base_model", base)
    if backbone is base:
        return []
    head = output_layer(model)
    outside = [(name, each) for name, each in base.named_children() if each is not backbone and each is not head]
    others = {name: each for prefix, part in outside for name, each in part.named_parameters(prefix)}
    if not others or all(each.requires_grad for each in backbone.parameters()):
        return []
    known = {id(each) for part in (backbone, head) if part is not None for each in part.parameters()}
    others = {name: each for name, each in others.items() if id(each) not in known}
    if was_loaded(model):
        return [each for each in others.values() if not _came_from_a_file(each)]
    names = _published_names(model)  # older releases leave no mark on the weights
    return [each for name, each in others.items() if names and plain_name(name).replace(".base_layer", "") not in names]


def published_vocabulary(model: Any) -> int | None:
    """How many tokens the model had before a script resized it. A resize leaves the backbone's own count as it was."""
    config = _published(model, "config.json")
    if size := (config.get("text_config") or config).get("vocab_size"):
        return int(size)
    size = vars(getattr(base_model(model), "base_model", model)).get("vocab_size")
    return size if isinstance(size, int) else None


def stop_tokens(trainer: Trainer, aligned: bool) -> list[int] | None:
    """Those at which generation stops, if tokens decide that. `train()` has `aligned` them with the tokenizer's."""
    config = getattr(base_model(trainer.model), "generation_config", None)
    if config is None or getattr(config, "stop_strings", None):
        return None
    tokenizer = getattr(trainer.processing_class, "tokenizer", trainer.processing_class)
    coming = None if aligned else getattr(tokenizer, "eos_token_id", None)
    return list(dict.fromkeys(token_ids(config.eos_token_id) + token_ids(coming)))


def published_stops(model: Any) -> list[int]:
    config = _published(model, "generation_config.json") or _published(model, "config.json")
    return token_ids(config.get("eos_token_id"))


def token_ids(tokens: Any) -> list[int]:
    """A setting such as `eos_token_id`, which may hold one token, several or none."""
    return [int(each) for each in (tokens if isinstance(tokens, list | tuple) else [tokens]) if each is not None]


def _came_from_a_file(weight: torch.Tensor) -> bool:
    return bool(getattr(weight, "_is_hf_initialized", False))


def _published(model: Any, name: str) -> dict[str, Any]:
    file = _published_file(model, name)
    return {} if file is None else dict(json.loads(file.read_bytes()))


def _published_names(model: Any) -> set[str]:
    if (file := _published_file(model, "model.safetensors")) is None:
        return set(_published(model, "model.safetensors.index.json").get("weight_map", ()))
    with safe_open(file, framework="pt") as opened:
        return set(opened.keys())


def _published_file(model: Any, name: str) -> Path | None:
    """One of the files that the model was loaded with, if it is on this disk."""
    config = getattr(base_model(model), "config", None)
    with suppress(OSError, ValueError):
        if origin := getattr(config, "name_or_path", None):
            file = cached_file(origin, name, revision=getattr(config, "_commit_hash", None), local_files_only=True)
            return Path(file) if file else None
    return None
