"""Reads a step's losses and gradient norm, on all ranks, with one host sync and at most one collective."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ..runtime.ranks import Ranks
from ..upstream.torch.tensors import local


class Reading(NamedTuple):
    """One attempt at a step. Only `own_losses` differs between ranks.

    Attributes:
        own_losses: This rank's micro-batch losses, as scaled for accumulation.
        loss: The sum of the finite losses, averaged over the ranks.
        norm: The largest finite gradient norm.
        bad_losses: For each rank, how many losses were not finite.
        bad_gradients: The ranks whose gradient norm was not finite.
        flags: For each flag, whether any rank raised it.
        counts: For each rank, the counts that it sent along.
    """

    own_losses: list[float]
    loss: float
    norm: float
    bad_losses: list[int]
    bad_gradients: list[int]
    flags: Sequence[bool]
    counts: list[list[float]]

    @property
    def bad_loss_ranks(self) -> list[int]:
        return [rank for rank, count in enumerate(self.bad_losses) if count]


def read(ranks: Ranks, norm: Any, losses: list[Any], flags: Sequence[bool] = (), counts: Sequence[Any] = ()) -> Reading:
    """Every rank must call this, with the same number of `flags` and of `counts`."""
    values = torch.stack([_scalar(each, ranks.device) for each in (norm, *losses, *counts)])
    end = 1 + len(losses)
    if ranks.world == 1:
        host = values.tolist()
        own, good = host[1:end], math.isfinite(host[0])
        finite, norm = list(filter(math.isfinite, own)), host[0] if good else 0.0
        return Reading(own, sum(finite), norm, [len(own) - len(finite)], [0] * (not good), flags, [host[end:]])

    values = values.float()
    bad = values.isfinite().logical_not_().float()
    bits = values.new_full((1,), sum(flag << at for at, flag in enumerate(flags)))
    clean = values.nan_to_num(0.0, 0.0, 0.0)
    row = torch.cat([clean[:1], bad[:1], clean[1:end].sum(0, True), bad[1:end].sum(0, True), bits, clean[end:]])
    host = torch.cat([values[1:end], ranks.table(row).flatten()]).tolist()
    rows = [host[at : at + len(row)] for at in range(len(losses), len(host), len(row))]
    return Reading(
        own_losses=host[: len(losses)],
        loss=sum(each[2] for each in rows) / ranks.world,
        norm=max(each[0] for each in rows),
        bad_losses=[int(each[3]) for each in rows],
        bad_gradients=[rank for rank, each in enumerate(rows) if each[1]],
        flags=[any(int(each[4]) >> at & 1 for each in rows) for at in range(len(flags))],
        counts=[each[5:] for each in rows],
    )


def _scalar(value: Any, device: torch.device) -> torch.Tensor:
    if not isinstance(value, torch.Tensor):
        return torch.full((), float(value), device=device)
    tensor = value if type(value) is torch.Tensor else local(value)  # a sharded norm is not finite if a part is not
    tensor = tensor.mean() if tensor.dim() else tensor
    return tensor if tensor.device == device else tensor.to(device)
