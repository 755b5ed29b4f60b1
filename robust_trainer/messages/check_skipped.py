"""The incident `check_skipped`: a check has stepped aside by design, a check is broken, or the whole guard is off."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ..incidents import INCIDENTS_FILE, Incident, finding
from ..runtime.text import exception_line, printable, shorten

_LONGEST_REASON = 300  # characters, like the next
_LONGEST_TRACEBACK = 4000


class CannotCheck(Exception):
    """Raised by a check that steps aside by design. Its text is the reason, and must not quote the dataset."""


@contextmanager
def step_aside_on_error(reason: str) -> Iterator[None]:
    """Turns any exception of the block into `CannotCheck`.

    It belongs around code that is not ours and may refuse a probe, such as a user's collator or model.
    """
    try:
        yield
    except CannotCheck:
        raise
    except Exception as error:
        raise CannotCheck(reason) from error


def check_skipped(check: str, reason: object, *, user_check: bool = False) -> Incident:
    """Says that `check` did not run. `reason` is a phrase, or the exception that stopped it.

    A phrase or a `CannotCheck` means that the check stepped aside, which is `info`. So does a failed read or a limit of
    the device, unless it is a `user_check`. Any other exception means that the check is broken, which is a warning.
    """
    if not isinstance(reason, BaseException):
        return _stepped_aside(check, shorten(printable(str(reason)), _LONGEST_REASON))
    if isinstance(reason, CannotCheck):
        if reason.__cause__ is None:
            return _stepped_aside(check, str(reason))
        exception = exception_line(reason.__cause__)
        return _stepped_aside(check, f"{reason} ({exception})", exception=exception)
    if not user_check and (isinstance(reason, OSError) or _is_limit_of_device(reason)):
        return _stepped_aside(check, exception_line(reason), exception=exception_line(reason))
    return broken_check(check, reason, user_check)


def unguarded(trainer: object, reason: str = "it has a training loop of its own") -> Incident:
    """Says that not a check but the whole guard has stepped aside."""
    message = f"{type(trainer).__name__} is unguarded, because {reason}. Non-finite steps can reach its weights."
    return finding("check_skipped", message, severity="warning", check="guard", reason=reason)


def _stepped_aside(check: str, reason: str, **details: Any) -> Incident:
    ending = "" if reason.endswith(".") else "."
    message = f"{check} did not run: {reason}{ending}"
    return finding("check_skipped", message, check=check, reason=reason, broken=False, **details)


def _is_limit_of_device(error: BaseException) -> bool:
    """Whether an operation or memory was lacking. torch raises a plain `RuntimeError` for either on some devices."""
    if isinstance(error, NotImplementedError | MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return True
    phrases = ("out of memory", "can't allocate memory", "not implemented for")
    return isinstance(error, RuntimeError) and any(phrase in str(error) for phrase in phrases)


def broken_check(check: str, error: BaseException, user_check: bool) -> Incident:
    """The `check_skipped` of a check that raised an exception which it does not expect."""
    exception = exception_line(error)
    if user_check:
        remedy = f"Mend the check. Its traceback is in {INCIDENTS_FILE}."
    else:
        remedy = f"Do not count on it in this run. Please report this, with the traceback from {INCIDENTS_FILE}."
    return finding(
        "check_skipped",
        f"{check} broke, and did not run: {exception}\n{remedy}",
        severity="warning",
        check=check,
        reason=exception,
        broken=True,
        user_check=user_check,
        exception=exception,
        traceback="".join(traceback.format_exception(error, limit=-12))[:_LONGEST_TRACEBACK],
    )
