"""The numbers that the guard adds to the logs, and the true loss where upstream's filter would invent one."""

import math
from ctypes import c_float
from dataclasses import dataclass, field

import torch

from .reading import Reading

FRAC_LOSS = "frac_non_finite_loss"
FRAC_GRAD = "frac_non_finite_grad"
FRAC_REWARD = "frac_non_finite_reward"
SKIPPED_STEPS = "skipped_steps"
WARNINGS, ERRORS = "guard_warnings", "guard_errors"


def is_guard_key(key: str) -> bool:
    """Whether the guard added this key to a log, with or without an evaluation's prefix."""
    return key in (SKIPPED_STEPS, WARNINGS, ERRORS) or key.endswith((FRAC_LOSS, FRAC_GRAD, FRAC_REWARD))


@dataclass
class Share:
    """A running ratio."""

    part: float = 0.0
    whole: float = 0.0

    def add(self, part: float, whole: float) -> None:
        self.part += part
        self.whole += whole

    def value(self, empty: float = 0.0) -> float:
        return self.part / self.whole if self.whole else empty


@dataclass
class Window:
    """What happened since the last training log.

    Attributes:
        loss: The finite losses, over the share of a step that each stands for.
        distorted: The finite losses do not make up whole steps, so upstream's mean is not true.
        rewritten: Upstream's running sum holds a non-finite or a superseded loss, and must become `running_sum`.
        running_sum: This rank's losses, added in upstream's order and precision so that the result has its bits.
    """

    bad_losses: Share = field(default_factory=Share)
    bad_gradients: Share = field(default_factory=Share)
    bad_rewards: Share = field(default_factory=Share)
    loss: Share = field(default_factory=Share)
    distorted: bool = False
    rewritten: bool = False
    running_sum: c_float = field(default_factory=c_float)


class Meter:
    """Adds steps up into logging windows and into the run's `train_loss`.

    Args:
        filters: `logging_nan_inf_filter`. Without it, a non-finite loss shows in the log as it is.
        log_history: The log so far, whose last loss a window without a finite one repeats.
    """

    def __init__(self, filters: bool, log_history: list[dict[str, float]]) -> None:
        self._window = Window()
        self._filters = filters
        self._last_loss = next((entry["loss"] for entry in reversed(log_history) if "loss" in entry), 0.0)
        self._loss = Share()
        self._distorted = False

    def add_losses(self, first: Reading, final: Reading, finite_share: float) -> None:
        """Takes a step's first attempt, the one that counts, and the share of a step that its finite losses make."""
        window = self._window
        window.bad_losses.add(sum(first.bad_losses), len(first.own_losses) * len(first.bad_losses))
        window.rewritten |= final is not first
        for loss in final.own_losses:
            if math.isfinite(loss) or not self._filters:
                window.running_sum.value += loss
        window.loss.add(final.loss, finite_share)
        self._loss.add(final.loss, finite_share)
        if finite_share != 1:
            window.distorted = window.rewritten = self._distorted = True

    def add_gradients(self, faulty: bool) -> None:
        self._window.bad_gradients.add(faulty, 1)

    def add_rewards(self, faulty: float, completions: int) -> None:
        self._window.bad_rewards.add(faulty, completions)

    def correct(self, running_loss: torch.Tensor, left_over: list[torch.Tensor]) -> None:
        """Takes bad and superseded losses out of upstream's running sum. Those `left_over` have led to no step."""
        if left_over and self._filters and not all(each.isfinite().all() for each in left_over):
            self._window.rewritten = self._distorted = True
        if self._window.rewritten:
            running_loss.fill_(self._window.running_sum.value)

    def close_window(self, logs: dict[str, float], rewards: bool) -> None:
        """Completes a training log, and starts the next window."""
        window, self._window = self._window, Window()
        if window.distorted and self._filters:
            logs["loss"] = window.loss.value(empty=self._last_loss)
        self._window.rewritten = not math.isfinite(window.running_sum.value)  # upstream's reset, `x -= x`, keeps a NaN
        self._last_loss = logs["loss"]
        logs[FRAC_LOSS] = window.bad_losses.value()
        logs[FRAC_GRAD] = window.bad_gradients.value()
        if rewards:
            logs[FRAC_REWARD] = window.bad_rewards.value()

    def train_loss(self, upstream: float, window_left_over: bool) -> float:
        """The run's mean loss: upstream's, unless that is distorted or includes a window that took no step."""
        distorted = self._distorted or window_left_over
        return self._loss.value(empty=self._last_loss) if distorted and self._filters else upstream
