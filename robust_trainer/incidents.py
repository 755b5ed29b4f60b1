"""What a guard reports. Every part of the package shares this vocabulary, so it imports no torch."""

import math
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, Literal, get_args

Severity = Literal["info", "warning", "error"]
SEVERITIES: tuple[Severity, ...] = get_args(Severity)

# The built-in codes by default severity. They stand here, and not only in their checks, because the type checker,
# `GuardConfig` and the report must know them without importing torch.
InfoCode = Literal[
    "already_finished",
    "check_skipped",
    "data_summary",
    "earlier_attempt",
    "non_finite_loss",
    "rehearsal",
    "spike",
]
WarningCode = Literal[
    "adapter_misconfigured",
    "best_model_wrong",
    "checkpoint_unusable",
    "completions_truncated",
    "data_truncated",
    "disk_space_low",
    "diverged",
    "double_bos",
    "duplicate_data",
    "eos_not_supervised",
    "eval_overlap",
    "evaluation_empty",
    "interrupted",
    "labels_shifted",
    "loss_misscaled",
    "no_reward_signal",
    "non_finite_eval",
    "non_finite_reward",
    "not_learning",
    "nothing_to_learn",
    "out_of_memory",
    "overfitting",
    "packing_dropped_input",
    "packing_leak",
    "padding_supervised",
    "policy_collapsed",
    "replicas_diverged",
    "resume_incomplete",
    "resume_mismatch",
    "reward_function_dead",
    "rolled_back",
    "rollout_mismatch",
    "saved_model_differs",
    "setting_ineffective",
    "stalled",
    "step_retried",
    "step_skipped",
    "steps_missing",
    "stop_token_mismatch",
    "template_drops_content",
    "template_mismatch",
    "tokens_untrainable",
    "weights_not_saved",
    "weights_unchanged",
    "weights_without_gradient",
]
ErrorCode = Literal[
    "device_mismatch",
    "malformed_row",
    "no_supervised_tokens",
    "no_training_steps",
    "non_finite_weights",
    "nothing_trainable",
    "packing_corrupt",
    "rehearsal_failed",
    "run_crashed",
    "skip_limit",
]
Code = InfoCode | WarningCode | ErrorCode
DEFAULT_SEVERITY: dict[str, Severity] = {
    code: severity for severity, codes in zip(SEVERITIES, get_args(Code), strict=True) for code in get_args(codes)
}
KNOWN_CODES = set(DEFAULT_SEVERITY)  # each subclass of `Check` adds its own

TRAINING_SET = "the training set"  # as messages and `details["dataset"]` name it
NAMED = 20  # how many names a list in `details` holds at most
INCIDENTS_FILE = "incidents.jsonl"
INCIDENTS_FORMAT = 1
_LONGEST_REASON = 300
_LONGEST_TRACEBACK = 4000
_LONGEST_EXCEPTION = 600
_LONGEST_CRASH_TRACEBACK = 20_000

# Stock raises ValueError for these mistakes, and scripts may catch it.
_VALUE_ERRORS: tuple[Code, ...] = ("no_training_steps", "no_supervised_tokens", "malformed_row", "checkpoint_unusable")


@dataclass(frozen=True)
class Incident:
    """One thing that a guard found or did.

    Attributes:
        code: What kind of thing it is: a built-in code, or one that a check declares.
        severity: `"info"`, `"warning"` or `"error"`.
        step: The number that the step has in `log_history`; 0 before training.
        message: What happened, what was done about it, and what to do.
        details: The evidence, as a JSON-able dict.
    """

    code: str
    severity: Severity
    step: int
    message: str
    details: dict[str, Any] = field(default_factory=dict)

    def is_a(self, *codes: Code) -> bool:
        """Whether it has one of these built-in codes. Unlike `==`, this lets a type checker find a misspelt one."""
        return self.code in codes

    def with_severity(self, severity: Severity) -> "Incident":
        """The same incident at another severity than its code's default, where the evidence calls for that."""
        return replace(self, severity=severity)

    def __str__(self) -> str:
        body = "\n  ".join(printable(line) for line in (*self.message.split("\n"), *manual_entry(self.code)))
        return f"robust_trainer [{printable(self.code)}] step {self.step}: {body}"


