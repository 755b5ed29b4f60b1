"""What a job's own code gave at its first step: the first batch, and its loss or its rewards.

The first attempt only listens to its real step. A later one that is alike in all else runs that step's first pass
again, without a trace. This catches what no description can, such as a configuration file that the loss reads.
"""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from typing import Any

import torch

from ..guard.context import Context
from ..preflight.trial import trial_run
from ..runtime.job import FirstResults
from ..runtime.randomness import Generators, RandomState, can_restore_generator
from ..upstream import engines, user_code
from ..upstream.kinds import Trainer, is_rl
from ..upstream.transformers import training_step
from ..upstream.transformers.seams import Args, Argument, Kwargs, Seam, Seams
from . import digests

_MOST_REWARDS = 256
_ROUNDING = 1e-5  # of a value


class FirstStepListener:
    """Notes the first results of a job that starts at step 0. After its first micro-batch it does nothing."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._job = context.memory.job
        self._results = FirstResults(max_steps=context.trainer.state.max_steps)
        self._is_listening = bool(self._job.parts) and not context.steps_done

    def before_window(self) -> None:
        """An evaluation or a callback may have drawn random numbers since `train()` began."""
        if self._is_listening:
            now = Generators(engines.devices(self._context.trainer)).state()
            if self._job.random is None or not now.equals(self._job.random):
                self._results.random = now.encoded()

    def listening(self, args: Args, kwargs: Kwargs) -> AbstractContextManager[object]:
        """For the call of `training_step` that has these arguments."""
        if not self._is_listening:
            return nullcontext()
        self._is_listening = False
        trainer = self._context.trainer
        self._job.first_results = self._results
        with suppress(Exception):  # without a digest, the job is never resumed by itself
            count = Argument.NUM_ITEMS.of(args, kwargs)
            self._results.num_items = None if count is None else int(count)
            self._results.batch = _digest(Argument.INPUTS.of(args, kwargs))
        seams = Seams(trainer)
        if seam := _seam_of_own_code(trainer):
            seams.wrap(trainer, seam.value, self._own_code)
        return seams

    def _own_code(self, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = call(*args, **kwargs)
        trainer = self._context.trainer
        if not self._results.values:
            with suppress(Exception):
                self._results.values = _numbers(result)
                if not is_rl(trainer) and Argument.LOSS_ITEMS.of(args, kwargs) is None:
                    self._results.num_items = None
        return result


def difference(context: Context, saved: FirstResults) -> str:
    """Why this job is not known to give these first results; empty if it does. Every rank must call this."""
    trainer = context.trainer
    seam = _seam_of_own_code(trainer)
    if reason := next(filter(None, context.ranks.gather(_why_impossible(context, saved, seam))), ""):
        return reason
    try:
        now = _run_again(trainer, saved, seam)
        reason = _compared(saved, now, seam) if context.ranks.rank == 0 else ""
    except Exception as error:
        reason = f"the script's own code could not be tried on the first batch ({type(error).__name__})"
    return next(filter(None, context.ranks.gather(reason)), "")


def _seam_of_own_code(trainer: Trainer) -> Seam | None:
    """Where the results of the script's code show. A library's loss follows from the batch and the description."""
    if is_rl(trainer):
        return Seam.REWARDS
    has_own_loss = user_code.overrides(trainer, "compute_loss") or user_code.is_users(trainer.compute_loss_func)
    if has_own_loss or user_code.runs_in_forward(trainer.model):
        return Seam.LOSS
    return None


def _why_impossible(context: Context, saved: FirstResults, seam: Seam | None) -> str:
    trainer = context.trainer
    if not can_restore_generator(trainer.args.device):
        return "the first batch cannot be made again without moving this device's random generator"
    if seam is None:
        return ""
    if not saved.values:
        return "the results of the script's own code were not recorded"
    is_whole = all(weight.device == trainer.args.device and weight.numel() for weight in trainer.model.parameters())
    if context.engine.takes_model_apart and not is_whole:
        return f"the script's own loss or rewards cannot be tried before {context.engine.name} has set the model up"
    return ""


def _run_again(trainer: Trainer, saved: FirstResults, seam: Seam | None) -> FirstResults:
    owners = trainer.data_collator, trainer.train_dataset, trainer.compute_loss_func
    values: list[float | None] = []

    def note(call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = call(*args, **kwargs)
        values[:] = values or _numbers(result)
        return result

    with trial_run(trainer, [*owners, *getattr(trainer, "reward_funcs", ())]), Seams(trainer) as seams:
        trainer.state.max_steps = saved.max_steps
        trainer.state.epoch = 0
        random = RandomState.decoded(saved.random, engines.devices(trainer)) if saved.random else None
        batch = training_step.first_window(trainer, before_fetch=random.restore if random else None)[0]
        digest = _digest(batch)
        if seam is not None:
            seams.wrap(trainer, seam.value, note)
            with training_step.model_in_training(trainer) as model:
                training_step.forward_only(trainer, model, batch, saved.num_items)
    return replace(saved, batch=digest, values=values)


def _compared(saved: FirstResults, now: FirstResults, seam: Seam | None) -> str:
    if now.batch != saved.batch:
        return "the first batch is another"
    if len(now.values) == len(saved.values) and all(map(_are_alike, now.values, saved.values)):
        return ""
    if seam is Seam.REWARDS:
        return "the first completions get other rewards"
    return "the script's own code gives another loss for the first batch"


def _are_alike(one: float | None, other: float | None) -> bool:
    if one is None or other is None:
        return one is other
    return math.isclose(one, other, rel_tol=_ROUNDING)


def _digest(batch: Any) -> str:
    return digests.of_values(batch, lambda other: type(other).__name__)


def _numbers(result: Any) -> list[float | None]:
    """A loss or a table of rewards, with `None` for what is not finite."""
    values = result[0] if isinstance(result, tuple) else result
    numbers = torch.as_tensor(values).detach().flatten()[:_MOST_REWARDS].tolist()
    return [number if math.isfinite(number) else None for number in numbers]
