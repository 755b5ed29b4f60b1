"""Makes names, a user's text and exceptions fit for a message, in which they must stay text and stay short."""

import os
import sys
import traceback

_NAMES_SHOWN = 3
_LONGEST_LINE = 300  # characters, like the next two
_LONGEST_EXCEPTION = 600
_LONGEST_TRACEBACK = 20_000


def exception_line(error: BaseException) -> str:
    """The type and the text of an exception, on one line."""
    return shorten(printable(f"{type(error).__name__}: {error}".removesuffix(": ")), _LONGEST_LINE)


def listed(names: list[str]) -> str:
    """The first few names, and how many more there are."""
    shown = ", ".join(names[:_NAMES_SHOWN])
    if len(names) <= _NAMES_SHOWN:
        return shown
    return f"{shown} and {len(names) - _NAMES_SHOWN} more"


def printable(text: str) -> str:
    """`text` with line breaks, terminal escapes and other control characters spelled out."""
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def shorten(text: str, limit: int = 160) -> str:
    """`text`, cut to `limit` characters."""
    return text if len(text) <= limit else text[: limit - 4] + " ..."


def quoted(text: str, limit: int = 160) -> str:
    """A user's text, fit for one line of a message. Where a tracker is on, `privacy.without_data` leaves it out."""
    return f'"{shorten(printable(text), limit)}"'


def exception_words(error: BaseException) -> tuple[str, str]:
    """An exception with its notes on one line, and its traceback."""
    line = shorten(printable("".join(traceback.format_exception_only(error)).strip()), _LONGEST_EXCEPTION)
    return line, "".join(traceback.format_exception(error))[-_LONGEST_TRACEBACK:]


def print_output(text: str) -> None:
    """Prints what a command has to say, whatever the terminal's encoding, and also into a pipe that closes early."""
    encoding = sys.stdout.encoding or "utf-8"
    try:
        print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
    except BrokenPipeError:  # `| head`; Python would complain again when it flushes at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
