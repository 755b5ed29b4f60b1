"""Finds data that is there twice: copies of rows, training rows in an evaluation set, and repeated batches.

Rows are compared by fingerprints of their content, before SFT cuts or packs them and without their padding. Milder
upsampling is taken to be meant, and so are the repeated prompts of RL. Batches are compared only for a stream or a
loader of the user's, and not between ranks that share a batch by design.
"""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from xxhash import xxh3_64

from ...data import origins
from ...data.documents import BOUNDARIES
from ...data.expectations import (
    Expectations,
    as_info_if_unused,
    datasets_of,
    expectations,
    is_stored,
    is_stream,
    is_used,
)
from ...data.matching import occurrences
from ...data.row_fingerprints import row_fingerprints
from ...data.table import PER_TOKEN, Array, Table
from ...incidents import TRAINING_SET, Incident, defaults
from ...messages.check_skipped import check_skipped
from ...upstream import datasets, user_code
from ...upstream.kinds import is_rl
from ...upstream.transformers import collation, training_loop
from ...upstream.transformers.seams import Seams
from ...upstream.trl import preferences
from ..base import Check, Part, Run
from ..surveys import BlockReader, Survey

_DUPLICATE_SHARE = 0.9  # of the training rows
_OVERLAP_SHARE = 0.05  # of an evaluation set's rows
_FEWEST_ROWS = 20
_MOST_BYTES = 1 << 28  # of columns that are not tokens, such as images
_PROMPT_COLUMNS = ("prompt", "image", "images")
_WORKER_ROUNDS = 2  # how many batches of each dataloader worker are compared

_Blocks = list[tuple[Array, Array]]  # the fingerprints of each block, and the row of each fingerprint


class CopiedRows(Check):
    """Compares rows by content: within the training set, and between it and each evaluation set."""

    name = "The search for copies"
    codes = defaults("duplicate_data", "eval_overlap")

    def before_training(self, run: Run) -> Iterator[Incident | Survey]:
        trainer = run.trainer
        held = datasets_of(trainer)
        unpacked = {name: _unpacked(run, name, dataset) for name, dataset in held.items()}
        stored = {name: dataset for name, dataset in unpacked.items() if is_stored(dataset) and len(dataset)}
        expected = expectations(trainer)
        columns = None
        if TRAINING_SET in stored:
            table = Table(stored[TRAINING_SET])
            columns = _compared_columns(run, expected, table)
            if columns and table.bytes_in(columns) > _MOST_BYTES:
                yield check_skipped(self.name, f"it would have to read over {_MOST_BYTES >> 20} MB that are not tokens")
                return

        comparable = {name: dataset for name, dataset in stored.items() if _has_columns(dataset, columns)}
        unread = [name for name in held if name not in (TRAINING_SET, *comparable) and is_used(trainer, name)]
        if unread and run.wants("eval_overlap"):
            yield check_skipped(f"The search for training rows in {unread[0]}", "not both are stored as they are used")
        if columns is None or (len(comparable) <= 1 and is_rl(trainer)):
            return

        read = partial(row_fingerprints, others=columns)
        identity = [datasets.identity(held[name], columns, is_used(trainer, name)) for name in comparable]
        yield Survey(
            title=self.name,
            identity=identity if all(identity) else None,
            readers=[BlockReader(rows, (*BOUNDARIES, *columns), read, cells=columns) for rows in comparable.values()],
            conclude=partial(_copies, run, expected, list(comparable)),
        )


def _unpacked(run: Run, name: str, dataset: Any) -> Any:
    return origins.source_of(origins.record_of(run.trainer, run.preparations, name), dataset)


def _compared_columns(run: Run, expected: Expectations, table: Table) -> list[str] | None:
    """The columns besides `input_ids` that can tell two rows apart; `None` if the rows do not hold what is learnt."""
    if is_rl(run.trainer):
        return [name for name in _PROMPT_COLUMNS if name in table.names] or None
    if collation.has_own_loader(run.trainer):
        return None
    if "input_ids" in table.types and expected.causal and expected.vocabulary and expected.collation is not None:
        return []
    passed_on = table.names if expected.kept is None else table.names & expected.kept
    implied_by_tokens = {*PER_TOKEN, "seq_lengths"}
    if not expected.causal:
        implied_by_tokens.remove("labels")
    columns = sorted(name for name in passed_on - implied_by_tokens if not name.startswith(preferences.DERIVED))
    has_inputs = "input_ids" in table.types or bool({*columns} - {"label", "labels"})
    if not has_inputs:
        return None
    return columns


def _has_columns(dataset: Any, columns: list[str] | None) -> bool:
    """Whether `dataset` has the columns by which rows are compared."""
    if columns is None:
        return False
    table = Table(dataset)
    if columns:
        return table.names >= {*columns}
    return "input_ids" in table.types


def _copies(
    run: Run, expected: Expectations, names: list[str], training: _Blocks, *evaluations: _Blocks
) -> Iterator[Incident]:
    ordered = np.sort(np.concatenate([prints for prints, _ in training]))  # np.unique and np.isin take 20 times as long
    is_first = np.ones(len(ordered), bool)
    is_first[1:] = ordered[1:] != ordered[:-1]
    distinct = ordered[is_first]
    rows = len(ordered)
    if rows >= _FEWEST_ROWS and rows - len(distinct) >= _DUPLICATE_SHARE * rows:
        if is_rl(run.trainer):  # an environment may put a new task behind the same prompt
            return
        yield _duplicate_rows(run, expected, rows, len(distinct))
    for name, blocks in zip(names[1:], evaluations, strict=True):
        yield from _overlap(run, name, distinct, blocks)


