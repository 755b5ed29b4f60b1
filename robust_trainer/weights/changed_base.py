"""Finds the frozen weights under an adapter that are no longer those of the model on which it will be loaded.

They are compared with the files that the base came from. Without those, only the adapter's configuration can tell.
"""

from collections.abc import Hashable, Iterator
from contextlib import suppress

import torch
from torch import nn

from ..upstream import peft
from ..upstream.torch.tensors import identity, packed_weights, readable
from ..upstream.transformers import loading, pretrained
from ..upstream.transformers.language_model import base_model
from .compare import Weights, equal
from .tensor_files import DamagedFile, readers

_HALF_TYPES = (torch.bfloat16, torch.float16)
_LEAST_ROUNDING = 1e-5  # relative
_AT_ONCE = 1 << 22  # values
_MOST_REPEATABLE = 1 << 28  # values, which take 1 GiB in float32


def changed_base(model: nn.Module, weights: Weights) -> list[str]:
    """The names of those of `weights` that the base model has with other values. Tied ones are named once."""
    if peft.is_merged(model):  # the base holds the adapter for now, and a load would add it a second time
        return []
    base = _base_weights(model, weights)
    rewritten = peft.rewritten_weights(model)
    changed = [name for name in base.values() if name in rewritten]
    rounded = []
    with suppress(OSError, ValueError, DamagedFile):
        for name, published in _published(model, weights, base):
            if name in rewritten or _is_cast_of(published, weights[name]):
                continue
            if peft.is_adapted(name) and _is_rounding(published, weights[name]):
                rounded.append(name)
            else:
                changed.append(name)
    if set(changed) <= rewritten.keys() and is_left_to_loader(model, weights):
        return []
    if not changed:  # merging an adapter and taking it out again, as for vLLM, leaves only rounding errors
        return []
    by_identity: dict[Hashable, str] = {identity(weights[name]): name for name in changed + rounded}
    return list(by_identity.values())


def is_left_to_loader(model: nn.Module, weights: Weights) -> bool:
    """Whether the layers that PEFT has rewritten are too large to keep, given that its loader rewrites them alike."""
    rewritten = peft.rewritten_weights(model)
    size = sum(weights[name].numel() for name in rewritten if name in weights)
    return size > _MOST_REPEATABLE and all(map(peft.is_repeatable, rewritten.values()))


def _base_weights(model: nn.Module, weights: Weights) -> dict[str, str]:
    """The names of the base's weights that are in use and hold numbers, by the names that they had before PEFT."""
    adapters = peft.configs(model)
    packed = packed_weights(model)
    return {
        peft.name_in_base(model, name): name
        for name, weight in weights.items()
        if readable(weight) is not None
        and name not in packed
        and not peft.is_replaced(name)
        and not any(peft.owns(name, adapter) for adapter in adapters)
    }


def _published(model: nn.Module, weights: Weights, base: dict[str, str]) -> Iterator[tuple[str, torch.Tensor]]:
    """Each weight that the base's files hold as plain floats, under its name in `weights`."""
    stored = {name: read for file in pretrained.published_weight_files(model) for name, read in readers(file)}
    if not stored:
        return
    live = {short: weights[name] for short, name in base.items()}
    for short, read in loading.as_loaded(base_model(model), stored, live):
        if short in base and readable(tensor := read()) is not None:
            yield base[short], tensor


def _is_cast_of(published: torch.Tensor, live: torch.Tensor) -> bool:
    """A script may load in 16 bits and then cast some layers up, as `prepare_model_for_kbit_training` does."""
    return equal(published, live) or any(equal(published.to(dtype), live) for dtype in _HALF_TYPES)


def _is_rounding(published: torch.Tensor, live: torch.Tensor) -> bool:
    if published.shape != live.shape:
        return False
    rounding = max(torch.finfo(live.dtype).eps, _LEAST_ROUNDING)
    parts = zip(published.flatten().split(_AT_ONCE), live.detach().flatten().split(_AT_ONCE), strict=True)
    for theirs, ours in parts:
        floor = rounding * float(theirs.float().abs().mean()) / 2
        if not torch.allclose(ours.cpu().float(), theirs.float(), rtol=2 * rounding, atol=floor, equal_nan=True):
            return False
    return True
