"""The data checks of one trainer, behind the few calls that the mixin makes. Findings are returned, never raised."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from ..incidents import Incident, check_skipped
from ..upstream import collation, sft
from . import batches, isolation, watcher
from .expectations import TRAINING_SET, Expectations, datasets_of, evaluation_name, expectations, is_stream
from .plan import plan, report
from .rows import RowRules
from .shares import Gather, Job, Verdicts
from .streams import CheckedCollator, Mailbox

_WATCHED = (*batches.CODES, "malformed_row", "no_supervised_tokens")


class DataGuard:
    """Made before upstream's `__init__`. It reads `trainer.guard` and the trainer's data only when it is called."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = weakref.ref(trainer)  # `del trainer` must free its device memory at once, as in stock
        self._records: list[sft.Preparation] = []
        self._unobserved: list[Incident] = []
        self._verdicts = Verdicts()
        self._probed: tuple[object, list[Incident]] | None = None
        self._watcher: watcher.Watcher | None = None
        self._pending: list[Incident] = []
        self._mailboxes: list[Mailbox] = []
        self._untap: Callable[[], None] | None = None

    @property
    def trainer(self) -> Any:
        return self._trainer()

    def of(self, trainer: Any) -> DataGuard:
        """This guard, or a new one if `trainer` is a shallow copy of the trainer that it belongs to."""
        return self if self.trainer is trainer else DataGuard(trainer)

    def __getstate__(self) -> dict[str, Any]:
        # The oldest trl hashes the whole trainer into the datasets fingerprint, so none of our state may show.
        return {"trainer": self.trainer}

    def __setstate__(self, state: dict[str, Any]) -> None:
        DataGuard.__init__(self, state["trainer"])

    def prepare(self, upstream_prepare: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Calls SFT's `_prepare_dataset` and notes what it packs or truncates, for `check` to judge."""
        if sft.is_constructed(self.trainer):
            return upstream_prepare(*args, **kwargs)
        try:
            record = sft.describe(args, kwargs)
        except Exception as error:
            self._unobserved = [check_skipped("The audit of dataset preparation", error)]
            return upstream_prepare(*args, **kwargs)
        with sft.observing(self.trainer, record):
            record.prepared = upstream_prepare(*args, **kwargs)
        self._records.append(record)
        return record.prepared

    def check(self, rank: int = 0, world: int = 1, gather: Gather = lambda mine: [mine]) -> list[Incident]:
        """Everything that can be known without a step. Each rank reads its share and calls `gather` exactly once."""
        jobs: list[Job] = []
        found, expected = list(self._unobserved), None
        try:
            expected = expectations(self.trainer)
            for item in plan(self.trainer, expected, self._named_records()):
                if isinstance(item, Incident):
                    found.append(item)
                else:
                    jobs.append(item)
        except Exception as error:
            found.append(check_skipped("The check of the data", error))
        verdicts = self._verdicts.reach(jobs, rank, world, gather)
        found = self._attempt("The check of the data", lambda: report(self.trainer, verdicts)) + found
        if expected is not None and rank == 0 and self.trainer.guard.wants("packing_leak"):
            found += self._probe(expected)
        return self._wanted(found)

    def preview(self) -> list[Incident]:
        """The checks of the first batches, on batches that are collated for the purpose."""

        def run() -> list[Incident]:
            expected = expectations(self.trainer)
            possible = self._watches(expected) and self.trainer.train_dataset is not None
            return watcher.preview(self.trainer, expected) if possible else []

        return self._wanted(self._attempt(watcher.CHECK, run))

    def start(self) -> None:
        """A training loop begins, and has made its dataloader but read nothing from it."""
        self.stop()
        self._pending = self._attempt(watcher.CHECK, self._start)

    def watch(self, inputs: Any) -> list[Incident]:
        """The findings that this collated micro-batch settles, and those about streamed rows."""
        found, self._pending = self._pending, []
        if self._records and not self._records[-1].released:
            for record in self._records:
                record.release()
        if (current := self._watcher) is not None:
            self._watcher = None
            try:
                found += current.see(inputs)
                self._watcher = None if current.done else current
            except Exception as error:
                found.append(check_skipped(watcher.CHECK, error))
        for mailbox in self._mailboxes:
            found += mailbox.collect()
        return self._wanted(found) if found else found

    def finish(self) -> list[Incident]:
        """The loop has ended: the verdicts that were still open."""
        found = self._pending + [incident for mailbox in self._mailboxes for incident in mailbox.collect()]
        if self._watcher is not None:
            found += self._attempt(watcher.CHECK, self._watcher.close)
        self.stop()
        return self._wanted(found)

    def stop(self) -> None:
        """Detaches from the trainer, with no verdict. `finish` does this too."""
        if self._untap is not None:
            self._untap()
        self._watcher, self._untap, self._pending, self._mailboxes = None, None, [], []

    def _named_records(self) -> dict[str, sft.Preparation]:
        """Upstream prepares the training set first, and calls a lone evaluation set "eval"."""
        names = datasets_of(self.trainer)
        named = {}
        for number, record in enumerate(self._records):
            name = evaluation_name(record.key if evaluation_name(record.key) in names else None)
            named[TRAINING_SET if (number, record.key) == (0, "train") else name] = record
        return named

    def _probe(self, expected: Expectations) -> list[Incident]:
        trainer = self.trainer
        subject = id(trainer.model), id(trainer.data_collator), id(trainer.train_dataset)
        if self._probed is None or self._probed[0] != subject:
            self._probed = subject, self._attempt(isolation.CHECK, lambda: isolation.probe(trainer, expected))
        return self._probed[1]

    def _watches(self, expected: Expectations) -> bool:
        return (
            expected.causal and collation.collates_labels(self.trainer) and any(map(self.trainer.guard.wants, _WATCHED))
        )

    def _start(self) -> list[Incident]:
        expected = expectations(self.trainer)
        if self._watches(expected):
            self._watcher = watcher.Watcher(self.trainer, expected)
        streams = [name for name, dataset in datasets_of(self.trainer).items() if is_stream(dataset)]
        rules = RowRules(expected, expected.reaching(None))
        if "input_ids" not in rules.reaching or not self.trainer.guard.wants("malformed_row"):
            return []
        if set(streams) - {TRAINING_SET}:
            self._untap = collation.wrap_evaluation_collators(self.trainer, self._tap(rules, "the evaluation stream"))
        if TRAINING_SET in streams:
            tapped = collation.wrap_training_collator(self.trainer, self._tap(rules, "the training stream"))
            return [] if tapped else [check_skipped("Row validation of the training stream", "its loader is unknown")]
        return []

    def _tap(self, rules: RowRules, name: str) -> Callable[[Any], CheckedCollator]:
        self._mailboxes.append(Mailbox(max(self.trainer.args.dataloader_num_workers, 1)))
        return partial(CheckedCollator, rules=rules, name=name, mailbox=self._mailboxes[-1])

    def _wanted(self, found: Iterable[Incident]) -> list[Incident]:
        return [incident for incident in found if self.trainer.guard.wants(incident.code)]

    @staticmethod
    def _attempt(check: str, run: Callable[[], list[Incident]]) -> list[Incident]:
        try:
            return run()
        except Exception as error:
            return [check_skipped(check, error)]
