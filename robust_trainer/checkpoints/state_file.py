"""The guard's own file in a checkpoint. Stock ignores it, and a checkpoint without it resumes with a clean state."""

from __future__ import annotations

import hashlib
import json
import os
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from ..checks import stored_names
from ..curves.divergence import Detector
from ..curves.rollouts import RolloutHealth
from ..runtime.files import decode, replacing, with_retry
from ..runtime.job import FirstResults
from ..upstream.transformers import layout

STATE_FILE = "robust_trainer_state.json"
STATE_FORMAT = 1
# Where 0.1.0 and 0.2.0 stored the states of these checks.
_CHECKS_IN_FIELDS = {"progress_judged": stored_names.MOVEMENT, "rollouts": stored_names.ROLLOUTS}


class Digest(NamedTuple):
    """A file's XXH3 hash, its size, and its time in nanoseconds."""

    xxh3: str
    size: int
    modified: int

    @classmethod
    def of(cls, file: Path, known: Digest | None = None) -> Digest:
        """Hashes a file, unless its size and its time are still those of the `known` digest."""
        import xxhash  # not at the top: `run` imports no library before the script does

        stat = file.stat()
        if known is not None and (known.size, known.modified) == (stat.st_size, stat.st_mtime_ns):
            return known
        algorithm: Any = xxhash.xxh3_64
        with file.open("rb") as stream:
            xxh3 = hashlib.file_digest(stream, algorithm).hexdigest()
        return cls(xxh3=xxh3, size=stat.st_size, modified=stat.st_mtime_ns)


@dataclass
class SavedState:
    """The guard's state at a checkpoint. docs/files.md describes each field."""

    run: str = ""
    step: int = 0
    skipped_steps: int = 0
    consecutive_skips: int = 0
    rollbacks: int = 0
    weights_finite: bool = True
    best_non_finite_share: float = 0.0
    detector: dict[str, Any] | None = None
    checks: dict[str, Any] | None = None
    rank_checks: dict[str, dict[str, Any]] = field(default_factory=dict)
    optimizer_finite: bool = True
    failing: str = ""
    own_loader: bool = False
    all_ranks: bool = True
    files: dict[str, Digest] = field(default_factory=dict)
    saved_at: float = 0.0
    rescue: bool = False
    pending: list[str] = field(default_factory=list)
    inexact: str = ""
    severity: dict[str, str] = field(default_factory=dict)
    strict: bool = False
    by_clock: bool = False
    job: dict[str, str] = field(default_factory=dict)
    first_results: FirstResults | None = None

    def is_same_job(self, other: SavedState) -> bool:
        """Whether both record a job, and nothing that they record tells the two apart."""
        results = [each.first_results for each in (self, other)]
        return bool(self.job) and self.job == other.job and (None in results or results[0] == results[1])

    def check_states(self, rank: int = 0) -> dict[str, Any]:
        """The states of a rank's checks, by their names."""
        return (self.checks or {}) | self.rank_checks.get(str(rank), {})

    def write(self, checkpoint: Path) -> None:
        """Replaces the file in one move. The draft lies outside the checkpoint, which an upload may be reading."""
        before = checkpoint.stat()
        with replacing(checkpoint / STATE_FILE, drafts=checkpoint.resolve().parent) as draft:
            draft.write_text(json.dumps({"format_version": STATE_FORMAT, **asdict(self)}))
        with suppress(OSError):  # a stock trainer rotates by the folder's time
            os.utime(checkpoint, ns=(before.st_atime_ns, before.st_mtime_ns))

    @classmethod
    def read(cls, checkpoint: Path) -> SavedState:
        """The state in a checkpoint; a clean one if there is no file.

        Raises `OSError` if the file cannot be read, and `ValueError` if this release cannot use it.
        """
        try:
            stored = with_retry(lambda: layout.read_json(checkpoint / STATE_FILE))
        except (FileNotFoundError, NotADirectoryError):
            return cls()
        state = decode(stored, cls, STATE_FORMAT)
        migrated = {name: stored[key] for key, name in _CHECKS_IN_FIELDS.items() if stored.get(key)}
        state.checks = migrated | (state.checks or {})
        state.files = {name: digest for name, digest in state.files.items() if layout.is_known(name)}
        try:
            if state.detector:
                Detector(judge_loss=True).restore(state.detector)
            if rollouts := state.checks.get(stored_names.ROLLOUTS):
                RolloutHealth().restore(rollouts)
        except (LookupError, TypeError, AttributeError, OverflowError) as error:
            raise ValueError(f"it is damaged: {error!r}") from None
        return state
