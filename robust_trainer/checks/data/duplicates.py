"""Rows that are copies of others, by content: within the training set, and between it and an evaluation set.

Whether dataloader workers, or ranks, deliver the same batches. Upstream's own sampler never lets them.
"""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from xxhash import xxh3_64

from ...data import origins
from ...data.documents import BOUNDARIES
from ...data.expectations import Expectations, datasets_of, expectations, if_used, is_stored, is_stream, is_used
from ...data.row_fingerprints import contents
from ...data.table import PER_TOKEN, Array, Table
from ...incidents import TRAINING_SET, Incident, check_skipped, defaults, finding
from ...upstream import datasets, user_code
from ...upstream.kinds import is_rl
from ...upstream.transformers import collation, training_loop
from ...upstream.transformers.seams import Seams
from ...upstream.trl import preferences
from ..base import Check, Part, Run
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


_ROUNDS = 2  # of the workers
_Digests = list[int]


class Repeats(Check):
    name = "The search for repeated batches"
    codes = defaults("duplicate_data")

    def on_start(self, run: Run, seams: Seams) -> None:
        trainer, workers = run.trainer, run.args.dataloader_num_workers
        has_own_loader = user_code.overrides(trainer, "get_train_dataloader", "_get_dataloader")
        is_own = has_own_loader or is_stream(trainer.train_dataset)
        self.follows_steps = is_own and not is_rl(trainer) and (workers > 1 or run.world_size > 1)
        self._wanted, self._digests = _ROUNDS * max(workers, 2), list[int]()

    def on_batch(self, run: Run, batch: Any) -> Iterator[Part]:
        tensors = [each for each in batch.values() if torch.is_tensor(each)] if isinstance(batch, Mapping) else []
        digest = xxh3_64()
        for each in tensors:
            digest.update(each.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().data)
        self._digests += [digest.intdigest()] * bool(tensors)
        if not tensors or len(self._digests) == self._wanted:
            yield from self.on_end(run)

    def on_end(self, run: Run) -> Iterator[Part]:
        if self.follows_steps:
            self.follows_steps = False
            yield Part(self.name, self._digests, partial(_repeated_batches, run))


def _repeated_batches(run: Run, everyones: list[_Digests]) -> Iterator[Incident]:
    """Every batch must have come twice, so chance is no explanation, and not all alike, so the data is none."""
    replicas, workers = training_loop.data_parallel_size(run.trainer), run.args.dataloader_num_workers
    steps = list(zip(*everyones, strict=False))
    if len({digest for each in everyones for digest in each}) < 2:
        return
    own = everyones[0]
    rounds = [own[at : at + workers] for at in range(0, len(own) - 1, workers)] if workers > 1 else []
    by_workers = bool(rounds) and all(len(set(each)) < len(each) for each in rounds)
    by_ranks = len(everyones) == run.world_size and len(steps) > 1 and all(len(set(each)) < replicas for each in steps)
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
        yield finding("duplicate_data", f"{message}\n{' '.join(advice)}", cause="workers" if by_workers else "ranks")
