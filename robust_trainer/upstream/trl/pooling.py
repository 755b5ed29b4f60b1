"""Lets TRL's loss run once for each piece of a batch, and still log and communicate once, for the whole batch.

TRL passes every metric through the accelerator. The early pieces' values are kept here, and the last piece sends their
pool in place of its own. So the other ranks see the collectives that they expect.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Literal

import torch

from ..kinds import Trainer
from ..transformers.seams import Seams
from . import rl

Rule = Literal["sum", "join", "min", "max", "mean"]
_COLLECTIVES = ("gather", "gather_for_metrics", "reduce")


class Pool:
    """The values of one attempt at a batch, by their place among a piece's collectives."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._values: dict[int, list[tuple[torch.Tensor, float]]] = defaultdict(list)
        self._rules: dict[int, Rule] = {}
        self._place = 0

    @contextmanager
    def early(self, weight: float, is_last: bool = False) -> Iterator[None]:
        """A piece that logs and sends nothing. `is_last` lets it move TRL on to the next micro-batch."""

        def keep(name: str, _: Callable[..., Any], value: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            self._rules.setdefault(self._place, self._rule(name, value, latest_key()))
            self._add(value, weight)
            return value if name == "reduce" else torch.atleast_1d(value)

        with rl.muted(self._trainer, is_last) as latest_key, self._intercepted(keep):
            yield

    @contextmanager
    def last(self, weight: float) -> Iterator[None]:
        inside = False

        def send(_: str, call: Callable[..., Any], value: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            nonlocal inside
            if inside:  # `gather_for_metrics` calls `gather`
                return call(value, *args, **kwargs)
            place, inside = self._add(value, weight), True
            try:
                return call(_pooled(self._rules.get(place, "join"), self._values[place]), *args, **kwargs)
            finally:
                inside = False

        with self._intercepted(send):
            yield

    @contextmanager
    def _intercepted(self, handler: Callable[..., Any]) -> Iterator[None]:
        self._place = 0
        with Seams(self._trainer) as seams:
            for name in _COLLECTIVES:
                seams.wrap(self._trainer.accelerator, name, partial(handler, name))
            yield

    def _add(self, value: torch.Tensor, weight: float) -> int:
        self._values[self._place].append((value.detach().clone(), weight))
        self._place += 1
        return self._place - 1

    def _rule(self, name: str, value: torch.Tensor, key: str) -> Rule:
        if name != "reduce" and value.dim():
            return "join"
        # Where TRL sends a count first, the floats after it are sums to be divided by it.
        follows_count = bool(self._place) and not self._values[0][0][0].is_floating_point()
        if name == "reduce" or not value.is_floating_point() or follows_count:
            return "sum"
        return "min" if key.endswith("/min") else "max" if key.endswith("/max") else "mean"


def _pooled(rule: Rule, parts: list[tuple[torch.Tensor, float]]) -> torch.Tensor:
    values = [value for value, _ in parts]
    if rule == "join" or len(values) == 1:
        return torch.cat(values) if len(values) > 1 else values[0]
    stacked = torch.stack(values)
    if rule == "mean":
        weights = stacked.new_tensor([weight for _, weight in parts])
        return (stacked * weights).where(weights > 0, 0).sum() / weights.sum().clamp(min=1)
    return stacked.sum(0) if rule == "sum" else stacked.amin(0) if rule == "min" else stacked.amax(0)
