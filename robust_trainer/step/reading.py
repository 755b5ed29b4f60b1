"""Reads a step's losses and gradient norm, on all ranks, with one host sync and at most one collective."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ..runtime.ranks import Ranks
from ..upstream.torch.tensors import local


class Flags(NamedTuple):
    """What the ranks tell each other with a step. In a `Reading`, a flag is set if any rank has set it.

    Which collectives follow depends on these, so that it never depends on what one rank alone has.

    Attributes:
        has_findings: A check has found something that the other ranks have yet to hear of.
        callbacks_see_gradients: A callback runs between the gradient norm and the update.
        has_signal: A signal has come that asks the process to end.
        wants_save: A save by the clock is due.
    """

    has_findings: bool = False
    callbacks_see_gradients: bool = False
    has_signal: bool = False
    wants_save: bool = False


_NO_FLAGS = Flags()


@dataclass(frozen=True, kw_only=True)
class Reading:
    """The numbers of one attempt at a step. Only `own_losses` differs between ranks.

    Attributes:
        own_losses: This rank's micro-batch losses, as scaled for accumulation.
        loss: The sum of the finite losses, averaged over the ranks.
        grad_norm: The largest finite gradient norm; 0 if there is none.
        bad_losses_by_rank: How many losses were not finite.
        ranks_with_bad_gradients: Those whose gradient norm was not finite.
        counts_by_rank: The counts that each rank sent along.
    """

    own_losses: list[float]
    loss: float
    grad_norm: float
    bad_losses_by_rank: list[int]
    ranks_with_bad_gradients: list[int]
    flags: Flags
    counts_by_rank: list[list[float]]

    @property
    def micro_batches(self) -> int:
        """How many the step had, over all ranks."""
        return len(self.own_losses) * len(self.bad_losses_by_rank)

    @property
    def bad_losses(self) -> int:
        """How many of them had no finite loss."""
        return sum(self.bad_losses_by_rank)

    @property
    def ranks_with_bad_loss(self) -> list[int]:
        """The ranks that had one of those."""
        return [rank for rank, count in enumerate(self.bad_losses_by_rank) if count]


def read(ranks: Ranks, norm: Any, losses: list[Any], flags: Flags = _NO_FLAGS, counts: Sequence[Any] = ()) -> Reading:
    """Brings a step's numbers to the host. Every rank must call this, with the same number of `counts`."""
    values = torch.stack([_scalar(value, ranks.device) for value in (norm, *losses, *counts)])
    if ranks.world == 1:
        return _read_alone(values, len(losses), flags)
    return _read_together(ranks, values.float(), len(losses), flags)


def _read_alone(values: torch.Tensor, micro_batches: int, flags: Flags) -> Reading:
    norm, *rest = values.tolist()
    losses = rest[:micro_batches]
    finite_losses = [loss for loss in losses if math.isfinite(loss)]
    return Reading(
        own_losses=losses,
        loss=sum(finite_losses),
        grad_norm=norm if math.isfinite(norm) else 0.0,
        bad_losses_by_rank=[len(losses) - len(finite_losses)],
        ranks_with_bad_gradients=[] if math.isfinite(norm) else [0],
        flags=flags,
        counts_by_rank=[rest[micro_batches:]],
    )


def _read_together(ranks: Ranks, values: torch.Tensor, micro_batches: int, flags: Flags) -> Reading:
    """Each rank sends one row. No NaN is in it, because some devices cannot sum one."""
    norm = slice(0, 1)
    losses = slice(1, 1 + micro_batches)
    counts = slice(1 + micro_batches, None)
    finite = values.nan_to_num(0.0, 0.0, 0.0)
    is_bad = values.isfinite().logical_not_().float()
    # One number can be filled in on the device, where a list would be copied to it, which waits.
    flag_bits = values.new_full((1,), sum(flag << bit for bit, flag in enumerate(flags)))
    loss_sum = finite[losses].sum(0, keepdim=True)
    bad_loss_count = is_bad[losses].sum(0, keepdim=True)
    row = torch.cat([finite[norm], is_bad[norm], loss_sum, bad_loss_count, flag_bits, finite[counts]])

    on_host = torch.cat([values[losses], ranks.table(row).flatten()]).tolist()
    rows = [on_host[start : start + len(row)] for start in range(micro_batches, len(on_host), len(row))]
    norms, bad_norms, loss_sums, bad_loss_counts, everyones_bits, *count_columns = zip(*rows, strict=True)
    return Reading(
        own_losses=on_host[:micro_batches],
        loss=sum(loss_sums) / ranks.world,
        grad_norm=max(norms),
        bad_losses_by_rank=[int(count) for count in bad_loss_counts],
        ranks_with_bad_gradients=[rank for rank, is_bad_norm in enumerate(bad_norms) if is_bad_norm],
        flags=Flags(*(any(int(bits) >> bit & 1 for bits in everyones_bits) for bit in range(len(flags)))),
        counts_by_rank=[[column[rank] for column in count_columns] for rank in range(ranks.world)],
    )


def _scalar(value: Any, device: torch.device) -> torch.Tensor:
    if not isinstance(value, torch.Tensor):
        return torch.full((), float(value), device=device)
    tensor = local(value)  # a sharded norm is not finite if a part is not
    if tensor.dim():
        tensor = tensor.mean()
    return tensor.to(device)
