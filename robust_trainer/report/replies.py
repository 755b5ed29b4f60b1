"""The report's section with the model's replies, or with the best and the worst completions of an RL run."""

from dataclasses import asdict
from typing import Any

from ..incidents import as_json
from ..runtime.replies_file import Replies
from ..runtime.text import printable, shorten

_LONGEST_IN_TERMINAL = 300  # characters of one text
_LEFT_OUT = (
    "Text is left out, because a tracker was on, and some upload the output folder. "
    'To have it here and in the tracker, train with GuardConfig(samples="tracker").'
)


def introduction(replies: Replies) -> str:
    """What the table shows."""
    if replies.rollouts:
        words = "The best and the worst completion of an early and of a late rollout."
    else:
        source = "evaluation" if replies.held_out else "training"
        words = f"Greedy replies to prompts of the {source} set, before and after training."
    if replies.text_left_out:
        return f"{words} {_LEFT_OUT}"
    return words


def table(replies: Replies) -> list[dict[str, str]]:
    """The rows to show, by the titles of the columns. Their line breaks stay, and no other control character does."""
    if not _has_text(replies):
        return []
    return [{title: _printable_lines(cell) for title, cell in row.items()} for row in replies.table()]


def lines(replies: Replies) -> list[str]:
    """The section for a terminal."""
    out = [introduction(replies)]
    for row in table(replies):
        width = max(map(len, row)) + 1
        out.append("")
        out += [f"{title + ':':{width}} {_on_one_line(title, cell)}" for title, cell in row.items()]
    return out


def as_dict(replies: Replies | None) -> Any:
    """The section for JSON."""
    if replies is None:
        return None
    return as_json(asdict(replies))


def _has_text(replies: Replies) -> bool:
    return any(each.prompt for each in replies.samples) or any(each.prompt for each in replies.rollouts)


def _printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))


def _on_one_line(title: str, cell: str) -> str:
    """A long prompt keeps its end, and any other text its start."""
    text = printable(cell.strip())
    if title == "prompt" and len(text) > _LONGEST_IN_TERMINAL:
        return f"... {text[-_LONGEST_IN_TERMINAL:]}"
    return shorten(text, _LONGEST_IN_TERMINAL)
