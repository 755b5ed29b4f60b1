"""Scans a trainer's weights against what they held at the start, and remembers the last good checkpoint."""

from __future__ import annotations

import math
from collections.abc import Mapping
from pathlib import Path

import torch

from ..context import Context
from ..incidents import Incident
from ..upstream import engines
from ..upstream.tensors import named_weights, plain_name
from . import weights
from .weights import Count


class WeightWatch:
    """Outlives the loop, so that a later `save_model` is held to the same baseline.

    Attributes:
        vouched: A checkpoint is being written, and all ranks have just found the weights finite.
    """

    def __init__(self) -> None:
        self.last_good: Path | None = None
        self.vouched = False
        self._baseline: dict[str, Count] | None = None

    def start(self, context: Context) -> None:
        """Takes the baseline. Every rank must call this."""
        tensors = named_weights(context.trainer.model)
        found = weights.scan(tensors, {})
        trainable = {name for name in found if tensors[name].requires_grad}
        # NaN in a trainable tensor is never by design, even if the user lets the run go on.
        self._baseline = {name: count._replace(nan=0) if name in trainable else count for name, count in found.items()}
        if context.engine.sharded:  # a rank may later see a shard or the whole tensor, so counts cannot be compared
            self._baseline = {
                name: Count(*(math.inf if each else 0 for each in count))
                for baseline in context.ranks.gather(self._baseline)
                for name, count in baseline.items()
            }
        context.post(weights.nan_at_start(tensors, found), 0)
        context.deliver()

    def scan(self, context: Context) -> Incident | None:
        """`non_finite_weights`, if any rank has new non-finite values. Every rank must call this."""
        tensors = named_weights(context.trainer.model)
        bad = self._bad(tensors)
        if not context.ranks.any(bool(bad)):
            return None
        reports = context.ranks.gather((bad, self._cause(context, tensors, bad)))
        ranks = [rank for rank, (names, _) in enumerate(reports) if names]
        names = list(dict.fromkeys(name for each, _ in reports for name in each))
        return weights.non_finite_weights(context.steps_done, names, reports[ranks[0]][1], self.last_good, ranks)

    def scan_alone(self, context: Context, gathered: Mapping[str, torch.Tensor] | None = None) -> Incident | None:
        """The same without a collective, on this rank's weights or on a state dict that upstream has `gathered`."""
        live = named_weights(context.trainer.model)
        tensors = live
        if gathered is not None:
            tensors = {plain: each for name, each in gathered.items() if (plain := plain_name(name)) in live}
        if self._baseline is None:
            bad = [name for name, count in weights.scan(tensors, {}).items() if count.nan and live[name].requires_grad]
        else:
            bad = self._bad(tensors)
        if not bad:
            return None
        cause = self._cause(context, live, bad)
        return weights.non_finite_weights(context.steps_done, bad, cause, self.last_good, [context.ranks.rank])

    def _bad(self, tensors: Mapping[str, torch.Tensor]) -> list[str]:
        baseline = self._baseline or {}
        return weights.newly_bad(weights.scan(tensors, baseline), baseline)

    @staticmethod
    def _cause(context: Context, tensors: Mapping[str, torch.Tensor], bad: list[str]) -> str:
        optimizer = context.trainer.optimizer
        unguarded = context.config.on_non_finite == "log" or engines.SKIP not in context.engine.features
        name = type(getattr(optimizer, "optimizer", optimizer)).__name__
        return weights.likely_cause([tensors[each] for each in bad], name, unguarded)
