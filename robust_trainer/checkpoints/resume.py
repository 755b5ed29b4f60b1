"""Chooses the checkpoint to resume from, and reads the guard's state in it. It deletes no checkpoint.

A file that differs from its digest but is sound may be a deliberate edit, so the run warns and goes on. A checkpoint
that could not be checked is still taken, as under stock. One that was saved while its run was failing is passed over if
that run has a good one, unless the script gives its path.
"""

import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from ..guard.context import Context
from ..incidents import Incident, Severity, fault, finding
from ..messages.check_skipped import check_skipped
from ..messages.resume import earlier_attempt, files_have_changed
from ..runtime.text import listed
from ..upstream.transformers import layout, saving
from . import saved_tensors
from .inspect import Checkpoint, identify, inspect, left_by_earlier_runs
from .save import restore_previous
from .state_file import STATE_FILE, SavedState


@dataclass
class Origin:
    """Where a run starts: afresh, or from a checkpoint and the guard's state in it.

    Attributes:
        not_resumed: Why a plain `train()` has not gone on from what the folder holds.
    """

    checkpoint: Path | None = None
    state: SavedState = field(default_factory=SavedState)
    passed_over: list[Path] = field(default_factory=list)
    not_resumed: str = ""


def choose(context: Context, requested: bool | str | os.PathLike[str]) -> Origin:
    """Settles where the run starts, and records what there is to say about it. Every rank must call this."""
    folder = context.output_dir
    named = None if isinstance(requested, bool) else Path(requested)
    if context.trainer.args.should_save:
        for each in {folder, folder if named is None else named.parent}:
            restore_previous(each)

    here = layout.checkpoints(folder)
    left_over = context.ranks.from_first([each.path.name for each in left_by_earlier_runs(map(identify, here))])
    everyones = {folder / path.name for paths in context.ranks.gather(here) for path in paths}
    candidates = [path for path in everyones if path.name not in left_over]
    candidates.sort(key=lambda path: layout.step_of(path) or 0, reverse=True)

    if named is not None:
        # Scripts pass the path from `get_last_checkpoint`, which may name another folder on each node.
        is_newest = context.ranks.any(bool(here) and named.resolve() == here[0].resolve())
        if left_over or not is_newest:
            return _named(context, named, candidates)
    return _newest(context, candidates, left_over, takes_failing=named is not None)


def starting_from(context: Context, checkpoint: Path | None, passed_over: Iterable[Path] = ()) -> Origin:
    """The run takes over the id of the one that saved `checkpoint`. Every rank must call this."""
    state = read_state(context, checkpoint) if checkpoint else SavedState()
    context.journal.history.run = state.run or context.journal.history.run
    return Origin(checkpoint=checkpoint, state=state, passed_over=list(passed_over))


def read_state(context: Context, checkpoint: Path) -> SavedState:
    """The guard's state in a checkpoint, as the first rank reads it; or a clean one, and the run says why."""
    found = context.ranks.from_first(identify(checkpoint))
    if found.unchecked:
        reason = f"{found.unchecked}. So it is not known whether {checkpoint} was a good one"
        context.journal.record(check_skipped(f"Restoring the guard's state from {STATE_FILE}", reason))
    return found.state


def examine(context: Context, path: Path) -> Checkpoint:
    """Inspects a checkpoint thoroughly, tensors included. Every rank must call this, and all get the same record.

    Each rank reads its own files. Those that all ranks load are read once on each disk.
    """
    rank, world = context.ranks.rank, context.ranks.world
    views = context.ranks.gather(_view_of(path))
    is_first_on_disk = views.index(views[rank]) == rank

    def is_mine(name: str) -> bool:
        owner = layout.rank_of(name)
        return is_first_on_disk if owner is None else owner % world == rank

    found = inspect(path, thorough=True, wanted=is_mine)
    try:
        found = replace(found, defect=_why_unloadable(context, found, filter(is_mine, _loadable(path))))
    except OSError as error:
        found = replace(found, unchecked=found.unchecked or f"its files cannot be read ({error})")
    return _joined(context.ranks.gather(found), views)


