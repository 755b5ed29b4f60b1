"""One pass through upstream's training loop, in the order in which things happen."""

import contextlib
import traceback
from collections.abc import Callable
from functools import partial
from types import MappingProxyType
from typing import Any, NoReturn

import torch
from transformers.trainer_utils import TrainOutput

from .checkpoints import weights
from .checkpoints.keeper import Keeper
from .checkpoints.rescue import Rescue
from .checkpoints.resume import Origin
from .checks.base import Resumed
from .checks.data.steps import asks_for_steps
from .context import Context
from .hardware import nan_safe
from .incidents import KNOWN_CODES, Incident, TrainingFault, check_skipped, finding
from .step import messages
from .step.feed import Feed, NoSteps
from .step.metrics import ERRORS, SKIPPED_STEPS, WARNINGS, Meter, Share
from .step.reading import read
from .step.rewards import Rewards, RolloutCounter
from .step.split import is_out_of_memory
from .step.stepper import Stepper
from .survival import deaths
from .survival.vigil import Vigil
from .upstream import authors, engines, phases, saving, training_loop
from .upstream.calls import Argument
from .upstream.flops import ParameterCount
from .upstream.kinds import Trainer, is_rl
from .upstream.nan_filter import NanFilter
from .upstream.seams import Seam, Seams


def unguarded(trainer: Trainer, reason: str) -> Incident:
    """The one `check_skipped` that is a warning: not a check but the whole guard has stepped aside."""
    message = f"{type(trainer).__name__} is unguarded, because {reason}. Non-finite steps can reach its weights."
    return finding("check_skipped", message, severity="warning", check="guard", reason=reason)


