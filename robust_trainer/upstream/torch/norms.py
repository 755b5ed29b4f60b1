"""Torch's private names for two kinds of norm: those of many tensors at once, and the layers of batch normalisation."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.modules.batchnorm import _BatchNorm

BatchNorm = _BatchNorm  # the base class of those of every dimension


def fused_norms(tensors: list[torch.Tensor], **options: Any) -> Sequence[torch.Tensor]:
    """The L2 norm of each tensor, in a few kernels and without a host sync. `options` may name a `dtype`."""
    return torch._foreach_norm(tensors, **options)