def note_earlier_attempt(context: Context, folder: Path, origin: Origin) -> None:
    """Says that the folder holds a good checkpoint beyond the step at which this attempt starts."""
    found = _furthest_ahead(context, folder, origin) if context.ranks.rank == 0 else None
    if (found := context.ranks.from_first(found)) is None:
        return
    args = context.trainer.args
    has_limit = args.save_strategy != "no" and (args.save_total_limit or 0) > 0
    incident = earlier_attempt(found.path, step=context.steps_done, why=origin.not_resumed, has_limit=has_limit)
    is_unfinished = found.step < context.trainer.state.max_steps
    context.journal.record(incident, printed=has_limit or is_unfinished or bool(origin.not_resumed))


def unusable(
    message: str, *, passed_over: dict[Path, str], usable: Path | None, severity: Severity | None = None
) -> Incident:
    """The incident `checkpoint_unusable`."""
    return finding(
        "checkpoint_unusable",
        message,
        severity=severity,
        passed_over={str(path): reason for path, reason in passed_over.items()},
        checkpoint=usable and str(usable),
    )


def _newest(context: Context, candidates: list[Path], left_over: list[str], takes_failing: bool) -> Origin:
    folder = context.output_dir
    chosen, passed_over = _first_loadable(context, candidates)
    good = _good_instead(context, chosen, candidates) if chosen else None
    advice = "Nothing was deleted."
    if chosen and good and not takes_failing:
        passed_over[chosen.path] = chosen.state.failing
        advice += f" To go on from {chosen.path.name} all the same, pass its path."
        chosen, good = good, None

    origin = starting_from(context, chosen.path if chosen else None, passed_over)
    if passed_over:
        why = "; ".join(f"{path.name} ({reason})" for path, reason in passed_over.items())
        outcome = f"Resuming from {origin.checkpoint}. {advice}"
        if chosen is None:
            outcome = (
                f"No usable checkpoint is left. {layout.NO_CHECKPOINT} {folder}: restore one from a backup, or "
                "start anew without resume_from_checkpoint."
            )
        severity: Severity = "warning" if chosen else "error"
        message = f"passed over {why}.\n{outcome}"
        context.journal.record(unusable(message, passed_over=passed_over, usable=origin.checkpoint, severity=severity))
    if chosen and left_over:
        reasons = dict.fromkeys((folder / name for name in left_over), "an earlier run left it")
        message = f"passed over {listed(left_over)}, which an earlier run left.\nResuming from {chosen.path}."
        context.journal.record(unusable(message, passed_over=reasons, usable=chosen.path, severity="info"))
    if chosen:
        _say_doubts(context, chosen, good)
    return origin


def _named(context: Context, named: Path, candidates: list[Path]) -> Origin:
    if context.ranks.any(saving.has_own_reader(context.trainer) and not named.exists()):  # it may fetch the folder
        return Origin(checkpoint=named)
    found = examine(context, named)
    if not found.defect:
        origin = starting_from(context, named)
        _say_doubts(context, found, _good_instead(context, found, candidates))
        return origin

    other, _ = _first_loadable(context, candidates)
    usable = other.path if other else None
    offer = f"Pass resume_from_checkpoint={str(usable)!r}, the newest usable one" if usable else "output_dir has none"
    message = f"{layout.NO_CHECKPOINT} {named}: {found.defect}.\n{offer}."
    incident = unusable(message, passed_over={named: found.defect}, usable=usable, severity="error")
    context.journal.record(incident)
    raise fault(incident)  # a lower severity changes how it is reported, and does not load what cannot be used


def _first_loadable(context: Context, candidates: list[Path]) -> tuple[Checkpoint | None, dict[Path, str]]:
    """The first candidate that all ranks can load, and the reasons against those before it."""
    passed_over: dict[Path, str] = {}
    for candidate in candidates:
        found = examine(context, candidate)
        if not found.defect:
            return found, passed_over
        passed_over[candidate] = found.defect
    return None, passed_over


