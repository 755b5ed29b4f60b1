"""Has the trainer's reward functions score junk, through the call by which they score a rollout."""

import functools
import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import nn

from ..messages.check_skipped import CannotCheck
from ..upstream.kinds import RlTrainer, tokenizer_of
from ..upstream.transformers.seams import Seam, Seams
from ..upstream.trl import rl
from . import junk
from .batches import RewardCall


class Scores(NamedTuple):
    """What each function gave to one real completion and to the variants that took its place, by their kind.

    A kind on which a function raised is left out, like a real or shortened completion that is blank. `None` is NaN.
    """

    prompt: str
    by_kind: dict[str, list[float]]


class Failure(NamedTuple):
    """A reward function that raised on a kind of completion."""

    function: str
    kind: str
    error: Exception


def score(trainer: RlTrainer, call: RewardCall, most_prompts: int) -> tuple[list[Scores], list[Failure]]:
    """Repeats `call` once for each kind of completion. All ranks must call this, and each gets its own scores."""
    tokenizer = tokenizer_of(trainer)
    if tokenizer is None or len(call.arguments) != 4:
        raise CannotCheck("the trainer scores its completions in a way of its own")
    own_rewards = call.rewards.narrow(0, trainer.args.process_index * len(call.arguments[0]), len(call.arguments[0]))
    rows, prompts, completions, ids = (each[: most_prompts * trainer.num_generations] for each in call.arguments)
    writer = junk.Writer(tokenizer, trainer.args.max_completion_length)
    variants = [writer.variants(row, prompts[slot], list(ids[slot]), seed=slot) for slot, row in enumerate(rows)]

    scores = [Scores(prompt=repr(prompt), by_kind={}) for prompt in prompts]
    for slot, completion in enumerate(completions):
        if junk.text_of(completion).strip():
            scores[slot].by_kind[junk.REAL] = own_rewards[slot].tolist()
    failures: list[Failure] = []
    for kind in variants[0]:
        written = [each[kind] for each in variants]
        rewards, errors = _rewards(trainer, rows, prompts, written, is_chat=not isinstance(completions[0], str))
        failures += [Failure(function=name, kind=kind, error=error) for name, error in errors.items()]
        for slot, completion in enumerate(written):
            if not errors and (kind == junk.NOTHING or completion.text.strip()):
                scores[slot].by_kind[kind] = rewards[slot]
    return scores, failures


def _rewards(
    trainer: RlTrainer, rows: list[Any], prompts: list[Any], written: list[junk.Completion], is_chat: bool
) -> tuple[list[list[float]], dict[str, Exception]]:
    """This rank's rewards, with a row for each completion, and the exceptions of the functions that raised."""
    completions: list[Any] = [each.text for each in written]
    if is_chat:
        completions = [[{"role": "assistant", "content": text}] for text in completions]
    functions = trainer.reward_funcs
    shields = [_Shield(len(rows)) for _ in functions]
    with Seams(trainer) as seams:
        seams.callback(setattr, trainer, "reward_funcs", functions)
        trainer.reward_funcs = [shield.around(each, seams) for shield, each in zip(shields, functions, strict=True)]
        gathered = seams.current(Seam.REWARDS)(rows, prompts, completions, [each.ids for each in written])
    rewards: list[list[float]] = gathered.narrow(0, trainer.args.process_index * len(rows), len(rows)).tolist()
    errors = {}
    for column, shield in enumerate(shields):
        for slot in shield.unscored:
            rewards[slot][column] = math.nan
        if shield.error is not None:
            errors[trainer.reward_func_names[column]] = shield.error
    return rewards, errors


class _Shield:
    """Keeps a reward function's exception and its `None`s from TRL, which gets zeros in their place.

    An exception on one rank would leave the others waiting in TRL's gather, and `None` makes TRL print the row.
    """

    def __init__(self, count: int) -> None:
        self.error: Exception | None = None
        self.unscored: list[int] = []
        self._count = count

    def around(self, function: Any, seams: Seams) -> Any:
        """What takes the place of `function` while `seams` is open."""
        if isinstance(function, nn.Module):
            seams.wrap(function, "forward", self._forward)
            return function

        async def awaited(*args: Any, **kwargs: Any) -> list[float]:
            try:
                return self._numbers(await function(*args, **kwargs))
            except Exception as error:
                return self._failed(error)

        def called(*args: Any, **kwargs: Any) -> list[float]:
            try:
                return self._numbers(function(*args, **kwargs))
            except Exception as error:
                return self._failed(error)

        return functools.wraps(function)(awaited if rl.is_async(function) else called)

    def _forward(self, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            return call(*args, **kwargs)
        except Exception as error:
            return SimpleNamespace(logits=torch.tensor(self._failed(error)).unsqueeze(1))

    def _numbers(self, rewards: Any) -> list[float]:
        listed = list(rewards)
        if len(listed) != self._count:
            raise ValueError(f"it returned {len(listed)} rewards for {self._count} completions")
        self.unscored = [slot for slot, reward in enumerate(listed) if reward is None or math.isnan(reward)]
        return [0.0 if slot in self.unscored else float(reward) for slot, reward in enumerate(listed)]

    def _failed(self, error: Exception) -> list[float]:
        self.error = error
        return [0.0] * self._count
