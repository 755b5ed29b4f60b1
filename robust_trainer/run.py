"""One pass through upstream's training loop: which guard is attached when, and what happens at its start and end."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

from transformers.trainer_utils import TrainOutput

from .context import Context
from .data.guard import DataGuard
from .hardware.collectives import NanSafeBuckets
from .incidents import Incident, check_skipped, finding
from .state import progress, resume
from .state.guard import Origin, StateGuard
from .state.watch import WeightWatch
from .step import tally, verdict
from .step.guard import StepGuard
from .step.meter import SKIPPED_STEPS, Meter, Share
from .step.plan import NoSteps, Plan
from .upstream import engines, loop, saving
from .upstream.seams import Seams


def unguarded(trainer: Any, reason: str) -> Incident:
    """The one `check_skipped` that is a warning: not a check but the whole guard has stepped aside."""
    message = f"{type(trainer).__name__} is unguarded, because {reason}. Non-finite steps can reach its weights."
    return finding("check_skipped", message, severity="warning", check="guard", reason=reason)


class Run:
    """Attaches the guards, calls upstream's loop, and detaches them. A loop that is entered again gets a new `Run`."""

    def __init__(self, context: Context, data: DataGuard, watch: WeightWatch, folder: Path, origin: Origin) -> None:
        self._context, self._trainer = context, context.trainer
        self._data, self._watch, self._folder, self._origin = data, watch, folder, origin
        self._seams = Seams(context.trainer)
        self._train_loss: float | None = None
        self._stepped = self._in_step_end = False

    def __call__(self, upstream_loop: Callable[[], TrainOutput]) -> TrainOutput:
        context, checkpoint = self._context, self._origin.checkpoint
        with self._seams as seams:
            self._plan = Plan(context, seams, resumed=checkpoint is not None)
            seams.callback(self._data.stop)
            saving.mend_optimizer_loading(seams, self._trainer)
            self._resume = None if checkpoint is None else resume.Losses(self._trainer, checkpoint)
            if self._resume:
                seams.around("load_optimizer", self._resume.load_optimizer)
            safe = context.config.nan_safe_allreduce and context.ranks.world > 1 and context.allows(engines.NAN_SAFE)
            self._buckets = NanSafeBuckets(seams) if safe else None
            seams.around("on_train_begin", self._begin)
            try:
                output = upstream_loop()
            except NoSteps:
                self._trainer.is_in_train = False
                return TrainOutput(0, 0.0, {"train_loss": 0.0, SKIPPED_STEPS: 0})
        return output if self._train_loss is None else output._replace(training_loss=self._train_loss)

    def _begin(self, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """The model is wrapped, the optimizer prepared and the checkpoint loaded. Callbacks get their turn first."""
        control = call(*args, **kwargs)
        context, trainer, seams = self._context, self._trainer, self._seams
        self._first_step = context.steps_done
        logged = (entry["loss"] for entry in reversed(trainer.state.log_history) if "loss" in entry)
        self._steps = StepGuard(context, seams, Meter(trainer.args.logging_nan_inf_filter, next(logged, 0.0)))
        self._state = StateGuard(context, seams, self._steps, self._watch, self._folder, self._origin)
        self._plan.on_window = self._steps.begin_window
        seams.around("micro_batch", self._micro_batch)
        seams.around("step_end", self._step_end)
        seams.around("log", self._log)
        self._data.start()
        self._watch.start(context)

        if self._resume and context.steps_done >= trainer.state.max_steps:
            self._plan.finished = control.should_training_stop = True
            message = f"{self._origin.checkpoint} had already finished its run, so no step was taken."
            context.journal.record(finding("already_finished", message, step=context.steps_done))
        elif self._resume:
            context.post(self._resume.findings(), 0)
            context.deliver()
        return control

    def _micro_batch(self, call: Callable[..., Any], model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        context = self._context
        if not self._stepped:
            self._stepped = True
            context.journal.record_all(
                progress.nothing_trainable(self._trainer.model) if not context.engine.sharded else []
            )
            self._state.progress.sample()
            if self._buckets and (obstacle := self._buckets.complete(model)):
                context.journal.record(check_skipped(engines.NAN_SAFE, obstacle))
        if findings := self._data.watch(inputs):
            context.post(findings, context.steps_done + 1)
        return call(model, inputs, *args, **kwargs)

    def _step_end(self, call: Callable[..., Any], running_loss: Any, *args: Any, **kwargs: Any) -> None:
        """Logs, evaluates and saves, after a step or an epoch. All ranks meet here."""
        context, steps, control = self._context, self._steps, self._trainer.control
        self._plan.note_control()
        if self._plan.finished:
            return
        if context.steps_done > self._first_step and not steps.decisions:
            context.journal.record(unguarded(self._trainer, "its loop takes steps that the guard does not see"))
        if steps.meter.window.rewritten:
            running_loss.fill_(steps.meter.window.running_sum.value)

        # What is wrong is logged before it can end the run, and answered before the step is evaluated or saved.
        troubles = [each for each in (steps.suspect and self._watch.scan(context), steps.trouble) if each]
        steps.suspect, steps.trouble = False, None
        self._in_step_end = True
        try:
            if troubles:
                wanted = control.should_evaluate, control.should_save
                control.should_evaluate = control.should_save = False
                call(running_loss, *args, **kwargs)
                control = self._trainer.control
                control.should_evaluate |= wanted[0]
                control.should_save |= wanted[1]
                for trouble in troubles:
                    if self._state.answer(trouble):
                        break
            if findings := self._state.progress.note_step(steps.effective, kwargs.get("learning_rate")):
                context.journal.record_all(findings)
            call(running_loss, *args, **kwargs)
        finally:
            self._in_step_end = False

    def _log(self, call: Callable[..., Any], logs: dict[str, float], *args: Any, **kwargs: Any) -> Any:
        final = loop.is_final_log(logs) and self._train_loss is None
        if final:
            self._train_loss = logs["train_loss"] = self._finish(logs["train_loss"])
        elif self._in_step_end and "loss" in logs and self._trainer.control.should_log:
            self._steps.meter.close_window(logs, rewards=self._steps.rl is not None)
        if final or self._steps.skips.total:
            logs[SKIPPED_STEPS] = self._steps.skips.total
        return call(logs, *args, **kwargs)

    def _finish(self, train_loss: float) -> float:
        """The verdicts on the whole run. Returns its true mean loss."""
        context, steps = self._context, self._steps
        done = context.steps_done
        context.post(self._data.finish(), done)
        context.deliver()
        self._state.scan()
        if done and steps.skips.total and not steps.applied and (steps.skips.total >= done or not self._first_step):
            context.journal.record(verdict.skip_limit(done, steps.skips.total, whole_run=True))
        else:
            context.journal.record_all(self._state.progress.finish(steps.effective))
        context.journal.record_all(
            [*self._plan.finish(), *(steps.rl.rules.finish(done) if steps.rl and self._stepped else [])]
        )
        if done > self._first_step:
            return steps.meter.train_loss(train_loss, any(each.last for each in steps.tape.records))
        if not steps.tape.records:
            return 0.0
        # The run ended inside its first window: upstream would divide a part of a step's loss by 0.001.
        seen = tally.take(context.ranks, 0.0, [each.loss for each in steps.tape.records], False, [])
        return Share(seen.loss, steps.finite_share(seen, unseen=steps.fetched[len(steps.tape.records) :])).value()
