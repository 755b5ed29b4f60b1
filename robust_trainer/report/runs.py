"""Finds the run that a path stands for. An output folder may hold what several runs left, and only the last counts."""

from dataclasses import dataclass, field, replace
from math import inf
from pathlib import Path

from ..checkpoints.inspect import Checkpoint, identify, inspect
from ..checkpoints.state_file import SavedState
from ..curves.log import Log
from ..incidents import INCIDENTS_FILE, SEVERITIES, Incident
from ..monitor.status import Status
from ..runtime.files import LOG_FILE, STATUS_FILE
from ..runtime.replies_file import REPLIES_FILE, Replies
from ..upstream.transformers import layout
from ..upstream.transformers.layout import TRAINER_STATE
from .files import RECORD_FILES, Record, UnusableInput, read_copied_log, read_incidents, read_log
from .playback import onset_of

_CLOCK_SLACK = 1  # seconds, for a disk whose times are coarse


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
    replies: Replies | None = None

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
        if self.checkpoints:
            return self.checkpoints[0].state
        return SavedState()


def load(path: Path) -> RunFiles:
    """The run behind an output folder, a checkpoint, or a file in either."""
    if not path.exists():
        raise UnusableInput(f"{path} does not exist. Give an output folder, a checkpoint or a {TRAINER_STATE}.")
    if not path.is_dir() and path.name not in RECORD_FILES:
        return RunFiles(path, log=read_log(path), source=path)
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
    folder = named.path.parent
    source = named.path / TRAINER_STATE
    run = RunFiles(path, log=read_log(source), source=source)
    records = []
    if named.run or named.unchecked:  # else it is a stock run's
        records = _records(folder, run)
    if named.run is None and records:  # its state file is damaged
        named = replace(named, state=replace(named.state, run=records[-1].run or ""))
    older = [other for other in _checkpoints_in(folder) if other.step < named.step and other.run in (named.run, None)]
    run.checkpoints = [named, *older]
    for incident in (record.incident for record in records if record.run == named.run):
        if onset_of(incident) <= named.step:
            run.incidents.append(incident)
        elif incident.severity != "info" and not run.notes:
            run.notes.append(f"The run had warnings after this checkpoint. To see them, report on {folder}.")
    return run


def _latest(path: Path, folder: Path) -> RunFiles:
    """The last run that used the output folder."""
    run = RunFiles(path)
    records = _records(folder, run)
    checkpoints = _checkpoints_in(folder)
    run.status = _status(folder, checkpoints, run)
    run_id = run.status.run if run.status else _latest_run_id(folder, records, checkpoints)
    run.replies = _replies(folder, run_id, run)
    own_records = [record for record in records if record.run == run_id]
    run.incidents = [record.incident for record in own_records]
    run.checkpoints = _checkpoints_of(run_id, checkpoints, run.incidents)
    if run_id is None:
        run.checkpoints = _without_earlier_stock_runs(run.checkpoints)

    # The log is the newest checkpoint's, unless the guard's copy or the final state goes further.
    failure = _read_first_usable(run, [checkpoint.path / TRAINER_STATE for checkpoint in run.checkpoints])
    _prefer_copy(run, folder / LOG_FILE)
    final = folder / TRAINER_STATE
    if final.exists() and (path == final or run.source or not _predates_run(final, own_records, run.status)):
        failure = _prefer_final(run, final, is_named=path == final) or failure

    if not run.source and not run.incidents and not run.status:
        raise failure or _nothing_to_report(folder, run.notes)
    if len(run.incidents) < len(records) or len(run.checkpoints) < len(checkpoints):
        run.notes.append("The folder also holds files of an earlier run, which are left out.")
    return run


def _nothing_to_report(folder: Path, notes: list[str]) -> UnusableInput:
    if notes:
        return UnusableInput(f"{notes[0]} Each line must be one JSON object, as the guard writes them.")
    return UnusableInput(
        f"{folder} holds no {TRAINER_STATE}, checkpoint or incident. Give the run's output_dir; "
        "if it saves no checkpoints, call trainer.save_state() after training."
    )


def _records(folder: Path, run: RunFiles) -> list[Record]:
    """The folder's incidents, of all runs. Damaged lines are noted in `run`."""
    path = folder / INCIDENTS_FILE
    if not path.exists():
        return []
    records, damaged = read_incidents(path)
    if damaged:
        noun = "lines" if damaged > 1 else "line"
        run.notes.append(f"{damaged} damaged {noun} of {path} could not be read.")
    return records


def _replies(folder: Path, run_id: str | None, run: RunFiles) -> Replies | None:
    """The replies in the folder, unless they are another run's. A damaged file is noted in `run`."""
    path = folder / REPLIES_FILE
    if not path.is_file():
        return None
    try:
        replies = Replies.read(folder)
    except ValueError as error:
        run.notes.append(f"{path} was left out, because {error}.")
        return None
    if replies.run != run_id:
        return None
    return replies


