"""What a guard reports. Every part of the package shares this vocabulary, so it imports no torch."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal, get_args

Severity = Literal["info", "warning", "error"]
SEVERITIES: tuple[Severity, ...] = get_args(Severity)

DEFAULT_SEVERITY: dict[str, Severity] = {
    "non_finite_loss": "info",
    "step_skipped": "warning",
    "step_retried": "warning",
    "skip_limit": "error",
    "non_finite_weights": "error",
    "non_finite_eval": "warning",
    "spike": "info",
    "diverged": "warning",
    "rolled_back": "warning",
    "non_finite_reward": "warning",
    "no_reward_signal": "warning",
    "completions_truncated": "warning",
    "no_training_steps": "error",
    "steps_missing": "warning",
    "already_finished": "info",
    "nothing_trainable": "error",
    "weights_unchanged": "warning",
    "data_summary": "info",
    "malformed_row": "error",
    "packing_corrupt": "error",
    "packing_dropped_input": "warning",
    "packing_leak": "warning",
    "data_truncated": "warning",
    "no_supervised_tokens": "error",
    "eos_not_supervised": "warning",
    "padding_supervised": "warning",
    "labels_shifted": "warning",
    "double_bos": "warning",
    "checkpoint_unusable": "warning",
    "resume_incomplete": "warning",
    "device_mismatch": "error",
    "check_skipped": "info",
}

INCIDENTS_FILE = "incidents.jsonl"
INCIDENTS_FORMAT = 1

# Stock raises ValueError for these mistakes, and scripts may catch it.
_VALUE_ERRORS = frozenset({"no_training_steps", "no_supervised_tokens", "malformed_row", "checkpoint_unusable"})


@dataclass(frozen=True)
class Incident:
    """One thing that a guard found or did.

    Attributes:
        code: A key of `DEFAULT_SEVERITY`.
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

    def __str__(self) -> str:
        body = "\n  ".join(printable(line) for line in self.message.split("\n"))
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


def fault(incident: Incident) -> TrainingFault:
    """The exception to raise for `incident`."""
    return (SetupFault if incident.code in _VALUE_ERRORS else TrainingFault)(incident)


def finding(code: str, message: str, *, severity: Severity | None = None, step: int = 0, **details: Any) -> Incident:
    """An incident as a check makes it: at the code's default severity unless the evidence calls for another."""
    return Incident(code, severity or DEFAULT_SEVERITY[code], step, message, details)


def check_skipped(check: str, reason: object) -> Incident:
    """Says that `check` stepped aside. `reason` is a phrase, or the exception that stopped it."""
    why = f"{type(reason).__name__}: {reason}" if isinstance(reason, BaseException) else str(reason)
    why = shorten(printable(why), 300)
    return finding("check_skipped", f"{check} did not run: {why.rstrip('.')}.", check=check, reason=why)


def listed(names: list[str]) -> str:
    """The first few names, and how many more there are."""
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def printable(text: str) -> str:
    """`text` with line breaks, terminal escapes and other control characters spelled out."""
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def shorten(text: str, limit: int = 160) -> str:
    """`text`, cut to `limit` characters."""
    return text if len(text) <= limit else text[: limit - 4] + " ..."
