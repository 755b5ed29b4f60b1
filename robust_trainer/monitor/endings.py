"""What is said when a signal or an exception ends a run."""

import signal
from contextlib import suppress
from typing import Any

from ..checkpoints.rescue import Rescued
from ..data import dropped_columns, origins
from ..guard.context import Context
from ..incidents import TRAINING_SET, Incident, TrainingFault
from ..messages import endings as messages
from ..messages.steps import row_lengths
from ..runtime.text import exception_words
from ..step import faulty_rows
from ..upstream.torch.distributed import is_lost_rank
from ..upstream.versions import RESUMES_WITH_OWN_BATCH_SIZE

NOT_BEGUN = Rescued(not_saved="training had not begun")
NOT_RUNNING = Rescued(not_saved="the training loop was not running")
LEFT_TO_SCRIPT = Rescued(not_saved="the signal was left to the script's own handler")


def is_deliberate(error: BaseException) -> bool:
    """Whether a script or a search has ended the run because it is content."""
    return (isinstance(error, SystemExit) and not error.code) or type(error).__name__ == "TrialPruned"


def is_crash(error: BaseException) -> bool:
    """Whether it is an error of the script or of a library, and not the guard's own, an exit or a Ctrl-C."""
    return isinstance(error, Exception) and not isinstance(error, TrainingFault) and not is_deliberate(error)


def interrupted(context: Context, number: int, rescued: Rescued) -> Incident:
    """The incident for a signal that ends the run."""
    state = context.trainer.state
    outcome, details = outcome_of(context, rescued, from_outside=number != signal.SIGINT)
    return messages.interrupted(
        number, step=state.global_step, max_steps=state.max_steps, outcome=outcome, details=details
    )


def crashed(context: Context, error: BaseException, rescued: Rescued) -> Incident:
    """The incident for an exception that ends the run, with its phase and the rows of its batch."""
    phase, batch, unsplit = context.progress.phase, context.progress.batch, context.progress.unsplit
    exception, traceback = exception_words(error)
    outcome, details = outcome_of(context, rescued)
    details = {"phase": phase, "rank": context.ranks.rank, "traceback": traceback} | details

    where = f"the {phase}"
    if context.ranks.world > 1:
        details["lost_rank"] = is_lost_rank(error)
        where += f" on rank {context.ranks.rank}"
    lines = [f"It was raised in {where}."]
    cause = _cause_in_columns(context, error)
    if cause:
        lines.append(cause)
    elif lengths := faulty_rows.lengths(batch):
        lines.append(f"The batch has {row_lengths(lengths)}.")
        details["lengths"] = lengths
    if unsplit:
        lines.append(f"It was not run in pieces, because {unsplit}. Lower max_length or the batch size.")
        if not RESUMES_WITH_OWN_BATCH_SIZE:
            lines.append("A resume keeps the checkpoint's batch size. For another, start a new run from its weights.")

    step = context.steps_done
    if phase in ("data loading", "update") or (batch is not None and phase != "evaluation"):
        step += 1
    incident = messages.crashed(exception, step=step, lines=[*lines, outcome], details=details)
    return incident if cause else _with_rows(context, incident)


def _cause_in_columns(context: Context, error: BaseException) -> str:
    """A column's name concerns every row, so it can explain only an exception in the first step."""
    progress = context.progress
    if context.steps_done == progress.first_step and progress.phase in ("data loading", "forward pass"):
        with suppress(Exception):  # the dataset may be what has raised
            return dropped_columns.cause_of(error, context.trainer, progress.batch)
    return ""


def _with_rows(context: Context, incident: Incident) -> Incident:
    """Adds the rows of the training set that were being read or trained on, where they can be found."""
    phase, batch, unsplit = context.progress.phase, context.progress.batch, context.progress.unsplit
    if phase == "data loading" and (rows := context.progress.unfetched_rows):
        record = origins.record_of(context.trainer, context.memory.preparations, TRAINING_SET)
        return origins.with_rows(incident, TRAINING_SET, origins.of_rows(record, rows))
    if batch is None or phase == "evaluation":
        return incident
    find = context.rows.of_longest if unsplit else context.rows.of_whole
    return faulty_rows.find(lambda: find(batch)).added_to(incident)


def outcome_of(context: Context, rescued: Rescued, from_outside: bool = False) -> tuple[str, dict[str, Any]]:
    """What became of the finished steps, in words and as the details of an incident."""
    if rescued.checkpoint is None:
        last = context.memory.last_good
        way_back = f"The last good checkpoint is {last}." if last else "There is no checkpoint to resume from."
        words = f"The guard saved nothing, because {rescued.not_saved}. {way_back}"
        return words, {"checkpoint": None, "not_saved": rescued.not_saved}
    how = "pass resume_from_checkpoint=True"
    if from_outside and context.config.auto_resume and context.memory.job.first_results:
        how = f"run the same command again, or {how}"
    words = f"Every finished step is in {rescued.checkpoint}. To go on, {how}."
    if rescued.inexact:
        words += f" The resumed run will not be bit-identical to an unbroken one, because {rescued.inexact}."
    return words, {"checkpoint": str(rescued.checkpoint), "inexact": rescued.inexact or None}
