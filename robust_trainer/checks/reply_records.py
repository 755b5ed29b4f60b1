"""Keeps a run's replies: in the private file, and with `samples="tracker"` in the trackers too."""

from contextlib import suppress
from pathlib import Path

from ..messages.check_skipped import step_aside_on_error
from ..runtime.replies_file import Replies
from ..upstream.transformers import trackers
from .base import Run

FEWEST_STEPS = 10
LONGEST_TEXT = 1000  # characters
_LONGEST_PROMPT = 600


def are_wanted(run: Run) -> bool:
    """Whether this rank keeps replies in this run."""
    if run.config.samples == "off" or run.rank != 0 or run.is_preview:
        return False
    return run.trainer.state.max_steps >= FEWEST_STEPS


def so_far(run: Run) -> Replies:
    """What the earlier attempts of a resumed run have kept, or else an empty record."""
    if run.resumed:
        with suppress(OSError, ValueError):
            stored = Replies.read(Path(str(run.args.output_dir)))
            if stored.run == run.run_id():
                return stored
    return Replies(run=run.run_id())


def keep(run: Run, replies: Replies) -> None:
    """Writes the file. A tracker may upload the folder, so it then has no text unless the user has asked for that."""
    if run.is_tracked() and run.config.samples != "tracker":
        replies = replies.without_text()
    with suppress(OSError):  # the journal tells of a folder that cannot be written
        replies.write(Path(str(run.args.output_dir)))


def send(run: Run, replies: Replies) -> None:
    """Hands the replies to the trackers, if the user has asked for that."""
    if run.config.samples == "tracker" and (rows := replies.table()):
        with step_aside_on_error("a tracker did not take the replies"):
            trackers.send_table(run.trainer, "replies", rows)


def end_of_prompt(text: str) -> str:
    """A long prompt without its start, which is mostly an instruction that all rows share."""
    if len(text) <= _LONGEST_PROMPT:
        return text
    return f"... {text[-_LONGEST_PROMPT:]}"