def _good_instead(context: Context, failing: Checkpoint, candidates: list[Path]) -> Checkpoint | None:
    """For a checkpoint that was saved while its run was failing: that run's newest good one before it."""
    if not failing.state.failing:
        return None
    for path in candidates:
        known = context.ranks.from_first(identify(path))
        is_earlier = known.step < failing.step and known.state.run in ("", failing.state.run)
        if is_earlier and not known.objection and not (found := examine(context, path)).objection:
            return found
    return None


def _say_doubts(context: Context, chosen: Checkpoint, good: Checkpoint | None) -> None:
    """Says what speaks against the checkpoint that the run goes on from."""
    path, journal = chosen.path, context.journal
    if good is not None:
        message = (
            f"{path} is not a good checkpoint ({chosen.state.failing}). It was named, so the run goes on from it.\n"
            f"To go back to the last good one, {good.path}, pass resume_from_checkpoint=True."
        )
        journal.record(unusable(message, passed_over={}, usable=good.path))
    if chosen.unchecked and STATE_FILE not in chosen.unchecked:  # `read_state` says that
        journal.record(check_skipped(f"The check of {path}", chosen.unchecked))
    is_lost = [name for name in (layout.OPTIMIZER, layout.SCHEDULER) if not os.path.exists(path / name)]
    edited = [name for name in chosen.changed if name not in is_lost]  # `Continuity` names those that are lost
    if names := context.ranks.from_first(edited):
        journal.record(files_have_changed(path, names))


def _view_of(path: Path) -> list[tuple[str, int, int]]:
    """A value that is the same for the ranks that share a disk. A copy cannot keep the time of a file's last change."""
    with suppress(OSError):
        shared = [name for name in layout.known_files(path) if layout.rank_of(name) is None]
        stats = {name: (path / name).stat() for name in shared}
        return [(name, stat.st_size, stat.st_ctime_ns) for name, stat in stats.items()]
    return []


def _loadable(path: Path) -> list[str]:
    with suppress(ValueError):  # an index that is cut off, which is a defect of its own
        return layout.loadable_files(path)
    return []


def _why_unloadable(context: Context, found: Checkpoint, names: Iterable[str]) -> str:
    """Why this rank cannot go on from the checkpoint and these of its files. Raises `OSError` if a read fails."""
    path, state = found.path, found.state
    defect: str | None = found.defect
    if defect and saving.has_own_reader(context.trainer) and not found.changed:
        defect = layout.unfinished(path)
    if not defect and state.all_ranks:
        defect = layout.rank_defect(path, context.ranks.rank, context.ranks.world)
    if not defect:
        is_vouched_for = state.weights_finite and state.optimizer_finite and not found.unchecked
        unchanged = state.files.keys() - found.changed if is_vouched_for else set()
        defect = saved_tensors.flaw(context, [path / name for name in names], {path / name for name in unchanged})
    return defect or ""


def _joined(everyones: list[Checkpoint], views: list[list[tuple[str, int, int]]]) -> Checkpoint:
    """The first rank's record, with what any rank has found."""
    defect = ""
    if faulty := [rank for rank, each in enumerate(everyones) if each.defect]:
        defect = everyones[faulty[0]].defect
        if any(view != views[0] for view in views):
            defect += f" on rank {faulty[0]}"
    return replace(
        everyones[0],
        defect=defect,
        changed=sorted({name for each in everyones for name in each.changed}),
        unchecked=next((each.unchecked for each in everyones if each.unchecked), ""),
    )


def _furthest_ahead(context: Context, folder: Path, origin: Origin) -> Checkpoint | None:
    with suppress(OSError):
        for path in layout.checkpoints(folder):
            if (layout.step_of(path) or 0) <= context.steps_done:
                break
            if path not in origin.passed_over and (found := inspect(path)).is_good:
                return found
    return None
