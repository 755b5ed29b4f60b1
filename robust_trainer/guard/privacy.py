"""Keeps text from a dataset on this machine: out of uploads to the Hub, and out of what a tracker may take.

An incident holds such text only between double quotes in its message, under one of `DATA_KEYS` in its details, or as
the exception in `details["exception"]` and `details["traceback"]`. `without_data` leaves all of those out.

A tracker is on if the trainer has its callback, if the script has started a run, or if it has imported a tracker that
cannot be asked for its run. A page that `report` wrote earlier is not changed.
"""

import glob
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from typing import Any

from ..incidents import INCIDENTS_FILE, Code, Incident
from ..runtime.files import LOG_FILE, STATUS_FILE, replacing
from ..runtime.replies_file import REPLIES_FILE, Replies

PAGE_MARK = '<meta name="generator" content="robust-trainer report">'
_HEAD = 512  # bytes

LEFT_OUT = "[left out]"
WHY_LEFT_OUT = "Text that may come from the dataset is left out, because a tracker is on."
DATA_KEYS = ("classes", "completion", "in_prompts", "in_training", "label", "roles", "samples")

# A row may hold quotes itself, so this reaches to the last one of the line. It spares a setting such as `a="b"`.
_QUOTATION = re.compile(r'(?P<setting>="\w+")|".*"')
_TRACEBACK_HEADER = "Traceback (most recent call last):"

# The messages of these codes quote only settings and the names of modules.
_QUOTE_NO_DATA: tuple[Code, ...] = (
    "adapter_misconfigured",
    "interrupted",
    "policy_collapsed",
    "run_crashed",
    "saved_model_differs",
    "setting_ineffective",
)


def without_data(incident: Incident) -> Incident:
    """The incident with no text that may come from a dataset. Its row indices and the keys of `details` stay."""
    message = incident.message
    details = {key: _blank(value) if key in DATA_KEYS else value for key, value in incident.details.items()}
    if isinstance(exception := details.get("exception"), str) and exception:
        kind = _without_text(exception)
        message = message.replace(exception, kind)
        details = {
            key: each.replace(exception, kind) if isinstance(each, str) else each for key, each in details.items()
        }
    if isinstance(details.get("traceback"), str):
        details["traceback"] = _only_frames(details["traceback"])
    if not incident.is_a(*_QUOTE_NO_DATA):
        message = _QUOTATION.sub(lambda match: match["setting"] or f'"{LEFT_OUT}"', message)
    if message != incident.message:
        message = f"{message}\n{WHY_LEFT_OUT}"
    return replace(incident, message=message, details=details)


def _blank(value: Any) -> Any:
    """A placeholder that code which reads `value` can still index or iterate."""
    if isinstance(value, list):
        return [LEFT_OUT] * len(value)
    if isinstance(value, dict):
        return {}
    return None if value is None else LEFT_OUT


def _without_text(exception: str) -> str:
    """The type of an exception, from a line such as `KeyError: 'a row'`."""
    kind, colon, _ = exception.partition(":")
    if not re.fullmatch(r"[\w.<>]+", kind):
        return LEFT_OUT
    return f"{kind}: {LEFT_OUT}" if colon else kind


def _only_frames(traceback: str) -> str:
    """The files and lines of a traceback, up to its first exception. Whatever follows may be an exception's text."""
    header, *lines = traceback.split("\n")
    if header != _TRACEBACK_HEADER:
        return LEFT_OUT
    stack = takewhile(lambda line: line.startswith("  "), lines)
    return "\n".join([header, *(line for line in stack if line.startswith('  File "'))])


def remove_data_from_file(file: Path) -> None:
    """Rewrites an `incidents.jsonl` without the text that was recorded while no tracker was on."""
    before = file.read_bytes()
    after = b"".join(map(_line_without_data, before.splitlines()))
    if after == before:
        return
    with replacing(file) as draft:
        draft.write_bytes(after)


def remove_data_from_replies(folder: Path) -> None:
    """Rewrites the folder's file of replies without their text. One that cannot be read is deleted."""
    try:
        replies = Replies.read(folder)
    except (OSError, ValueError):
        (folder / REPLIES_FILE).unlink(missing_ok=True)
        return
    if not replies.text_left_out:
        replies.without_text().write(folder)


def _line_without_data(line: bytes) -> bytes:
    """A line that was cut off cannot be read, and may end inside a row, so it is dropped."""
    try:
        entry = json.loads(line)
        stored = Incident(**{name: entry[name] for name in ("code", "severity", "step", "message", "details")})
        incident = without_data(stored)
    except (ValueError, KeyError, TypeError, AttributeError):
        return b""
    return json.dumps(entry | {"message": incident.message, "details": incident.details}).encode() + b"\n"


def private_files(folder: Path) -> Iterator[str]:
    """Patterns, from `folder` down, for the journals, the replies, and the pages of `report` by any name."""
    for name in (INCIDENTS_FILE, f"{STATUS_FILE}*", LOG_FILE, REPLIES_FILE):
        yield from (name, f"*/{name}")
    for page in folder.rglob("*.htm*"):
        with suppress(OSError), page.open("rb") as stream:
            if PAGE_MARK.encode() in stream.read(_HEAD):
                yield glob.escape(page.relative_to(folder).as_posix())
