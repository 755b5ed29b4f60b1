"""What the guard does around each call of a trainer: `train`, `evaluate`, a save and an upload."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import MappingProxyType
from typing import Any

from transformers.trainer_utils import TrainOutput

from ..checkpoints import resume, rollback, verify_load
from ..checks.runner import Runner
from ..curves.guard_keys import is_guard_key
from ..incidents import KNOWN_CODES
from ..mends import packed_cache, resume_argument
from ..mends.smoothing_shift import SmoothingShiftMend
from ..messages.check_skipped import unguarded
from ..messages.resume import nothing_to_resume
from ..monitor.run_monitor import RunMonitor
from ..monitor.summary import summarise
from ..requeue import automatic, identity
from ..runtime.randomness import Generators
from ..step import evaluation, weight_scans
from ..step.rewards import Rewards
from ..upstream import engines
from ..upstream.transformers import notebook, saving, training_loop
from ..upstream.transformers.seams import Args, Argument, Kwargs, Seam, Seams
from ..weights.save_observer import SaveObserver
from .context import Context
from .loop import Loop, LoopCall, Training
from .privacy import private_files


class Session:
    """The guard's part in each method that the mixin overrides.

    Each of these gets upstream's method as `call`, and that call's arguments. One session lasts for a whole `train()`,
    and every call outside one has its own.
    """

    def __init__(self, context: Context) -> None:
        self.context = context
        self._trainer = context.trainer
        self._rewards = Rewards(context)
        self._origin = resume.Origin()
        self._loop: Loop | None = None
        self._monitor: RunMonitor | None = None

    def train(self, call: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        """Chooses the checkpoint to resume from, has upstream train, and records how the run has ended."""
        context, trainer = self.context, self._trainer
        if training_loop.has_own_loop(type(trainer)):
            context.journal.record(unguarded(trainer))
            return call(*args, **kwargs)
        known_codes = set().union(*context.ranks.gather(KNOWN_CODES))
        if problem := rollback.why_impossible(context) or context.config.unknown_code(known_codes):
            raise ValueError(problem)
        handled = sys.exception()
        try:
            if Argument.RESUME.is_taken_by(call):
                args, kwargs = resume_argument.passed_on(context, args, kwargs)
                args, kwargs = self._with_chosen_checkpoint(args, kwargs)
            with Seams(trainer) as seams:
                seams.around(Seam.LOAD_WEIGHTS, self._load_weights)
                result = call(*args, **kwargs)
            if self._loop is None:
                context.journal.record(unguarded(trainer))
            return result
        finally:
            try:
                self._close_monitor(handled)
            finally:
                summarise(context, has_finished=self._monitor is not None and self._monitor.has_finished)
                context.memory.news.begin(trainer)
                context.memory.news.flush()

    def loop(self, call: Callable[..., TrainOutput], args: Args, kwargs: Kwargs) -> TrainOutput:
        """Guards upstream's loop, which one `train()` may enter several times, to find a batch size."""
        given = Argument.RESUMED.of(args, kwargs)
        loaded = Path(given) if given else None
        if loaded != self._origin.checkpoint:  # a subclass's `train` has made its own choice
            self._origin = resume.starting_from(self.context, loaded)
        loop_call = LoopCall(
            origin=self._origin,
            trial=Argument.TRIAL.of(args, kwargs),
            ignored_keys=Argument.IGNORED_KEYS.of(args, kwargs),
        )
        self._monitor = self._monitor or RunMonitor(self.context)
        self._loop = Loop(self.context, self._rewards, self._monitor, loop_call)
        handled = sys.exception()
        try:
            return self._loop.run(partial(call, *args, **kwargs))
        finally:
            if vars(self._trainer).get("_guard_session") is not self:  # a subclass's `train` never called ours
                self._close_monitor(handled)

    def evaluation_loop(self, call: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        """Counts the non-finite batches of an evaluation, and splits those that do not fit in memory."""
        prefix = Argument.PREFIX.of(args, kwargs) or "eval"
        training = self._training()
        with Seams(self._trainer) as seams:
            if training is None:
                SmoothingShiftMend(self.context, speaks=False).attach(seams)
                packed_cache.attach(seams, self.context)
            output = evaluation.evaluate(self.context, self._rewards, partial(call, *args, **kwargs), prefix, training)
        if getattr(output, "predictions", None) is not None:
            self._checks().call("on_predictions", self.context.steps_done, output.predictions, output.label_ids)
        return output

    def evaluate(self, call: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        """Shows an evaluation's metrics to the checks."""
        with Seams(self._trainer) as seams, self.context.progress.doing("evaluation"):
            notebook.keep_from_table(seams, self._trainer, is_guard_key)
            metrics = call(*args, **kwargs)
        if isinstance(metrics, dict):
            self._checks().call("on_evaluate", self.context.steps_done, MappingProxyType(metrics))
        return metrics

    def upload(self, call: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        """Keeps the files that may quote the dataset out of an upload to the Hub."""
        with Seams(self._trainer) as seams, self.context.memory.rotation.resumed(self._trainer.args):
            saving.leave_out_of_uploads(seams, list(private_files(Path(str(self._trainer.args.output_dir)))))
            return call(*args, **kwargs)

    def save_checkpoint(self, call: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        """Upstream's own save. What a subclass does after it must find `save_total_limit` as it was."""
        try:
            return call(*args, **kwargs)
        finally:
            self.context.memory.rotation.resume(self._trainer.args)

    def save_model(self, call: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        """Saves the model unless its weights are not finite, and proves what was saved."""
        training = self._training()
        if training and training.checkpoints.is_saving:  # the weights have just been scanned
            return call(*args, **kwargs)
        with self._proving(args, kwargs) as observer:
            return weight_scans.save_if_finite(self.context, partial(call, *args, **kwargs), observer.cancel)

    def own_save_model(self, call: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        """A subclass's `save_model`, which may write more files after upstream's, or all of them."""
        with self._proving(args, kwargs):
            return call(*args, **kwargs)

    def write_model(self, call: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        """Upstream's writer, whose files are compared with the weights as soon as it returns."""
        with self._proving(args, kwargs) as observer:
            return observer.write(call, args, kwargs)

    def _with_chosen_checkpoint(self, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        """The arguments of `train()`, with the guard's choice in the place of `resume_from_checkpoint`."""
        context, trainer = self.context, self._trainer
        requested = Argument.RESUME.of(args, kwargs)
        has_job = trainer.args.save_strategy != "no" and Argument.SEARCH_TRIAL.of(args, kwargs) is None
        if has_job:
            context.memory.job = identity.describe(context)
            context.memory.job.random = Generators(engines.devices(trainer)).state()

        if requested is True and automatic.has_nothing_to_resume(context):
            context.journal.record(nothing_to_resume(context.output_dir), printed=True)
        elif requested:
            self._origin = resume.choose(context, requested)
        elif requested is None and has_job and context.config.auto_resume:
            self._origin = automatic.origin(context)
        if self._origin.checkpoint:
            return Argument.RESUME.replaced(str(self._origin.checkpoint), args, kwargs)
        if self._origin.passed_over or requested is True:  # if none can be loaded, the user has lowered that error
            return Argument.RESUME.replaced(None, args, kwargs)
        return args, kwargs

    def _training(self) -> Training | None:
        return self._loop.training if self._loop else None

    @contextmanager
    def _proving(self, args: Args, kwargs: Kwargs) -> Iterator[SaveObserver]:
        """Observes a save. Its methods call each other, and the outermost one reports the proofs."""
        context = self.context
        if context.memory.save_observer is not None:
            yield context.memory.save_observer
            return
        with context.observing_save(Argument.OUTPUT_DIR.of(args, kwargs)) as observer, context.progress.doing("save"):
            yield observer
        checks = self._checks()
        for proof in observer.proofs():
            checks.call("on_model_saved", context.steps_done, proof)
        if self._loop is None:  # this may be the last thing that the script does
            context.memory.news.flush()

    def _close_monitor(self, handled: BaseException | None) -> None:
        """Call in `finally`. A script may train inside an `except` block, whose exception is `handled`."""
        if self._monitor is not None:
            self._monitor.close(None if sys.exception() is handled else sys.exception())

    def _checks(self) -> Runner:
        """The checks to call. Outside the loop the ranks may never meet again, so there each is on its own."""
        context = self.context
        if self._loop and not context.progress.is_over:
            return context.checks
        return context.runner(context.journal.alone())

    def _load_weights(self, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        checkpoint = Path(Argument.CHECKPOINT.of(args, kwargs))
        return verify_load.load_and_verify(self.context, checkpoint, Seam.LOAD_WEIGHTS, partial(call, *args, **kwargs))
