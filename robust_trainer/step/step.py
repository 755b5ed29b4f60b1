"""One optimizer step, top to bottom: record its micro-batches, read it, replay it if need be, decide, act.

The step is read where upstream computes the gradient norm, before any callback sees the gradients. A replay can then
hand the loop the clean norm, and everything after it runs once, as in a step that never faulted. The decision falls
after the callbacks, which may have cleaned the gradients, or damaged them.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from ..checks.base import Step
from ..curves.divergence import ORDINARY_RL_NORM, Detector
from ..guard.context import Context
from ..incidents import Incident
from ..messages import steps as messages
from ..messages.check_skipped import check_skipped
from ..upstream import deepspeed, engines
from ..upstream.kinds import generates_in_step, is_rl
from ..upstream.torch import optimizer
from ..upstream.transformers import training_loop
from ..upstream.transformers.seams import Args, Kwargs, Seam, Seams
from . import weight_scans
from .decision import Policy, Skips, decide
from .faulty_rows import FaultyRows
from .gradients import GradientJudge, StepAttempt
from .metrics import Meter
from .oom_split import StepSplitter
from .reading import Flags
from .recorder import Recorder
from .replay import replay
from .rewards import RolloutCounter


@dataclass(frozen=True, kw_only=True)
class Fault:
    """An incident that a rollback can answer, and the first step whose checkpoint it speaks against, if any."""

    incident: Incident
    since: int | None = None


@dataclass(frozen=True, kw_only=True)
class Result:
    """What a step leaves for the loop to deal with once it has ended.

    Attributes:
        needs_scan: It gives cause to scan the weights.
        fault: A `skip_limit` or `diverged`.
        flags: What the ranks told each other when the step was read.
    """

    step: Step
    needs_scan: bool
    fault: Fault | None
    flags: Flags


class Stepper:
    """Guards the steps of one loop. Its methods stand in the order in which a step reaches them.

    Attributes:
        recorder: Holds the micro-batches of the step under way.
        detector: Follows the loss and the gradient norm, for spikes and divergence.
        has_stepped: It has seen a step end.
        applied: How many updates it has let through as sound.
        barren_steps: How many steps in a row have had no finite loss or gradients to learn from.
    """

    def __init__(self, context: Context, meter: Meter, rollouts: RolloutCounter, requests: Callable[[], Flags]) -> None:
        trainer = context.trainer
        self._context = context
        self._trainer = trainer
        self._meter = meter
        self._rollouts = rollouts
        self._policy = _policy(context)
        self._may_replay = _may_replay(context)

        self.recorder = Recorder(trainer)
        self.detector = Detector(judge_loss=not is_rl(trainer))
        self._splitter = StepSplitter(context, self.recorder)
        self._judge = GradientJudge(context, requests)
        self._withholding = Seams(trainer)  # holds a wrapper while an update is being skipped

        self.skips = Skips()
        self.has_stepped = False
        self.applied = 0
        self.barren_steps = 0
        self._last_sound_step = 0
        self._attempt: StepAttempt | None = None  # from the gradient norm until the decision
        self._result: Result | None = None  # from the decision until the end of the step

    def attach(self, seams: Seams) -> None:
        """Wraps the places within a step. The loop itself calls `micro_batch` and `end_step`."""
        seams.push(self._withholding)
        seams.around(Seam.BACKWARD, self._backward)
        if training_loop.prepares_its_own_inputs(self._trainer):
            seams.around(Seam.PREPARE, self._prepare)
        if not self._context.engine.steps_in_backward:
            seams.around(Seam.NORM, self._norm)
            seams.around(Seam.ON_PRE_OPTIMIZER_STEP, self._before_update)
        elif obstacle := deepspeed.attach(seams, self._trainer, self._engine_step):
            self._context.journal.record(check_skipped(engines.SKIP, obstacle))

    # 1. The passes of each micro-batch.

    def micro_batch(self, call: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        """Runs `training_step`: recorded for a replay, and in pieces if memory runs out."""
        return self.recorder.record(partial(self._splitter.micro_batch, call), args, kwargs)

    def _prepare(self, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return self._splitter.prepare(partial(self.recorder.prepare, call), *args, **kwargs)

    def _backward(self, call: Callable[..., Any], loss: Any, **kwargs: Any) -> Any:
        context = self._context
        if micro_batch := self.recorder.note_loss(loss):
            context.checks.call("on_loss", context.steps_done + 1, loss, micro_batch.num_items())
        with context.progress.doing("backward pass"):
            return call(loss, **kwargs)

    # 2. The gradient norm: the step is read, and replayed if it is not finite.

    def _norm(self, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        norm = call(*args, **kwargs)
        if norm is None or not self.recorder.is_complete():
            return norm  # a user's own call, not the loop's
        self._attempt = self._examine(norm, partial(training_loop.clip_and_measure, self._trainer, call, args))
        return self._attempt.norm

    def _examine(self, norm: Any, measure_again: Callable[[], Any] | None) -> StepAttempt:
        """Reads the step. `measure_again` gives the norm of a replay's gradients; without it there is no replay."""
        context = self._context
        recorder = self.recorder
        first = self._judge.judge(norm, recorder.losses(), self._rollouts.counts())
        if first.reading.flags.has_findings:
            context.checks.exchange()
        self._rollouts.take(first.reading.counts_by_rank)

        attempt = first
        needs_replay = first.gradients == "non_finite" and self._may_replay
        if needs_replay and measure_again and not self._judge.is_left_to_callbacks(first.reading):
            with context.progress.doing("forward pass"):
                attempt = replay(context, recorder, first, lambda losses: self._judge.judge(measure_again(), losses))

        reading = attempt.reading
        windows = recorder.windows()
        self._meter.add_losses(first.reading, reading, windows * recorder.finite_share(context.ranks, reading))
        recorder.clear()
        if windows > 1:
            return replace(attempt, reading=replace(reading, loss=reading.loss / windows))
        return attempt

    # 3. Before the update: the callbacks have their turn, and then the update is let through or withheld.

    def _before_update(self, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        context = self._context
        attempt = self._attempt
        self._attempt = None
        if self.recorder.batches:  # upstream computed no norm
            measure = partial(optimizer.gradient_norm, self._trainer)
            attempt = self._examine(measure(), measure)
        if attempt is None:
            return call(*args, **kwargs)

        if attempt.is_sound and attempt.reading.grad_norm:
            context.checks.call("on_gradients", context.steps_done + 1)
        if attempt.reading.flags.callbacks_see_gradients:
            version = optimizer.gradient_version(self._trainer)
            control = call(*args, **kwargs)
            attempt = self._judge.after_callbacks(attempt, version)
        else:
            control = call(*args, **kwargs)

        step = self._decide(attempt, self._policy)
        if step.outcome == "skipped":
            optimizer.withhold(self._withholding, self._trainer)
        context.progress.phase = "update"
        return control

    def _engine_step(self, norm: Any, can_skip: bool) -> bool:
        """Parts 2 and 3 under DeepSpeed, which steps inside the backward pass. Returns whether to apply the update."""
        policy = self._policy._replace(skips_non_finite=self._policy.skips_non_finite and can_skip)
        step = self._decide(self._examine(norm, None), policy)
        return step.outcome != "skipped"

    def _decide(self, attempt: StepAttempt, policy: Policy) -> Step:
        """Decides on the update, leaves a `Result` for the loop, and records what there is to say."""
        reading = attempt.reading
        number = self._context.steps_done + 1
        loss = None if reading.bad_losses else reading.loss
        grad_norm = None
        trend = None
        if attempt.is_sound:
            grad_norm = reading.grad_norm
            trend = self._observe(number, grad_norm, loss)

        decision = decide(policy, self.skips, attempt.gradients, self.detector.outlier, self._rollouts.latest)
        self.skips = decision.skips
        step = Step(step=number, loss=loss, grad_norm=grad_norm, outcome=decision.outcome)
        self._count(step, attempt)

        fault = None
        incidents = []
        if decision.at_limit:
            fault = self._skip_limit(step, attempt)
        elif trend and trend.is_a("diverged"):
            fault = self.as_fault(trend)
        elif trend:
            incidents.append(trend)
        needs_scan = self._needs_scan(step, attempt)
        self._result = Result(step=step, needs_scan=needs_scan, fault=fault, flags=reading.flags)

        if step.outcome == "skipped":
            self.recorder.restore_buffers()
        incidents += self._incidents(step, attempt)
        if incidents:
            self._context.journal.record(*incidents)
        return step

    def _observe(self, number: int, grad_norm: float, loss: float | None) -> Incident | None:
        """Shows a sound step to the detector, which may find a spike or a divergence."""
        # Without reward signal the norm is only the KL term's, beside which steps that teach would look like spikes.
        is_telling = self._rollouts.has_reward_signal or grad_norm > ORDINARY_RL_NORM
        return self.detector.observe(number, grad_norm if is_telling else None, loss)

    def _count(self, step: Step, attempt: StepAttempt) -> None:
        self._meter.add_gradients(faulty=attempt.gradients in ("healed", "non_finite"))
        if attempt.is_sound:
            self._last_sound_step = step.step
        if attempt.is_sound and step.outcome != "skipped":
            self.applied += 1
        if attempt.is_sound and (step.loss is not None or step.grad_norm):
            self.barren_steps = 0
        elif step.outcome != "overflow":
            self.barren_steps += 1

    def _needs_scan(self, step: Step, attempt: StepAttempt) -> bool:
        if not attempt.is_sound:
            return attempt.gradients == "non_finite"
        # With a bad loss and no gradient, an optimizer may have used the gradients up during the backward pass.
        return self.applied == 1 or (step.loss is None and not step.grad_norm)

    def _skip_limit(self, step: Step, attempt: StepAttempt) -> Fault:
        incident = messages.too_many_skips(step=step.step, count=self.skips.in_a_row, blow_up=self.detector.blow_up())
        # Weights that give a non-finite loss are at fault themselves, unless it arose in the loss function.
        arose_in_loss = attempt.source is not None and attempt.source.kind == "loss"
        if step.loss is None and not arose_in_loss:
            return self.as_fault(incident, since=self._last_sound_step)
        return self.as_fault(incident, since=self._last_sound_step + 1)

    def _incidents(self, step: Step, attempt: StepAttempt) -> list[Incident]:
        world = self._context.ranks.world
        reading = attempt.reading
        if step.outcome == "skipped" and attempt.gradients == "non_finite":
            return [self._step_skipped(step, attempt)]
        if step.outcome == "skipped":
            return [messages.spike_skipped(step=step.step, grad_norm=reading.grad_norm, world=world)]

        incidents = []
        if step.outcome == "healed":
            incidents.append(messages.step_retried(step=step.step, ranks=attempt.ranks, world=world))
        if reading.bad_losses and attempt.is_sound:
            incidents.append(
                messages.non_finite_loss(
                    step=step.step,
                    count=reading.bad_losses,
                    micro_batches=reading.micro_batches,
                    ranks=reading.ranks_with_bad_loss,
                )
            )
        return incidents

    def _step_skipped(self, step: Step, attempt: StepAttempt) -> Incident:
        """Words a skip. It scans the weights, so every rank must call it."""
        context = self._context
        source = attempt.source
        weights_intact = weight_scans.scan_together(context) is None
        blow_up = self.detector.blow_up()
        incident = messages.step_skipped(
            step=step.step,
            ranks=attempt.ranks,
            world=context.ranks.world,
            source=source.details() if source else {},
            recurs=attempt.recurs,
            weights_intact=weights_intact,
            blow_up=blow_up,
        )
        if context.config.on_non_finite == "raise":
            incident = incident.with_severity("error")
        if blow_up is not None or not weights_intact:  # then the rows are not the cause
            return incident
        if source and source.dataset_rows:
            return source.dataset_rows.added_to(incident)
        reason = "the fault shows in no row of its own" if attempt.recurs else "the step was not replayed"
        return FaultyRows(reason=reason).added_to(incident)

    # 4. The update, and the end of the step.

    def is_updating(self) -> bool:
        """Whether the update has been let through, and its step is not yet counted."""
        return self._result is not None and self._result.step.step > self._context.steps_done

    def end_step(self) -> Result | None:
        """Hands over the result of the step that has just ended, if one has."""
        result = self._result
        if result is None:
            return None
        self._result = None
        self.has_stepped = True
        if result.step.outcome == "skipped":
            self._withholding.close()
        return result

    # 5. Between steps: faults and rollbacks.

    def as_fault(self, incident: Incident, since: int | None = None) -> Fault:
        """Dates an incident: to `since`, or to the start of a divergence or a blow-up if that is earlier."""
        onsets = [incident.details.get("onset"), self.detector.blow_up()]
        # The weights that gave the first bad step were made by the step before it.
        suspect_steps = [onset - 1 for onset in onsets if onset]
        if since is not None:
            suspect_steps.append(since)
        return Fault(incident=incident, since=min(suspect_steps, default=None))

    def restore(self, skips: Skips, detector_state: dict[str, Any] | None) -> None:
        """Goes on from a checkpoint."""
        self.skips = skips
        self._last_sound_step = self._context.steps_done - skips.in_a_row
        self.barren_steps = 0
        self.detector = Detector(self.detector.judge_loss)
        if detector_state:
            self.detector.restore(detector_state)
        self.recorder.rule_out_replay("the weights were rolled back in the middle of the step")


def _policy(context: Context) -> Policy:
    config = context.config
    return Policy(
        skips_non_finite=config.on_non_finite != "log" and context.allows(engines.SKIP),
        skips_spikes=config.on_spike == "skip" and context.allows(engines.SKIP_SPIKES),
        limit=config.max_consecutive_skips,
    )


def _may_replay(context: Context) -> bool:
    """Whether faulty steps are replayed. Where that is wanted and not possible, the run says so."""
    config = context.config
    if not config.replay or config.on_non_finite == "log" or not context.allows(engines.REPLAY):
        return False
    if generates_in_step(context.trainer):
        context.journal.record(check_skipped(engines.REPLAY, "this trainer generates inside its step"))
        return False
    return True
