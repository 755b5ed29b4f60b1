"""Finds the run that a path stands for. An output folder may hold what several runs left, and only the last counts."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from ..checkpoints.inspect import Checkpoint, identify, inspect
from ..checkpoints.state_file import STATE_FILE, SavedState
from ..curves.log import Log, count
from ..incidents import INCIDENTS_FILE, SEVERITIES, Incident
from ..monitor.status import Status
from ..runtime.files import LOG_FILE, STATUS_FILE
from ..upstream.transformers import layout
from ..upstream.transformers.layout import TRAINER_STATE
from .files import Line, UnusableInput, read_copied_log, read_incidents, read_log


@dataclass
class RunFiles:
    """What one run left behind. `source` is the file that `log` came from, and `checkpoints` are newest first."""

    path: Path
    log: Log = field(default_factory=Log)
    source: Path | None = None
    incidents: list[Incident] = field(default_factory=list)
    checkpoints: list[Checkpoint] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    status: Status | None = None

    @property
    def severity(self) -> dict[str, str]:
        """The run's own `GuardConfig.severity`."""
        levels = ("ignore", *SEVERITIES)
        return {code: level for code, level in self._settings().severity.items() if level in levels}

    @property
    def strict(self) -> bool:
        """The run's own `GuardConfig.strict`."""
        return self._settings().strict

    def _settings(self) -> Status | SavedState:
        if self.status is not None:
            return self.status
        return self.checkpoints[0].state if self.checkpoints else SavedState()


def load(path: Path) -> RunFiles:
    """The run behind an output folder, a checkpoint, or a file in either."""
    if not path.exists():
        raise UnusableInput(f"{path} does not exist. Give an output folder, a checkpoint or a {TRAINER_STATE}.")
    if not path.is_dir() and path.name not in (TRAINER_STATE, INCIDENTS_FILE, STATUS_FILE, LOG_FILE):
        return RunFiles(path, read_log(path), path)
    folder = path if path.is_dir() else path.parent
    if layout.step_of(folder) is None and layout.step_of(folder.resolve()) is not None:
        folder = folder.resolve()  # "." or a link such as "latest"
    if layout.step_of(folder) is not None and (folder / TRAINER_STATE).exists():
        return _up_to(path, identify(folder))
    if layout.step_of(folder) is not None and (folder.parent / INCIDENTS_FILE).exists():  # it is half written
        folder = folder.parent
    return _latest(path, folder)


def _up_to(path: Path, named: Checkpoint) -> RunFiles:
    """The run as far as it had come at the checkpoint `named`."""
    source, folder = named.path / TRAINER_STATE, named.path.parent
    run = RunFiles(path, read_log(source), source)
    older = [each for each in map(identify, layout.checkpoints(folder)) if each.step < named.step]
    records = _records(folder, run) if named.run or (named.path / STATE_FILE).exists() else []
    if named.run is None and records:  # its state file is damaged
        named = replace(named, state=replace(named.state, run=records[-1].run or ""))
    run.checkpoints = [named, *(each for each in older if each.run in (named.run, None))]
    for record in records:
        incident = record.incident
        if record.run == named.run and (count(incident.details.get("onset")) or incident.step) <= named.step:
            run.incidents.append(incident)
        elif record.run == named.run and incident.severity != "info" and not run.notes:
            run.notes.append(f"The run had warnings after this checkpoint. To see them, report on {folder}.")
    return run


def _latest(path: Path, folder: Path) -> RunFiles:
    run = RunFiles(path)
    records = _records(folder, run)
    everything = [identify(each) for each in layout.checkpoints(folder)]
    status = _status(folder, everything, run)
    identity = status.run if status else _latest_identity(folder, records, everything)
    mine = [record for record in records if record.run == identity]
    run.incidents = [record.incident for record in mine]
    run.checkpoints = _belonging(everything, identity, run.incidents)
    if identity is None:
        run.checkpoints = _without_leftovers(run.checkpoints)
    failure = _read_newest(run, [each.path / TRAINER_STATE for each in run.checkpoints])

    run.status, copy = status, folder / LOG_FILE
    if status and copy.is_file() and (copied := read_copied_log(copy, status)).rows:
        copied.best_checkpoint, copied.best_metric = run.log.best_checkpoint, run.log.best_metric
        if copied.last_step > run.log.last_step:
            run.log, run.source = copied, copy

    final = folder / TRAINER_STATE
    if final.exists():
        began = mine[0].time if mine else status.began if status else None
        if path == final or run.source or began is None or final.stat().st_mtime >= began - 1:
            failure = _prefer_final(run, final, named=path == final) or failure
    if not run.source and not run.incidents and not run.status:
        if run.notes and not failure:
            raise UnusableInput(f"{run.notes[0]} Each line must be one JSON object, as the guard writes them.")
        raise failure or UnusableInput(
            f"{folder} holds no {TRAINER_STATE}, checkpoint or incident. Give the run's output_dir; "
            "if it saves no checkpoints, call trainer.save_state() after training."
        )
    if len(run.incidents) < len(records) or len(run.checkpoints) < len(everything):
        run.notes.append("The folder also holds files of an earlier run, which are left out.")
    return run


