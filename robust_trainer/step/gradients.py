"""Judges a step's gradients: finite, an fp16 overflow, or not finite. All ranks come to the same judgement."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ..guard.context import Context
from ..upstream import deepspeed, engines, user_code
from ..upstream.torch import optimizer
from ..upstream.transformers import training_loop
from .decision import Gradients
from .nan_source import NanSource
from .reading import Flags, Reading, read


@dataclass(frozen=True, kw_only=True)
class StepAttempt:
    """How a step stands after its passes, and after a replay if it has had one.

    Attributes:
        reading: The first attempt's, or the replay's if that was clean.
        norm: The gradient norm of the same attempt, as upstream computed it, for the loop to log.
        ranks: Those on which the fault arose.
        recurs: The step was replayed, and failed again.
        source: Where that replay first met a non-finite value, on the first of the `ranks`.
        broken_off: A replay raised an exception, so the gradients are incomplete.
    """

    reading: Reading
    norm: Any
    gradients: Gradients
    ranks: list[int] = field(default_factory=list)
    recurs: bool = False
    source: NanSource | None = None
    broken_off: bool = False

    @property
    def is_sound(self) -> bool:
        """Whether the gradients are finite now."""
        return self.gradients in ("finite", "healed")


class GradientJudge:
    """Judges the gradients of one loop's steps. Every rank must call each method."""

    def __init__(self, context: Context, requests: Callable[[], Flags]) -> None:
        self._context = context
        self._trainer = context.trainer
        self._requests = requests
        self._outside_weights = optimizer.OutsideWeights()
        self._callbacks_clean: bool | None = None  # unknown until they have met non-finite gradients

    def judge(self, norm: Any, losses: list[Any], counts: Sequence[Any] = ()) -> StepAttempt:
        """Reads a step. For a healthy one, this is the only host sync and the only collective."""
        context = self._context
        flags = self._requests()._replace(
            has_findings=context.checks.pending,
            callbacks_see_gradients=training_loop.callbacks_see_gradients(self._trainer),
        )
        in_engine = context.engine.steps_in_backward
        whole_norm = norm if in_engine else self._outside_weights.with_norm(self._trainer, norm)
        reading = read(context.ranks, whole_norm, losses, flags, counts)
        if not reading.ranks_with_bad_gradients:
            return StepAttempt(reading=reading, norm=norm, gradients="finite")
        if self._is_overflow(reading):
            return StepAttempt(reading=reading, norm=norm, gradients="overflow")

        if not in_engine and engines.SKIP in context.engine.features:
            reading = self._by_elements(reading)  # a norm can overflow on gradients that are all finite
        return StepAttempt(
            reading=reading,
            norm=norm,
            gradients="non_finite" if reading.ranks_with_bad_gradients else "finite",
            ranks=reading.ranks_with_bad_loss or reading.ranks_with_bad_gradients,
        )

    def is_left_to_callbacks(self, reading: Reading) -> bool:
        """Whether a callback cleans such gradients. While it may, a replay must not fire the script's hooks again."""
        if self._callbacks_clean is None and reading.flags.callbacks_see_gradients and not reading.bad_losses:
            return self._context.ranks.any(user_code.intercepts_passes(self._trainer.model.modules()))
        return bool(self._callbacks_clean)

    def after_callbacks(self, attempt: StepAttempt, version_before: object) -> StepAttempt:
        """Judges again, since callbacks may clean or damage gradients. Those that only look cost no second pass."""
        if attempt.gradients == "overflow" or attempt.broken_off:
            return attempt
        if attempt.gradients == "non_finite":
            reading = self._by_elements(attempt.reading)
            self._callbacks_clean = not reading.ranks_with_bad_gradients
            if self._callbacks_clean:
                return StepAttempt(reading=reading, norm=attempt.norm, gradients="finite")
            return attempt

        is_edited = version_before != optimizer.gradient_version(self._trainer)
        is_damaged = is_edited and not math.isfinite(optimizer.largest_gradient(self._trainer))
        if not self._context.ranks.any(is_damaged):
            return attempt
        reading = self._by_elements(attempt.reading)
        ranks = reading.ranks_with_bad_gradients
        return StepAttempt(reading=reading, norm=attempt.norm, gradients="non_finite", ranks=ranks)

    def _is_overflow(self, reading: Reading) -> bool:
        """Whether an fp16 scaler is probing for the largest scale that fits. It skips such a step itself."""
        if reading.bad_losses or len(reading.ranks_with_bad_gradients) < self._context.ranks.world:
            return False
        if self._context.engine.steps_in_backward:
            return deepspeed.can_lower_scale(self._trainer)
        return optimizer.can_lower_scale(self._trainer)

    def _by_elements(self, reading: Reading) -> Reading:
        """`reading` as the gradients themselves are now. Their largest element stands in for a norm that is missing."""
        largest = self._context.ranks.gather(optimizer.largest_gradient(self._trainer))
        bad_ranks = [rank for rank, element in enumerate(largest) if not math.isfinite(element)]
        if bad_ranks:
            return replace(reading, ranks_with_bad_gradients=bad_ranks)
        return replace(reading, ranks_with_bad_gradients=[], grad_norm=max(reading.grad_norm, *largest))
