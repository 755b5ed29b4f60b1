"""Finds the rows of the training set that a faulty batch was made from. A healthy run never comes here.

A row is found by making a batch of it alone and comparing the two, so it is never named by a guess.
"""

import re
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise, takewhile
from operator import eq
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
from .sample import spread, text_of
from .table import Table, sums

_SECONDS = 60  # for all the searches of a run
_TELLING_TOKENS, _TELLING_LETTERS, _COMPARED_ROWS, _ROWS_AT_ONCE = 16, 64, 5, 1024


class Unknown(Exception):
    """The index cannot be known. The message completes "because ..."."""


class Passage(NamedTuple):
    """One document of a batch without its padding, and the places in it of the tokens that were asked for."""

    row: int
    tokens: list[int]
    places: list[int]


def passages(batch: Any, row: int, positions: Sequence[int] | None = None) -> Iterator[Passage]:
    """The documents of a row that hold one of these positions. Without any, all of them."""
    if (found := batch_formats.token_rows(batch)) is None:
        return
    ids, kept = found[0][row].cpu().numpy(), found[1][row].cpu().numpy()
    numbers = batch.get("position_ids")
    is_numbered = isinstance(numbers, torch.Tensor) and numbers.shape == found[0].shape
    starts = np.flatnonzero(numbers[row].cpu().numpy() == 0).tolist() if is_numbered else []
    for start, end in pairwise(sorted({0, *starts, len(ids)})):
        keep = kept[start:end]
        asked = [each - start for each in positions or () if start <= each < end]
        if keep.any() and (asked or positions is None):
            places = np.minimum((np.cumsum(keep) - keep)[asked], keep.sum() - 1)
            yield Passage(row, ids[start:end][keep].tolist(), places.tolist())


