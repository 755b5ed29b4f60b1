"""Says what a checkpoint folder is: whose, scheduled or a rescue, complete, and fit to go on from.

Retention, a resume, a rollback and the report all go by this one record. It keeps what was checked and found wrong
apart from what could not be checked: a read that fails says nothing against the file. It imports no torch, because the
tensors were judged when they were saved, and that verdict holds while their files are unchanged.
"""

from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from ..checks import stored_names
from ..runtime.files import with_retry
from ..upstream.transformers import layout
from .state_file import STATE_FILE, Digest, SavedState

BAD_OPTIMIZER = "its optimizer state is not finite"
_READERS = 4  # threads


@dataclass(frozen=True)
class Checkpoint:
    """What is known of one checkpoint folder.

    Attributes:
        path: The folder.
        state: The guard's state in it. It is clean for a stock checkpoint, and where the file cannot be used.
        saved_at: When it was saved, in seconds since 1970.
        defect: Why it cannot be loaded; empty if nothing was found.
        changed: The files that are no longer as they were saved.
        unchecked: What could not be checked, and why; empty if everything was.
    """

    path: Path
    state: SavedState = field(default_factory=SavedState)
    saved_at: float = 0.0
    defect: str = ""
    changed: list[str] = field(default_factory=list)
    unchecked: str = ""

    @property
    def step(self) -> int:
        return layout.step_of(self.path) or 0

    @property
    def run(self) -> str | None:
        """The guard's id for the run that saved it; `None` for a stock run's, and where it is not known."""
        return self.state.run or None

    @property
    def objection(self) -> str:
        """What is known against going on from it; empty if nothing is."""
        if not self.state.weights_finite:
            return "its weights are not finite"
        if not self.state.optimizer_finite:
            return BAD_OPTIMIZER
        altered = [f"{name} has changed since it was saved" for name in self.changed if layout.holds_tensors(name)]
        return self.state.failing or self.defect or next(iter(altered), "")

    @property
    def is_good(self) -> bool:
        """Whether it was checked, and nothing speaks against it."""
        return not self.objection and not self.unchecked


def identify(path: Path) -> Checkpoint:
    """Says whose a checkpoint is and when it was saved. It reads only the guard's own file."""
    try:
        found = Checkpoint(path, state=SavedState.read(path))
    except (OSError, ValueError) as error:
        found = Checkpoint(path, unchecked=f"{STATE_FILE} cannot be used ({error})")
    return replace(found, saved_at=found.state.saved_at or _written_at(path))


def inspect(path: Path, thorough: bool = False, wanted: Callable[[str], bool] = lambda _: True) -> Checkpoint:
    """Identifies a checkpoint, checks that it is complete, and compares the `wanted` files with their digests.

    A file whose size and time are the same counts as unchanged, unless the inspection is `thorough`.
    """
    found = identify(path)
    try:
        changed = with_retry(lambda: _changed_files(path, found.state.files, thorough, wanted))
        if found.state.own_loader and not changed:  # files for a loader of the user's own may have any format
            defect = with_retry(lambda: layout.unfinished(path))
        else:
            defect = with_retry(lambda: layout.defect(path))
    except OSError as error:
        return replace(found, unchecked=f"its files cannot be read ({error})")
    return replace(found, defect=defect or "", changed=changed)


def left_by_earlier_runs(checkpoints: Iterable[Checkpoint]) -> list[Checkpoint]:
    """Those at higher steps than the latest run has reached.

    A copy changes the times of files, so only the time in the guard's own file can make a lower step the latest.
    Another attempt at the same job is not left over, since it has done the same steps and more.
    A run that has only rescues, which stock would not have written, displaces only what is known to be another job's.
    """
    complete = [each for each in checkpoints if _has_trainer_state(each.path)]
    latest = max(complete, key=lambda each: each.state.saved_at, default=None)
    if latest is None or not latest.state.saved_at:
        return []
    ahead = [each for each in complete if each.step > latest.step and not each.unchecked]
    earlier = [each for each in ahead if each.saved_at < latest.saved_at]
    earlier = [each for each in earlier if each.run == latest.run or not each.state.is_same_job(latest.state)]
    if all(each.state.rescue for each in complete if each.run == latest.run):
        return [each for each in earlier if _are_different_jobs(each, latest)]
    return earlier


def _are_different_jobs(first: Checkpoint, second: Checkpoint) -> bool:
    """Whether two checkpoints record other jobs, or else show other numeric arguments or other data."""
    if first.state.job and second.state.job:
        return not first.state.is_same_job(second.state)
    if layout.saved_arguments(first.path) != layout.saved_arguments(second.path):
        return True
    data = [each.state.check_states().get(stored_names.IDENTITY) for each in (first, second)]
    return None not in data and data[0] != data[1]


def _has_trainer_state(path: Path) -> bool:
    with suppress(OSError):
        return (path / layout.TRAINER_STATE).is_file()
    return True


def _written_at(path: Path) -> float:
    for each in (path / layout.TRAINER_STATE, path):
        with suppress(OSError):
            return each.stat().st_mtime
    return 0.0


def _changed_files(
    path: Path, digests: Mapping[str, Digest], thorough: bool, wanted: Callable[[str], bool]
) -> list[str]:
    def has_changed(name: str) -> bool:
        file, saved = path / name, digests[name]
        if not file.exists():
            return layout.rank_of(name) is None  # another rank's file may be on another node
        if file.stat().st_size != saved.size:
            return True
        return Digest.of(file, known=None if thorough else saved).xxh3 != saved.xxh3

    names = list(filter(wanted, digests))
    if not thorough:
        return list(filter(has_changed, names))
    with ThreadPoolExecutor(_READERS) as pool:
        return [name for name, is_changed in zip(names, pool.map(has_changed, names), strict=True) if is_changed]
