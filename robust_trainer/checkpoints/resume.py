"""Chooses the checkpoint to resume from, and reads the guard's state in it. It deletes no checkpoint."""

import os
from dataclasses import dataclass, field, replace
from pathlib import Path

from ..context import Context
from ..incidents import Incident, check_skipped, fault, finding, listed
from ..upstream import layout, saving
from . import good, leftovers, overwrite, stored
from .record import STATE_FILE, Record


@dataclass
class Origin:
    """Where a run starts: afresh, or from a checkpoint and the guard's state in it."""

    checkpoint: Path | None = None
    record: Record = field(default_factory=Record)
    passed_over: list[Path] = field(default_factory=list)


def examine(context: Context, checkpoint: Path, must_be_good: bool = False) -> tuple[str | None, list[str]]:
    """Why some rank cannot use the checkpoint, and the files that have changed since it was saved.

    Every rank must call this. Nodes may not share a disk, so each rank looks at the files that it would load.
    """
    rank, world = context.ranks.rank, context.ranks.world

    def is_mine(name: str) -> bool:
        return (owner := layout.rank_of(name)) is None or owner % world == rank

    found = good.contents(checkpoint, thorough=True, wanted=is_mine)
    record, own = found.record, found.objection() if must_be_good else found.defect()
    if own and saving.has_own_reader(context.trainer) and not must_be_good and not found.changed:
        own = layout.unfinished(checkpoint)
    if not own and record.all_ranks:
        own = layout.rank_defect(checkpoint, rank, world)
    if not own:
        as_scanned = record.files.keys() - found.changed if record.weights_finite and record.optimizer_finite else ()
        files = [checkpoint / name for name in layout.loadable_files(checkpoint) if is_mine(name)]
        own = stored.flaw(context, files, {checkpoint / name for name in as_scanned})

    reasons, changes = zip(*context.ranks.gather((own, found.changed)), strict=True)
    first = next((rank for rank, reason in enumerate(reasons) if reason), None)
    reason = None if first is None else f"{reasons[first]}{f' on rank {first}' * (not all(reasons))}"
    return reason, sorted(set().union(*changes))


def choose(context: Context, requested: bool | str | os.PathLike[str]) -> Origin:
    """Settles where the run starts, and records what there is to say about it."""
    folder, named = context.output_dir, None if isinstance(requested, bool) else Path(requested)
    if context.trainer.args.should_save:
        for each in {folder, folder if named is None else named.parent}:
            overwrite.recover(each)
    own = layout.checkpoints(folder)
    everyones = context.ranks.gather((own, [path.name for path in leftovers.ahead_of_latest_run(own)]))
    left_over = everyones[0][1]
    steps = {layout.step_of(path) or 0: path.name for paths, _ in everyones for path in paths}
    steps = {step: name for step, name in steps.items() if name not in left_over}
    candidates = [folder / steps[step] for step in sorted(steps, reverse=True)]
    # `get_last_checkpoint` may name another folder on each node.
    if named and (left_over or not context.ranks.any(any(named.resolve() == each.resolve() for each in own[:1]))):
        return _named(context, named, candidates)

    chosen, changed, passed_over = _first_usable(context, candidates)
    origin = starting_from(context, chosen, list(passed_over))
    if passed_over:
        why = "; ".join(f"{path.name} ({reason})" for path, reason in passed_over.items())
        outcome = (
            f"Resuming from {chosen}. Nothing was deleted."
            if chosen
            else f"No usable checkpoint is left. {layout.NO_CHECKPOINT} {folder}: restore one from a backup, or "
            "start anew without resume_from_checkpoint."
        )
        context.journal.record(unusable(f"passed over {why}.\n{outcome}", passed_over, chosen, fatal=not chosen))
    if chosen and left_over:
        reasons = dict.fromkeys((folder / name for name in left_over), "an earlier run left it")
        message = f"passed over {listed(left_over)}, which an earlier run left.\nResuming from {chosen}."
        context.journal.record(replace(unusable(message, reasons, chosen), severity="info"))
    if chosen:
        _say_what_changed(context, chosen, changed)
    return origin


def starting_from(context: Context, checkpoint: Path | None, passed_over: list[Path]) -> Origin:
    """Every rank must call this. The run takes over the id of the one that saved `checkpoint`."""
    record = read_record(context, checkpoint) if checkpoint else Record()
    context.journal.history.run = record.run or context.journal.history.run
    return Origin(checkpoint, record, passed_over)


def read_record(context: Context, checkpoint: Path) -> Record:
    """The guard's state in a checkpoint, as the first rank reads it; or a clean one, and the run says why."""
    try:
        record, problems = Record.read(checkpoint), []
    except (OSError, ValueError) as error:
        record, problems = Record(), [check_skipped(f"Restoring the guard's state from {STATE_FILE}", error)]
    record, problems = context.ranks.gather((record, problems))[0]
    context.journal.record_all(problems)
    return record


def _first_usable(context: Context, candidates: list[Path]) -> tuple[Path | None, list[str], dict[Path, str]]:
    """The first candidate that all ranks accept, its changed files, and the reasons against those before it."""
    passed_over: dict[Path, str] = {}
    for candidate in candidates:
        reason, changed = examine(context, candidate)
        if reason is None:
            return candidate, changed, passed_over
        passed_over[candidate] = reason
    return None, [], passed_over


def _named(context: Context, named: Path, candidates: list[Path]) -> Origin:
    if context.ranks.any(saving.has_own_reader(context.trainer) and not named.exists()):  # it may fetch the folder
        return Origin(named)
    reason, changed = examine(context, named)
    if reason is None:
        origin = starting_from(context, named, [])
        _say_what_changed(context, named, changed)
        return origin
    usable, _, _ = _first_usable(context, candidates)
    offer = f"Pass resume_from_checkpoint={str(usable)!r}, the newest usable one" if usable else "output_dir has none"
    incident = unusable(f"{layout.NO_CHECKPOINT} {named}: {reason}.\n{offer}.", {named: reason}, usable, fatal=True)
    context.journal.record(incident)
    raise fault(incident)  # a lower severity changes how it is reported, and does not load what cannot be used


def unusable(message: str, passed_over: dict[Path, str], usable: Path | None, fatal: bool = False) -> Incident:
    return finding(
        "checkpoint_unusable",
        message,
        severity="error" if fatal else None,
        passed_over={str(path): reason for path, reason in passed_over.items()},
        checkpoint=usable and str(usable),
    )


def _say_what_changed(context: Context, checkpoint: Path, changed: list[str]) -> None:
    lost_state = {name for name in (layout.OPTIMIZER, layout.SCHEDULER) if not (checkpoint / name).exists()}
    if names := context.ranks.gather([name for name in changed if name not in lost_state])[0]:  # `Continuity` says that
        message = (
            f"{checkpoint} has changed since it was saved: {listed(names)}. It loads and is finite, so the run goes on "
            "from it.\nIf you did not edit it, the disk or a copy damaged it: resume from an earlier checkpoint."
        )
        context.journal.record(finding("resume_mismatch", message, checkpoint=str(checkpoint), files=names))
