"""Notices that a script has changed the weights for a while, as for an evaluation of their average.

Edits through `.data` leave no trace in a tensor's version, so the values themselves are compared. Taking a sample needs
no host sync. It shows a change of the whole model; a change of a few values shows only in a `complete` one.
"""

import math
from collections.abc import Hashable

import torch
from torch import nn

from ..upstream.torch.norms import fused_norms
from ..upstream.torch.tensors import readable

_TENSORS = 32
_VALUES = 1024  # of each


class WeightSample:
    """The first values of some trainable weights and, if it is `complete`, the norm of every one."""

    def __init__(self, model: nn.Module, complete: bool) -> None:
        trainable = {name: each for name, each in model.named_parameters() if each.requires_grad}
        names = list(trainable)
        stride = math.ceil(len(names) / _TENSORS) or 1
        self._sampled = list(dict.fromkeys(names[::stride] + names[-1:]))
        self._measured = names if complete else []
        self._values = self._read(trainable)

    def matches(self, model: nn.Module, is_sharded: bool) -> bool:
        """Whether the model still has these weights, leaving out those that an engine has gathered or sharded since."""
        values = self._read(dict(model.named_parameters()))
        if not is_sharded and values.keys() != self._values.keys():
            return False
        return all(_is_same(values[key], self._values[key]) for key in values.keys() & self._values.keys())

    @torch.no_grad()
    def _read(self, weights: dict[str, nn.Parameter]) -> dict[Hashable, torch.Tensor]:
        sampled = _readable(weights, self._sampled)
        values: dict[Hashable, torch.Tensor] = {
            ("values", form): tensor.flatten()[:_VALUES].clone() for form, tensor in sampled.items()
        }
        measured = _readable(weights, self._measured)
        measured = {form: tensor for form, tensor in measured.items() if tensor.dtype != torch.float64}
        if measured:
            norms = fused_norms(list(measured.values()), dtype=torch.float32)
            values |= {("norm", form): norm for form, norm in zip(measured, norms, strict=True)}
        return values


def _readable(weights: dict[str, nn.Parameter], names: list[str]) -> dict[Hashable, torch.Tensor]:
    """This rank's values of these weights, each under its name and the form in which the model holds it."""
    found: dict[Hashable, torch.Tensor] = {}
    for name in names:
        if name in weights and (values := readable(weights[name])) is not None:
            found[name, type(weights[name]), values.shape, values.dtype] = values
    return found


def _is_same(left: torch.Tensor, right: torch.Tensor) -> bool:
    return torch.equal(left.cpu().nan_to_num(), right.cpu().nan_to_num())