class TrainingFault(RuntimeError):
    """Raised for an incident of severity error, which `incident` holds."""

    def __init__(self, incident: Incident) -> None:
        super().__init__(str(incident))  # accelerate searches the first argument for "out of memory"
        self.incident = incident

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.incident,)


class SetupFault(TrainingFault, ValueError):
    """A `TrainingFault` for a mistake that stock answers with `ValueError`."""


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


def manual_entry(code: str) -> list[str]:
    """The line that leads from a message to the manual. A code of a user's check has none."""
    return [f"In the manual: docs/incidents.md#{code}"] if code in DEFAULT_SEVERITY else []


def fault(incident: Incident) -> TrainingFault:
    """The exception to raise for `incident`."""
    return (SetupFault if incident.is_a(*_VALUE_ERRORS) else TrainingFault)(incident)


def finding(code: Code, message: str, *, severity: Severity | None = None, step: int = 0, **details: Any) -> Incident:
    """An incident with a built-in code, at its default severity unless the evidence calls for another."""
    return Incident(code, severity or DEFAULT_SEVERITY[code], step, message, details)


def defaults(*codes: Code) -> dict[str, Severity]:
    """The `codes` attribute of a built-in check."""
    return {code: DEFAULT_SEVERITY[code] for code in codes}


def check_skipped(check: str, reason: object, *, user_check: bool = False) -> Incident:
    """Says that `check` did not run. `reason` is a phrase, or the exception that stopped it.

    A phrase, a `CannotCheck` or a limit of the machine means that the check stepped aside, which is `info`. Any other
    exception means that it is broken, which is a warning. `user_check` holds for a check that the user added.
    """
    if not isinstance(reason, BaseException):
        return _stepped_aside(check, shorten(printable(str(reason)), _LONGEST_REASON))
    if isinstance(reason, CannotCheck):
        if reason.__cause__ is None:
            return _stepped_aside(check, str(reason))
        exception = exception_line(reason.__cause__)
        return _stepped_aside(check, f"{reason} ({exception})", exception=exception)
    if isinstance(reason, OSError) or (_is_limit_of_device(reason) and not user_check):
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


def exception_line(error: BaseException) -> str:
    """The type and the text of an exception, on one line."""
    return shorten(printable(f"{type(error).__name__}: {error}"), _LONGEST_REASON)


def listed(names: list[str]) -> str:
    """The first few names, and how many more there are."""
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def printable(text: str) -> str:
    """`text` with line breaks, terminal escapes and other control characters spelled out."""
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def shorten(text: str, limit: int = 160) -> str:
    """`text`, cut to `limit` characters."""
    return text if len(text) <= limit else text[: limit - 4] + " ..."


def quoted(text: str, limit: int = 160) -> str:
    """A user's text, fit for one line of a message. Where a tracker is on, `privacy.without_data` leaves it out."""
    return f'"{shorten(printable(text), limit)}"'


def as_json(value: Any) -> Any:
    """`value` in the types of strict JSON, which has no NaN."""
    value = value.tolist() if hasattr(value, "tolist") else value  # tensors and NumPy's values
    if isinstance(value, dict):
        return {str(key): as_json(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [as_json(each) for each in value]
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else str(float(value))
    return value if value is None or isinstance(value, str | int) else str(value)


def exception_words(error: BaseException) -> tuple[str, str]:
    """One line, and the traceback."""
    line = shorten(printable("".join(traceback.format_exception_only(error)).strip()), _LONGEST_EXCEPTION)
    return line, "".join(traceback.format_exception(error))[-_LONGEST_CRASH_TRACEBACK:]