def _status(folder: Path, checkpoints: list[Checkpoint], run: RunFiles) -> Status | None:
    """The status of the last guarded `train()`, unless a run that keeps no status has used the folder since."""
    path = folder / STATUS_FILE
    if not path.is_file():
        return None
    try:
        status = Status.read(folder)
    except ValueError as error:
        run.notes.append(f"{path} was left out, because {error}.")
        return None
    foreign = [other for other in checkpoints if other.run != status.run and _has_known_origin(other)]
    if max((other.saved_at for other in foreign), default=0.0) > path.stat().st_mtime:
        return None
    return status


def _latest_run_id(folder: Path, records: list[Record], checkpoints: list[Checkpoint]) -> str | None:
    """The id of the last run. File times decide only between runs that the incidents do not put in order."""
    newest = max(filter(_has_known_origin, checkpoints), key=lambda checkpoint: checkpoint.saved_at, default=None)
    if not records:
        return newest.run if newest else None
    if newest is None or any(record.run == newest.run for record in records):
        return records[-1].run
    if newest.saved_at > (folder / INCIDENTS_FILE).stat().st_mtime:
        return newest.run
    return records[-1].run


def _checkpoints_in(folder: Path) -> list[Checkpoint]:
    """The folder's checkpoints, newest first. They are only identified, since an inspection may have to hash them."""
    return [identify(path) for path in layout.checkpoints(folder)]


def _checkpoints_of(run_id: str | None, checkpoints: list[Checkpoint], incidents: list[Incident]) -> list[Checkpoint]:
    """The run's own checkpoints, and those without an id that it may have resumed from or left half written."""
    known_steps = [incident.step for incident in incidents if incident.step]
    if run_id:
        known_steps += [checkpoint.step for checkpoint in checkpoints if checkpoint.run == run_id]
    first_step = min(known_steps, default=inf)

    def may_belong(checkpoint: Checkpoint) -> bool:
        if checkpoint.run == run_id:
            return True
        return checkpoint.run is None and (checkpoint.step < first_step or not _has_known_origin(checkpoint))

    return list(filter(may_belong, checkpoints))


def _has_known_origin(checkpoint: Checkpoint) -> bool:
    """Whether it names its run, or is surely a stock run's.

    One that was cut off before the guard's file was written, or whose file is damaged, says nothing of its run.
    """
    if checkpoint.run:
        return True
    return not checkpoint.unchecked and not inspect(checkpoint.path).defect


def _without_earlier_stock_runs(checkpoints: list[Checkpoint]) -> list[Checkpoint]:
    """Leaves out the checkpoints that are ahead of the last one saved and have another past. Stock runs have no id."""
    last_saved = max(checkpoints, key=lambda checkpoint: checkpoint.saved_at, default=None)
    if last_saved is None or last_saved is checkpoints[0]:
        return checkpoints
    try:
        furthest_log = read_log(checkpoints[0].path / TRAINER_STATE)
        last_saved_log = read_log(last_saved.path / TRAINER_STATE)
    except (UnusableInput, OSError):
        return checkpoints
    if furthest_log.continues(last_saved_log):
        return checkpoints
    return checkpoints[checkpoints.index(last_saved) :]


def _read_first_usable(run: RunFiles, sources: list[Path]) -> UnusableInput | None:
    """Gives `run` the first log that can be read. Returns what was wrong with the first that could not."""
    failure = None
    for source in filter(Path.exists, sources):
        try:
            run.log = read_log(source)
        except UnusableInput as error:
            failure = failure or error
            run.notes.append(f"{source} is damaged, and was left out.")
        else:
            run.source = source
            break
    return failure


def _prefer_copy(run: RunFiles, copy: Path) -> None:
    """Switches to the guard's copy of the log, if that goes further."""
    if run.status is None or not copy.is_file():
        return
    copied = read_copied_log(copy, run.status)
    if copied.rows and copied.last_step > run.log.last_step:
        run.log = replace(copied, best_metric=run.log.best_metric, best_checkpoint=run.log.best_checkpoint)
        run.source = copy


def _predates_run(file: Path, records: list[Record], status: Status | None) -> bool:
    """Whether the file was written before the run's first record, or else before the start that its status gives."""
    began = None
    if records:
        began = records[0].time
    elif status:
        began = status.began
    return began is not None and file.stat().st_mtime < began - _CLOCK_SLACK


def _prefer_final(run: RunFiles, final: Path, is_named: bool) -> UnusableInput | None:
    """Switches to the log that `save_state` wrote, unless the checkpoints' goes further or is a later run's.

    If the user named that file it always counts. Returns what is wrong with it otherwise.
    """
    saved_log = run.log
    saved_source = run.source
    if failure := _read_first_usable(run, [final]):
        if is_named:
            raise failure
        return failure
    if saved_source is None or run.log.continues(saved_log):
        return None
    is_same_run = saved_log.continues(run.log)
    if not is_named and (is_same_run or saved_source.stat().st_mtime > final.stat().st_mtime):
        run.log = saved_log
        run.source = saved_source
    elif not is_same_run:  # all else that was found is another run's
        run.incidents = []
        run.checkpoints = []
        run.status = None
    return None