def _duplicate_rows(run: Run, expected: Expectations, rows: int, distinct: int) -> Incident:
    noun = "rows" if distinct > 1 else "row"
    found = run.finding(
        "duplicate_data",
        f"{TRAINING_SET} has {distinct:,} different {noun} among its {rows:,}: the "
        "others are duplicates, which the model will learn by heart.\nLook for a function that formats or "
        "tokenizes the same example each time, or cuts it too early. To repeat data, raise num_train_epochs.",
        cause="rows",
        rows=rows,
        distinct=distinct,
    )
    # A collator of the user's may make up the data, and need the rows only to be counted.
    is_placeholder = distinct == 1 and expected.collation is None and collation.collates_labels(run.trainer)
    if is_placeholder:
        return found.with_severity("info")
    return found


def _overlap(run: Run, name: str, training_prints: Array, blocks: _Blocks) -> list[Incident]:
    prints = np.concatenate([prints for prints, _ in blocks])
    numbers = np.concatenate([numbers for _, numbers in blocks])
    shared = occurrences(training_prints, prints) > 0
    if shared.sum() <= _OVERLAP_SHARE * len(prints):
        return []
    found = run.finding(
        "eval_overlap",
        f"{shared.sum():,} of the {len(prints):,} rows of {name} ({shared.mean():.0%}) are training rows, so "
        "the evaluation flatters the model, and cannot show overfitting.\nRemove duplicates before you split "
        "the data, and split it before you augment it.",
        share=shared.mean(),
    )
    if "train" in name.lower():  # it is meant to be a part of the training set
        found = found.with_severity("info")
    record = origins.record_of(run.trainer, run.preparations, name)
    indices = origins.of_source(record, np.unique(numbers[shared]))
    return as_info_if_unused(run.trainer, name, [origins.with_rows(found, name, indices)])


class RepeatedBatches(Check):
    """Finds dataloader workers, or ranks, that deliver the same batches. Upstream's own sampler never lets them."""

    name = "The search for repeated batches"
    codes = defaults("duplicate_data")

    def on_start(self, run: Run, seams: Seams) -> None:
        trainer = run.trainer
        workers = run.args.dataloader_num_workers
        has_own_loader = user_code.makes_the_dataloader(trainer)
        divides_rows_itself = has_own_loader or is_stream(trainer.train_dataset)
        self.follows_steps = divides_rows_itself and not is_rl(trainer) and (workers > 1 or run.world_size > 1)
        self._wanted = _WORKER_ROUNDS * max(workers, 2)
        self._digests: list[int] = []

    def on_batch(self, run: Run, batch: Any) -> Iterator[Part]:
        digest = _digest(batch)
        if digest is not None:
            self._digests.append(digest)
        if digest is None or len(self._digests) == self._wanted:
            yield from self.on_end(run)

    def on_end(self, run: Run) -> Iterator[Part]:
        if self.follows_steps:
            self.follows_steps = False
            yield Part(key=self.name, value=self._digests, conclude=partial(_repeated_batches, run))


def _digest(batch: Any) -> int | None:
    """A hash of the batch's tensors; `None` if it has none."""
    if not isinstance(batch, Mapping):
        return None
    tensors = [value for value in batch.values() if torch.is_tensor(value)]
    if not tensors:
        return None
    digest = xxh3_64()
    for tensor in tensors:
        digest.update(tensor.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().data)
    return digest.intdigest()


def _repeated_batches(run: Run, by_rank: list[list[int]]) -> Iterator[Incident]:
    """Every batch must have come twice, so chance is no explanation, and not all alike, so the data is none."""
    if len({digest for digests in by_rank for digest in digests}) < 2:
        return
    workers = run.args.dataloader_num_workers
    by_workers = _workers_repeat(by_rank[0], workers)
    by_ranks = _ranks_repeat(run, by_rank)
    advice = []
    if by_workers or (by_ranks and workers > 1 and is_stream(run.trainer.train_dataset)):
        advice.append(
            "Have each worker yield only its own part, by torch.utils.data.get_worker_info(), or set "
            "dataloader_num_workers=1."
        )
    if by_ranks:
        advice.append("Give each rank its own part: pass a loader of your own through trainer.accelerator.prepare().")
    if advice:
        who = f"the {workers} dataloader workers" if by_workers else "the ranks"
        message = f"{who} deliver the same batches, so each row is trained on twice or more, and less data is seen."
        cause = "workers" if by_workers else "ranks"
        yield run.finding("duplicate_data", f"{message}\n{' '.join(advice)}", cause=cause)


def _workers_repeat(digests: list[int], workers: int) -> bool:
    """Whether each round of the workers holds some batch twice."""
    if workers <= 1:
        return False
    rounds = [digests[start : start + workers] for start in range(0, len(digests) - 1, workers)]
    return bool(rounds) and all(len(set(batches)) < len(batches) for batches in rounds)


def _ranks_repeat(run: Run, by_rank: list[list[int]]) -> bool:
    """Whether each step has fewer different batches than the model has replicas."""
    replicas = training_loop.data_parallel_size(run.trainer)
    steps = list(zip(*by_rank, strict=False))
    return len(by_rank) == run.world_size and len(steps) > 1 and all(len(set(step)) < replicas for step in steps)
