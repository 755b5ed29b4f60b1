"""Runs a user's collator or dataset for a check, and leaves no trace that training could notice."""

import copy
import inspect
import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from datasets import Dataset

from ..incidents import step_aside_on_error
from ..randomness import undisturbed
from ..upstream.collation import has_own_loader
from ..upstream.kinds import Trainer
from .expectations import expectations, is_stored, is_stream


def detached(owner: Any) -> Any:
    """A shallow copy of a collator or dataset, on which counters and lazily made generators come and go."""
    return owner if inspect.isroutine(owner) else copy.copy(owner)


def _held_by(owner: Any) -> list[Any]:
    if isinstance(owner, partial):
        return [owner.func, *owner.args, *owner.keywords.values()]
    if inspect.ismethod(owner):
        return [owner.__self__, owner.__func__]
    if inspect.isfunction(owner):
        used = inspect.getclosurevars(owner)
        return [*used.nonlocals.values(), *used.globals.values(), *(owner.__defaults__ or ())]
    if inspect.ismodule(owner) or inspect.isclass(owner):
        return []
    methods = (getattr(type(owner), name, None) for name in ("__call__", "__getitem__"))
    return [*getattr(owner, "__dict__", {}).values(), *filter(inspect.isfunction, methods)]


@contextmanager
def generators_kept(device: torch.device, *owners: Any) -> Iterator[None]:
    """Restores the global random generators, and those that `owners` hold or name, up to three steps away."""
    reachable = {id(each): each for each in owners}
    for _ in range(3):
        reachable |= {id(each): each for owner in list(reachable.values()) for each in _held_by(owner)}
    with ExitStack() as undo:
        undo.enter_context(undisturbed(device))
        for each in reachable.values():
            if isinstance(each, random.Random) and not isinstance(each, random.SystemRandom):
                undo.callback(each.setstate, each.getstate())
            elif isinstance(each, np.random.Generator):
                undo.callback(setattr, each.bit_generator, "state", each.bit_generator.state)
            elif isinstance(each, np.random.RandomState | torch.Generator):
                generator: Any = each
                undo.callback(generator.set_state, generator.get_state())
        yield


@contextmanager
def collating(trainer: Trainer) -> Iterator[Callable[[list[int]], Any]]:
    """A function from row numbers of the training set to a batch, as upstream's loader would make it."""
    dataset, collator, kept = trainer.train_dataset, detached(trainer.data_collator), expectations(trainer).kept
    transform = dataset.format["format_kwargs"].get("transform") if isinstance(dataset, Dataset) else dataset
    if not isinstance(dataset, Dataset):
        dataset = dataset if is_stored(dataset) else detached(dataset)
    elif kept is not None:
        dataset, kept = dataset.remove_columns([name for name in dataset.column_names if name not in kept]), None
    with generators_kept(trainer.args.device, trainer.data_collator, transform):
        yield lambda numbers: collator([_only(dataset[number], kept) for number in numbers])


def _only(row: Any, kept: frozenset[str] | None) -> Any:
    """A copy of `row`, which a collator may edit in place, with the columns that the trainer would pass."""
    if not isinstance(row, dict):
        return copy.deepcopy(row)
    return copy.deepcopy({name: cell for name, cell in row.items() if kept is None or name in kept})


def preview_batches(trainer: Trainer, spread_over: int, most: int = 0) -> Iterator[Any]:
    """Batches of which the first few cover the training set. There are none where only training can make them."""
    dataset, size = trainer.train_dataset, trainer.args.train_batch_size
    if dataset is None or is_stream(dataset) or has_own_loader(trainer):
        return
    stride = max(len(dataset) // (spread_over * size), 1)
    order = chain.from_iterable(range(start, len(dataset), stride) for start in range(stride))
    for _ in range(max(spread_over, most)):
        if numbers := list(islice(order, size)):
            with step_aside_on_error("no batch could be made outside training"), collating(trainer) as collate:
                batch = collate(numbers)
            yield batch
