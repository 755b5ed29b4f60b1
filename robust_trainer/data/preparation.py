"""What SFT's preparation did to a dataset: the summary, what was cut or discarded, and the proof of its packing."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from ..incidents import Incident, check_skipped, finding
from ..upstream.arrow import fingerprint
from ..upstream.sft import Preparation
from . import packing
from .documents import BOUNDARIES, packed_rows
from .expectations import TRAINING_SET
from .table import Table
from .tally import Tally, tally, total

CODES = ("data_summary", "data_truncated", "packing_corrupt", "packing_dropped_input", "no_supervised_tokens")
TOLERATED_LOSS = 0.05


class _Share(NamedTuple):
    before: Tally
    after: Tally
    residue: int


@dataclass(frozen=True)
class PreparationJob:
    """Judges one `Preparation` of a stored dataset.

    Attributes:
        masks: The columns whose zeros the collator takes out of the loss.
        wanted: The `CODES` that the user has not ignored.
    """

    name: str
    record: Preparation
    masks: tuple[str, ...]
    eos_token_id: int | None
    wanted: tuple[str, ...]
    check = "The audit"

    @property
    def identity(self) -> object:
        return fingerprint(self.record.prepared), self.masks, self.eos_token_id, self.wanted

    @property
    def _source(self) -> Any:
        return self.record.prepared if self.record.source is None else self.record.source

    @property
    def _audits_packing(self) -> bool:
        known = self.record.strategy in packing.STRATEGIES and self.record.packed is not None
        return known and "packing_corrupt" in self.wanted

    def measure(self, rank: int, world: int) -> _Share:
        if self.record.released:
            raise LookupError("the unprepared rows were let go when training began")
        record, source, prepared = self.record, Table(self._source), Table(self.record.prepared)
        before = after = Tally()
        if {"data_summary", "data_truncated", "no_supervised_tokens"} & set(self.wanted):
            columns = ("labels", *self.masks)
            before = after = tally(source, columns, self.eos_token_id, source.share(rank, world))
            if record.source is not None:
                columns += ("seq_lengths",) if record.strategy == "bfd" else ()
                after = tally(prepared, columns, self.eos_token_id, prepared.share(rank, world))
        residue = 0
        if self._audits_packing and record.strategy and record.max_length:
            residue = packing.residue(source, Table(record.packed), record.strategy, record.max_length, rank, world)
        return _Share(before, after, residue)

    def conclude(self, shares: list[_Share]) -> list[Incident]:
        record = self.record
        before, after = total(share.before for share in shares), total(share.after for share in shares)
        found = [self._summary(before, after)]
        if record.source is None and record.max_length is not None:
            what = "truncate" if record.strategy is None else "pack"
            found.append(check_skipped(f"{self.check} of {self.name}", f"TRL's own code was not seen to {what} it"))
        elif record.strategy not in (None, *packing.STRATEGIES):
            found.append(check_skipped(f"{self.check} of {self.name}", f"it does not know {record.strategy!r}"))
        if self._audits_packing and not packing.balanced([share.residue for share in shares]):
            # The checksum only says that something is wrong. Naming it takes a pass over all the data.
            tables = Table(record.source), Table(record.packed)
            found += packing.audit(*tables, record.strategy, record.max_length, name=self.name).incidents
        if record.packed is not None and "packing_dropped_input" in self.wanted:
            found += self._dropped()
        if self.name == TRAINING_SET and before.rows and not after.predicted_tokens:
            found.append(self._nothing_supervised(before, after))
        elif record.source is not None:
            found += self._truncated(before, after)
        return found

    def _summary(self, before: Tally, after: Tally) -> Incident:
        record = self.record
        efficiency = None
        if record.strategy and record.max_length and after.rows:
            efficiency = after.tokens / (after.rows * record.max_length)
        pairs = [f"{before.counts()[key]:,} -> {count:,} {_WORDS[key]}" for key, count in after.counts().items()]
        message = f"{self.name}, before and after preparation: {', '.join(pairs)}."
        if efficiency is not None:
            message += f" Packing with {record.strategy!r} fills {efficiency:.1%} of max_length={record.max_length}."
        return finding(
            "data_summary",
            message,
            dataset=self.name,
            before=before.counts(),
            after=after.counts(),
            strategy=record.strategy,
            max_length=record.max_length,
            packing_efficiency=efficiency,
        )

    def _truncated(self, before: Tally, after: Tally) -> list[Incident]:
        record, rows = self.record, before.rows - before.lengths[0]
        cuts = record.strategy in (None, "bfd")
        cut = 1 - after.supervised_tokens / before.supervised_tokens if cuts and before.supervised_tokens else 0.0
        idle = rows - (after if cuts else before).supervised_documents
        idle_already = rows - before.supervised_documents
        if round(cut, 12) <= TOLERATED_LOSS and idle <= TOLERATED_LOSS * rows:
            return []
        enough, lines = before.length_that_keeps(0.99), []
        if cut > 0:
            lines.append(f"max_length={record.max_length} cut off {cut:.1%} of the supervised tokens of {self.name}.")
        if idle:
            lines.append(
                f"{idle:,} of {rows:,} rows ({idle / rows:.1%}) of {self.name} were dropped or left with nothing "
                "supervised."
            )
        if cut > 0 and enough > (record.max_length or 0):
            lines.append(f"max_length={enough} would keep 99% of the rows whole.")
        elif cut > 0:
            lines.append(f"A few very long rows (up to {max(before.lengths):,} tokens) hold that much: split them.")
        if idle_already:
            lines.append(f"{idle_already:,} had no label even before the cut: check the labels and loss masks.")
        details: dict[str, Any] = {"supervised_share_lost": cut, "rows_share_lost": idle / rows}
        details |= {"dataset": self.name, "max_length": record.max_length, "suggested_max_length": enough}
        return [finding("data_truncated", "\n".join(lines), **details)]

    def _nothing_supervised(self, before: Tally, after: Tally) -> Incident:
        limit, enough = self.record.max_length, before.length_that_keeps(0.99)
        if not before.predicted_tokens:
            return nothing_supervised(before.rows, before.supervised_tokens, emptied=not after.rows)
        dropped = ", and all the rows were dropped" if not after.rows else ""
        return finding(
            "no_supervised_tokens",
            f"{self.name} has no label to learn from: in each of its {before.rows:,} rows the prompt, or other masked "
            f"text, fills max_length={limit}, so every supervised token was cut off{dropped}.\n"
            f"max_length={enough} would keep 99% of the rows whole.",
            cause="truncation",
            rows=before.rows,
            emptied=not after.rows,
            max_length=limit,
            suggested_max_length=enough,
        )

    def _dropped(self) -> list[Incident]:
        given, found = Table(self.record.given), []
        if "input_ids" not in given.types:
            return []
        if "labels" not in Table(self.record.packed).types:
            row = packing.first_row_with_own_labels(given, self.masks)
            remedy = "Mark the supervised tokens in completion_mask and set completion_only_loss=True, or upgrade trl."
            found += [] if row is None else [packing.labels_dropped(self.name, row, remedy)]
        for block in given.blocks(BOUNDARIES) if given.types.keys() & set(BOUNDARIES) else ():
            if len(rows := packed_rows(block)):
                row = block.first + int(rows[0])
                column = next(name for name in BOUNDARIES if name in given.types)
                message = (
                    f"{self.name} was packed already (row {row} holds several documents), and packing it again erased "
                    "those boundaries, so its documents attend to each other.\n"
                    "Set packing=False and padding_free=True, with the boundaries in seq_lengths."
                )
                return [*found, finding("packing_dropped_input", message, dataset=self.name, column=column, row=row)]
        return found


_WORDS = {"rows": "rows", "tokens": "tokens", "supervised_tokens": "supervised", "eos_tokens": "end-of-sequence"}


def nothing_supervised(rows: int, first_tokens: int, emptied: bool = False) -> Incident:
    """For a training set that never had a label. `first_tokens` counts the labels that nothing predicts."""
    why = "only first tokens are labelled, and nothing predicts those" if first_tokens else "every token is masked"
    return finding(
        "no_supervised_tokens",
        f"{TRAINING_SET} has no label to learn from: in its {rows:,} rows, {why}.\n"
        "A label of -100, or a 0 in completion_mask or assistant_masks, takes a token out of the loss. "
        "Check the code that builds them, and that the texts are not empty.",
        cause="masked",
        rows=rows,
        emptied=emptied,
    )


@dataclass(frozen=True)
class SupervisionJob:
    """Looks for one label in a training set. `columns` names the labels and loss masks that apply."""

    dataset: Any
    columns: tuple[str, ...]
    provable: bool
    name = TRAINING_SET
    check = "The search for labels"
    identity = None

    def measure(self, rank: int, world: int) -> Tally:
        table = Table(self.dataset)
        first = tally(table, self.columns, None, range(min(len(table), 64)))
        return first if first.predicted_tokens else tally(table, self.columns, None, range(len(table)))

    def conclude(self, shares: list[Tally]) -> list[Incident]:
        counts = total(shares)
        if counts.predicted_tokens or not counts.rows:
            return []
        found = nothing_supervised(counts.rows, counts.supervised_tokens)
        return [found if self.provable else replace(found, severity="warning")]


def one_summary(summaries: list[Incident]) -> Incident:
    """The first summary, with those of the evaluation sets as further lines and under `details["others"]`."""
    first, *others = summaries
    message = "\n".join(each.message for each in summaries)
    return finding("data_summary", message, **first.details, others=[each.details for each in others])
