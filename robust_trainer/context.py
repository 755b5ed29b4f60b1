"""What all the guards of one `train()` call share."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

from .config import GuardConfig
from .hardware.collectives import Ranks
from .incidents import Incident, check_skipped
from .journal import Journal
from .upstream.engines import Engine, engine_of


class Context:
    """The trainer, its settings, its ranks and its journal.

    A finding that every rank makes goes straight to `journal`. One that a rank may make alone goes to `post`, and
    waits there for the next collective, so that all ranks record it, and raise for it, together.
    """

    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer
        self.config: GuardConfig = trainer.guard
        self.ranks = Ranks(trainer.args.device, trainer.args.world_size > 1)
        self.journal = Journal(
            trainer.incidents, self.config, Path(trainer.args.output_dir), trainer.args.process_index == 0
        )
        self.engine: Engine = engine_of(trainer)
        self.mail: list[Incident] = []

    @property
    def steps_done(self) -> int:
        """The number of the last step that ended."""
        return int(self.trainer.state.global_step)

    def allows(self, feature: str) -> bool:
        """Whether the engine has this feature. If not, the run says so, once."""
        if feature not in self.engine.features:
            self.journal.record(check_skipped(feature, f"it is not available under {self.engine.name}"))
        return feature in self.engine.features

    def post(self, findings: list[Incident], step: int) -> None:
        """Hands in findings of this rank."""
        self.mail += [replace(each, step=step) for each in findings]
        if self.ranks.world == 1:
            self.deliver()

    def deliver(self) -> None:
        """Records what the ranks have posted. Every rank must call this."""
        mail, self.mail = self.mail, []
        senders: dict[tuple[str, str], tuple[Incident, list[int]]] = {}
        for rank, findings in enumerate(self.ranks.gather(mail)):
            for each in findings:
                senders.setdefault((each.code, each.message), (each, []))[1].append(rank)
        self.journal.record_all(
            replace(each, details=each.details | {"ranks": ranks}) if self.ranks.world > 1 else each
            for each, ranks in senders.values()
        )
