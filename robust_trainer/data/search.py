"""Finds the rows of the training set that a faulty batch was made from. A healthy run never comes here.

A row is found by making a batch of it alone and comparing the two, so it is never named by a guess.

The dataset and the collator are called as shallow copies, and their generators are restored. Any other side effect of
theirs does happen. Random masking or augmentation gives no match, and the index is then said to be unknown.
"""

import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from statistics import median_high
from typing import Any, NamedTuple

import numpy as np
import torch

from ..incidents import TRAINING_SET
from ..probes.batches import batch_maker
from ..upstream.kinds import Trainer, is_rl, tokenizer_of
from ..upstream.transformers import language_model
from ..upstream.trl import batch_formats, chat, preferences
from ..upstream.trl.preparing import Preparation
from . import origins
from .expectations import is_stored, is_stream
from .sample import spread, text_of, without_spaces
from .table import Array, Block, Table, span_sums

_SECONDS = 60  # for all the searches of a run
_RARE_TOKENS = 16  # of a passage, by which the candidate rows are picked
_LAST_LETTERS = 64  # of a prompt, likewise
_COMPARED_ROWS = 5
_ROWS_AT_ONCE = 1024
_NOT_FOUND = "no row gives this batch again, as when rows are altered at random"


class Unknown(Exception):
    """Raised where the index of a row cannot be known. The message completes "because ..."."""


class Passage(NamedTuple):
    """One document of a batch without its padding, and the places in it of the tokens that were asked for."""

    row: int
    tokens: list[int]
    places: list[int]


def passages(batch: Any, row: int, positions: Sequence[int] | None = None) -> Iterator[Passage]:
    """The documents of a row that hold one of these positions. Without any, all of them."""
    if (found := batch_formats.token_rows(batch)) is None:
        return
    all_ids, attended = found
    ids = all_ids[row].cpu().numpy()
    kept = attended[row].cpu().numpy()
    numbers = batch.get("position_ids")
    is_numbered = isinstance(numbers, torch.Tensor) and numbers.shape == all_ids.shape
    starts = []
    if is_numbered:
        starts = np.flatnonzero(numbers[row].cpu().numpy() == 0).tolist()
    for start, end in pairwise(sorted({0, *starts, len(ids)})):
        keep = kept[start:end]
        asked = [position - start for position in positions or () if start <= position < end]
        if keep.any() and (asked or positions is None):
            places = np.minimum((np.cumsum(keep) - keep)[asked], keep.sum() - 1)
            yield Passage(row=row, tokens=ids[start:end][keep].tolist(), places=places.tolist())


