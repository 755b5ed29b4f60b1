"""Lets TRL's loss run once for each piece of a batch, and still log and communicate once, for the whole batch.

TRL passes every metric through the accelerator. The early pieces' values are kept here, and the last piece sends their
pool in place of its own. So the other ranks see the collectives that they expect.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Literal, NamedTuple

import torch

from ..kinds import Trainer
from ..transformers.seams import Seams
from . import rl

_Rule = Literal["sum", "join", "min", "max", "mean"]
_COLLECTIVES = ("gather", "gather_for_metrics", "reduce")


class _Part(NamedTuple):
    """One piece's value of a metric, and that piece's weight in a mean."""

    value: torch.Tensor
    weight: float


class MetricPool:
    """The metrics of one attempt at a batch. Each is known by its place among the collectives that a piece makes."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._parts: dict[int, list[_Part]] = defaultdict(list)
        self._rules: dict[int, _Rule] = {}
        self._place = 0

    @contextmanager
    def keeping(self, weight: float, moves_on: bool) -> Iterator[None]:
        """Runs a piece that logs and sends nothing. `moves_on` lets it take TRL on to the next micro-batch."""

        def keep(collective: str, _: Callable[..., Any], value: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            # TRL writes `metrics[key].append(gather(...))`, so the newest key is this value's.
            key = next(reversed(list(metrics)), "")
            self._rules.setdefault(self._place, self._rule(collective, value, key))
            self._add(value, weight)
            return value if collective == "reduce" else torch.atleast_1d(value)

        with rl.muted(self._trainer, moves_on) as metrics, self._intercepted(keep):
            yield

    @contextmanager
    def sending(self, weight: float) -> Iterator[None]:
        """Runs the last piece, which sends and logs the pooled values."""
        is_sending = False

        def send(_: str, call: Callable[..., Any], value: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            nonlocal is_sending
            if is_sending:  # `gather_for_metrics` calls `gather`
                return call(value, *args, **kwargs)
            place = self._add(value, weight)
            pooled = _pooled(self._rules.get(place, "join"), self._parts[place])
            is_sending = True
            try:
                return call(pooled, *args, **kwargs)
            finally:
                is_sending = False

        with self._intercepted(send):
            yield

    @contextmanager
    def _intercepted(self, handler: Callable[..., Any]) -> Iterator[None]:
        self._place = 0
        with Seams(self._trainer) as seams:
            for collective in _COLLECTIVES:
                seams.wrap(self._trainer.accelerator, collective, partial(handler, collective))
            yield

    def _add(self, value: torch.Tensor, weight: float) -> int:
        """Keeps a piece's next value, and returns its place."""
        place = self._place
        self._parts[place].append(_Part(value=value.detach().clone(), weight=weight))
        self._place += 1
        return place

    def _rule(self, collective: str, value: torch.Tensor, key: str) -> _Rule:
        """How the pieces' values make the whole batch's. Each case is one that a tested release of TRL has."""
        if collective == "reduce":  # GRPO's and RLOO's sums with their counts
            return "sum"
        if value.dim():  # a value for each row or token
            return "join"
        if not value.is_floating_point():  # a count
            return "sum"
        if self._place and not self._parts[0][0].value.is_floating_point():  # SFT sends a count, then sums to divide
            return "sum"
        if key.endswith("/min"):  # GRPO's ratios to vLLM's probabilities
            return "min"
        if key.endswith("/max"):
            return "max"
        return "mean"


def _pooled(rule: _Rule, parts: list[_Part]) -> torch.Tensor:
    values = [part.value for part in parts]
    if len(values) == 1:
        return values[0]
    if rule == "join":
        return torch.cat(values)
    stacked = torch.stack(values)
    if rule == "sum":
        return stacked.sum(0)
    if rule == "min":
        return stacked.amin(0)
    if rule == "max":
        return stacked.amax(0)
    weights = stacked.new_tensor([part.weight for part in parts])
    return (stacked * weights).where(weights > 0, 0).sum() / weights.sum().clamp(min=1)
