"""Notices that a script has changed the weights for a while, as for an evaluation of their average.

Edits through `.data` leave no trace in a tensor's version, so the values themselves are compared. Taking a sample needs
no host sync. It shows a change of the whole model; a change of a few values shows only in a `complete` one.
"""

import math

import torch
from torch import nn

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

    def matches(self, model: nn.Module) -> bool:
        """Whether the model still has these weights."""
        weights = dict(model.named_parameters())
        if not weights.keys() >= {*self._sampled, *self._measured}:
            return False
        values = self._read(weights)
        return len(values) == len(self._values) and all(map(_is_same, values, self._values))

    @torch.no_grad()
    def _read(self, weights: dict[str, nn.Parameter]) -> list[torch.Tensor]:
        values = [each.flatten()[:_VALUES].clone() for each in _readable(weights, self._sampled)]
        if measured := [each for each in _readable(weights, self._measured) if each.dtype != torch.float64]:
            values += torch._foreach_norm(measured, 2, dtype=torch.float32)
        return values


def _readable(weights: dict[str, nn.Parameter], names: list[str]) -> list[torch.Tensor]:
    return [values for name in names if (values := readable(weights[name])) is not None]


def _is_same(left: torch.Tensor, right: torch.Tensor) -> bool:
    return left.dtype == right.dtype and torch.equal(left.cpu().nan_to_num(), right.cpu().nan_to_num())