class Loop:
    """Attaches the guard, calls upstream's loop, and detaches it."""

    def __init__(self, context: Context, rewards: Rewards, vigil: Vigil, trial: Any, origin: Origin) -> None:
        self._context, self._trainer, self._checks = context, context.trainer, context.checks
        self._rewards, self._vigil, self._trial, self._origin = rewards, vigil, trial, origin
        self._progress, self._folder = context.progress, saving.run_dir(context.trainer, trial)
        self.is_signalled = vigil.signals.is_waiting
        self._stops = False  # all ranks know of a signal
        self._seams = Seams(context.trainer)
        self._feed = Feed(context, resumed=origin.checkpoint is not None)
        self._resumed = Resumed(origin.checkpoint, None, None, origin.record.inexact) if origin.checkpoint else None
        self._filter, self._is_rl = NanFilter(context.trainer), is_rl(context.trainer)
        self._train_loss: float | None = None
        self._batches_of_all = 0
        self._is_nan_safe = self._begun = self._judged = self._had_finished = False
        self._had_a_batch = self._had_a_step = self._in_step_end = False

    def run(self, upstream_loop: Callable[[], TrainOutput]) -> TrainOutput:
        context = self._context
        self._vigil.begin_loop()
        self._checks.call_once("before_wrapping")
        with self._seams as seams:
            seams.around(Seam.LOADER, self._feed.loader)
            seams.around(Seam.LOAD_OPTIMIZER, self._load_optimizer)
            seams.around(Seam.ON_TRAIN_BEGIN, self._begin)
            if context.config.nan_safe_allreduce and context.ranks.world > 1 and context.allows(engines.NAN_SAFE):
                nan_safe.attach(seams)
                self._is_nan_safe = True
            try:
                output = upstream_loop()
                self._checks.exchange()
            except NoSteps:
                self._trainer.is_in_train = False
                return TrainOutput(0, 0.0, {"train_loss": 0.0, SKIPPED_STEPS: 0})
            except TrainingFault as fault:
                if self._begun:
                    self._after_fault(fault)
                raise
            except BaseException as error:
                self._filter.resume()
                if isinstance(error, Exception) and not deaths.is_deliberate(error):
                    self._after_exception(error)
                # A step that breaks may be the first sign of ruined weights, and then speaks for no checkpoint.
                if self._begun and context.ranks.world == 1 and not (isinstance(error, Exception) and self._in_step()):
                    with contextlib.suppress(Exception):
                        self._keeper.close()
                raise
        if self._begun and self._vigil.signals.received:
            self._vigil.rescued = self._rescue.as_it_stands()
        return output if self._train_loss is None else output._replace(training_loss=self._train_loss)

    def is_saving(self) -> bool:
        return self._begun and self._keeper.is_saving

    def blow_up(self) -> int | None:
        return self._stepper.detector.blow_up() if self._begun else None

    def agree_to_stop(self) -> None:
        self._stops = True

    def before_evaluation_batch(self) -> None:
        if self._in_step_end and self.is_signalled():
            self._rescue.in_evaluation()

    def _after_fault(self, fault: TrainingFault) -> None:
        """A malformed row, unlike other errors, says nothing against the weights, so the finished steps are saved."""
        with contextlib.suppress(Exception):
            if fault.incident.is_a("malformed_row") and self._context.steps_done > self._first_step:
                rescued = self._rescue.after_exception(phases.phase_of(phases.frames_of(fault)))
                fault.add_note(deaths.outcome_of(self._context, rescued)[0])
            self._trainer.log({})  # no later log will bring the trackers the count of errors

    def _after_exception(self, error: Exception) -> None:
        """Nothing that happens here may take the place of `error`."""
        with contextlib.suppress(Exception):
            phase = phases.phase_of(phases.frames_of(error))
            if is_out_of_memory(error):
                traceback.clear_frames(error.__traceback__)  # they hold the activations
            rescued = self._vigil.rescued = self._rescue.after_exception(phase) if self._begun else deaths.NOT_BEGUN
            if not self.is_signalled():
                self._vigil.crash = deaths.crashed(self._context, error, phase, rescued)

    def _stop(self) -> NoReturn:
        """Every rank must call this."""
        rescued = self._rescue.together()
        # The first to end makes the launcher end the others, so all must have saved by then.
        number = next(filter(None, self._context.ranks.gather(self._vigil.signals.received)))
        self._vigil.die(number, rescued._replace(is_shared=True))

    def _in_step(self) -> bool:
        return bool(self._stepper.recorder.batches)

    def _load_optimizer(self, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        asked = saving.base_rate(self._trainer)
        result = saving.load_optimizer(self._trainer, partial(call, *args, **kwargs))
        loaded = saving.base_rate(self._trainer)
        self._resumed = self._resumed and self._resumed._replace(rate_asked=asked, rate_loaded=loaded)
        return result

    def _begin(self, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """The model is wrapped, the optimizer prepared and the checkpoint loaded. Callbacks get their turn first."""
        control = call(*args, **kwargs)
        context, trainer, seams = self._context, self._trainer, self._seams
        self._first_step = self._progress.slow_until = context.steps_done
        self._vigil.begin_log(trainer.state.log_history)
        logged = (entry["loss"] for entry in reversed(trainer.state.log_history) if "loss" in entry)
        self._meter = Meter(trainer.args.logging_nan_inf_filter, next(logged, 0.0))
        rollouts = RolloutCounter(context, self._meter, seams.enter_context(self._rewards.collected()))
        self._stepper = Stepper(context, self._meter, rollouts, self.is_signalled)
        self._parameters = ParameterCount(trainer)
        self._keeper = Keeper(context, self._stepper, self._folder, self._origin)
        self._rescue = Rescue(context, self._keeper, self._stepper, self._folder, self._trial)
        seams.around(Seam.WINDOW, self._window)
        seams.around(Seam.MICRO_BATCH, self._micro_batch)
        seams.around(Seam.FLOPS, self._count_flops)
        seams.callback(self._filter.resume)
        self._stepper.attach(seams)
        seams.around(Seam.STEP_END, self._step_end)
        seams.around(Seam.LOG, self._log)
        seams.around(Seam.ON_LOG, self._on_log)
        self._keeper.attach(seams)
        self._begun = True
        self._vigil.defer_signals(self._rescue.refusal())

        may_edit = authors.has_callback(trainer, "on_epoch_begin", "on_step_begin")
        codes, edits_later = zip(*context.ranks.gather((KNOWN_CODES, may_edit)), strict=True)
        if problem := context.unknown_codes(set().union(*codes)):
            raise ValueError(problem)
        self._checks.start(seams, self._resumed, self._origin.record.states(context.ranks.rank))
        if not any(edits_later):
            self._judge()
        if self._resumed and context.steps_done >= trainer.state.max_steps:
            self._had_finished = control.should_training_stop = True
            message = f"{self._resumed.checkpoint} had already finished its run, so no step was taken."
            context.journal.record(finding("already_finished", message, step=context.steps_done))
        return control

    def _judge(self) -> None:
        """Looks at the model as the first step will find it, once no callback can edit it before that step."""
        if not self._judged:
            self._judged = True
            if asks_for_steps(self._trainer.args):
                self._checks.call_once("before_training")
            weights.take_baseline(self._context)

    def _window(self, call: Callable[..., Any], *args: Any, **kwargs: Any) -> tuple[list[Any], Any]:
        if self._context.ranks.world == 1 and self.is_signalled():  # it came just after the last step
            self._stop()
        if self._feed.opens_pass(args, kwargs):
            self._stepper.recorder.begin_pass()
        try:
            batches, num_items = ([], None) if self._had_finished else self._feed.window(call, *args, **kwargs)
        except Exception:
            if self._context.ranks.world == 1:  # a check may know why the collator failed
                self._judge()
            raise
        self._stepper.recorder.begin_window(batches)
        return batches, num_items

    def _micro_batch(self, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        context, progress = self._context, self._progress
        progress.batch, progress.batches = Argument.INPUTS.of(args, kwargs), progress.batches + 1
        if not self._had_a_batch:
            self._had_a_batch = True
            self._judge()
            context.memory.release()
            if self._is_nan_safe and (obstacle := nan_safe.complete(Argument.MODEL.of(args, kwargs))):
                context.journal.record(check_skipped(engines.NAN_SAFE, obstacle))
        self._checks.call("on_batch", context.steps_done + 1, progress.batch)
        if context.ranks.world > 1 and "malformed_row" in context.journal.history.warnings:
            self._meet_before_batch()
        loss = self._stepper.micro_batch(call, args, kwargs)
        progress.batch = None
        self._filter.pause(Seams.caller())
        return loss

    def _meet_before_batch(self) -> None:
        """A row that was warned of may have come, and would crash its rank before the ranks next meet."""
        ranks, begun = self._context.ranks, len(self._stepper.recorder.batches)
        if not begun:  # the ranks' windows can differ in length
            self._batches_of_all = int(ranks.table(torch.tensor([self._feed.fetched], device=ranks.device)).min())
        if begun < self._batches_of_all and ranks.any(self._checks.pending):
            self._checks.exchange()

    def _count_flops(self, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._filter.resume()
        return self._parameters.spared(call, *args, **kwargs)

    def _step_end(self, call: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        """Logs, evaluates and saves, after a step or an epoch. All ranks meet here."""
        context, result = self._context, self._stepper.end_step()
        self._feed.note_control()
        if self._had_finished:
            return
        self._had_a_step |= result is not None
        if context.steps_done > self._first_step and not self._had_a_step:
            context.journal.record(unguarded(self._trainer, "its loop takes steps that the guard does not see"))
        self._meter.correct(Argument.RUNNING_LOSS.of(args, kwargs), self._stepper.recorder.losses())

        self._in_step_end = True
        try:
            ranks_meet = self._keeper.meets(after_step=result is not None)
            bad_weights = weights.scan_together(context) if ranks_meet or (result and result.needs_scan) else None
            if bad_weights or (result and result.fault):
                # A fault is logged before it can end the run, and answered before the step is evaluated or saved.
                training_loop.only_log(self._trainer, partial(call, *args, **kwargs))
                faults = bad_weights and self._stepper.as_fault(bad_weights), result and result.fault
                any(self._keeper.answer(each) for each in faults if each)
            elif result is not None:
                self._keeper.after_step(result.step)
            if result is not None:
                self._checks.call("on_step", result.step.step, result.step)
            self._stops |= self.is_signalled() if context.ranks.world == 1 else bool(result and result.is_signalled)
            control = self._trainer.control
            if self._stops and control.should_evaluate:  # the machine may go before the evaluation ends
                self._rescue.together(before_evaluation=True)
            if context.ranks.world > 1 and (control.should_save or control.should_evaluate):
                self._progress.slow_until = context.steps_done
            call(*args, **kwargs)
            if ranks_meet:
                self._keeper.share()
        finally:
            self._in_step_end = False
        self._stops |= context.ranks.world == 1 and self.is_signalled()
        # The end of an epoch comes at once, and may evaluate.
        if self._stops and (result is None or not float(self._trainer.state.epoch or 0).is_integer()):
            self._stop()

    def _log(self, call: Callable[..., Any], logs: dict[str, float], *args: Any, **kwargs: Any) -> Any:
        if training_loop.is_final_log(logs) and self._train_loss is None:
            self._finish()
            self._train_loss = logs["train_loss"] = self._mean_loss(logs["train_loss"])
            logs[SKIPPED_STEPS] = 0
        elif self._in_step_end and "loss" in logs and self._trainer.control.should_log:
            self._meter.close_window(logs, rewards=self._is_rl)
        history = self._context.journal.history
        counts = {SKIPPED_STEPS: self._stepper.skips.total, WARNINGS: history.warnings.total(), ERRORS: history.errors}
        logs.update({key: count for key, count in counts.items() if count})
        return call(logs, *args, **kwargs)

    def _on_log(self, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        logs = MappingProxyType(dict(Argument.LOGS.of(args, kwargs)))  # by now with TRL's own metrics
        self._vigil.extend_log()
        control = call(*args, **kwargs)
        self._checks.call("on_log", self._context.steps_done, logs)
        return control

    def _finish(self) -> None:
        """The verdicts on the whole run."""
        context, skipped = self._context, self._stepper.skips.total
        done, self._progress.is_over = context.steps_done, True
        self._judge()
        self._keeper.scan()
        if self._had_a_step and (diverged := self._stepper.detector.cut_short()):
            self._keeper.answer(self._stepper.as_fault(diverged))
        self._keeper.close()
        if done and skipped and not self._stepper.applied and (skipped >= done or not self._first_step):
            context.journal.record(messages.skip_limit(done, skipped, whole_run=True))
        self._checks.post(self._feed.finish(), done)
        self._checks.call("on_end", done)
        self._checks.exchange()

    def _mean_loss(self, upstreams: float) -> float:
        ranks, recorder = self._context.ranks, self._stepper.recorder
        if self._context.steps_done > self._first_step:
            return self._meter.train_loss(upstreams, any(each.last for each in recorder.batches))
        if not recorder.batches:
            return 0.0
        # The run ended inside its first window: upstream would divide a part of a step's loss by 0.001.
        seen = read(ranks, 0.0, recorder.losses())
        return Share(seen.loss, recorder.finite_share(ranks, seen, with_unrun=True)).value()
