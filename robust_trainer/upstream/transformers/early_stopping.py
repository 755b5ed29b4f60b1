"""The patience of `EarlyStoppingCallback`. Each checkpoint holds it, but by default no resume reads it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from transformers import EarlyStoppingCallback

from ..kinds import Trainer


def callbacks(trainer: Trainer) -> list[EarlyStoppingCallback]:
    return [each for each in trainer.callback_handler.callbacks if isinstance(each, EarlyStoppingCallback)]


def has_stopped(trainer: Trainer) -> bool:
    """Whether the patience of one of them has run out."""
    return any(each.early_stopping_patience_counter >= each.early_stopping_patience for each in callbacks(trainer))


def has_forgotten(trainer: Trainer) -> bool:
    """Whether a callback's count of bad evaluations is not the one in the state that was loaded."""
    return any(callback.early_stopping_patience_counter != count for callback, count in _saved_counts(trainer))


def restore(trainer: Trainer) -> None:
    """Gives each callback its saved count. Its settings stay those of the script."""
    for callback, count in _saved_counts(trainer):
        callback.early_stopping_patience_counter = count


@contextmanager
def unaffected(trainer: Trainer, is_wanted: bool) -> Iterator[None]:
    """Keeps an evaluation in the block from using up any patience."""
    counts = [(each, each.early_stopping_patience_counter) for each in callbacks(trainer) if is_wanted]
    was_stopping = trainer.control.should_training_stop
    yield
    if counts and has_stopped(trainer):
        trainer.control.should_training_stop = was_stopping
    for callback, count in counts:
        callback.early_stopping_patience_counter = count


def _saved_counts(trainer: Trainer) -> Iterator[tuple[EarlyStoppingCallback, int]]:
    stored: dict[str, Any] = dict(trainer.state.stateful_callbacks or {})  # type: ignore[arg-type]
    for cls in {type(each) for each in callbacks(trainer)}:
        alike = [each for each in callbacks(trainer) if type(each) is cls]
        states = stored.get(cls.__name__, [])
        if not isinstance(states, list):
            states = [states]
        for callback, state in zip(alike, states[-len(alike) :], strict=False):  # each save appends to a list
            count = state.get("attributes", {}).get("early_stopping_patience_counter")
            if count is not None:
                yield callback, count
