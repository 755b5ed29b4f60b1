"""Makes batches outside training, as upstream's loader would. Nothing else calls a user's collator an extra time."""

import copy
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain, islice
from typing import Any

from datasets import Dataset

from ..data.expectations import expectations, is_stored, is_stream
from ..messages.check_skipped import step_aside_on_error
from ..upstream.kinds import Trainer
from ..upstream.transformers.collation import has_own_loader
from .no_trace import no_trace


@contextmanager
def batch_maker(trainer: Trainer, rows: list[Any] | None = None) -> Iterator[Callable[[list[int]], Any]]:
    """Gives a function from row numbers to a batch, which leaves no trace once the block has ended.

    The numbers are those of the training set, or of `rows` if a probe brings its own.
    """
    dataset = trainer.train_dataset if rows is None else rows
    collator = _shallow_copy(trainer.data_collator)
    columns = expectations(trainer).kept
    if isinstance(dataset, Dataset):
        row_source = dataset.format["format_kwargs"].get("transform")
        if columns is not None:  # upstream removes the others before a transform sees them, and none after it
            dataset = dataset.remove_columns([name for name in dataset.column_names if name not in columns])
            columns = None
    else:
        row_source = dataset
        if not is_stored(dataset):
            dataset = _shallow_copy(dataset)

    def make_batch(numbers: list[int]) -> Any:
        return collator([_copy_of_row(dataset[number], columns) for number in numbers])

    with no_trace(trainer.args.device, generators_of=[trainer.data_collator, row_source]):
        yield make_batch


def preview_batches(trainer: Trainer, count: int, at_most: int = 0) -> Iterator[Any]:
    """Yields stand-ins for a run's first batches: `count` that are spread over the training set, then up to `at_most`.

    There are none where only training can make them.
    """
    dataset = trainer.train_dataset
    if dataset is None or is_stream(dataset) or has_own_loader(trainer):
        return
    size = trainer.args.train_batch_size
    stride = max(len(dataset) // (count * size), 1)
    order = chain.from_iterable(range(start, len(dataset), stride) for start in range(stride))
    for _ in range(max(count, at_most)):
        numbers = list(islice(order, size))
        if not numbers:
            return
        with step_aside_on_error("no batch could be made outside training"), batch_maker(trainer) as make_batch:
            batch = make_batch(numbers)
        yield batch


def _shallow_copy(owner: Any) -> Any:
    """A copy of a collator or dataset, on which counters and lazily made generators come and go."""
    if inspect.isroutine(owner):
        return owner
    return copy.copy(owner)


def _copy_of_row(row: Any, columns: frozenset[str] | None) -> Any:
    """A copy of `row`, which a collator may edit in place, with the columns that the trainer would pass."""
    if not isinstance(row, dict):
        return copy.deepcopy(row)
    return copy.deepcopy({name: cell for name, cell in row.items() if columns is None or name in columns})
