"""One optimizer step, top to bottom: record its micro-batches, read it, replay it if need be, decide, act.

The step is read where upstream computes the gradient norm, before any callback sees the gradients. A replay can then
hand the loop the clean norm, and everything after it runs once, as in a step that never faulted. The decision falls
after the callbacks, which may have cleaned the gradients, or damaged them.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from ..checks.base import Step
from ..curves.divergence import ORDINARY_RL_NORM, Detector
from ..guard.context import Context
from ..incidents import Incident, check_skipped
from ..messages import steps as messages
from ..upstream import deepspeed, engines, user_code
from ..upstream.kinds import generates_in_step, is_rl
from ..upstream.torch import optimizer
from ..upstream.transformers import training_loop
from ..upstream.transformers.seams import Args, Argument, Kwargs, Seam, Seams
from . import weight_scans
from .decision import Policy, Skips, decide
from .metrics import Meter
from .nan_source import Blame
from .oom_split import StepSplitter
from .reading import Reading, read
from .replay import Attempt, Recorder, replay
from .rewards import RolloutCounter

_FINDINGS, _CALLBACKS, _SIGNAL = range(3)  # a reading's flags


class Fault(NamedTuple):
    """An incident that a rollback can answer, and the first step whose checkpoint it speaks against, if any."""

    incident: Incident
    since: int | None = None


class Result(NamedTuple):
    """What a step leaves for the loop to deal with once it has ended.

    Attributes:
        needs_scan: It gives cause to scan the weights.
        fault: A `skip_limit` or `diverged`.
        is_signalled: Some rank had got a signal when the step was read.
    """

    step: Step
    needs_scan: bool
    fault: Fault | None
    is_signalled: bool


class Stepper:
    """Guards the steps of one loop.

    Attributes:
        has_stepped: It has seen a step end.
        applied: How many updates it has let through as sound.
        barren_steps: How many steps in a row have had no finite loss or gradients to learn from.
    """

    def __init__(self, context: Context, meter: Meter, rollouts: RolloutCounter, signalled: Callable[[], bool]) -> None:
        trainer, config = context.trainer, context.config
        self._context, self._trainer, self._meter, self._rollouts = context, trainer, meter, rollouts
        self._policy = Policy(
            skips_non_finite=config.on_non_finite != "log" and context.allows(engines.SKIP),
            skips_spikes=config.on_spike == "skip" and context.allows(engines.SKIP_SPIKES),
            limit=config.max_consecutive_skips,
        )
        self._replays = config.replay and config.on_non_finite != "log" and context.allows(engines.REPLAY)
        if self._replays and generates_in_step(trainer):
            self._replays = False
            context.journal.record(check_skipped(engines.REPLAY, "this trainer generates inside its step"))
        self.recorder = Recorder(trainer)
        self._splitter = StepSplitter(context, self.recorder)
        self.skips, self.applied, self._last_sound = Skips(), 0, 0
        self.barren_steps = 0
        self.has_stepped = False
        self._is_signalled = signalled
        self.detector = Detector(judge_loss=not is_rl(trainer))
        self._outside = optimizer.OutsideWeights()
        self._callbacks_clean: bool | None = None  # then non-finite gradients are their routine; at first unknown
        self._attempt: Attempt | None = None
        self._result: Result | None = None
        self._withholding = Seams(trainer)

    def attach(self, seams: Seams) -> None:
        seams.push(self._withholding)
        seams.around(Seam.BACKWARD, self._backward)
        if training_loop.prepares_its_own_inputs(self._trainer):
            seams.around(Seam.PREPARE, self._prepare)
        if not self._context.engine.steps_in_backward:
            seams.around(Seam.NORM, self._norm)
            seams.around(Seam.ON_PRE_OPTIMIZER_STEP, self._before_update)
        elif obstacle := deepspeed.attach(seams, self._trainer, self._engine_step):
            self._context.journal.record(check_skipped(engines.SKIP, obstacle))

    def micro_batch(self, call: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        return self.recorder.record(partial(self._splitter.micro_batch, call), args, kwargs)

    def restore(self, skips: Skips, detector_state: dict[str, Any] | None) -> None:
        """Goes on from a checkpoint."""
        self.skips, self._last_sound = skips, self._context.steps_done - skips.in_a_row
        self.barren_steps = 0
        self.detector = Detector(self.detector.judge_loss)
        if detector_state:
            self.detector.restore(detector_state)
        self.recorder.spoil("the weights were rolled back in the middle of the step")

    def as_fault(self, incident: Incident, since: int | None = None) -> Fault:
        """The weights that gave the first bad step of a divergence or a blow-up were made by the step before it."""
        onsets = incident.details.get("onset"), self.detector.blow_up()
        return Fault(incident, min([each - 1 for each in onsets if each] + [since] * (since is not None), default=None))

    def is_updating(self) -> bool:
        """Whether the update has been let through, and its step is not yet counted."""
        return self._result is not None and self._result.step.step > self._context.steps_done

    def end_step(self) -> Result | None:
        """The result of the step that has just ended, if one has."""
        result, self._result = self._result, None
        self.has_stepped |= result is not None
        if result is not None and result.step.outcome == "skipped":
            self._withholding.close()
        return result

    def _prepare(self, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return self._splitter.prepare(partial(self.recorder.prepare, call), *args, **kwargs)

    def _backward(self, call: Callable[..., Any], loss: Any, **kwargs: Any) -> Any:
        context = self._context
        if batch := self.recorder.note_loss(loss):
            num_items = Argument.NUM_ITEMS.of(batch.args, batch.kwargs)
            context.checks.call("on_loss", context.steps_done + 1, loss, num_items)
        with context.progress.doing("backward pass"):
            return call(loss, **kwargs)

    def _norm(self, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        norm = call(*args, **kwargs)
        if norm is None or not self.recorder.is_complete():
            return norm  # a user's own call, not the loop's
        self._attempt = self._examine(norm, partial(training_loop.renorm, self._trainer, call, args))
        return self._attempt.norm

    def _before_update(self, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        attempt, self._attempt = self._attempt, None
        if self.recorder.batches:  # upstream computed no norm
            renorm = partial(optimizer.gradient_norm, self._trainer)
            attempt = self._examine(renorm(), renorm)
        if attempt is None:
            return call(*args, **kwargs)
        if attempt.gradients in ("finite", "healed") and attempt.reading.norm:
            self._context.checks.call("on_gradients", self._context.steps_done + 1)
        any_callback = attempt.reading.flags[_CALLBACKS]
        marks = optimizer.gradient_marks(self._trainer) if any_callback else None
        control = call(*args, **kwargs)
        if self._settle(self._after_callbacks(attempt, marks) if any_callback else attempt, self._policy):
            optimizer.withhold(self._withholding, self._trainer)
        self._context.progress.phase = "update"
        return control

    def _engine_step(self, norm: Any, can_skip: bool) -> bool:
        policy = self._policy._replace(skips_non_finite=self._policy.skips_non_finite and can_skip)
        return not self._settle(self._examine(norm, None), policy)

    def _examine(self, norm: Any, renorm: Callable[[], Any] | None) -> Attempt:
        """Reads the step, with the one sync and the one collective that a healthy step takes."""
        context, recorder = self._context, self.recorder
        first = attempt = self._read(norm, recorder.losses(), self._rollouts.counts())
        if first.reading.flags[_FINDINGS]:
            context.checks.exchange()
        if first.reading.counts[0]:
            self._rollouts.take(first.reading.counts)
        if first.gradients == "non_finite" and self._replays and renorm and not self._is_routine(first.reading):
            with context.progress.doing("forward pass"):
                attempt = replay(context, recorder, first, lambda losses: self._read(renorm(), losses, []))

        reading, windows = attempt.reading, recorder.windows()
        self._meter.add_losses(first.reading, reading, windows * recorder.finite_share(context.ranks, reading))
        recorder.clear()
        return attempt if windows == 1 else attempt._replace(reading=reading._replace(loss=reading.loss / windows))

    def _is_routine(self, reading: Reading) -> bool:
        """Whether a callback cleans such gradients. While it may, a replay must not fire the script's hooks again."""
        if self._callbacks_clean is None and reading.flags[_CALLBACKS] and not any(reading.bad_losses):
            return self._context.ranks.any(user_code.intercepts_passes(self._trainer.model.modules()))
        return bool(self._callbacks_clean)

    def _read(self, norm: Any, losses: list[Any], counts: list[Any]) -> Attempt:
        context, trainer = self._context, self._trainer
        in_engine = context.engine.steps_in_backward
        # Which collectives follow depends on these flags, so that it never depends on what one rank alone has.
        flags = context.checks.pending, training_loop.callbacks_see_gradients(trainer), self._is_signalled()
        whole_norm = norm if in_engine else self._outside.with_norm(trainer, norm)
        reading = read(context.ranks, whole_norm, losses, flags, counts)
        if not reading.bad_gradients:
            return Attempt(reading, norm, "finite", [])
        # An fp16 scaler probes for the largest scale that fits. Its overflows are routine, and it skips them itself.
        only_gradients = len(reading.bad_gradients) == context.ranks.world and not any(reading.bad_losses)
        if only_gradients and (deepspeed if in_engine else optimizer).can_lower_scale(trainer):
            return Attempt(reading, norm, "overflow", [])
        if not in_engine and engines.SKIP in context.engine.features:
            reading = self._inspect(reading)  # a norm can overflow on gradients that are all finite
        origins = reading.bad_loss_ranks or reading.bad_gradients
        return Attempt(reading, norm, "non_finite" if reading.bad_gradients else "finite", origins)

    def _inspect(self, reading: Reading) -> Reading:
        """`reading` as the gradients themselves are now. Their largest element stands in for a norm that is missing."""
        largest = self._context.ranks.gather(optimizer.largest_gradient(self._trainer))
        bad = [rank for rank, each in enumerate(largest) if not math.isfinite(each)]
        return reading._replace(bad_gradients=bad, norm=reading.norm if bad else max(reading.norm, *largest))

    def _after_callbacks(self, attempt: Attempt, marks: object) -> Attempt:
        """Callbacks that only look cost no second pass over the gradients."""
        if attempt.gradients == "overflow" or attempt.broken_off:
            return attempt
        if attempt.gradients == "non_finite":
            reading = self._inspect(attempt.reading)
            self._callbacks_clean = not reading.bad_gradients
            return Attempt(reading, attempt.norm, "finite", []) if self._callbacks_clean else attempt
        edited = marks != optimizer.gradient_marks(self._trainer)
        if not self._context.ranks.any(edited and not math.isfinite(optimizer.largest_gradient(self._trainer))):
            return attempt
        reading = self._inspect(attempt.reading)
        return Attempt(reading, attempt.norm, "non_finite", reading.bad_gradients)

    def _settle(self, attempt: Attempt, policy: Policy) -> bool:
        """Decides, says what there is to say, and returns whether the update must be withheld."""
        context, reading, gradients = self._context, attempt.reading, attempt.gradients
        number, sound = context.steps_done + 1, gradients in ("finite", "healed")
        loss, norm = None if any(reading.bad_losses) else reading.loss, reading.norm if sound else None
        # Without reward signal the norm is only the KL term's, beside which steps that teach would look like spikes.
        telling = self._rollouts.has_signal or reading.norm > ORDINARY_RL_NORM
        trend = self.detector.observe(number, norm if telling else None, loss) if sound else None

        is_spike, rollout = self.detector.outlier, self._rollouts.latest
        outcome, self.skips, at_limit = decide(policy, self.skips, gradients, is_spike, rollout)

        skipped = outcome == "skipped"
        self.applied += sound and not skipped
        if sound and (loss is not None or norm):
            self.barren_steps = 0
        elif outcome != "overflow":
            self.barren_steps += 1
        self._meter.add_gradients(faulty=gradients in ("healed", "non_finite"))
        # With a bad loss and no gradient, an optimizer may have used the gradients up during the backward pass.
        needs_scan = gradients == "non_finite" or (sound and (self.applied == 1 or (loss is None and not norm)))
        self._last_sound = number if sound else self._last_sound
        diverged = trend if trend and trend.is_a("diverged") else None
        fault = self.as_fault(diverged) if diverged else None
        if at_limit:
            # Weights that give a non-finite loss are at fault themselves, unless it arose in the loss function.
            by_weights = loss is None and not (attempt.culprit and attempt.culprit.kind == "loss")
            incident = messages.too_many_skips(step=number, count=self.skips.in_a_row, blow_up=self.detector.blow_up())
            fault = self.as_fault(incident, self._last_sound + (not by_weights))
        self._result = Result(Step(number, loss, norm, outcome), needs_scan, fault, reading.flags[_SIGNAL])
        if skipped:
            self.recorder.restore_buffers()
        if skipped or trend or loss is None or outcome == "healed":
            spikes = [trend] if trend and not diverged else []
            context.journal.record_all([*spikes, *self._incidents(self._result.step, attempt)])
        return skipped

    def _incidents(self, step: Step, attempt: Attempt) -> Iterator[Incident]:
        context, number, world = self._context, step.step, self._context.ranks.world
        if step.outcome == "healed":
            yield messages.step_retried(step=number, ranks=attempt.ranks, world=world)
        if step.outcome == "skipped" and attempt.gradients == "non_finite":
            fatal, intact = context.config.on_non_finite == "raise", weight_scans.scan_together(context) is None
            culprit, blow_up = attempt.culprit, self.detector.blow_up()
            found = messages.step_skipped(
                step=number,
                ranks=attempt.ranks,
                world=world,
                source=culprit.details() if culprit else {},
                recurs=attempt.recurs,
                weights_intact=intact,
                blow_up=blow_up,
            )
            found = found.with_severity("error") if fatal else found
            why = "the fault shows in no row of its own" if attempt.recurs else "the step was not replayed"
            rows = (culprit and culprit.blame) or Blame(None, why)
            yield rows.added_to(found) if intact and blow_up is None else found
        elif step.outcome == "skipped":
            yield messages.spike_skipped(step=number, grad_norm=attempt.reading.norm, world=world)
        elif step.loss is None and step.grad_norm is not None:
            reading = attempt.reading
            yield messages.non_finite_loss(
                step=number,
                count=sum(reading.bad_losses),
                micro_batches=len(reading.own_losses) * world,
                ranks=reading.bad_loss_ranks,
            )
