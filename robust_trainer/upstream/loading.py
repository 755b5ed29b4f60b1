"""What `from_pretrained` would make of saved tensors, worked out without building a model that holds any."""

import copy
import re
from collections.abc import Callable, Iterator, Mapping, Set
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import PreTrainedModel

from . import adapters, language_model
from .tensors import aliases, plain_name
from .versions import TRANSFORMERS_5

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
    if not kind.__module__.startswith("transformers.models.") or adapters.configs(model):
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
