"""Checks the labels of a classifier, or of KTO: that the model has those classes, and that there is more than one."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch

from ...data import origins
from ...data.expectations import Expectations, as_info_if_unused, datasets_of, expectations, is_stored, is_used
from ...data.flaws import Flaw, merged, out_of_range, range_problem
from ...data.table import IGNORED, Array, Block, Table
from ...incidents import TRAINING_SET, Incident, defaults
from ...messages import data as data_messages
from ...upstream import datasets
from ...upstream.kinds import is_kto
from ..base import Part, Run
from ..row_errors import RowCheck
from ..surveys import BlockReader, Survey

_COLUMNS = ("label", "labels")
_FEWEST_LABELS = 8


class _Labels(NamedTuple):
    """How many labels were seen, and up to two of their values."""

    total: int = 0
    values: frozenset[float] = frozenset()


class Classes(RowCheck):
    """Reads the stored labels. Where they are not stored, it reads batches until it has seen two classes."""

    name = "The check of the class labels"
    codes = defaults("malformed_row", "nothing_to_learn")
    _in_batches: _Labels | None = None

    def before_training(self, run: Run) -> Iterator[Survey]:
        self._in_batches = None
        expected = expectations(run.trainer)
        if not expected.labels_are_classes and not is_kto(run.trainer):
            return
        passes_labels_on = expected.collation is not None or is_kto(run.trainer)
        for name, dataset in datasets_of(run.trainer).items():
            column = _label_column(dataset) if passes_labels_on else None
            if column:
                yield Survey(
                    title=f"{self.name} of {name}",
                    identity=datasets.identity(dataset, expected.classes, expected.certain, is_used(run.trainer, name)),
                    readers=[BlockReader(dataset, [column], partial(_read, column, expected), cells=[column])],
                    conclude=partial(self._conclude, run, name),
                )
            elif name == TRAINING_SET:  # the batches must tell, and a healthy run's first ones do
                self._in_batches = _Labels()
                self.follows_steps = True

    def on_batch(self, run: Run, batch: Any) -> list[Incident]:
        if self._in_batches is None:
            return super().on_batch(run, batch)
        labels = batch.get("labels", batch.get("label")) if isinstance(batch, Mapping) else None
        if torch.is_tensor(labels):
            seen = _labels_in(labels.detach().cpu().double().numpy().ravel())
            self._in_batches = _joined([self._in_batches, seen])
        self.follows_steps = torch.is_tensor(labels) and len(self._in_batches.values) < 2
        return []

    def on_end(self, run: Run) -> Iterator[Part]:
        if self._in_batches is not None:
            conclude = partial(_one_class, run, "the batches of this run")
            yield Part(key=self.name, value=self._in_batches, conclude=conclude)

    def _conclude(self, run: Run, name: str, blocks: list[tuple[_Labels, list[Flaw]]]) -> list[Incident]:
        record = origins.record_of(run.trainer, run.preparations, name)
        flaws = merged(flaw for _, in_block in blocks for flaw in in_block)
        found = [self.judge(run, name, flaw, origins.of_rows(record, flaw.rows)) for flaw in flaws]
        if name == TRAINING_SET and not found:
            found += _one_class(run, name, [labels for labels, _ in blocks])
        return as_info_if_unused(run.trainer, name, found)


def _label_column(dataset: Any) -> str | None:
    if not is_stored(dataset):
        return None
    names = Table(dataset).names
    return next((name for name in _COLUMNS if name in names), None)


def _labels_in(values: Array) -> _Labels:
    values = values[values != IGNORED]
    if not len(values):
        return _Labels()
    return _Labels(total=len(values), values=frozenset({float(values.min()), float(values.max())}))


def _joined(parts: list[_Labels]) -> _Labels:
    values = sorted({value for part in parts for value in part.values})
    return _Labels(total=sum(part.total for part in parts), values=frozenset(values[:2]))


def _read(column: str, expected: Expectations, block: Block) -> tuple[_Labels, list[Flaw]]:
    if column in block.columns:  # one for each token, or a flag for each class; `Rows` has their range
        return _labels_in(block.columns[column].values), []
    labels = block.scalars(column)
    if labels is None:
        return _Labels(), []
    if expected.classes is None or labels.dtype.kind != "i":
        return _labels_in(labels), []
    rows = out_of_range("labels", labels, expected.classes)
    if not len(rows):
        return _labels_in(labels), []
    problem, remedy = range_problem(int(labels[rows[0]]), expected.classes, is_class=True)
    if labels[rows[0]] > 0:  # a larger head must hold the highest label, and not just the first that is too high
        _, remedy = range_problem(int(labels.max()), expected.classes, is_class=True)
    flaw = Flaw(
        column=column,
        kind="range",
        rows=block.numbered(rows),
        problem=problem,
        remedy=remedy,
        provable=expected.certain,
    )
    return _labels_in(labels), [flaw]


def _one_class(run: Run, where: str, parts: list[_Labels]) -> Iterator[Incident]:
    labels = _joined(parts)
    if labels.total < _FEWEST_LABELS or len(labels.values) != 1:
        return
    (label,) = labels.values
    found = run.finding_from(data_messages.one_class(where, count=labels.total, label=label))
    if is_kto(run.trainer) or expectations(run.trainer).upstream_loss:
        yield found
    else:  # a loss of the user's may need no labels
        yield found.with_severity("info")
