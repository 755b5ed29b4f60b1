"""Scans a trainer's weights against what they held at the start, and remembers the last good checkpoint."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from ..context import Context
from ..incidents import Incident, check_skipped
from ..upstream import engines
from ..upstream.seams import Seams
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
        found = _scan(context, tensors, {})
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
        bad = self._bad(context, tensors)
        if not context.ranks.any(bool(bad)):
            return None
        reports = context.ranks.gather((bad, self._cause(context, tensors, bad)))
        ranks = [rank for rank, (names, _) in enumerate(reports) if names]
        names = list(dict.fromkeys(name for each, _ in reports for name in each))
        return weights.non_finite_weights(context.steps_done, names, reports[ranks[0]][1], self.last_good, ranks)

    def save_if_finite(self, context: Context, save: Callable[[], Any]) -> Any:
        """Runs `save_model`. Users call that on one rank, so nothing here may wait for the others."""

        def write(call: Callable[..., Any], output_dir: Any = None, state_dict: Any = None) -> Any:
            incident = self._scan_alone(context, state_dict)
            return call(output_dir, state_dict=state_dict) if incident is None else context.journal.record(incident)

        if context.engine.sharded:  # all ranks must first get through upstream's gathering of the weights
            with Seams(context.trainer) as seams:
                seams.around("write_model", write)
                return save()
        incident = self._scan_alone(context)
        return save() if incident is None else context.journal.record(incident)

    def _scan_alone(self, context: Context, gathered: Mapping[str, torch.Tensor] | None = None) -> Incident | None:
        """Scans this rank's weights, or a state dict that upstream has `gathered`."""
        live = named_weights(context.trainer.model)
        tensors = live
        if gathered is not None:
            tensors = {plain: each for name, each in gathered.items() if (plain := plain_name(name)) in live}
        if self._baseline is None:
            bad = [
                name for name, count in _scan(context, tensors, {}).items() if count.nan and live[name].requires_grad
            ]
        else:
            bad = self._bad(context, tensors)
        if not bad:
            return None
        cause = self._cause(context, live, bad)
        return weights.non_finite_weights(context.steps_done, bad, cause, self.last_good, [context.ranks.rank])

    def _bad(self, context: Context, tensors: Mapping[str, torch.Tensor]) -> list[str]:
        baseline = self._baseline or {}
        return weights.newly_bad(_scan(context, tensors, baseline), baseline)

    @staticmethod
    def _cause(context: Context, tensors: Mapping[str, torch.Tensor], bad: list[str]) -> str:
        optimizer = context.trainer.optimizer
        unguarded = context.config.on_non_finite == "log" or engines.SKIP not in context.engine.features
        name = type(getattr(optimizer, "optimizer", optimizer)).__name__
        return weights.likely_cause([tensors[each] for each in bad], name, unguarded)


def _scan(context: Context, tensors: Mapping[str, torch.Tensor], known: Mapping[str, Count]) -> dict[str, Count]:
    try:
        return weights.scan(tensors, known)
    except Exception as error:  # a device without the fused reductions, for one
        context.post([check_skipped("The weight scan", error)], context.steps_done)
        return {}
