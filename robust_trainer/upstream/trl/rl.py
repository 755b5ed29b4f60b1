"""State that TRL's trainers keep between micro-batches, and the rollouts of GRPO and RLOO."""

import functools
import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from ..kinds import RlTrainer, Trainer, is_rl

# Advanced by a trainer's loss, so a replay starts them from where the step found them.
_RUNNING_VALUES = ("_total_train_tokens", "entropy_coef", "_last_world_entropy", "_entropy_window_stats")
# Lists of values, by mode and by key, that wait for the next log.
_METRIC_STORES = ("_metrics", "_stored_metrics")


def running_values(trainer: Trainer) -> dict[str, Any]:
    """The counters that a step advances. TRL rebinds them and never edits them, so references are enough."""
    attributes = vars(trainer)
    return {name: attributes[name] for name in _RUNNING_VALUES if name in attributes}


@contextmanager
def rewound(trainer: Trainer, before: dict[str, Any]) -> Iterator[Callable[[], None]]:
    """Lets a step run again. Its effects are dropped unless the yielded function is called to adopt them."""
    attributes = vars(trainer)
    position, first_attempt = _position(trainer), running_values(trainer)
    stores = [store for name in _METRIC_STORES if isinstance(store := attributes.get(name), dict) and "train" in store]
    pending = [store["train"] for store in stores]

    def adopt() -> None:
        first_attempt.clear()
        for store, lists in zip(stores, pending, strict=True):
            for key, values in store["train"].items():
                if values:  # a rollout's own metrics have other keys, so the tail is this step's first attempt
                    lists[key][-len(values) :] = values

    attributes.update(before)
    for store in stores:
        store["train"] = defaultdict(list)
    try:
        yield adopt
    finally:
        attributes.update(first_attempt | position)
        for store, lists in zip(stores, pending, strict=True):
            store["train"] = lists


class Mark:
    """How far TRL's metrics of one mode had come."""

    __slots__ = ("_lengths", "_lists", "_running", "_trainer")

    def __init__(self, trainer: Trainer, mode: str) -> None:
        store = vars(trainer).get("_metrics")
        self._trainer, self._lists = trainer, store.get(mode, {}) if isinstance(store, dict) else {}
        self._lengths = self._now() if self._lists else {}
        self._running = {} if store is None else running_values(trainer)

    def is_current(self) -> bool:
        return self._now() == self._lengths

    def rewind(self) -> None:
        vars(self._trainer).update(self._running)
        for key in self._now():
            del self._lists[key][self._lengths.get(key, 0) :]
            if not self._lists[key]:
                del self._lists[key]

    def _now(self) -> dict[str, int]:
        lists = self._lists.items() if isinstance(self._lists, dict) else ()
        return {key: len(values) for key, values in lists if isinstance(values, list)}


@contextmanager
def muted(trainer: Trainer, moves_on: bool) -> Iterator[Callable[[], str]]:
    """Drops the metrics of the block, and unless it `moves_on`, its count of micro-batches. Yields the latest key."""
    attributes, scratch = vars(trainer), defaultdict[str, list[float]](list)
    before = running_values(trainer) | ({} if moves_on else _position(trainer))
    if "_metrics" in attributes:
        before["_metrics"], attributes["_metrics"] = attributes["_metrics"], {"train": scratch, "eval": scratch}
    try:
        yield lambda: next(reversed(scratch), "")
    finally:
        attributes.update(before)


def _position(trainer: Trainer) -> dict[str, Any]:
    return {name: vars(trainer)[name] for name in ("_step", "_current_train_step_time") if name in vars(trainer)}


def batches_a_rollout(trainer: RlTrainer) -> int:
    return int((trainer.args.steps_per_generation or 1) * trainer.args.num_iterations)


def is_within_rollout(trainer: RlTrainer) -> bool:
    """Whether the next step would reuse completions that an earlier one generated."""
    return bool(trainer.state.global_step * trainer.args.gradient_accumulation_steps % batches_a_rollout(trainer))


def drop_rollouts(trainer: Trainer) -> None:
    """Makes the next micro-batch generate anew, with the weights as they are now."""
    if is_rl(trainer):
        trainer._buffered_inputs = None
        trainer._last_loaded_step = -1  # vLLM holds a copy of the policy


def group_size(trainer: RlTrainer) -> int:
    """Completions a prompt, in the current mode."""
    size = trainer.num_generations
    return int(size if trainer.model.training else getattr(trainer, "num_generations_eval", size))


def truncated_share(trainer: RlTrainer) -> float | None:
    """The share of the latest training rollout, over all ranks, that hit the length limit."""
    shares = trainer._metrics["train"].get("completions/clipped_ratio")
    return float(shares[-1]) if shares else None


def weightless_functions(trainer: RlTrainer) -> list[str]:
    """The reward functions that are only logged."""
    weights = trainer.reward_weights.tolist()
    return [name for name, weight in zip(trainer.reward_func_names, weights, strict=False) if not weight]


def is_async(function: Any) -> bool:
    """Whether TRL awaits this reward function."""
    while isinstance(function, functools.partial):
        function = function.func
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)
