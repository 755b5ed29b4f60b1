"""One call of `train()`: the checks before it, the checkpoint that it resumes from, and the summary after it."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from transformers.trainer_utils import TrainOutput

from .context import Context
from .data.guard import DataGuard
from .hardware.selfcheck import quick_check
from .incidents import Incident, check_skipped
from .journal import graded
from .randomness import undisturbed
from .run import Run, unguarded
from .state import progress, restore, resume, rollback, weights
from .state.guard import Origin, read_record
from .state.watch import WeightWatch
from .step import plan
from .upstream import loop, saving
from .upstream.seams import Seams
from .upstream.tensors import named_weights

Checkpoint = bool | str | os.PathLike[str] | None


class Session:
    """Upstream may enter its loop several times in one `train()`, to find a batch size; the checks run once."""

    def __init__(self, trainer: Any, data: DataGuard, watch: WeightWatch) -> None:
        self.context = Context(trainer)
        self._data, self._watch = data.of(trainer), watch
        self._origin = Origin()
        self._entered = False

    def train(self, upstream_train: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        context, trainer = self.context, self.context.trainer
        if loop.has_own_loop(type(trainer)):
            context.journal.record(unguarded(trainer, "it has a training loop of its own"))
            return upstream_train(*args, **kwargs)
        rollback.refuse_if_impossible(trainer)
        try:
            if args and args[0]:
                args = (self._choose(args[0]), *args[1:])
            elif requested := kwargs.get("resume_from_checkpoint"):
                kwargs["resume_from_checkpoint"] = self._choose(requested)
            with Seams(trainer) as seams:
                seams.around("load_weights", self._load_weights)
                result = upstream_train(*args, **kwargs)
            if not self._entered:
                context.journal.record(unguarded(trainer, "it has a training loop of its own"))
            return result
        finally:
            context.journal.summarise()

    def loop(self, upstream_loop: Callable[[], TrainOutput], trial: Any) -> TrainOutput:
        if not self._entered:
            self._entered = True
            self._preflight()
        folder = saving.run_dir(self.context.trainer, trial)
        return Run(self.context, self._data, self._watch, folder, self._origin)(upstream_loop)

    def _choose(self, requested: bool | str | os.PathLike[str]) -> Checkpoint:
        context = self.context
        chosen, passed_over, findings = resume.choose(context, requested)
        if chosen is not None:
            self._origin = Origin(chosen, read_record(context, chosen), passed_over)
            context.journal.run = self._origin.record.run or context.journal.run
        else:
            self._origin = Origin(passed_over=passed_over)
        context.journal.record_all(findings)
        if chosen is None:
            return None if passed_over else requested  # with no checkpoint at all, upstream's own error stands
        return str(chosen)

    def _load_weights(self, call: Callable[..., Any], checkpoint: str, *args: Any, **kwargs: Any) -> Any:
        return restore.verified(self.context, Path(checkpoint), partial(call, checkpoint, *args, **kwargs))

    def _preflight(self) -> None:
        context, trainer, ranks = self.context, self.context.trainer, self.context.ranks
        findings = _device(context) + progress.foreign_optimizer(trainer)
        if ranks.world > 1 or context.engine.steps_in_backward:  # their wrappers fail on such a model before any step
            findings += progress.nothing_trainable(trainer.model)
        if plan.asks_for_steps(trainer.args):
            findings += self._data.check(rank=ranks.rank, world=ranks.world, gather=ranks.gather)
        context.post(findings, 0)
        context.deliver()


def check(trainer: Any, data: DataGuard) -> list[Incident]:
    """Every finding that needs no training step, without a collective and without raising."""
    context, data = Context(trainer), data.of(trainer)
    findings = _device(context) + progress.foreign_optimizer(trainer) + progress.nothing_trainable(trainer.model)
    tensors = named_weights(trainer.model)
    try:
        findings += weights.nan_at_start(tensors, weights.scan(tensors, {}))
    except Exception as error:
        findings.append(check_skipped("The weight scan", error))
    findings += data.check()
    explained = any(each.code == "no_supervised_tokens" for each in findings)
    if trainer.train_dataset is not None and plan.asks_for_steps(trainer.args) and not explained:
        try:
            with undisturbed(trainer.args.device):
                if plan.is_empty(trainer.train_dataset) or plan.is_empty(trainer.get_train_dataloader()):
                    findings.append(plan.no_training_steps(trainer))
        except Exception as error:
            findings.append(check_skipped("The count of training steps", error))
    findings += data.preview()
    return [incident for each in findings if (incident := graded(each, context.config)) is not None]


def _device(context: Context) -> list[Incident]:
    return quick_check(context.ranks.device, context.ranks.rank) if context.config.wants("device_mismatch") else []
