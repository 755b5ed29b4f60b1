"""What torch's dataloader shows of its failures: the rows that it was fetching, and a worker's death."""

import inspect
from collections.abc import Iterator
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, IterableDataset


def watches_workers(handler: Any) -> bool:
    """Whether this is torch's handler of SIGCHLD, which raises wherever the main thread is when a worker dies."""
    return str(getattr(handler, "__module__", "")).startswith("torch.utils.data.")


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


class _NotingSampler(BatchSampler):
    """Stands for a batch sampler, whose attributes it reads and sets, and tells `LatestRows` of each batch."""

    def __init__(self, wrapped: BatchSampler, latest: LatestRows) -> None:
        vars(self).update(wrapped=wrapped, latest=latest)

    def __iter__(self) -> Iterator[list[int]]:
        for rows in self.wrapped:
            self.latest.rows = rows
            yield rows
            self.latest.rows = None

    def __len__(self) -> int:
        return len(self.wrapped)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("wrapped"), name)  # a copy that is being made has none yet

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.wrapped, name, value)
