"""State that TRL's trainers keep between micro-batches, and the rollouts of GRPO and RLOO."""

import functools
import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from itertools import compress
from typing import Any, NamedTuple

from ..kinds import RlTrainer, Trainer, is_rl

# Advanced by a trainer's loss, so a replay starts them from where the step found them.
_RUNNING_VALUES = ("_total_train_tokens", "entropy_coef", "_last_world_entropy", "_entropy_window_stats")
# How far the trainer has come among the micro-batches of its rollout.
_POSITION = ("_step",)
# Lists of values, by mode and by key, that wait for the next log.
_METRIC_STORES = ("_metrics", "_stored_metrics")


def running_values(trainer: Trainer) -> dict[str, Any]:
    """The counters that a step advances. TRL rebinds them and never edits them, so references are enough."""
    return _attributes(trainer, _RUNNING_VALUES)


@contextmanager
def rewound(trainer: Trainer, before: dict[str, Any]) -> Iterator[Callable[[], None]]:
    """Lets a step run again, from the `running_values` that it had `before`.

    Its effects are dropped, unless the yielded function is called to adopt them.
    """
    attributes = vars(trainer)
    position = _attributes(trainer, _POSITION)
    first_values = running_values(trainer)
    stores = _attributes(trainer, _METRIC_STORES).values()
    first_metrics = [(store, store["train"]) for store in stores if isinstance(store, dict) and "train" in store]

    def adopt() -> None:
        first_values.clear()
        for store, lists in first_metrics:
            for key, values in store["train"].items():
                if values:  # a rollout's own metrics have other keys, so the tail is this step's first attempt
                    lists[key][-len(values) :] = values

    attributes.update(before)
    for store, _ in first_metrics:
        store["train"] = defaultdict(list)
    try:
        yield adopt
    finally:
        attributes.update(first_values | position)
        for store, lists in first_metrics:
            store["train"] = lists


class MetricsMark:
    """A point in TRL's metrics of one mode, to which they can be set back."""

    def __init__(self, trainer: Trainer, mode: str) -> None:
        store = vars(trainer).get("_metrics")
        self._trainer = trainer
        self._lists = store.get(mode, {}) if isinstance(store, dict) else {}
        self._lengths = self._present_lengths()
        self._running_values = {} if store is None else running_values(trainer)

    def is_current(self) -> bool:
        """Whether no metric has been added since."""
        return self._present_lengths() == self._lengths

    def rewind(self) -> None:
        """Drops what has been added since, and sets the counters back."""
        vars(self._trainer).update(self._running_values)
        for key in self._present_lengths():
            del self._lists[key][self._lengths.get(key, 0) :]
            if not self._lists[key]:
                del self._lists[key]

    def _present_lengths(self) -> dict[str, int]:
        if not isinstance(self._lists, dict):  # a subclass may keep something else under that name
            return {}
        return {key: len(values) for key, values in self._lists.items() if isinstance(values, list)}


@contextmanager
def muted(trainer: Trainer, moves_on: bool) -> Iterator[Mapping[str, list[float]]]:
    """Drops the metrics of the block, which it yields, and unless it `moves_on`, its count of micro-batches."""
    attributes = vars(trainer)
    dropped: dict[str, list[float]] = defaultdict(list)
    before = running_values(trainer)
    if not moves_on:
        before |= _attributes(trainer, _POSITION)
    if "_metrics" in attributes:
        before["_metrics"] = attributes["_metrics"]
        attributes["_metrics"] = {"train": dropped, "eval": dropped}
    try:
        yield dropped
    finally:
        attributes.update(before)


def _attributes(trainer: Trainer, names: tuple[str, ...]) -> dict[str, Any]:
    """Those of these attributes that this kind and release of trainer has."""
    return {name: vars(trainer)[name] for name in names if name in vars(trainer)}


def batches_a_rollout(trainer: RlTrainer) -> int:
    """How many micro-batches are taken from one rollout."""
    return int((trainer.args.steps_per_generation or 1) * trainer.args.num_iterations)


def is_within_rollout(trainer: RlTrainer, steps_ahead: int = 0) -> bool:
    """Whether the next step, or one that many later, would reuse completions that an earlier one generated."""
    steps = trainer.state.global_step + steps_ahead
    return bool(steps * trainer.args.gradient_accumulation_steps % batches_a_rollout(trainer))


def drop_rollouts(trainer: Trainer) -> None:
    """Makes the next micro-batch generate anew, with the weights as they are now."""
    if is_rl(trainer):
        trainer._buffered_inputs = None
        trainer._last_loaded_step = -1  # vLLM holds a copy of the policy


def group_size(trainer: RlTrainer) -> int:
    """The number of completions for each prompt, in the current mode."""
    if trainer.model.training:
        return int(trainer.num_generations)
    return int(getattr(trainer, "num_generations_eval", trainer.num_generations))


def truncated_share(trainer: RlTrainer) -> float | None:
    """The share of the latest training rollout, over all ranks, that hit the length limit."""
    shares = trainer._metrics["train"].get("completions/clipped_ratio")
    return float(shares[-1]) if shares else None


def first_kl(trainer: Trainer) -> float | None:
    """The mean KL divergence from the reference in the micro-batches that have not been logged yet."""
    values = vars(trainer).get("_metrics", {}).get("train", {}).get("kl")
    return sum(values) / len(values) if values else None


class Group(NamedTuple):
    """A prompt and this rank's completions of it, as tokens."""

    prompt: tuple[int, ...]
    completions: list[tuple[int, ...]]


def latest_groups(trainer: RlTrainer) -> list[Group]:
    """The groups of the latest rollout, less the completions that are masked. Reading them costs a host sync."""
    by_prompt = defaultdict(list)
    for batch in trainer._buffered_inputs or ():
        for prompt, completion in zip(_unpadded(batch, "prompt"), _unpadded(batch, "completion"), strict=True):
            if prompt and completion:
                by_prompt[prompt].append(completion)
    return [Group(prompt=prompt, completions=completions) for prompt, completions in by_prompt.items()]


def _unpadded(batch: Mapping[str, Any], part: str) -> list[tuple[int, ...]]:
    ids, mask = batch.get(f"{part}_ids"), batch.get(f"{part}_mask")
    if ids is None or mask is None:  # a subclass may keep its rollouts in a form of its own
        return []
    return [tuple(compress(row, kept)) for row, kept in zip(ids.tolist(), mask.tolist(), strict=True)]


def sampling_settings(trainer: RlTrainer) -> dict[str, Any]:
    """The settings that decide how completions are drawn. `generation_kwargs` overrides the other arguments."""
    arguments = {name: getattr(trainer.args, name, None) for name in ("temperature", "top_k", "top_p", "min_p")}
    return arguments | (vars(trainer.args).get("generation_kwargs") or {})


def weightless_functions(trainer: RlTrainer) -> list[str]:
    """The reward functions that are only logged."""
    weights = trainer.reward_weights.tolist()
    return [name for name, weight in zip(trainer.reward_func_names, weights, strict=False) if not weight]


def is_async(function: Any) -> bool:
    """Whether TRL awaits this reward function."""
    while isinstance(function, functools.partial):
        function = function.func
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)
