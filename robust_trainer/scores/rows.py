"""Picks the rows that are scored: stored ones that can be collated without any code of the user's."""

import random
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch

from ..data.expectations import is_stored
from ..messages.check_skipped import step_aside_on_error
from ..probes.batches import batch_maker
from ..upstream import user_code
from ..upstream.kinds import Trainer
from ..upstream.transformers import collation

MOST_ROWS = 512


class StoredRows(NamedTuple):
    """A dataset, and whether training leaves it out."""

    dataset: Any
    held_out: bool

    def numbers(self) -> list[int]:
        """A sample of its rows in a fixed order, of which any first few stand for the whole."""
        return random.Random(0).sample(range(len(self.dataset)), min(len(self.dataset), MOST_ROWS))

    def batches(self, trainer: Trainer, size: int) -> Iterator[Any]:
        """The sample in batches. A collator that masks at random does so in the same way each time."""
        numbers = self.numbers()
        for start in range(0, len(numbers), size):
            with step_aside_on_error("the collator does not take the rows"), batch_maker(trainer, self.dataset) as make:
                torch.default_generator.manual_seed(start)
                batch = make(numbers[start : start + size])
            yield batch


def stored_rows(trainer: Trainer) -> StoredRows | None:
    """The first evaluation set, or else the training set; `None` if only training can make batches of them."""
    if user_code.is_users(trainer.data_collator) or collation.has_own_loader(trainer):
        return None
    evaluation: Any = trainer.eval_dataset
    if isinstance(evaluation, Mapping):
        evaluation = next(iter(evaluation.values()), None)
    is_same_loader = not user_code.overrides(trainer, "get_eval_dataloader")
    if is_stored(evaluation) and len(evaluation) and is_same_loader:
        return StoredRows(dataset=evaluation, held_out=evaluation is not trainer.train_dataset)
    if is_stored(trainer.train_dataset):
        return StoredRows(dataset=trainer.train_dataset, held_out=False)
    return None


class KeptBatches:
    """Copies on the host of real batches, for where no others can be made.

    Attributes:
        is_full: It has all the rows, or all the memory, that it may take.
    """

    _MOST_BYTES = 1 << 25

    def __init__(self, most_rows: int = MOST_ROWS) -> None:
        self._most_rows = most_rows
        self.batches: list[dict[str, torch.Tensor]] = []
        self.is_full = False
        self._rows = 0
        self._bytes = 0

    def add(self, batch: Any) -> None:
        """Keeps the batch's tensors, unless it is full."""
        if self.is_full or not isinstance(batch, Mapping) or not torch.is_tensor(batch.get("labels")):
            return
        tensors = {name: value for name, value in batch.items() if torch.is_tensor(value)}
        self._rows += len(batch["labels"])
        self._bytes += sum(tensor.nbytes for tensor in tensors.values())
        if self._bytes <= self._MOST_BYTES:
            self.batches.append({name: tensor.detach().to("cpu", copy=True) for name, tensor in tensors.items()})
        self.is_full = self._rows >= self._most_rows or self._bytes >= self._MOST_BYTES
