"""Finds the weights that `from_pretrained` has made anew, because the checkpoint did not have them."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from .. import peft
from . import pretrained
from .language_model import base_model, embedding, output_layer

_COMPARED_VALUES = 8


def weights_not_loaded(model: Any) -> list[str]:
    """The names of the matrices that the checkpoint lacks. A model that was built from its config has none."""
    files = pretrained.published_tensor_files(model)
    matrices = _matrices(model)
    if pretrained.was_loaded(model):
        loaded = {name for names, weight in matrices if pretrained.came_from_a_file(weight) for name in names}
        sources = [weight for names, weight in matrices if not loaded.isdisjoint(names)]
        new = [(names[0], weight) for names, weight in matrices if loaded.isdisjoint(names)]
        return [name for name, weight in new if not any(_is_copy(weight, source) for source in sources)]

    prefix = f"{base_model(model).base_model_prefix}."
    stored = {name.removeprefix(prefix): name for name in files}
    missing = []
    present = []
    for names, weight in matrices:
        known = [stored[name.removeprefix(prefix)] for name in names if name.removeprefix(prefix) in stored]
        if known:
            present.append((known[0], weight))
        else:
            missing.append((names[0], weight))
    missing = [(name, weight) for name, weight in missing if not any(_is_copy(weight, each) for _, each in present)]
    if not files or not missing:
        return []
    if present and not any(_starts_alike(files[name], name, weight) for name, weight in present):
        return []  # not even those were loaded that could have been
    claimed = {name for name, _ in present}
    return _not_renamed(missing, {name: file for name, file in files.items() if name not in claimed})


def _is_copy(weight: torch.Tensor, source: torch.Tensor) -> bool:
    """Whether a script has made it from a weight that was loaded, as it does to untie a head."""
    if weight.shape != source.shape:
        return False
    return torch.equal(*(each.detach()[-1:, :_COMPARED_VALUES].float().cpu() for each in (weight, source)))


def _not_renamed(missing: list[tuple[str, torch.Tensor]], others: dict[str, Path]) -> list[str]:
    """The weights that do not hold the values of one of the checkpoint's `others`. Loading renames some."""
    left = dict(missing)
    for file in set(others.values()):
        with safe_open(file, framework="pt") as opened:
            for stored in (opened.get_slice(name) for name in others if others[name] == file):
                left = {name: weight for name, weight in left.items() if not _is_alike(stored, weight)}
    return list(left)


def _matrices(model: Any) -> list[tuple[list[str], torch.Tensor]]:
    """The plain matrices with all their names, less those of adapters, and less the tables if they were resized."""
    base = base_model(model)
    adapters = set(peft.configs(model))
    resized = []
    if pretrained.published_vocabulary(model) != getattr(base.config, "vocab_size", None):
        layers = filter(None, (embedding(model), output_layer(model)))
        resized = [id(weight) for layer in layers for weight in layer.parameters()]
    names = defaultdict(list)
    weights = {}
    for name, weight in base.named_parameters(remove_duplicate=False):
        is_plain = type(weight) is torch.nn.Parameter and weight.is_floating_point() and weight.ndim == 2
        if is_plain and adapters.isdisjoint(name.split(".")) and id(weight) not in resized:
            names[id(weight)].append(peft.short_name(name))
            weights[id(weight)] = weight
    return [(names[key], weight) for key, weight in weights.items()]


def _starts_alike(file: Path, name: str, weight: torch.Tensor) -> bool:
    with safe_open(file, framework="pt") as opened:
        return _is_alike(opened.get_slice(name), weight)


def _is_alike(stored: Any, weight: torch.Tensor) -> bool:
    if list(stored.get_shape()) != list(weight.shape):
        return False
    values = stored[-1:, :_COMPARED_VALUES]  # the first row of a table may be zero in any model
    return torch.equal(values.to(weight.dtype), weight.detach()[-1:, :_COMPARED_VALUES].cpu())
