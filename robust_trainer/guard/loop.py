"""One pass through upstream's training loop, in the order in which things happen.

`Loop` covers upstream's set-up, and how the loop ends. `Training` begins when the model is wrapped and the checkpoint
is loaded, and has a method for each place in the loop at which the guard acts.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers.trainer_utils import TrainOutput

from ..checkpoints import exact, last_step, resume
from ..checkpoints.clock import SaveClock
from ..checkpoints.last_step import LastStep
from ..checkpoints.manager import CheckpointManager
from ..checkpoints.position import DataPosition
from ..checkpoints.rescue import Rescue
from ..checks.base import Resumed
from ..checks.data.steps import asks_for_steps
from ..curves.guard_keys import SKIPPED_STEPS
from ..hardware import nan_safe
from ..incidents import TrainingFault, finding
from ..mends import packed_cache, plateau_mode
from ..mends.loss_scale import LossScaleMend
from ..mends.smoothing_shift import SmoothingShiftMend
from ..messages.check_skipped import check_skipped, unguarded
from ..messages.steps import all_steps_skipped
from ..monitor import endings, summary
from ..monitor.run_monitor import RunMonitor
from ..monitor.signals import Interrupt, Signals
from ..requeue.first_results import FirstStepListener
from ..step import weight_scans
from ..step.data_supply import DataSupply, NoSteps
from ..step.metrics import Meter
from ..step.reading import Flags
from ..step.rewards import Rewards, RolloutCounter
from ..step.step import Result, Stepper
from ..upstream import engines, user_code
from ..upstream.transformers import early_stopping, saving, schedule, training_loop
from ..upstream.transformers.seams import Argument, Seam, Seams
from ..upstream.transformers.training_loop import NanFilter
from .context import Context
from .logs import Logs
from .stop import Stop


@dataclass(frozen=True, kw_only=True)
class LoopCall:
    """What upstream's loop was called with."""

    origin: resume.Origin
    trial: Any
    ignored_keys: Any