class RowSearch:
    """The searches of one run. Each raises `Unknown`, or returns indices in the dataset that the user passed."""

    def __init__(self, trainer: Trainer, records: Sequence[Preparation]) -> None:
        self._trainer, self._records, self._seconds_left = trainer, records, float(_SECONDS)

    def in_batch(self, batch: Any, places: Mapping[int, list[int]]) -> list[int]:
        """Of these token positions, by row of the batch."""
        rows = batch_formats.shape(batch)[0]
        if any(each.is_floating_point() and each.ndim > 1 and len(each) != rows for each in _tensors(batch).values()):
            raise Unknown("its images or sounds cannot be told apart by row")
        if is_rl(self._trainer):
            prompts = {
                tuple(self._plain(each.tokens))
                for row in places
                for each in passages(batch_formats.prompt_part(batch), row)
            }
            return [row for each in prompts for row in self._prompted(list(each))]
        sought = [each for row, positions in places.items() for each in passages(batch, row, positions)]
        return self._collated(batch, sought or [Passage(row, [], []) for row in places])

    def of_whole(self, batch: Any, rows: Iterable[int] | None = None) -> list[int]:
        """Of a batch as the loader made it, or of these rows of it."""
        if batch_formats.prompts(batch):
            return self.of_prompts(batch)
        count, width = batch_formats.shape(batch)
        return self.in_batch(batch, {row: list(range(width)) for row in rows or range(count)}) if count else _missing()

    def of_longest(self, batch: Any) -> list[int]:
        """Of the rows that decide how much memory a batch takes."""
        found = batch_formats.token_rows(batch)
        lengths = [] if found is None else found[1].sum(1).tolist()
        return self.of_whole(batch, [row for row, length in enumerate(lengths) if length == max(lengths)])

    def of_prompts(self, rows: list[Any]) -> list[int]:
        """Of rows as GRPO and RLOO hand them to the reward functions."""
        plain = [name for name, cell in rows[0].items() if name != "prompt" and isinstance(cell, str | int)]
        sought = {(_gist(row), *(row[name] for name in plain)): row["prompt"] for row in rows}
        found = [
            number
            for number, row in self._stored_rows(["prompt", *plain])
            if _same_prompt(sought.get((_gist(row), *map(row.get, plain))), row["prompt"])
        ]
        return found or _missing()

    def shared_opening(self, tokens: list[int], neighbours: list[Any]) -> int:
        """How many of these tokens other rows begin with too, as with a system prompt."""
        try:
            numbers = spread(len(self._dataset()), _COMPARED_ROWS)
            if is_rl(self._trainer):
                others = [self._encoded(row) for row in chat.read(self._dataset(), numbers, chat.CHAT_COLUMNS)]
            else:
                with batch_maker(self._trainer) as collate:
                    others = [each.tokens for number in numbers for each in passages(collate([number]), 0)]
        except Exception:  # then the other rows of the step have to do
            others = [
                each.tokens
                for batch in neighbours
                for row in range(batch_formats.shape(batch)[0])
                for each in passages(batch, row)
            ]
        lengths = [sum(takewhile(bool, map(eq, tokens, other))) for other in others if other != tokens]
        return median_high(lengths) if lengths else 0

    def _dataset(self) -> Any:
        if is_stream(dataset := self._trainer.train_dataset) or dataset is None:
            raise Unknown("a stream has none")
        return dataset

    def _timed(self, items: Any) -> Iterator[Any]:
        since = time.monotonic()
        for item in items:
            self._seconds_left -= (now := time.monotonic()) - since
            if self._seconds_left < 0:
                raise Unknown(f"the search for rows has used up its {_SECONDS} seconds")
            since = now
            yield item

    def _collated(self, batch: Any, sought: list[Passage]) -> list[int]:
        trainer, dataset, found, missing = self._trainer, self._dataset(), list[int](), set(range(len(sought)))
        record, candidates = origins.record_of(trainer, self._records, TRAINING_SET), self._candidates(sought)
        with batch_maker(trainer) as collate:
            for number in self._timed(range(len(dataset)) if candidates is None else candidates):
                alone = collate([number])
                for index, passage in enumerate(sought):
                    for start in _starts(alone, passage) if self._same_cells(alone, batch, passage.row) else ():
                        missing.discard(index)
                        if (rows := origins.of_tokens(record, number, np.add(start, passage.places))) is None:
                            raise Unknown(origins.LOST)
                        found += rows.tolist()
                if candidates is None and not missing:
                    break
        return _missing() if missing else found

    def _candidates(self, sought: list[Passage]) -> list[int] | None:
        """The rows that hold a passage's rarest tokens, which have the highest ids; `None` if none are stored."""
        dataset, names = self._dataset(), ("input_ids", *preferences.COLUMNS)
        telling = [sorted(set(self._plain(each.tokens)))[-_TELLING_TOKENS:] for each in sought]
        if not all(telling) or not is_stored(dataset) or (table := Table(dataset)).types.keys().isdisjoint(names):
            return None
        found: set[int] = set()
        for block in self._timed(table.blocks(names)):
            for tokens in telling:
                holds = np.ones(block.size, bool)
                for token in reversed(tokens):
                    if holds.any():
                        holds &= np.any(
                            [sums(each.values == token, each.offsets) for each in block.columns.values()], 0
                        )
                found.update((block.first + np.flatnonzero(holds)).tolist())
        return sorted(found)

    def _same_cells(self, alone: Any, batch: Any, row: int) -> bool:
        """Whether what is not a token agrees: features, and the targets of a model that is not causal."""
        theirs, compares_labels = _tensors(batch), not language_model.is_causal(self._trainer.model)
        has_tokens, compared = batch_formats.token_rows(batch) is not None, False
        for name, cell in _tensors(alone).items():
            tells = (cell.is_floating_point() and cell.ndim > 1) or (name == "labels" and compares_labels)
            if (tells or not has_tokens) and name in theirs and len(cell) == 1 and cell.ndim == theirs[name].ndim:
                other = theirs[name][row][tuple(map(slice, cell.shape[1:]))].cpu()  # without its padding
                if other.shape != cell.shape[1:] or not other.isclose(cell[0].to(other), 0, 0, equal_nan=True).all():
                    return False
                compared = True
        return has_tokens or compared

    def _prompted(self, tokens: list[int]) -> list[int]:
        text = _squeezed(self._trainer.processing_class.decode(tokens))
        rows = (each for each in self._stored_rows(chat.CHAT_COLUMNS) if _gist(each[1])[-_TELLING_LETTERS:] in text)
        return [number for number, row in rows if self._plain(self._encoded(row)) == tokens] or _missing()

    def _stored_rows(self, columns: Sequence[str]) -> Iterator[tuple[int, chat.Row]]:
        if not is_stored(dataset := self._dataset()):
            raise Unknown("its prompts are only made as it is read")
        for start in self._timed(range(0, len(dataset), _ROWS_AT_ONCE)):
            numbers = list(range(start, min(start + _ROWS_AT_ONCE, len(dataset))))
            yield from zip(numbers, chat.read(dataset, numbers, columns), strict=True)

    def _encoded(self, row: chat.Row) -> list[int]:
        prompt = row["prompt"]
        text = (
            prompt
            if isinstance(prompt, str)
            else chat.render(self._trainer, chat.conversation({"prompt": prompt}), row, True)
        )
        return list(self._trainer.processing_class.encode(text, add_special_tokens=isinstance(prompt, str)))

    def _plain(self, tokens: list[int]) -> list[int]:
        """Without the special tokens, which a collator may add."""
        special = set(getattr(tokenizer_of(self._trainer), "all_special_ids", ()))
        return [each for each in tokens if each not in special]


def _missing() -> list[int]:
    raise Unknown("no row gives this batch again, as when rows are altered at random")


def _tensors(batch: Any) -> dict[str, torch.Tensor]:
    items = batch.items() if isinstance(batch, Mapping) else ()
    return {name: each for name, each in items if isinstance(each, torch.Tensor) and each.ndim}


def _starts(alone: Any, passage: Passage) -> Iterator[int]:
    """Where the passage begins in the batch of a single row, not counting padding."""
    if not passage.tokens:
        yield 0
    for row in range(batch_formats.shape(alone)[0]) if passage.tokens else ():
        start = 0
        for each in passages(alone, row):
            yield from [start] * (each.tokens == passage.tokens)
            start += len(each.tokens)


def _squeezed(text: str) -> str:
    return re.sub(r"\s", "", text)


def _gist(row: chat.Row) -> str:
    """The text of a prompt, or of its last turn."""
    prompt = row["prompt"]
    return _squeezed(prompt if isinstance(prompt, str) else text_of(chat.conversation({"prompt": prompt})[-1]))


def _same_prompt(left: Any, right: Any) -> bool:
    turns = (each if not isinstance(each, list) else chat.conversation({"prompt": each}) for each in (left, right))
    return bool(next(turns) == next(turns))
