"""The few lines with which `train()` ends: the verdict, what was mended, what needs attention, and where to read on."""

import shlex
import sys
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from logging import WARNING
from pathlib import Path

from ..curves.log import log_of
from ..curves.verdict import judge
from ..guard.context import Context
from ..guard.journal import logger
from ..guard.privacy import WHY_LEFT_OUT, without_data
from ..incidents import Incident
from ..runtime.text import printable


def summarise(context: Context, *, has_finished: bool) -> None:
    """Prints the summary, once in a run and on the main rank. It never raises.

    A healthy run must log no warning, and the logger shows nothing lower by default. So its summary goes to stderr.
    """
    history = context.journal.history
    if history.is_summarised or not context.journal.is_main:
        return
    history.is_summarised = True
    with suppress(Exception):
        if history.warnings or history.errors:
            logger.warning("%s", _text(context, has_finished))
        elif context.progress.loops and sys.stderr is not None and logger.isEnabledFor(WARNING):
            print(_text(context, has_finished), file=sys.stderr, flush=True)


def tell_verdict(context: Context) -> None:
    """Sends the summary to the trackers, whose callbacks are about to close their runs. It never raises."""
    if context.journal.is_main:
        with suppress(Exception):
            text = _text(context, has_finished=True)
            context.memory.news.tell(context.trainer, "verdict", text, step=context.steps_done)
            context.memory.news.flush()


def tell_of_resume(context: Context, checkpoint: Path) -> None:
    """A resume that the script has asked for is no incident, but the trackers hear of it."""
    if context.journal.is_main and not context.journal.has("resumed"):
        text = printable(f"robust_trainer: the run goes on from {checkpoint}.")
        context.memory.news.tell(context.trainer, "resumed", text, step=context.steps_done)


def _text(context: Context, has_finished: bool) -> str:
    history = context.journal.history
    incidents = [_without_quotations(incident) for incident in history.incidents]
    verdict = judge(incidents, log_of(context.trainer.state), is_unfinished=not has_finished)
    lines = [f"robust_trainer: {verdict}"]
    if mended := dict.fromkeys(incident.code for incident in incidents if incident.is_mended):
        lines.append(f"Mended: {', '.join(mended)}.")
    errors = Counter(incident.code for incident in incidents if incident.severity == "error")
    if faults := errors + history.warnings:
        lines.append(f"Needs attention: {', '.join(f'{code} x{count}' for code, count in faults.items())}.")
    lines.append(f"Full report: robust-trainer report {shlex.quote(str(context.output_dir))}")
    return "\n  ".join(map(printable, lines))


def _without_quotations(incident: Incident) -> Incident:
    """The incident with no text from the dataset, whether or not a tracker is on."""
    return replace(incident, message=without_data(incident).message.removesuffix(f"\n{WHY_LEFT_OUT}"))
