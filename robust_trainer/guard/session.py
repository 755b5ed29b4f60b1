"""One call of the trainer. For `train()`: the checkpoint that it resumes from, its loops, and the summary after it."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import MappingProxyType
from typing import Any

from transformers.trainer_utils import TrainOutput

from ..checkpoints import resume, rollback, verify
from ..checks.runner import Runner
from ..incidents import KNOWN_CODES, Incident, finding
from ..monitor.run_monitor import RunMonitor
from ..preflight.rehearsal import rehearse
from ..runtime.ranks import Ranks
from ..step import evaluation, weight_scans
from ..step.metrics import is_guard_key
from ..step.rewards import Rewards
from ..upstream.transformers import notebook, saving, training_loop
from ..upstream.transformers.seams import Args, Argument, Kwargs, Seam, Seams
from ..weights.save_observer import SaveObserver
from .context import Context
from .journal import graded
from .loop import Loop, LoopCall, unguarded
from .privacy import private_files

_OWN_LOOP = "it has a training loop of its own"


class Session:
    """The mixin's overrides end here. Each gets upstream's method as `call`, and that call's arguments."""

    def __init__(self, context: Context) -> None:
        self._context, self._trainer = context, context.trainer
        self._rewards = Rewards(context)
        self._origin = resume.Origin()
        self._loop: Loop | None = None
        self._monitor: RunMonitor | None = None

    def check(self, rehearses: bool) -> list[Incident]:
        """Every finding that needs no training step, without raising. Only a rehearsal may make a collective."""
        context, found = self._context, list[Incident]()
        if training_loop.has_own_loop(type(self._trainer)):
            found.append(unguarded(self._trainer, _OWN_LOOP))
        checks = context.runner(self._alone(), found.extend, is_preview=True)
        checks.call_once("before_wrapping")
        checks.call_once("before_training")
        checks.call_once("on_preview")
        found += rehearse(context) if rehearses else []
        if any(each.is_a("no_supervised_tokens") for each in found):  # it is why the set is empty
            found = [each for each in found if not each.is_a("no_training_steps")]
        # `train()` refuses these whatever the severities are.
        problems = filter(None, (rollback.why_impossible(context), context.unknown_codes(KNOWN_CODES)))
        refusals = [finding("setting_ineffective", problem, severity="error") for problem in problems]
        reported = filter(None, (graded(each, context.config) for each in found))
        return refusals + [context.journal.shareable(each) for each in reported]

    def train(self, call: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        context, trainer = self._context, self._trainer
        if training_loop.has_own_loop(type(trainer)):
            context.journal.record(unguarded(trainer, _OWN_LOOP))
            return call(*args, **kwargs)
        if problem := rollback.why_impossible(context):
            raise ValueError(problem)
        handled = sys.exception()
        try:
            if (requested := Argument.RESUME.of(args, kwargs)) and Argument.RESUME.is_taken_by(call):
                self._origin = origin = resume.choose(context, requested)
                if origin.checkpoint or origin.passed_over:  # with no checkpoint at all, upstream's own error stands
                    args, kwargs = Argument.RESUME.replaced(origin.checkpoint and str(origin.checkpoint), args, kwargs)
            with Seams(trainer) as seams:
                seams.around(Seam.LOAD_WEIGHTS, self._load_weights)
                result = call(*args, **kwargs)
            if self._loop is None:
                context.journal.record(unguarded(trainer, _OWN_LOOP))
            return result
        finally:
            try:
                self._close_monitor(handled)
            finally:
                context.journal.summarise()

    def loop(self, call: Callable[..., TrainOutput], args: Args, kwargs: Kwargs) -> TrainOutput:
        """Upstream may enter its loop several times in one `train()`, to find a batch size."""
        loaded = Path(given) if (given := Argument.RESUMED.of(args, kwargs)) else None
        if loaded != self._origin.checkpoint:  # a subclass's `train` has made its own choice
            self._origin = resume.starting_from(self._context, loaded)
        is_outside_train, handled = vars(self._trainer).get("_guard_session") is not self, sys.exception()
        self._monitor = self._monitor or RunMonitor(self._context)
        loop_call = LoopCall(
            origin=self._origin,
            trial=Argument.TRIAL.of(args, kwargs),
            ignored_keys=Argument.IGNORED_KEYS.of(args, kwargs),
        )
        self._loop = Loop(self._context, self._rewards, self._monitor, loop_call)
        try:
            return self._loop.run(partial(call, *args, **kwargs))
        finally:
            if is_outside_train:  # a subclass's `train` never called ours
                self._close_monitor(handled)

    def evaluation_loop(self, call: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        prefix = Argument.PREFIX.of(args, kwargs) or "eval"
        training = self._loop.training if self._loop else None
        return evaluation.evaluate(self._context, self._rewards, partial(call, *args, **kwargs), prefix, training)

    def evaluate(self, call: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        with Seams(self._trainer) as seams, self._context.progress.doing("evaluation"):
            notebook.keep_from_table(seams, self._trainer, is_guard_key)
            metrics = call(*args, **kwargs)
        if isinstance(metrics, dict):
            self._checks().call("on_evaluate", self._context.steps_done, MappingProxyType(metrics))
        return metrics

    def upload(self, call: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        with Seams(self._trainer) as seams, self._context.memory.rotation.resumed(self._trainer.args):
            saving.keep_back(seams, [*private_files(Path(str(self._trainer.args.output_dir)))])
            return call(*args, **kwargs)

    def save_checkpoint(self, call: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        """Upstream's own save. What a subclass does after it must find `save_total_limit` as it was."""
        try:
            return call(*args, **kwargs)
        finally:
            self._context.memory.rotation.resume(self._trainer.args)

    def save_model(self, call: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        training = self._loop.training if self._loop else None
        if training and training.checkpoints.is_saving:  # the weights have just been scanned
            return call(*args, **kwargs)
        with self._proving(args, kwargs) as observer:
            return weight_scans.save_if_finite(self._context, partial(call, *args, **kwargs), observer.cancel)

    def own_save_model(self, call: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        """A subclass's `save_model`, which may write more files after upstream's, or all of them."""
        with self._proving(args, kwargs):
            return call(*args, **kwargs)

    def write_model(self, call: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        with self._proving(args, kwargs) as observer:
            return observer.write(call, args, kwargs)

    @contextmanager
    def _proving(self, args: Args, kwargs: Kwargs) -> Iterator[SaveObserver]:
        """The outermost call of a save reports its proofs."""
        context = self._context
        if context.memory.save_observer is not None:
            yield context.memory.save_observer
            return
        with context.observing_save(Argument.OUTPUT_DIR.of(args, kwargs)) as observer, context.progress.doing("save"):
            yield observer
        checks = self._checks()
        for proof in observer.proofs():
            checks.call("on_model_saved", context.steps_done, proof)

    def _close_monitor(self, handled: BaseException | None) -> None:
        """Call in `finally`. A script may train inside an `except` block, whose exception is `handled`."""
        if self._monitor is not None:
            self._monitor.close(None if sys.exception() is handled else sys.exception())

    def _checks(self) -> Runner:
        """Outside the loop the ranks may never meet again, so there each records its own findings."""
        context = self._context
        return context.checks if self._loop else context.runner(self._alone(), context.journal.record_all)

    def _alone(self) -> Ranks:
        return Ranks(self._context.ranks.device, distributed=False)

    def _load_weights(self, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        checkpoint = Path(Argument.CHECKPOINT.of(args, kwargs))
        return verify.load_and_verify(self._context, checkpoint, Seam.LOAD_WEIGHTS, partial(call, *args, **kwargs))