class Loop:
    """Attaches the guard, calls upstream's loop, and detaches it. `training` is `None` until its set-up is over."""

    def __init__(self, context: Context, rewards: Rewards, monitor: RunMonitor, call: LoopCall) -> None:
        self.training: Training | None = None
        self._context = context
        self._rewards = rewards
        self._monitor = monitor
        self._call = call
        self._seams = Seams(context.trainer)
        self._data = DataSupply(context, resumed=call.origin.checkpoint is not None)
        self._rate_asked: float | None = None
        self._rate_loaded: float | None = None
        self._has_own_scheduler = schedule.has_own_scheduler(context.trainer)

    def run(self, upstream_loop: Callable[[], TrainOutput]) -> TrainOutput:
        """Runs upstream's loop with the seams attached, and has the finished steps saved if it raises."""
        context = self._context
        self._monitor.begin_loop()
        context.checks.call_once("before_wrapping")
        with self._seams as seams:
            seams.around(Seam.LOADER, self._data.loader)
            seams.around(Seam.LOAD_OPTIMIZER, self._load_optimizer)
            seams.around(Seam.CALLBACKS, self._callbacks)
            seams.around(Seam.ON_TRAIN_BEGIN, self._begin)
            packed_cache.attach(seams, context)
            if _sums_nan_safely(context):
                nan_safe.attach(seams, context.trainer)
            try:
                output = upstream_loop()
            except NoSteps:
                context.trainer.is_in_train = False
                return TrainOutput(global_step=0, training_loss=0.0, metrics={"train_loss": 0.0, SKIPPED_STEPS: 0})
            except BaseException as error:
                self._after_error(error)
                raise
        context.progress.phase = "set-up"
        return self.training.after_loop(output) if self.training else output

    def _load_optimizer(self, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        trainer = self._context.trainer
        asked = saving.base_rate(trainer)
        result = saving.load_optimizer(trainer, partial(call, *args, **kwargs))
        self._rate_asked = asked
        self._rate_loaded = saving.base_rate(trainer)
        return result

    def _callbacks(self, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self.training:
            self.training.nan_filter.resume()
        with self._context.progress.doing("callbacks"):
            return call(*args, **kwargs)

    def _begin(self, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Callbacks get their turn first, so that a signal handler which they install never sees one of ours."""
        context, origin = self._context, self._call.origin
        if context.config.mend and not self._has_own_scheduler:
            plateau_mode.mend(context.trainer)
        context.trainer.control = call(*args, **kwargs)
        context.memory.news.begin(context.trainer)
        resumed = None
        if origin.checkpoint is not None:
            resumed = Resumed(checkpoint=origin.checkpoint, rate_asked=self._rate_asked, rate_loaded=self._rate_loaded)
            summary.tell_of_resume(context, origin.checkpoint)
        self.training = Training(context, self._seams, self._data, self._rewards, self._monitor, self._call)
        self.training.begin(resumed)
        return context.trainer.control

    def _after_error(self, error: BaseException) -> None:
        if self.training:
            self.training.after_error(error)
        elif endings.is_crash(error):
            with suppress(Exception):  # nothing may take the place of `error`
                self._monitor.crash = endings.crashed(self._context, error, endings.NOT_BEGUN)


class Training:
    """The guard's part in the loop, from the first step to the last."""

    def __init__(
        self, context: Context, seams: Seams, data: DataSupply, rewards: Rewards, monitor: RunMonitor, call: LoopCall
    ) -> None:
        trainer = context.trainer
        self._context = context
        self._seams = seams
        self._data = data
        self._call = call
        self.signals = monitor.signals
        self.nan_filter = NanFilter(trainer)

        meter = Meter(trainer.args.logging_nan_inf_filter, trainer.state.log_history)
        rollouts = RolloutCounter(context, meter, seams.enter_context(rewards.collected()))
        self._clock = SaveClock(context, times_asked=lambda: monitor.signals.saves_asked)
        self.stepper = Stepper(context, meter, rollouts, requests=partial(_requests, monitor.signals, self._clock))
        self._logs = Logs(context, monitor, self.stepper, meter)
        self._last_step = LastStep(context, self.stepper.recorder)
        folder = saving.run_dir(trainer, call.trial)
        self._position = DataPosition(context, seams)
        self.checkpoints = CheckpointManager(
            context, self.stepper, self._last_step, self._position, self._clock, folder, call.origin
        )
        self._rescue = Rescue(context, self.checkpoints, self.stepper, self._last_step, call.trial)
        self.stop = Stop(context, monitor, self._rescue)
        self._first_step = FirstStepListener(context)

        self._loss_scale = LossScaleMend(context)
        self._has_seen_model = False
        self._has_had_batch = False
        self._is_evaluating = False  # as the schedule has asked, so that all ranks are
        self._takes_no_step = False
        self._is_save_due = False  # by the clock

    def begin(self, resumed: Resumed | None) -> None:
        """Attaches the seams of a step, starts the checks, and does what a rescue has left pending."""
        context, seams, origin = self._context, self._seams, self._call.origin
        trainer = context.trainer
        upstream_step_end = seams.current(Seam.STEP_END)
        context.progress.first_step = context.progress.slow_until = context.steps_done
        SmoothingShiftMend(context, speaks=True).attach(seams)
        seams.around(Seam.WINDOW, self._window)
        seams.around(Seam.MICRO_BATCH, self._micro_batch)
        self.nan_filter.attach(seams)
        self.stepper.attach(seams)
        seams.around(Seam.ON_STEP_END, self._on_step_end)
        seams.around(Seam.STEP_END, self._step_end)
        seams.around(Seam.EVALUATE, self._evaluate)
        self._logs.attach(seams, before_final_log=self._finish)
        seams.around(Seam.ON_TRAIN_END, self._on_train_end)
        self.checkpoints.attach(seams, before_save=self.stop.before_save)

        context.checks.start(seams, resumed, origin.state.check_states(context.ranks.rank))
        if context.progress.loops == 1:
            resume.note_earlier_attempt(context, self.checkpoints.folder, origin)
        if not context.ranks.any(user_code.has_callback(trainer, "on_epoch_begin", "on_step_begin")):
            self._see_model()
        if resumed:
            exact.continue_exactly(context, resumed.checkpoint, origin.state, self._position)
        if resumed and origin.state.pending:
            self._run_pending_work(resumed.checkpoint, origin.state.pending, upstream_step_end)
        if resumed and training_loop.has_finished(trainer):
            self._takes_no_step = trainer.control.should_training_stop = True
            message = f"{resumed.checkpoint} had already finished its run, so no step was taken."
            context.journal.record(finding("already_finished", message, step=context.steps_done))

    def blow_up(self) -> int | None:
        return self.stepper.detector.blow_up()

    def has_signal(self) -> bool:
        return self.signals.has_come()

    def all_ranks_know_of_signal(self) -> None:
        self.stop.all_ranks_know()

    def before_evaluation_batch(self) -> None:
        if self._is_evaluating:
            self.stop.boundary("batch")

    def after_loop(self, output: TrainOutput) -> TrainOutput:
        self.stop.after_loop()
        return self._logs.with_true_loss(output)

    def after_error(self, error: BaseException) -> None:
        self.nan_filter.resume()
        if isinstance(error, TrainingFault):
            self.stop.after_fault(error)
            with suppress(Exception):
                self._context.trainer.log({})  # no later log will bring the trackers the count of errors
            return
        if endings.is_crash(error):
            self.stop.after_exception(error)
        # A step that breaks may be the first sign of ruined weights, and then speaks for no checkpoint.
        has_broken_in_step = isinstance(error, Exception) and bool(self.stepper.recorder.batches)
        if self._context.ranks.world == 1 and not has_broken_in_step:
            with suppress(Exception):
                self.checkpoints.close()

    def _see_model(self) -> None:
        """Looks at the model as the first step will find it, once no callback can edit it before that step."""
        if not self._has_seen_model:
            self._has_seen_model = True
            if asks_for_steps(self._context.trainer.args):
                self._context.checks.call_once("before_training")
            weight_scans.take_baseline(self._context)

    def _run_pending_work(self, checkpoint: Path, pending: list[str], upstream_step_end: Callable[..., Any]) -> None:
        """Evaluates and saves as the run would have at the rescued step, had it not been ended."""
        trainer = self._context.trainer
        arguments = training_loop.step_end_arguments(trainer, self._call.trial, self._call.ignored_keys)
        step_end = partial(upstream_step_end, *arguments)
        self._see_model()
        with self._last_step.running_pending_work(self._seams, checkpoint):
            trainer.control.should_evaluate = last_step.EVALUATION in pending and trainer.args.eval_strategy != "no"
            trainer.control.should_save = last_step.SAVE in pending and trainer.args.save_strategy != "no"
            if trainer.control.should_evaluate or trainer.control.should_save:
                self._log_evaluate_save(step_end, None, all_ranks_save=True)
            if last_step.EPOCH_END in pending:
                trainer.control = trainer.callback_handler.on_epoch_end(trainer.args, trainer.state, trainer.control)
                self._log_evaluate_save(step_end, None, all_ranks_save=saving.is_due(trainer, after_step=False))
        self._takes_no_step = trainer.control.should_training_stop  # the evaluation may have stopped the run early

    def _window(self, call: Callable[..., Any], *args: Any, **kwargs: Any) -> tuple[list[Any], Any]:
        """Fetches the micro-batches of a step."""
        if self._takes_no_step:
            return [], None
        context = self._context
        self._first_step.before_window()
        fetch = partial(self._position.fetch, call, self._last_step.note_next_step)
        try:
            with context.progress.doing("data loading"), self.signals.interruptible(context.ranks.world == 1):
                batches, num_items = self._data.window(fetch, *args, **kwargs)
        except Interrupt:
            self.stop.rescue_and_end()
        except Exception:
            if context.ranks.world == 1:  # a check may know why the collator failed
                self._see_model()
            raise
        num_items = self._loss_scale.count_for(batches, num_items)
        self.stepper.recorder.begin_window(batches)
        return batches, num_items

    def _micro_batch(self, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """The forward and the backward pass."""
        context, progress = self._context, self._context.progress
        is_called_by_loop = progress.phase == "training loop"
        if is_called_by_loop:
            self.stop.boundary("batch")
        progress.batch = Argument.INPUTS.of(args, kwargs)
        progress.batches += 1
        if not self._has_had_batch:
            self._has_had_batch = True
            self._before_first_batch(Argument.MODEL.of(args, kwargs))
        context.checks.call("on_batch", context.steps_done + 1, progress.batch)
        if context.ranks.world > 1 and "malformed_row" in context.journal.history.warnings:
            self._data.meet_before_batch(begun=len(self.stepper.recorder.batches))
        with progress.doing("forward pass"), self._first_step.listening(args, kwargs):
            loss = self.stepper.micro_batch(call, args, kwargs)
        progress.batch = None
        if is_called_by_loop:
            self.nan_filter.pause()
        return loss

    def _before_first_batch(self, model: torch.nn.Module) -> None:
        context = self._context
        self._see_model()
        context.memory.release()
        if _sums_nan_safely(context) and (obstacle := nan_safe.complete(model)):
            context.journal.record(check_skipped(engines.NAN_SAFE, obstacle))

    def _on_step_end(self, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """The update is done, and the callbacks hear of it."""
        self._context.progress.phase = "training loop"
        self._last_step.note_update()
        self._position.note_update()
        self.stop.note_update()
        passed_on = self.signals.passed_on
        control = call(*args, **kwargs)
        if passed_on and not control.should_training_stop and not self.signals.received:
            self.signals.accept(passed_on)  # the script's handler has left the ending to the one before it
        return control

    def _step_end(self, call: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        """Comes after each step and each epoch. All ranks meet here."""
        context, result = self._context, self.stepper.end_step()
        self._data.note_control()
        if self._takes_no_step:
            return
        if context.steps_done > context.progress.first_step and not self.stepper.has_stepped:
            context.journal.record(unguarded(context.trainer, "its loop takes steps that the guard does not see"))
        if result is None:
            self._last_step.note_epoch_end()
            self._position.note_epoch_end()
        else:
            self._is_save_due |= result.flags.wants_save
            if result.flags.has_signal:
                self.stop.all_ranks_know()
        self._logs.correct(Argument.RUNNING_LOSS.of(args, kwargs))
        is_due = saving.is_due(context.trainer, after_step=result is not None)
        self._log_evaluate_save(partial(call, *args, **kwargs), result, all_ranks_save=is_due)
        self._last_step.note_settled()
        self.stop.boundary("step end")
        if self._is_save_due and (result is None or not training_loop.ends_epoch(context.trainer)):
            self._save_by_clock()

    def _save_by_clock(self) -> None:
        """It waits for the end of an epoch, which may bring a scheduled save of the same step."""
        context = self._context
        self._is_save_due = False
        if context.trainer.control.should_training_stop:
            return
        context.progress.slow_until = context.steps_done
        if obstacle := self._rescue.save_by_clock():
            self._clock.put_off()
            context.journal.record(check_skipped("A save by the clock", obstacle).at_step(context.steps_done))

    def _log_evaluate_save(self, upstream: Callable[[], Any], result: Result | None, all_ranks_save: bool) -> None:
        context, checkpoints = self._context, self.checkpoints
        with context.progress.doing("logging"), self._logs.closing_window():
            is_joint_save = checkpoints.plan_joint_save(all_ranks_save)
            faults = []
            if (is_joint_save or (result and result.needs_scan)) and (
                bad_weights := weight_scans.scan_together(context)
            ):
                faults.append(self.stepper.as_fault(bad_weights))
            if result and result.fault:
                faults.append(result.fault)

            if faults:  # a fault is logged before it can end the run, and answered before an evaluation or a save
                training_loop.only_log(context.trainer, upstream)
            for fault in faults:
                if checkpoints.rollback.answer(fault):
                    break
            if result and not faults:
                checkpoints.after_step(result.step)
            if result:
                context.checks.call("on_step", result.step.step, result.step)

            control = context.trainer.control
            if context.ranks.world > 1 and (control.should_save or control.should_evaluate):
                context.progress.slow_until = context.steps_done
            upstream()
            if is_joint_save:
                checkpoints.share()

    def _evaluate(self, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """An evaluation that the loop has asked for. The machine may go before it ends, so a signal does not wait."""
        context = self._context
        if context.progress.phase != "logging":  # `eval_on_start`, or a callback's own call
            is_repeated_by_resume = context.steps_done > 0 and not self._has_had_batch
            with early_stopping.unaffected(context.trainer, is_repeated_by_resume and context.config.mend):
                return call(*args, **kwargs)
        self._last_step.note_evaluation()
        self.stop.boundary("evaluation")
        self._is_evaluating = True
        try:
            with self._context.progress.doing("evaluation"):
                return call(*args, **kwargs)
        finally:
            self._is_evaluating = False

    def _finish(self) -> None:
        """The verdicts on the whole run, before its last log."""
        context, stepper = self._context, self.stepper
        done, skipped = context.steps_done, stepper.skips.total
        context.progress.is_over = True
        self._see_model()
        self.checkpoints.scan()
        if stepper.has_stepped and (diverged := stepper.detector.cut_short()):
            self.checkpoints.rollback.answer(stepper.as_fault(diverged))
        has_finished = training_loop.has_finished(context.trainer)
        self.checkpoints.close(has_finished)
        if not self.signals.heard and not self.checkpoints.trouble():
            self.checkpoints.history.drop_clock_saves()
        if done and skipped and not stepper.applied and (skipped >= done or not context.progress.first_step):
            context.journal.record(all_steps_skipped(step=done, count=skipped))
        context.journal.record(*self._data.finish(), local=True)
        context.checks.call("on_end", done)
        context.checks.exchange()
        if not context.trainer.args.load_best_model_at_end:  # so that the last log counts what is found
            context.checks.call("on_final_model", done)
            context.checks.exchange()
        if not has_finished and self.checkpoints.history.has_earlier_attempt_ahead():
            # Under a limit of 1, upstream now deletes all but the best checkpoint.
            context.memory.rotation.suspend(context.trainer.args)
            self._seams.callback(context.memory.rotation.resume, context.trainer.args)

    def _on_train_end(self, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """The ranks meet for the last time. A callback may end their group, and the first may go on to upload."""
        context = self._context
        context.memory.rotation.resume(context.trainer.args)
        if context.trainer.args.load_best_model_at_end:
            context.checks.call("on_final_model", context.steps_done)
        context.checks.exchange()
        summary.tell_verdict(context)
        return call(*args, **kwargs)


def _sums_nan_safely(context: Context) -> bool:
    return context.config.nan_safe_allreduce and context.ranks.world > 1 and context.allows(engines.NAN_SAFE)


def _requests(signals: Signals, clock: SaveClock) -> Flags:
    """What this rank asks of the others with a step. As a method it would keep the trainer alive in a cycle."""
    return Flags(has_signal=signals.has_come(), wants_save=clock.is_due())
