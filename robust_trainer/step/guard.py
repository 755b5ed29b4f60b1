"""One optimizer step, top to bottom: record its micro-batches, read its verdict, replay it, apply or withhold it.

The verdict falls where upstream computes the gradient norm, before any callback sees the gradients. A replay can
then hand the loop the clean norm, and everything after it runs once, as in a step that never faulted.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from ..context import Context
from ..incidents import Incident, check_skipped
from ..upstream import deepspeed, engines, loop, optimizer, rl
from ..upstream.seams import Seams
from . import tally, verdict
from .buffers import RunningBuffers
from .culprit import Culprit
from .meter import Meter
from .replay import Tape
from .retry import Measure, Retry, retry
from .rl_health import RlHealth
from .spikes import Detector
from .tally import Tally

_DETECTION_STEPS = 40


class StepGuard:
    """Guards the steps of one run. Build it once the optimizer is prepared.

    Attributes:
        fetched: The batches of the current window, which `Plan` sets.
        applied: Updates that reached the weights in this run; `effective` counts those with a gradient.
        suspect: The step that just ended gives cause to scan the weights.
        trouble: A `skip_limit` or `diverged` that waits for the end of the step, where a rollback can answer it.
    """

    def __init__(self, context: Context, seams: Seams, meter: Meter) -> None:
        trainer, config = context.trainer, context.config
        self.meter = meter
        self.skips = verdict.Skips()
        self.rl = RlHealth(context, seams) if rl.is_rl(trainer) else None
        self.reset_detector()
        self.fetched: list[Any] = []
        self.decisions = self.applied = self.effective = 0
        self.suspect = False
        self.trouble: Incident | None = None
        self._context, self._trainer, self._config = context, trainer, config

        self._can_skip = config.on_non_finite != "log" and context.allows(engines.SKIP)
        self._skips_spikes = config.on_spike == "skip" and context.allows(engines.SKIP_SPIKES)
        self._detects = (
            self._skips_spikes or config.max_rollbacks > 0 or config.wants("spike") or config.wants("diverged")
        )
        self._replays = config.replay and config.on_non_finite != "log" and context.allows(engines.REPLAY)
        if self._replays and rl.generates_in_step(trainer):
            self._replays = False
            context.journal.record(check_skipped(engines.REPLAY, "this trainer generates inside its step"))
        self.tape = Tape(trainer, self._replays)
        self._buffers = RunningBuffers(trainer.model)
        self._position = 0
        self._withholds = False
        self._clean: Tally | None = None  # a step that has passed, until callbacks too have had its gradients
        self._callbacks_edit = loop.callbacks_see_gradients(trainer)
        self._attach(seams)

    def _attach(self, seams: Seams) -> None:
        seams.around("micro_batch", self._micro_batch)
        if self._replays and loop.prepares_its_own_inputs(self._trainer):
            seams.around("prepare", self.tape.prepare)
        if not self._context.engine.steps_in_backward:
            self._can_lower_scale = optimizer.can_lower_scale
            seams.around("norm", self._norm)
            seams.around("on_pre_optimizer_step", self._before_update)
            seams.around("update", self._update)
            return
        self._can_lower_scale = deepspeed.can_lower_scale
        seams.around("backward", self._backward)
        if obstacle := deepspeed.attach(seams, self._trainer, self._engine_step):
            self._can_skip = False
            self._context.journal.record(check_skipped(engines.SKIP, obstacle))

    def reset_detector(self) -> None:
        self.detector = Detector(judge_loss=self.rl is None)
        self._last_spike = -math.inf

    def may_be_diverging(self) -> bool:
        """Whether a spike is so recent that the detector may yet call it the onset of a divergence."""
        return self._context.steps_done - self._last_spike < _DETECTION_STEPS

    def begin_window(self, batches: list[Any]) -> None:
        self.fetched, self._position = batches, 0

    def _micro_batch(self, call: Callable[..., Any], model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if not self.tape.records:
            self._buffers.save()
        self._position += 1
        return self.tape.record(call, model, inputs, args, kwargs, last=self._position >= len(self.fetched))

    def _norm(self, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        norm = call(*args, **kwargs)
        if norm is None or self.tape.busy or not self.tape.records or not self.tape.records[-1].last:
            return norm  # a user's own call, not the loop's
        return self._decide(norm, partial(loop.renorm, self._trainer, call, args))

    def _before_update(self, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self.tape.records:  # upstream computed no norm
            measure = partial(optimizer.gradient_norm, self._trainer)
            self._decide(measure(), measure)
        marks = optimizer.gradient_marks(self._trainer) if self._callbacks_edit and self._clean else None
        control = call(*args, **kwargs)
        if marks is not None and (ranks := self._damaged_since(marks)):
            self.meter.window.bad_gradients.part += 1
            self._clean = None
            self._contain(ranks, culprit=None, recurs=False)
        self._accept()
        return control

    def _damaged_since(self, marks: object) -> list[int]:
        """The ranks on which a callback has made the gradients non-finite. Those that only look cost no second pass."""
        edited = marks != optimizer.gradient_marks(self._trainer)
        damaged = edited and not math.isfinite(optimizer.gradient_norm(self._trainer))
        ranks = self._context.ranks
        return [rank for rank, each in enumerate(ranks.gather(damaged)) if each] if ranks.any(damaged) else []

    def _update(self, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        withholds, self._withholds = self._withholds, False
        return (optimizer.withhold if withholds else optimizer.apply)(self._trainer, partial(call, *args, **kwargs))

    def _backward(self, call: Callable[..., Any], loss: Any, **kwargs: Any) -> Any:
        if self.tape.records:  # the engine steps before `training_step` can return this loss
            self.tape.records[-1].loss = loss.detach()
        return call(loss, **kwargs)

    def _engine_step(self, norm: Any) -> bool:
        self._decide(norm, None)
        self._accept()
        withholds, self._withholds = self._withholds, False
        return not withholds

    def _decide(self, norm: Any, measure: Measure | None) -> Any:
        """Judges the step, and returns the norm that the loop should log."""
        context, window = self._context, self.meter.window
        step, world = context.steps_done + 1, context.ranks.world
        losses = [each.loss for each in self.tape.records]
        first = tally.take(context.ranks, norm, losses, bool(context.mail), self.rl.riders() if self.rl else [])
        if first.has_mail:
            context.deliver()
        if self.rl:
            self.rl.judge(first.riders, window.bad_rewards, step)

        # An fp16 scaler probes for the largest scale that fits. Its overflows are routine, and it skips them itself.
        overflow = (
            len(first.bad_gradients) == world and not any(first.bad_losses) and self._can_lower_scale(self._trainer)
        )
        faulty = bool(first.bad_gradients) and not overflow
        window.bad_losses.add(sum(first.bad_losses), len(losses) * world)
        window.bad_gradients.add(faulty, 1)

        outcome = Retry(first, norm)
        if faulty and self._replays and measure is not None:
            outcome = retry(context, self.tape, self._buffers, outcome, measure)
        final = outcome.tally
        window.rewritten |= final is not first
        # Older loops carry the short last window of a stream into the next step, and add up the two means.
        windows = max(1, sum(each.last for each in self.tape.records))
        self.meter.add_losses(final.own_losses, final.loss, windows * self.finite_share(final))
        final.loss /= windows
        self.tape.records.clear()
        self.decisions += 1

        ranks = outcome.ranks or first.bad_loss_ranks or first.bad_gradients
        if faulty and final.bad_gradients:
            self._contain(ranks, outcome.culprit, outcome.recurs)
        elif not overflow:
            if faulty:
                context.journal.record(verdict.step_retried(step, ranks, world))
            self._clean = final
        return outcome.norm

    def _contain(self, ranks: list[int], culprit: Culprit | None, recurs: bool) -> None:
        context, config, step = self._context, self._config, self._context.steps_done + 1
        self.suspect = True
        if not self._can_skip:
            return
        self._withholds = True
        self._buffers.restore()
        if self.skips.note_skip(config.max_consecutive_skips, self.rl.rollouts if self.rl else None):
            self.trouble = verdict.skip_limit(step, self.skips.in_a_row, whole_run=False)
        fatal = config.on_non_finite == "raise"
        incident = verdict.step_skipped(step, ranks, context.ranks.world, culprit, recurs, fatal)
        context.journal.record(incident)

    def _accept(self) -> None:
        """Lets the step through if its gradients are finite, and it is no spike to skip."""
        context, final, self._clean = self._context, self._clean, None
        if final is None:
            return
        step = context.steps_done + 1
        bad_losses = sum(final.bad_losses)
        if bad_losses:
            self.suspect |= final.norm == 0  # an optimizer may have used the gradients up during backward
            micro_batches = len(final.own_losses) * context.ranks.world
            context.journal.record(verdict.non_finite_loss(step, final.bad_loss_ranks, bad_losses, micro_batches))
        if self._detects:
            norm = self.rl.telling(final.norm) if self.rl else final.norm
            found = self.detector.observe(step, norm, None if bad_losses else final.loss)
            if found is not None and found.code == "diverged":
                self.trouble = found
            elif found is not None:
                self._last_spike = step
                context.journal.record(found)
            if self._skips_spikes and self.detector.outlier:
                self._withholds = True
                self._buffers.restore()
                self.skips.total += 1
                context.journal.record(verdict.spike_skipped(step, final.norm, context.ranks.world))
                return
        self.skips.in_a_row = 0
        self.applied += 1
        self.effective += final.norm > 0 or engines.SKIP not in context.engine.features
        self.suspect |= self.applied == 1

    def finite_share(self, seen: Tally, unseen: list[Any] | None = None) -> float:
        """The share of the step that the finite losses stand for. Every rank must call this.

        `unseen` are batches that were fetched for the step and never run.
        """
        if not any(seen.bad_losses) and not unseen:
            return 1.0
        records = self.tape.records
        num_items = records[0].num_items
        weights = [
            loop.loss_weight(self._trainer, each, num_items)
            for each in [*(each.batch.fresh() for each in records), *(unseen or [])]
        ]
        finite = sum(weight for weight, loss in zip(weights, seen.own_losses, strict=False) if math.isfinite(loss))
        sums = self._context.ranks.gather((finite, sum(weights)))
        share = sum(part for part, _ in sums) / (sum(whole for _, whole in sums) or 1)
        return min(share, math.nextafter(1, 0))  # below 1 even if what was lost had no weight
