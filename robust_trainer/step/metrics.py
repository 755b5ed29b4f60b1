"""The numbers that the guard adds to the logs, and the true loss where upstream's filter would invent one.

That is the mean over the finite micro-batches. A window without one repeats the last logged loss, and does not enter
`train_loss`. None of the guard's keys reaches `compute_objective` or a notebook's table.
"""

import math
from array import array
from dataclasses import dataclass, field

import torch

from ..curves.guard_keys import FRAC_GRAD, FRAC_LOSS, FRAC_REWARD
from .reading import Reading


@dataclass
class Share:
    """A running ratio."""

    part: float = 0.0
    whole: float = 0.0

    def add(self, part: float, whole: float) -> None:
        """Adds to both sides."""
        self.part += part
        self.whole += whole

    def value(self, empty: float = 0.0) -> float:
        """The ratio, or `empty` if nothing has been added."""
        return self.part / self.whole if self.whole else empty


@dataclass
class _LogWindow:
    """What happened since the last training log.

    Attributes:
        loss: The finite losses, over the share of a step that each stands for.
        is_distorted: The finite losses do not make up whole steps, so upstream's mean is not true.
        needs_rewrite: Upstream's running sum holds a non-finite or a superseded loss, and must become `running_sum`.
        running_sum: This rank's losses, added in upstream's order and precision so that the result has its bits.
    """

    bad_losses: Share = field(default_factory=Share)
    bad_gradients: Share = field(default_factory=Share)
    bad_rewards: Share = field(default_factory=Share)
    loss: Share = field(default_factory=Share)
    is_distorted: bool = False
    needs_rewrite: bool = False
    running_sum: float = 0.0


class Meter:
    """Adds steps up into logging windows and into the run's `train_loss`.

    Args:
        filters: `logging_nan_inf_filter`. Without it, a non-finite loss shows in the log as it is.
        log_history: The log so far, whose last loss a window without a finite one repeats.
    """

    def __init__(self, filters: bool, log_history: list[dict[str, float]]) -> None:
        self._filters = filters
        self._window = _LogWindow()
        self._last_loss = next((entry["loss"] for entry in reversed(log_history) if "loss" in entry), 0.0)
        self._run_loss = Share()
        self._run_is_distorted = False

    def add_losses(self, first: Reading, final: Reading, finite_share: float) -> None:
        """Takes a step's first attempt, the one that counts, and the share of a step that its finite losses make."""
        window = self._window
        window.bad_losses.add(first.bad_losses, first.micro_batches)
        if final is not first:
            window.needs_rewrite = True
        for loss in final.own_losses:
            if math.isfinite(loss) or not self._filters:
                window.running_sum = _as_float32(window.running_sum + loss)
        window.loss.add(final.loss, finite_share)
        self._run_loss.add(final.loss, finite_share)
        if finite_share != 1:
            window.is_distorted = True
            window.needs_rewrite = True
            self._run_is_distorted = True

    def add_gradients(self, faulty: bool) -> None:
        """Counts a step, and whether its gradients were non-finite at the first attempt."""
        self._window.bad_gradients.add(faulty, 1)

    def add_rewards(self, faulty: float, completions: int) -> None:
        """Counts a rollout's completions, and those with a non-finite reward."""
        self._window.bad_rewards.add(faulty, completions)

    def correct(self, running_loss: torch.Tensor, left_over: list[torch.Tensor]) -> None:
        """Takes bad and superseded losses out of upstream's running sum. Those `left_over` have led to no step."""
        if self._filters and not all(loss.isfinite().all() for loss in left_over):
            self._window.needs_rewrite = True
            self._run_is_distorted = True
        if self._window.needs_rewrite:
            running_loss.fill_(self._window.running_sum)

    def close_window(self, logs: dict[str, float], rewards: bool) -> None:
        """Completes a training log, and starts the next window."""
        window = self._window
        if window.is_distorted and self._filters:
            logs["loss"] = window.loss.value(empty=self._last_loss)
        self._last_loss = logs["loss"]
        logs[FRAC_LOSS] = window.bad_losses.value()
        logs[FRAC_GRAD] = window.bad_gradients.value()
        if rewards:
            logs[FRAC_REWARD] = window.bad_rewards.value()
        # Upstream resets its sum by `x -= x`, which keeps a NaN.
        self._window = _LogWindow(needs_rewrite=not math.isfinite(window.running_sum))

    def train_loss(self, upstream: float, window_left_over: bool) -> float:
        """The run's mean loss: upstream's, unless that is distorted or includes a window that took no step."""
        if self._filters and (self._run_is_distorted or window_left_over):
            return self._run_loss.value(empty=self._last_loss)
        return upstream


def _as_float32(value: float) -> float:
    return array("f", [value])[0]
