"""The guard's own file in a checkpoint. Stock ignores it, and a checkpoint without it resumes with a clean state."""

from __future__ import annotations

import json
from contextlib import suppress
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from ..curves.divergence import Detector
from ..curves.rollouts import RolloutHealth
from ..upstream import layout
from .digests import Digest

STATE_FILE = "robust_trainer_state.json"
STATE_FORMAT = 1
# The checks whose states have fields of their own in this format.
MOVEMENT, ROLLOUTS = "The check that the weights move", "The check of the rollouts"


@dataclass
class Record:
    """The guard's state at a checkpoint. docs/checkpoints.md describes each field."""

    run: str = ""
    step: int = 0
    skipped_steps: int = 0
    consecutive_skips: int = 0
    rollbacks: int = 0
    weights_finite: bool = True
    progress_judged: bool = False
    best_non_finite_share: float = 0.0
    detector: dict[str, Any] | None = None
    rollouts: dict[str, Any] | None = None
    checks: dict[str, Any] | None = None
    rank_checks: dict[str, dict[str, Any]] = field(default_factory=dict)
    optimizer_finite: bool = True
    failing: str = ""
    own_loader: bool = False
    all_ranks: bool = True
    files: dict[str, Digest] = field(default_factory=dict)
    saved_at: float = 0.0
    inexact: str = ""
    severity: dict[str, str] = field(default_factory=dict)
    strict: bool = False

    def states(self, rank: int = 0) -> dict[str, Any]:
        """The states of a rank's checks, by their names."""
        return {
            MOVEMENT: self.progress_judged,
            **({ROLLOUTS: self.rollouts} if self.rollouts else {}),
            **(self.checks or {}),
            **self.rank_checks.get(str(rank), {}),
        }

    def with_states(self, states: dict[str, Any]) -> Record:
        others = dict(states)
        return replace(
            self, progress_judged=others.pop(MOVEMENT, False), rollouts=others.pop(ROLLOUTS, None), checks=others
        )

    def write(self, folder: Path) -> None:
        # In place, because a new file would change the folder's time, by which upstream's rotation goes.
        (folder / STATE_FILE).write_text(json.dumps({"format_version": STATE_FORMAT, **asdict(self)}))

    @classmethod
    def read(cls, folder: Path) -> Record:
        """A clean record if there is no file. Raises `ValueError` for one that this release cannot use."""
        if not (folder / STATE_FILE).is_file():
            return cls()
        stored = layout.read_json(folder / STATE_FILE)
        if not isinstance(stored, dict) or stored.get("format_version") != STATE_FORMAT:
            raise ValueError(f"{STATE_FILE} is not in format {STATE_FORMAT}; if a newer release wrote it, upgrade")
        record = cls(**{each.name: stored[each.name] for each in fields(cls) if each.name in stored})
        for name, default in asdict(cls()).items():
            value = getattr(record, name)
            expected = dict | None if default is None else int | float if type(default) is float else type(default)
            if not isinstance(value, expected) or (isinstance(value, int | float) and not 0 <= value < 2**63):
                raise ValueError(f"{name} in {STATE_FILE} has the wrong type or range")
        try:
            record.files = {name: Digest(*each) for name, each in record.files.items() if layout.is_known(name)}
            record.rank_checks = {rank: dict(each) for rank, each in record.rank_checks.items()}
            for rules, state in ((Detector(judge_loss=True), record.detector), (RolloutHealth(), record.rollouts)):
                if state:
                    rules.restore(state)
        except (LookupError, TypeError, AttributeError, OverflowError) as error:
            raise ValueError(f"{STATE_FILE} is damaged ({error!r})") from None
        return record


def record_in(checkpoint: Path) -> Record:
    """A clean one where the file cannot be used."""
    with suppress(OSError, ValueError):
        return Record.read(checkpoint)
    return Record()
