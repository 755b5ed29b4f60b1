"""The labels of a classifier, or of KTO: whether the model has those classes, and whether there is more than one."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import torch

from ...data import origins
from ...data.expectations import Expectations, datasets_of, expectations, if_used, is_stored, is_used
from ...data.flaws import Flaw, merged, out_of_range, range_problem
from ...data.table import IGNORED, Array, Block, Table
from ...incidents import TRAINING_SET, Incident, defaults, finding, quoted
from ...upstream import datasets
from ...upstream.kinds import is_kto
from ..base import Part, Run
from ..row_errors import AwaitsRows
from ..surveys import BlockReader, Survey

_NAMES = ("label", "labels")
_FEWEST_LABELS = 8
_Seen = tuple[int, set[float]]  # how many labels, and up to two of their values


class Classes(AwaitsRows):
    name = "The check of the class labels"
    codes = defaults("malformed_row", "nothing_to_learn")
    _seen: _Seen | None = None

    def before_training(self, run: Run) -> Iterator[Survey]:
        self._seen = None
        expected = expectations(run.trainer)
        if not expected.labels_are_classes and not is_kto(run.trainer):
            return
        is_read = expected.collation is not None or is_kto(run.trainer)
        for name, dataset in datasets_of(run.trainer).items():
            columns = Table(dataset).names if is_stored(dataset) and is_read else ()
            if column := next((each for each in _NAMES if each in columns), None):
                reader = BlockReader(dataset, [column], partial(_read, column, expected), [column])
                identity = datasets.identity(dataset, expected.classes, expected.certain, is_used(run.trainer, name))
                yield Survey(f"{self.name} of {name}", identity, [reader], partial(self._conclude, run, name))
            elif name == TRAINING_SET:  # the batches must tell, and a healthy run's first ones do
                self._seen, self.follows_steps = (0, set()), True

    def on_batch(self, run: Run, batch: Any) -> list[Incident]:
        if self._seen is None:
            return super().on_batch(run, batch)
        labels = batch.get("labels", batch.get("label")) if isinstance(batch, Mapping) else None
        if torch.is_tensor(labels):
            self._seen = _together([self._seen, _seen_in(labels.detach().cpu().double().numpy().ravel())])
        self.follows_steps = torch.is_tensor(labels) and len(self._seen[1]) < 2
        return []

    def on_end(self, run: Run) -> Iterator[Part]:
        if self._seen is not None:
            yield Part(self.name, self._seen, partial(_one_class, run, "the batches of this run"))

    def _conclude(self, run: Run, name: str, blocks: list[tuple[_Seen, list[Flaw]]]) -> list[Incident]:
        record = origins.record_of(run.trainer, run.preparations, name)
        flaws = merged(each for _, found in blocks for each in found)
        found = [self.verdict(run, name, each, origins.of_rows(record, each.rows)) for each in flaws]
        if name == TRAINING_SET and not found:
            found += _one_class(run, name, [seen for seen, _ in blocks])
        return if_used(run.trainer, name, found)


def _seen_in(labels: Array) -> _Seen:
    labels = labels[labels != IGNORED]
    return len(labels), {float(labels.min()), float(labels.max())} if len(labels) else set()


def _together(parts: list[_Seen]) -> _Seen:
    return sum(count for count, _ in parts), set(sorted({each for _, values in parts for each in values})[:2])


def _read(column: str, expected: Expectations, block: Block) -> tuple[_Seen, list[Flaw]]:
    if column in block.columns:  # one for each token, or a flag for each class; `Rows` has their range
        return _seen_in(block.columns[column].values), []
    if (labels := block.numbers(column)) is None:
        return (0, set()), []
    limit = expected.classes if labels.dtype.kind == "i" else None
    if limit is None or not len(rows := out_of_range("labels", labels, limit)):
        return _seen_in(labels), []
    problem, remedy = range_problem(int(labels[rows[0]]), limit, is_class=True)
    return _seen_in(labels), [Flaw(column, "range", block.numbered(rows), problem, remedy, expected.certain)]


def _one_class(run: Run, where: str, parts: list[_Seen]) -> Iterator[Incident]:
    count, values = _together(parts)
    if count >= _FEWEST_LABELS and len(values) == 1:
        is_read = is_kto(run.trainer) or expectations(run.trainer).upstream_loss  # a loss of the user's may need none
        label = values.pop()
        yield finding(
            "nothing_to_learn",
            f"all {count:,} labels in {where} are {quoted(f'{label:g}')}, so the model can only learn to give "
            "that one class.\nCheck the code that makes the labels, and shuffle sorted data before you take a part.",
            severity=None if is_read else "info",
            cause="one class",
            label=label,
        )