class RowSearch:
    """The searches of one run. Each raises `Unknown`, or returns indices in the dataset that the user passed."""

    def __init__(self, trainer: Trainer, records: Sequence[Preparation]) -> None:
        self._trainer = trainer
        self._records = records
        self._seconds_left = float(_SECONDS)

    def in_batch(self, batch: Any, places: Mapping[int, list[int]]) -> list[int]:
        """Finds the rows that these token positions came from. `places` has them by row of the batch."""
        size, _ = batch_formats.shape(batch)
        if any(_is_feature(tensor) and len(tensor) != size for tensor in _tensors(batch).values()):
            raise Unknown("its images or sounds cannot be told apart by row")
        if is_rl(self._trainer):
            found = [passage for row in places for passage in passages(batch_formats.prompt_part(batch), row)]
            prompts = {tuple(self._without_special(passage.tokens)) for passage in found}
            return [row for prompt in prompts for row in self._rows_with_prompt(list(prompt))]
        sought = [passage for row, positions in places.items() for passage in passages(batch, row, positions)]
        if not sought:  # the batch has no tokens, so its other cells must tell
            sought = [Passage(row=row, tokens=[], places=[]) for row in places]
        return self._rows_that_collate_to(batch, sought)

    def of_whole(self, batch: Any, rows: Iterable[int] | None = None) -> list[int]:
        """Finds the rows of a batch as the loader made it, or those behind these `rows` of it."""
        if batch_formats.prompts(batch):
            return self.of_prompts(batch)
        size, width = batch_formats.shape(batch)
        if not size:
            raise Unknown(_NOT_FOUND)
        return self.in_batch(batch, {row: list(range(width)) for row in rows or range(size)})

    def of_longest(self, batch: Any) -> list[int]:
        """Finds the rows that decide how much memory a batch takes."""
        found = batch_formats.token_rows(batch)
        if found is None:
            return self.of_whole(batch)
        _, attended = found
        lengths = attended.sum(1).tolist()
        return self.of_whole(batch, [row for row, length in enumerate(lengths) if length == max(lengths)])

    def of_prompts(self, rows: list[Any]) -> list[int]:
        """Finds rows as GRPO and RLOO hand them to the reward functions."""
        plain = [name for name, cell in rows[0].items() if name != "prompt" and isinstance(cell, str | int)]
        sought = {(_prompt_text(row), *(row[name] for name in plain)): row["prompt"] for row in rows}
        found = []
        for number, row in self._stored_rows(["prompt", *plain]):
            prompt = sought.get((_prompt_text(row), *map(row.get, plain)))
            if _normalised(prompt) == _normalised(row["prompt"]):
                found.append(number)
        if not found:
            raise Unknown(_NOT_FOUND)
        return found

    def shared_opening(self, tokens: list[int], neighbours: list[Any]) -> int:
        """How many of these tokens other rows begin with too, as with a system prompt."""
        try:
            others = self._sampled_tokens()
        except Exception:  # then the other rows of the step have to do
            others = [passage.tokens for batch in neighbours for passage in _all_passages(batch)]
        lengths = [_shared_length(tokens, other) for other in others if other != tokens]
        if not lengths:
            return 0
        return median_high(lengths)

    def _sampled_tokens(self) -> list[list[int]]:
        dataset = self._dataset()
        numbers = spread(len(dataset), _COMPARED_ROWS)
        if is_rl(self._trainer):
            return [self._encoded_prompt(row) for row in chat.read(dataset, numbers, chat.CHAT_COLUMNS)]
        with batch_maker(self._trainer) as make_batch:
            return [passage.tokens for number in numbers for passage in passages(make_batch([number]), 0)]

    def _dataset(self) -> Any:
        dataset = self._trainer.train_dataset
        if dataset is None or is_stream(dataset):
            raise Unknown("a stream has none")
        return dataset

    def _timed(self, items: Any) -> Iterator[Any]:
        """Yields `items`, and charges the time that is spent on them to the run's allowance."""
        since = time.monotonic()
        for item in items:
            now = time.monotonic()
            self._seconds_left -= now - since
            if self._seconds_left < 0:
                raise Unknown(f"the search for rows has used up its {_SECONDS} seconds")
            since = now
            yield item

    def _rows_that_collate_to(self, batch: Any, sought: list[Passage]) -> list[int]:
        """Tries every candidate, since rows may be copies. Without candidates, it stops once all are found."""
        dataset = self._dataset()
        record = origins.record_of(self._trainer, self._records, TRAINING_SET)
        candidates = self._candidates(sought)
        found: list[int] = []
        missing = set(range(len(sought)))
        with batch_maker(self._trainer) as make_batch:
            for number in self._timed(range(len(dataset)) if candidates is None else candidates):
                alone = make_batch([number])
                for index, passage in enumerate(sought):
                    if not self._same_cells(alone, batch, passage.row):
                        continue
                    for start in _starts(alone, passage):
                        missing.discard(index)
                        rows = origins.of_tokens(record, number, np.add(start, passage.places))
                        if rows is None:
                            raise Unknown(origins.LOST)
                        found += rows.tolist()
                if candidates is None and not missing:
                    break
        if missing:
            raise Unknown(_NOT_FOUND)
        return found

    def _candidates(self, sought: list[Passage]) -> list[int] | None:
        """The rows that hold a passage's rarest tokens, which have the highest ids; `None` if none are stored."""
        dataset = self._dataset()
        rarest = [sorted(set(self._without_special(passage.tokens)))[-_RARE_TOKENS:] for passage in sought]
        if not all(rarest) or not is_stored(dataset):
            return None
        table = Table(dataset)
        names = ("input_ids", *preferences.COLUMNS)
        if table.types.keys().isdisjoint(names):
            return None
        found: set[int] = set()
        for block in self._timed(table.blocks(names)):
            for tokens in rarest:
                found.update((block.first + _rows_with_all(block, tokens)).tolist())
        return sorted(found)

    def _same_cells(self, alone: Any, batch: Any, row: int) -> bool:
        """Whether what is not a token agrees: features, and the targets of a model that is not causal."""
        in_batch = _tensors(batch)
        compares_labels = not language_model.is_causal(self._trainer.model)
        has_tokens = batch_formats.token_rows(batch) is not None
        compared = False
        for name, cell in _tensors(alone).items():
            identifies_row = not has_tokens or _is_feature(cell) or (name == "labels" and compares_labels)
            if not identifies_row or name not in in_batch or len(cell) != 1 or cell.ndim != in_batch[name].ndim:
                continue
            unpadded = in_batch[name][row][tuple(map(slice, cell.shape[1:]))].cpu()
            if unpadded.shape != cell.shape[1:]:
                return False
            if not unpadded.isclose(cell[0].to(unpadded), rtol=0, atol=0, equal_nan=True).all():
                return False
            compared = True
        return has_tokens or compared

    def _rows_with_prompt(self, tokens: list[int]) -> list[int]:
        text = without_spaces(self._trainer.processing_class.decode(tokens))
        found = []
        for number, row in self._stored_rows(chat.CHAT_COLUMNS):
            may_match = _prompt_text(row)[-_LAST_LETTERS:] in text  # much quicker than encoding it
            if may_match and self._without_special(self._encoded_prompt(row)) == tokens:
                found.append(number)
        if not found:
            raise Unknown(_NOT_FOUND)
        return found

    def _stored_rows(self, columns: Sequence[str]) -> Iterator[tuple[int, chat.Row]]:
        dataset = self._dataset()
        if not is_stored(dataset):
            raise Unknown("its prompts are only made as it is read")
        for start in self._timed(range(0, len(dataset), _ROWS_AT_ONCE)):
            numbers = list(range(start, min(start + _ROWS_AT_ONCE, len(dataset))))
            yield from zip(numbers, chat.read(dataset, numbers, columns), strict=True)

    def _encoded_prompt(self, row: chat.Row) -> list[int]:
        prompt = row["prompt"]
        if isinstance(prompt, str):
            return list(self._trainer.processing_class.encode(prompt, add_special_tokens=True))
        text = chat.render(self._trainer, chat.conversation({"prompt": prompt}), row, as_prompt=True)
        return list(self._trainer.processing_class.encode(text, add_special_tokens=False))

    def _without_special(self, tokens: list[int]) -> list[int]:
        """Leaves out the special tokens, which a collator may add."""
        special = set(getattr(tokenizer_of(self._trainer), "all_special_ids", ()))
        return [token for token in tokens if token not in special]


