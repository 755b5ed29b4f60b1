"""What `from_pretrained` would make of saved tensors, worked out without building a model that holds any."""

import copy
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Set
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import PreTrainedModel

from .. import peft
from ..torch.tensors import aliases, plain_name
from ..versions import TRANSFORMERS_5
from . import language_model

Readers = Mapping[str, Callable[[], torch.Tensor]]
Loaded = Iterator[tuple[str, Callable[[], torch.Tensor]]]

_LAYER_NUMBER = re.compile(r"\.\d+\.")
_SET_BY_A_SAVE = ("architectures", "dtype")  # settings of the configuration


def left_out_of_saves(model: nn.Module) -> Collection[str]:
    """The names of the weights that `save_pretrained` leaves out by design."""
    return getattr(model, "_keys_to_ignore_on_save", None) or ()


def as_loaded(model: nn.Module, stored: Readers, weights: Mapping[str, torch.Tensor]) -> Loaded:
    """The stored tensors under the names that a load gives them among `weights`, and fused or split as it would."""
    if not isinstance(model, PreTrainedModel):  # the script builds it, with the same wrappers, and loads a state dict
        return ((plain_name(name), read) for name, read in stored.items())
    if TRANSFORMERS_5:
        return _converted(model, stored, weights)
    return _renamed(model, stored, weights)


def _converted(model: Any, stored: Readers, weights: Mapping[str, torch.Tensor]) -> Loaded:
    """Follows the loader of transformers 5, whose rules rename tensors, and fuse or split them."""
    from transformers import conversion_mapping, core_model_loading

    core: Any = core_model_loading
    rules: list[Any] = conversion_mapping.get_model_conversion_mapping(model)
    usual_patterns = [rule.source_patterns for rule in rules]
    # A model that needed a `key_mapping` is saved under the names that it came with.
    used_rules = getattr(model, "_weight_conversions", None) or ()
    own_rules = [rule for rule in used_rules if rule.source_patterns not in usual_patterns]
    renamings = [rule for rule in copy.deepcopy(own_rules) + rules if isinstance(rule, core.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, core.WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}

    by_target: dict[str, Any] = {}
    for key in sorted(stored, key=core.dot_natural_key):
        name, pattern = core.rename_source_key(key, renamings, converters, model.base_model_prefix, weights)
        if name not in weights:
            yield key, stored[key]
        elif pattern is None:
            yield name, stored[key]
        else:
            if name not in by_target:
                by_target[name] = copy.deepcopy(by_pattern[pattern])
            by_target[name].add_tensor(name, key, pattern, stored[key])

    for target, converter in by_target.items():
        try:
            converted = converter.convert(target, model=model, config=model.config)
        except (RuntimeError, ValueError, LookupError):  # its parts do not fit together, so a load fails too
            yield from ((key, stored[key]) for key in sorted(converter.layer_targets[target]))
            continue
        while converted:  # each tensor is let go once it has been used
            name, tensor = converted.popitem()
            if isinstance(tensor, list):
                tensor = tensor[0]
            yield name, tensor.detach


def _renamed(model: Any, stored: Readers, weights: Mapping[str, torch.Tensor]) -> Loaded:
    """Follows the loader of transformers 4, which only renames."""
    prefix = f"{model.base_model_prefix}."
    for key, read in stored.items():
        name = model._fix_state_dict_key_on_load(key)[0]
        for pattern, replacement in model._checkpoint_conversion_mapping.items():
            if re.search(pattern, name):
                name = re.sub(pattern, replacement, name)
                break
        candidates = (name, prefix + name, name.removeprefix(prefix))
        yield next((candidate for candidate in candidates if candidate in weights), key), read


class _Architecture(NamedTuple):
    """The model that a load builds from a configuration.

    Attributes:
        shapes: The shapes of its parameters, by name.
        ties: For each of them, the names that share its values.
    """

    shapes: dict[str, tuple[int, ...]]
    ties: dict[str, list[str]]


_LATEST_ARCHITECTURE: dict[tuple[type, str], _Architecture | None] = {}  # a cache of one, by class and configuration


def _architecture(model: Any) -> _Architecture | None:
    """`None` unless transformers' own code builds the whole model from its configuration alone."""
    classes = (cls for cls in type(model).__mro__ if not cls.__module__.startswith("torch.distributed."))
    model_class = next(classes, object)
    if not model_class.__module__.startswith("transformers.models.") or peft.configs(model):
        return None
    if getattr(model, "is_quantized", False) or not language_model.is_text_only(model):
        return None
    settings = model.config.to_dict() | dict.fromkeys(_SET_BY_A_SAVE)
    key = (model_class, repr(settings))
    if key not in _LATEST_ARCHITECTURE:
        _LATEST_ARCHITECTURE.clear()
        _LATEST_ARCHITECTURE[key] = _build_on_meta(model_class, model)
    return _LATEST_ARCHITECTURE.get(key)


def _build_on_meta(model_class: Any, model: Any) -> _Architecture | None:
    config = copy.deepcopy(model.config)
    config._attn_implementation = "eager"
    config.dtype = model.dtype
    try:
        with torch.device("meta"):
            weights = dict(model_class(config).named_parameters(remove_duplicate=False))
    except Exception:  # it takes further arguments, or computes with real values
        return None
    return _Architecture(shapes={name: tuple(weight.shape) for name, weight in weights.items()}, ties=aliases(weights))


def misfits(
    model: nn.Module, weights: Mapping[str, torch.Tensor], trained: list[str], stored: Set[str] = frozenset()
) -> dict[str, str]:
    """The weights in which a model that is built from the configuration differs from this one, and how.

    A save keeps tied weights under one of their names. `stored` has those that it kept.
    """
    built = _architecture(model)
    if built is None:
        return {}
    ties = aliases(weights)
    found = {}
    for name in trained:
        shape = tuple(getattr(weights[name], "ds_shape", weights[name].shape))
        if name not in built.shapes:
            # What a script has added under a name of its own, it also builds and loads itself.
            is_extra_layer = _LAYER_NUMBER.sub(".0.", name) in built.shapes
            if is_extra_layer and built.shapes.keys().isdisjoint(ties[name]):
                found[name] = "has no place in it"
        elif shape != built.shapes[name]:
            found[name] = f"has the shape {list(built.shapes[name])} in it"
        elif stored.isdisjoint(built.ties[name]) and (others := stored & {*ties[name]}):
            found[name] = f"is not tied to {min(others)} there, and would be random"
        elif not TRANSFORMERS_5 and (others := {*built.ties[name]} - {*ties[name]}):  # later, a load unties them
            found[name] = f"is overwritten by {min(others)}, to which it is tied there"
    for name in built.shapes:
        # A script may drop a pooler, and a load then makes one up that nothing uses.
        if weights.keys().isdisjoint(built.ties[name]) and "pooler" not in name:
            found[name] = "is not in the trained model, and would be random"
    return found
