"""Rows that are copies of others, by content: within the training set, and between it and an evaluation set."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from ...data import origins
from ...data.contents import contents
from ...data.documents import BOUNDARIES
from ...data.expectations import Expectations, datasets_of, expectations, if_used, is_stored, is_used
from ...data.table import PER_TOKEN, Array, Table
from ...incidents import TRAINING_SET, Incident, check_skipped, defaults, finding
from ...upstream import datasets
from ...upstream.kinds import is_rl
from ...upstream.transformers import collation
from ...upstream.trl import preferences
from ..base import Check, Run
from ..surveys import BlockReader, Survey

_COPIES, _OVERLAP, _FEWEST_ROWS = 0.9, 0.05, 20
_MOST_BYTES = 1 << 28  # of columns that are not tokens, such as images
_PROMPTS = ("prompt", "image", "images")
_Prints = list[tuple[Array, Array]]


class Copies(Check):
    name = "The search for copies"
    codes = defaults("duplicate_data", "eval_overlap")

    def before_training(self, run: Run) -> Iterator[Incident | Survey]:
        sets = {name: _unpacked(run, name, each) for name, each in datasets_of(run.trainer).items()}
        stored = {name: each for name, each in sets.items() if is_stored(each) and len(each)}
        expected = expectations(run.trainer)
        others = _others(run, expected, Table(stored[TRAINING_SET])) if TRAINING_SET in stored else None
        if others and Table(stored[TRAINING_SET]).bytes_in(others) > _MOST_BYTES:
            yield check_skipped(self.name, f"it would have to read over {_MOST_BYTES >> 20} MB that are not tokens")
            return
        comparable = {name: each for name, each in stored.items() if others is not None and _has(each, others)}
        unread = [name for name in sets if name not in (TRAINING_SET, *comparable) and is_used(run.trainer, name)]
        if unread and run.wants("eval_overlap"):
            yield check_skipped(f"The search for training rows in {unread[0]}", "not both are stored as they are used")
        if others is not None and (len(comparable) > 1 or not is_rl(run.trainer)):
            read = partial(contents, others=others)
            readers = [BlockReader(each, (*BOUNDARIES, *others), read, others) for each in comparable.values()]
            held = datasets_of(run.trainer)
            identity = [datasets.identity(held[name], others, is_used(run.trainer, name)) for name in comparable]
            conclude = partial(_conclude, run, expected, list(comparable))
            yield Survey(self.name, identity if all(identity) else None, readers, conclude)


def _has(dataset: Any, others: list[str]) -> bool:
    """Whether `dataset` has the columns by which rows are compared."""
    table = Table(dataset)
    return table.names >= {*others} if others else "input_ids" in table.types


def _unpacked(run: Run, name: str, dataset: Any) -> Any:
    record = origins.record_of(run.trainer, run.preparations, name)
    return dataset if record is None or record.source is None else record.source


def _others(run: Run, expected: Expectations, table: Table) -> list[str] | None:
    """The columns besides `input_ids` that can tell two rows apart; `None` if the rows do not hold what is learnt."""
    if is_rl(run.trainer):
        return [name for name in _PROMPTS if name in table.names] or None
    if collation.has_own_loader(run.trainer):
        return None
    if "input_ids" in table.types and expected.causal and expected.vocabulary and expected.collation is not None:
        return []
    reaching = table.names if expected.kept is None else table.names & expected.kept
    restating = {*PER_TOKEN, "seq_lengths"} - ({"labels"} if not expected.causal else set())
    others = sorted(name for name in reaching - restating if not name.startswith(preferences.DERIVED))
    return others if "input_ids" in table.types or {*others} - {"label", "labels"} else None


def _conclude(run: Run, expected: Expectations, names: list[str], *everyones: _Prints) -> Iterator[Incident]:
    training, *evaluations = ([np.concatenate(each) for each in zip(*blocks, strict=True)] for blocks in everyones)
    ordered = np.sort(training[0])  # np.unique and np.isin take twenty times as long
    rows, distinct = len(ordered), ordered[np.append(True, ordered[1:] != ordered[:-1])[: len(ordered)]]
    is_repeated = rows >= _FEWEST_ROWS and rows - len(distinct) >= _COPIES * rows
    if is_repeated and is_rl(run.trainer):  # an environment may put a new task behind the same prompt
        return
    if is_repeated:
        is_placeholder = len(distinct) == 1 and expected.collation is None and collation.collates_labels(run.trainer)
        yield finding(
            "duplicate_data",
            f"{TRAINING_SET} has {len(distinct):,} different row{'s' * (len(distinct) > 1)} among its {rows:,}: the "
            "others are duplicates, which the model will learn by heart.\nLook for a function that formats or "
            "tokenizes the same example each time, or cuts it too early. To repeat data, raise num_train_epochs.",
            severity="info" if is_placeholder else None,
            cause="rows",
            rows=rows,
            distinct=len(distinct),
        )
    for name, (prints, numbers) in zip(names[1:], evaluations, strict=True):
        shared = np.searchsorted(distinct, prints, "right") > np.searchsorted(distinct, prints)
        if shared.sum() > _OVERLAP * len(prints):
            found = finding(
                "eval_overlap",
                f"{shared.sum():,} of the {len(prints):,} rows of {name} ({shared.mean():.0%}) are training rows, so "
                "the evaluation flatters the model, and cannot show overfitting.\nRemove duplicates before you split "
                "the data, and split it before you augment it.",
                severity="info" if "train" in name.lower() else None,
                share=shared.mean(),
            )
            record = origins.record_of(run.trainer, run.preparations, name)
            rows_passed = origins.of_source(record, np.unique(numbers[shared]))
            yield from if_used(run.trainer, name, [origins.with_rows(found, name, rows_passed)])
