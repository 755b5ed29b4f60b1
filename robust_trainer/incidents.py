"""The incident codes, `Incident` and `TrainingFault`. Every part of the package uses them, so this imports no torch."""

import difflib
import math
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any, Literal, get_args

from .runtime.text import printable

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
    "resumed",
    "scores",
    "spike",
]
WarningCode = Literal[
    "adapter_misconfigured",
    "answers_unrelated",
    "attention_leak",
    "best_model_wrong",
    "checkpoint_unusable",
    "completions_identical",
    "completions_truncated",
    "data_truncated",
    "disk_space_low",
    "diverged",
    "double_bos",
    "duplicate_data",
    "eos_not_supervised",
    "eval_overlap",
    "evaluation_empty",
    "forgetting",
    "generations_truncated",
    "interrupted",
    "labels_mismatch",
    "labels_shifted",
    "loss_mismatch",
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
    "padding_changes_result",
    "padding_supervised",
    "policy_collapsed",
    "reference_mismatch",
    "replicas_diverged",
    "replies_degenerate",
    "resume_incomplete",
    "resume_mismatch",
    "reward_function_dead",
    "reward_gameable",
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
    "tokenizer_mismatch",
    "tokens_untrainable",
    "tool_calls_padded",
    "weights_not_loaded",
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

    def at_step(self, step: int) -> "Incident":
        """The same incident, dated to `step`."""
        return replace(self, step=step)

    @property
    def is_mended(self) -> bool:
        """Whether it reports a wrong result of upstream's that the guard has mended."""
        return self.details.get("mended") is True

    def as_mended(self, how: str) -> "Incident":
        """The note that takes this warning's place once the guard has mended its fault.

        It keeps the message's first line, which says what is wrong. `how` takes the place of the remedy.
        """
        problem = self.message.partition("\n")[0]
        details = self.details | {"mended": True}
        return replace(self, severity="info", message=f"{problem}\nMended: {how}", details=details)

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


def manual_entry(code: str) -> list[str]:
    """The line that leads from a message to its explanation. A code of a user's check has none."""
    return [f"More: robust-trainer explain {code}"] if code in DEFAULT_SEVERITY else []


def did_you_mean(code: str, known: Collection[str]) -> str:
    """The sentences that follow the refusal of an unknown code."""
    alike = difflib.get_close_matches(code, known, n=1) or [each for each in known if code and code in each][:3]
    guess = f"Did you mean {' or '.join(map(repr, alike))}? " if alike else ""
    return f"{guess}`robust-trainer explain` lists the codes."


def fault(incident: Incident) -> TrainingFault:
    """The exception to raise for `incident`."""
    if incident.is_a(*_VALUE_ERRORS):
        return SetupFault(incident)
    return TrainingFault(incident)


def finding(code: Code, message: str, *, severity: Severity | None = None, step: int = 0, **details: Any) -> Incident:
    """An incident with a built-in code, at its default severity unless the evidence calls for another."""
    return Incident(code=code, severity=severity or DEFAULT_SEVERITY[code], step=step, message=message, details=details)


def defaults(*codes: Code) -> dict[str, Severity]:
    """The `codes` attribute of a built-in check."""
    return {code: DEFAULT_SEVERITY[code] for code in codes}


def as_json(value: Any) -> Any:
    """`value` in the types of strict JSON, which has no NaN."""
    if hasattr(value, "tolist"):  # tensors and NumPy's values
        value = value.tolist()
    if isinstance(value, dict):
        return {str(key): as_json(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [as_json(each) for each in value]
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else str(float(value))
    return value if value is None or isinstance(value, str | int) else str(value)
