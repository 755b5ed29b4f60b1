"""A summary of each dataset of rows with labels, and what `max_length` or the masks have left nothing of.

Truncation under Unsloth, which cuts each row as it tokenizes it, so that the lost tokens cannot be counted.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from datasets import Dataset

from ...data import origins, packing
from ...data.counts import TOLERATED_LOSS, Counts, count_targets, count_tokens, length_that_keeps, total
from ...data.expectations import (
    Expectations,
    datasets_of,
    expectations,
    if_used,
    is_stored,
    is_stream,
    is_used,
    preparations_of,
)
from ...data.table import Table
from ...incidents import TRAINING_SET, Incident, check_skipped, defaults, finding, quoted
from ...upstream import datasets
from ...upstream.kinds import is_sft
from ...upstream.transformers import collation
from ...upstream.trl.preparing import Preparation
from ..base import Check, Run
from ..surveys import BlockReader, Survey

_WORDS = {"rows": "rows", "tokens": "tokens", "supervised_tokens": "supervised", "eos_tokens": "end-of-sequence"}
_CLASSES_SHOWN = 10


class Summary(Check):
    name = "The audit"
    codes = defaults("data_summary", "data_truncated")

    def before_training(self, run: Run) -> Iterator[Incident | Survey]:
        trainer, counted = run.trainer, dict[str, Preparation]()
        for name, dataset in datasets_of(trainer).items() if collation.collates_labels(trainer) else ():
            title, record = f"{self.name} of {name}", origins.record_of(trainer, run.preparations, name)
            if record is not None and isinstance(dataset, Dataset):
                counted[name] = record
            elif is_stored(dataset) and ("input_ids" in (table := Table(dataset)).types or _label_column(table)):
                counted[name] = Preparation(name, dataset, None, None, prepared=dataset, origins=np.arange(len(table)))
            elif is_sft(trainer) and is_stream(dataset):
                packed = "conservation under packing, " if record is not None and record.strategy else ""
                unprovable = f"Not provable: {packed}token counts, what truncation cuts"
                yield check_skipped(title, f"it is a stream, which is read only once. {unprovable}")
            elif is_sft(trainer):
                yield check_skipped(title, "its tokens are only made as it is read")
        if counted:
            masks, eos = collation.loss_masks(trainer), getattr(run.tokenizer, "eos_token_id", None)
            expected = expectations(trainer)
            counted = {name: each.cut_later(expected.cut) for name, each in counted.items()}
            identity = [
                datasets.identity(each.prepared, masks, eos, expected.cut, is_used(trainer, name))
                for name, each in counted.items()
            ]
            readers = [reader for each in counted.values() for reader in _readers(run, expected, each, masks, eos)]
            conclude = partial(self._conclude, run, expected, counted)
            yield Survey(f"{self.name} of the datasets", identity if all(identity) else None, readers, conclude)

    def _conclude(
        self, run: Run, expected: Expectations, records: dict[str, Preparation], *counts: list[Counts]
    ) -> Iterator[Incident]:
        summaries, found, totals = [], [], (total(each, Counts) for each in counts)
        for name, record in records.items():
            record.require_sources()
            after = next(totals)
            before = after if record.source is None else next(totals)
            summaries.append(_summary(name, record, before, after, is_sft(run.trainer)))
            if record.source is None and record.max_length is not None:
                what = "truncate" if record.strategy is None else "pack"
                found.append(check_skipped(f"{self.name} of {name}", f"TRL's own code was not seen to {what} it"))
            elif record.strategy not in (None, *packing.STRATEGIES):
                found.append(check_skipped(f"{self.name} of {name}", f"it does not know {record.strategy!r}"))
            as_stored = expected.upstream_loss and expected.target and "labels" in expected.reaching(record.prepared)
            # That is `no_supervised_tokens`.
            is_hopeless = not after.predicted_tokens and name == TRAINING_SET and expected.causal
            if (record.source is not None or (as_stored and not record.strategy)) and not is_hopeless:
                found += if_used(run.trainer, name, _truncated(name, record, before, after))
        message, (first, *others) = "\n".join(each.message for each in summaries), summaries
        yield finding("data_summary", message, **first.details, others=[each.details for each in others])
        yield from found


def _label_column(table: Table) -> str | None:
    return next((name for name in ("labels", "label") if name in table.names), None)


def _readers(
    run: Run, expected: Expectations, record: Preparation, masks: tuple[str, ...], eos_token_id: int | None
) -> Iterator[BlockReader]:
    """For the rows after preparation and, if it was seen to change them, before."""
    table = Table(record.prepared)
    has_targets = (column := _label_column(table)) and (not expected.causal or "input_ids" not in table.types)
    if column and has_targets and (not is_sft(run.trainer) or "input_ids" not in table.types):
        yield BlockReader(record.prepared, [column], partial(count_targets, column=column), [column])
        return
    columns, read = ("labels", *masks), partial(count_tokens, eos_token_id=eos_token_id)
    as_trained = (*columns, "seq_lengths") if record.strategy == "bfd" else columns
    yield BlockReader(record.prepared, as_trained, lambda block: read(block.cut(expected.cut)))
    if record.source is not None:
        yield BlockReader(record.source, columns, partial(read, limit=record.max_length))


def _summary(name: str, record: Preparation, before: Counts, after: Counts, is_prepared: bool) -> Incident:
    efficiency = None
    if record.strategy and record.max_length and after.rows:
        efficiency = after.tokens / (after.rows * record.max_length)
    if is_prepared:
        pairs = [f"{before.summary()[key]:,} -> {count:,} {_WORDS[key]}" for key, count in after.summary().items()]
        message = f"{name}, before and after preparation: {', '.join(pairs)}."
    else:
        counts = (f"{count:,} {_WORDS[key]}" for key, count in after.summary().items() if count or key == "rows")
        message = f"{name}: {', '.join(counts)}."
    if efficiency is not None:
        message += f" Packing with {record.strategy!r} fills {efficiency:.1%} of max_length={record.max_length}."
    if classes := dict(sorted(after.classes.most_common(_CLASSES_SHOWN))):
        shown = ", ".join(f"{label}: {rows:,}" for label, rows in classes.items())
        message += f" Rows by label, of {len(after.classes):,} in all: {quoted(shown, 400)}."
    return finding(
        "data_summary",
        message,
        dataset=name,
        before=before.summary(),
        after=after.summary(),
        strategy=record.strategy,
        max_length=record.max_length,
        packing_efficiency=efficiency,
        classes=classes or None,
    )


def _truncated(name: str, record: Preparation, before: Counts, after: Counts) -> list[Incident]:
    rows, supervised = before.rows - before.lengths[0], before.supervised_tokens or 1
    cuts = record.strategy in (None, "bfd")
    cut = (before.supervised_tokens - after.supervised_tokens) / supervised if cuts else 0.0
    orphaned = before.orphaned_tokens / supervised if record.strategy == "bfd_split" else 0.0
    idle = rows - (after if cuts else before).supervised_documents
    idle_already = rows - before.supervised_documents
    if round(lost := max(cut, orphaned), 12) <= TOLERATED_LOSS and idle <= TOLERATED_LOSS * rows:
        return []
    enough, lines = length_that_keeps(before.lengths, 0.99), []
    if cut > 0:
        lines.append(f"max_length={record.max_length} cut off {cut:.1%} of the supervised tokens of {name}.")
    if orphaned:
        lines.append(
            f'packing_strategy="bfd_split" has cut {orphaned:.1%} of the supervised tokens of {name} off from their '
            f"prompts at max_length={record.max_length}, so the model learns those answers without the question."
        )
    if idle:
        lines.append(
            f"{idle:,} of {rows:,} rows ({idle / rows:.1%}) of {name} were dropped or left with nothing supervised."
        )
    if lost > 0 and enough > (record.max_length or 0):
        lines.append(f"max_length={enough} would keep 99% of the rows whole.")
    elif lost > 0:
        lines.append(f"A few very long rows (up to {max(before.lengths):,} tokens) hold that much: split them.")
    if idle_already:
        cause = "and that your tokenization leaves room for the answer" if record.source is None else "and loss masks"
        lines.append(f"{idle_already:,} had no label even before the trainer's cut: check the labels {cause}.")
    details: dict[str, Any] = {"supervised_share_lost": lost, "rows_share_lost": idle / rows}
    details |= {"max_length": record.max_length, "suggested_max_length": enough if record.max_length else None}
    concerned = np.concatenate([*before.idle, *(before.long if lost else ())])
    found = finding("data_truncated", "\n".join(lines), **details)
    return [origins.with_rows(found, name, origins.of_source(record, concerned))]


_MOST_FILLED = 0.25  # if so many rows lose a fifth of their tokens, the set loses about what is tolerated


class UnseenCuts(Check):
    name = "The count of truncated tokens"
    codes = defaults("data_truncated")

    def before_training(self, run: Run) -> Iterator[Incident]:
        for name, record in preparations_of(run.trainer, run.preparations).items():
            if (cut := record.unseen_cut) is None or not (cut.filled or cut.dropped):
                continue
            lines = [f"{cut.filled:,} of the {cut.rows:,} rows of {name} reach max_length={cut.limit}, and end there."]
            lines = lines if cut.filled else []
            if cut.dropped:
                lines.append(
                    f"{cut.dropped:,} of {cut.rows:,} rows of {name} had nothing supervised, and were dropped."
                )
            if cut.filled <= _MOST_FILLED * cut.rows and cut.dropped <= TOLERATED_LOSS * cut.rows:
                reason = " ".join(["Unsloth cuts the rows as it tokenizes them.", *lines]).removesuffix(".")
                yield check_skipped(f"{self.name} of {name}", reason)
                continue
            remedy = "Raise max_length and the model's max_seq_length until the answers fit, or shorten the rows."
            details: dict[str, Any] = {"supervised_share_lost": None, "rows_share_lost": cut.dropped / cut.rows}
            details |= {"max_length": cut.limit, "suggested_max_length": None}
            found = finding("data_truncated", "\n".join([*lines, remedy]), dataset=name, **details)
            yield from if_used(run.trainer, name, [found])
