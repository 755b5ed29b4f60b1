"""Reads a step's losses and gradient norm, on all ranks, with one host sync and at most one collective."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch

from ..hardware.collectives import Ranks
from ..upstream.tensors import local


@dataclass(slots=True)
class Tally:
    """One attempt at a step. Only `own_losses` differs between ranks.

    Attributes:
        own_losses: This rank's micro-batch losses, as scaled for accumulation.
        loss: The sum of the finite losses, averaged over the ranks.
        norm: The largest finite gradient norm.
        bad_losses: For each rank, how many losses were not finite.
        bad_gradients: The ranks whose gradient norm was not finite.
        has_mail: Some rank has posted a finding.
        riders: For each rank, the extra counts that it sent along.
    """

    own_losses: list[float]
    loss: float
    norm: float
    bad_losses: list[int]
    bad_gradients: list[int]
    has_mail: bool
    riders: list[list[float]]

    @property
    def bad_loss_ranks(self) -> list[int]:
        return [rank for rank, count in enumerate(self.bad_losses) if count]


def take(ranks: Ranks, norm: Any, losses: list[Any], has_mail: bool, riders: list[torch.Tensor]) -> Tally:
    """Every rank must call this, with the same number of `riders`."""
    values = torch.stack([_scalar(each, ranks.device) for each in (norm, *losses, *riders)])
    end = 1 + len(losses)
    if ranks.world == 1:
        read = values.tolist()
        own, good_norm = read[1:end], math.isfinite(read[0])
        finite = [loss for loss in own if math.isfinite(loss)]
        bad_gradients = [] if good_norm else [0]
        return Tally(
            own,
            sum(finite),
            read[0] if good_norm else 0.0,
            [len(own) - len(finite)],
            bad_gradients,
            has_mail,
            [read[end:]],
        )

    values = values.float()
    bad = values.isfinite().logical_not_().float()
    mail = values.new_full((1,), float(has_mail))
    clean = values.nan_to_num(0.0, 0.0, 0.0)
    row = torch.cat([clean[:1], bad[:1], clean[1:end].sum(0, True), bad[1:end].sum(0, True), mail, clean[end:]])
    read = torch.cat([values[1:end], ranks.table(row).flatten()]).tolist()
    rows = [read[at : at + len(row)] for at in range(len(losses), len(read), len(row))]
    return Tally(
        own_losses=read[: len(losses)],
        loss=sum(each[2] for each in rows) / ranks.world,
        norm=max(each[0] for each in rows),
        bad_losses=[int(each[3]) for each in rows],
        bad_gradients=[rank for rank, each in enumerate(rows) if each[1]],
        has_mail=any(each[4] for each in rows),
        riders=[each[5:] for each in rows],
    )


def _scalar(value: Any, device: torch.device) -> torch.Tensor:
    if not isinstance(value, torch.Tensor):
        return torch.full((), float(value), device=device)
    if type(value) is not torch.Tensor:
        value = local(value)  # a sharded norm is not finite if any rank's part is not
    return (value.mean() if value.dim() else value).to(device)  # type: ignore[no-any-return]
