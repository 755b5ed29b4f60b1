"""Torch's dataloader: the rows that it was fetching, its workers, and how it is moved to a place in its data."""

import inspect
import random
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np
import torch
from accelerate.data_loader import DataLoaderShard
from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from ...runtime.randomness import RandomState

_GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)


def watches_workers(handler: Any) -> bool:
    """Whether this is torch's handler of SIGCHLD, which raises wherever the main thread is when a worker dies."""
    return str(getattr(handler, "__module__", "")).startswith("torch.utils.data.")


def is_worker() -> bool:
    """Whether this process is a worker of a dataloader."""
    return torch.utils.data.get_worker_info() is not None


def is_prepared(loader: Any) -> bool:
    """Whether it is one of accelerate's, which do nothing until their first batch is asked for."""
    return type(getattr(loader, "base_dataloader", None)) is DataLoader


def has_own_generator(sampler: Any) -> bool:
    """Whether the sampler's order depends on how often it has been read, and not on the number of the epoch."""
    holds_one = any(isinstance(value, _GENERATORS) for value in getattr(sampler, "__dict__", {}).values())
    return holds_one and not hasattr(sampler, "set_epoch")


def after_drawing_seed(state: RandomState) -> RandomState:
    """The generators once a loader has begun a pass, for which it draws one seed, with workers or without."""
    generator = torch.Generator()
    generator.set_state(state.cpu)
    torch.empty((), dtype=torch.int64).random_(generator=generator)
    return state._replace(cpu=generator.get_state())


def start_persistent_workers(loader: Any) -> None:
    """Starts them without a batch. Only their first pass draws a seed."""
    if not is_prepared(loader) or not loader.persistent_workers:
        return
    sampler = _skipping_sampler(loader)
    if sampler is not None:
        vars(sampler)["is_idle"] = True
    iter(loader.base_dataloader)
    if sampler is not None:
        vars(sampler)["is_idle"] = False


def skip_in_next_pass(loader: Any, batches: int) -> int:
    """Has the loader pass over its first batches without making them. Returns how many: none where it cannot."""
    sampler = _skipping_sampler(loader)
    if sampler is None:
        return 0
    vars(sampler)["to_skip"] = batches
    return batches


def _skipping_sampler(loader: Any) -> "_SkippingSampler | None":
    base = loader.base_dataloader
    if type(loader) is not DataLoaderShard or isinstance(base.dataset, IterableDataset) or base.batch_sampler is None:
        return None
    if not isinstance(base.batch_sampler, _SkippingSampler):
        vars(base)["batch_sampler"] = _SkippingSampler(base.batch_sampler)
    sampler: _SkippingSampler = base.batch_sampler
    return sampler


class LatestRows:
    """Notes the rows that a loader of accelerate's has last asked its sampler for.

    A loader without workers asks just before it reads and collates them, so these are the rows of a fetch that fails.
    """

    def __init__(self) -> None:
        self.rows: list[int] | None = None

    def follow(self, loader: Any) -> None:
        """Wraps the loader's batch sampler. A stream has no indices and workers fetch ahead, so those get none."""
        base = getattr(loader, "base_dataloader", None)
        if type(base) is not DataLoader or base.num_workers or isinstance(base.dataset, IterableDataset):
            return
        if isinstance(base.batch_sampler, BatchSampler):
            vars(base)["batch_sampler"] = _NotingSampler(base.batch_sampler, self)  # a loader refuses `setattr` here

    def of_failure(self, iterator: Any) -> list[int] | None:
        """The rows, if the exception that is being handled came out of the loader's `iterator`, which it then ended."""
        has_ended = inspect.isgenerator(iterator) and inspect.getgeneratorstate(iterator) == inspect.GEN_CLOSED
        are_indices = isinstance(self.rows, list) and {type(row) for row in self.rows} == {int}  # not any other keys
        if has_ended and are_indices:
            return self.rows
        return None


class _StandInSampler(BatchSampler):
    """Stands for a batch sampler, whose attributes it reads and sets."""

    def __len__(self) -> int:
        return len(self.wrapped)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("wrapped"), name)  # a copy that is being made has none yet

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.wrapped, name, value)


class _NotingSampler(_StandInSampler):
    """Tells `LatestRows` of each batch."""

    def __init__(self, wrapped: BatchSampler, latest: LatestRows) -> None:
        vars(self).update(wrapped=wrapped, latest=latest)

    def __iter__(self) -> Iterator[list[int]]:
        for rows in self.wrapped:
            self.latest.rows = rows
            yield rows
            self.latest.rows = None


class _SkippingSampler(_StandInSampler):
    """Leaves out the first batches of one pass, or while it `is_idle`, gives none and reads none."""

    def __init__(self, wrapped: BatchSampler) -> None:
        vars(self).update(wrapped=wrapped, to_skip=0, is_idle=False)

    def __iter__(self) -> Iterator[list[int]]:
        if not self.is_idle:
            skipped = self.to_skip
            vars(self)["to_skip"] = 0
            yield from islice(self.wrapped, skipped, None)