def _status(folder: Path, checkpoints: list[Checkpoint], run: RunFiles) -> Status | None:
    """That of the last guarded `train()`, unless a run that keeps no status has used the folder since."""
    if not (path := folder / STATUS_FILE).is_file():
        return None
    try:
        status = Status.read(folder)
    except ValueError as error:
        run.notes.append(f"{path} was left out, because {error}.")
        return None
    others = (each.saved_at for each in checkpoints if each.run != status.run and (each.run or not _is_nameless(each)))
    return None if max(others, default=0.0) > path.stat().st_mtime else status


def _latest_identity(folder: Path, records: list[Line], checkpoints: list[Checkpoint]) -> str | None:
    """The id of the last run. File times decide only between runs that the incidents do not put in order."""
    # One that was cut off before the guard's file was written, or whose file is damaged, says nothing of its run.
    telling = [each for each in checkpoints if each.run or not _is_nameless(each)]
    newest = max(telling, key=lambda each: each.saved_at, default=None)
    if not records:
        return newest.run if newest else None
    if newest is None or any(record.run == newest.run for record in records):
        return records[-1].run
    return newest.run if newest.saved_at > (folder / INCIDENTS_FILE).stat().st_mtime else records[-1].run


def _belonging(checkpoints: list[Checkpoint], identity: str | None, incidents: list[Incident]) -> list[Checkpoint]:
    """The run's own checkpoints, and those without an id that it may have resumed from or left half written."""
    own = [each.step for each in checkpoints if identity and each.run == identity]
    first = min([*own, *(incident.step for incident in incidents if incident.step)], default=None)
    return [
        each
        for each in checkpoints
        if each.run == identity or (each.run is None and (first is None or each.step < first or _is_nameless(each)))
    ]


def _is_nameless(checkpoint: Checkpoint) -> bool:
    """For a checkpoint without an id: whether it may be a guarded run's all the same."""
    return bool(checkpoint.unchecked or inspect(checkpoint.path).defect)


def _without_leftovers(checkpoints: list[Checkpoint]) -> list[Checkpoint]:
    """Stock runs have no id. A checkpoint is another run's if it is ahead of the last one saved, with another past."""
    last = max(checkpoints, key=lambda each: each.saved_at, default=None)
    if last is None or last is checkpoints[0]:
        return checkpoints
    try:
        same = read_log(checkpoints[0].path / TRAINER_STATE).continues(read_log(last.path / TRAINER_STATE))
    except (UnusableInput, OSError):
        return checkpoints
    return checkpoints if same else checkpoints[checkpoints.index(last) :]


def _read_newest(run: RunFiles, sources: list[Path]) -> UnusableInput | None:
    """Gives `run` the first log that can be read. Returns what was wrong with the first that could not."""
    failure = None
    for source in filter(Path.exists, sources):
        try:
            run.log, run.source = read_log(source), source
            break
        except UnusableInput as error:
            failure = failure or error
            run.notes.append(f"{source} is damaged, and was left out.")
    return failure


def _prefer_final(run: RunFiles, final: Path, named: bool) -> UnusableInput | None:
    """Switches to the log that `save_state` wrote, unless the checkpoints' goes further or is a later run's."""
    saved, source = run.log, run.source
    if failure := _read_newest(run, [final]):
        if named:
            raise failure
        return failure
    if source is None or run.log.continues(saved):
        return None
    same_run = saved.continues(run.log)
    if not named and (same_run or source.stat().st_mtime > final.stat().st_mtime):
        run.log, run.source = saved, source
    elif not same_run:
        run.incidents, run.checkpoints, run.status = [], [], None
    return None


def _records(folder: Path, run: RunFiles) -> list[Line]:
    if not (path := folder / INCIDENTS_FILE).exists():
        return []
    records, damaged = read_incidents(path)
    if damaged:
        run.notes.append(f"{damaged} damaged line{'s' * (damaged > 1)} of {path} could not be read.")
    return records