def _tensors(batch: Any) -> dict[str, torch.Tensor]:
    if not isinstance(batch, Mapping):
        return {}
    return {name: value for name, value in batch.items() if isinstance(value, torch.Tensor) and value.ndim}


def _is_feature(tensor: torch.Tensor) -> bool:
    """Whether it holds an image, a sound or the like."""
    return tensor.is_floating_point() and tensor.ndim > 1


def _all_passages(batch: Any) -> Iterator[Passage]:
    size, _ = batch_formats.shape(batch)
    for row in range(size):
        yield from passages(batch, row)


def _shared_length(left: list[int], right: list[int]) -> int:
    """The length of the beginning that the two have in common."""
    for place, (ours, theirs) in enumerate(zip(left, right, strict=False)):
        if ours != theirs:
            return place
    return min(len(left), len(right))


def _rows_with_all(block: Block, tokens: list[int]) -> Array:
    """The rows of `block` that hold each of these tokens, in any column."""
    holds_all = np.ones(block.size, bool)
    for token in reversed(tokens):
        if not holds_all.any():
            break
        by_column = [span_sums(column.values == token, column.offsets) for column in block.columns.values()]
        holds_all &= np.any(by_column, axis=0)
    return np.flatnonzero(holds_all)


def _starts(alone: Any, sought: Passage) -> Iterator[int]:
    """Where the passage begins in the batch of a single row, not counting padding."""
    if not sought.tokens:
        yield 0
        return
    size, _ = batch_formats.shape(alone)
    for row in range(size):
        start = 0
        for passage in passages(alone, row):
            if passage.tokens == sought.tokens:
                yield start
            start += len(passage.tokens)


def _prompt_text(row: chat.Row) -> str:
    """The text of a prompt, or of its last turn, without spaces."""
    prompt = row["prompt"]
    if not isinstance(prompt, str):
        prompt = text_of(chat.conversation({"prompt": prompt})[-1])
    return without_spaces(prompt)


def _normalised(prompt: Any) -> Any:
    """A prompt in a form in which equal ones compare equal."""
    if isinstance(prompt, list):
        return chat.conversation({"prompt": prompt})
    return prompt
