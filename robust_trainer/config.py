"""The guard's settings. They stay off `TrainingArguments`, which is pickled into every checkpoint."""

import difflib
import math
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, fields
from typing import Any, Literal

from .incidents import DEFAULT_SEVERITY, KNOWN_CODES, SEVERITIES, did_you_mean

_BOOLEANS = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(("0", "false", "no", "off"), False)
_CHOICES = {
    "on_non_finite": ("skip", "raise", "log"),
    "on_spike": ("log", "skip"),
    "samples": ("file", "tracker", "off"),
}
_MINIMUM = {"max_consecutive_skips": 1, "max_rollbacks": 0}
_LEVELS = ("ignore", *SEVERITIES)
_ALIKE = 0.9  # a code this similar to a built-in one is taken for a slip


def _variable(name: str) -> str:
    return f"ROBUST_TRAINER_{name.upper()}"


def _setting(name: str, default: Any) -> Any:
    """A field that, left out, takes its environment variable and then `default`."""

    def read() -> Any:
        text = os.environ.get(_variable(name), "").strip().lower()
        return _parsed(text, like=default) if text else default

    return field(default_factory=read)


def _parsed(text: str, like: Any) -> Any:
    """A variable's text as a value of the default's type. What does not parse stays text, and is refused later."""
    if isinstance(like, bool):
        return _BOOLEANS.get(text, text)
    if isinstance(like, int) and text.isdecimal():
        return int(text)
    if like is None and text == "none":
        return None
    if like is None:
        with suppress(ValueError):
            return float(text)
    if isinstance(like, dict):
        pairs = (pair.partition("=") for pair in text.split(",") if pair.strip())
        return {code.strip(): level.strip() for code, _, level in pairs}
    return text


@dataclass(frozen=True)
class GuardConfig:
    """How the guard behaves. A field that is left out is read from `ROBUST_TRAINER_<FIELD>`, if that is set.

    Args:
        enabled (`bool`, defaults to `True`):
            Off, the trainer is stock.
        on_non_finite (`str`, defaults to `"skip"`):
            For non-finite gradients: `"skip"` the update, `"raise"`, or `"log"` and apply it as stock does.
        max_consecutive_skips (`int`, defaults to `10`):
            Skips in a row before `skip_limit`. Steps that reuse one RL rollout count once.
        replay (`bool`, defaults to `True`):
            Rerun a faulty step once, to heal it or to locate its cause.
        on_spike (`str`, defaults to `"log"`):
            `"log"` a step that stands far outside the recent range, or `"skip"` it.
        max_rollbacks (`int`, defaults to `0`):
            How often to restore the last good checkpoint on `non_finite_weights`, `skip_limit` or `diverged`.
        nan_safe_allreduce (`bool`, defaults to `False`):
            Turn non-finite gradients into +Inf before DDP sums them, for devices whose sum cannot take a NaN.
        severity (`dict[str, str]`, defaults to `{}`):
            Per incident code: `"ignore"`, `"info"`, `"warning"` or `"error"`. In the environment:
            `code=level,code=level`.
        strict (`bool`, defaults to `False`):
            A check's warning is an error, unless `severity` names its code. Reports of a recovery stay warnings.
        rescue (`bool`, defaults to `True`):
            On a signal or an exception, save the last finished step before the run ends. Never under
            `save_strategy="no"`.
        split_on_oom (`bool`, defaults to `True`):
            When memory runs out, run the same batch again in smaller pieces.
        stall_seconds (`float`, *optional*):
            Time without progress before `stalled`. `None` learns it from the run, and is never under 10 minutes.
        mend (`bool`, defaults to `True`):
            Mend the wrong results that upstream's own code or defaults give. Off, they are warnings, and the run is
            stock's.
        samples (`str`, defaults to `"file"`):
            Where the model's replies before and after training go: to a private `"file"` in `output_dir`, to the
            `"tracker"` too, or `"off"`, which generates none. They hold text from the dataset.
        auto_resume (`bool`, defaults to `True`):
            A plain `train()` goes on from an attempt at the same job that was ended from outside.
            `train(resume_from_checkpoint=False)` always starts over.
        save_seconds (`float`, *optional*):
            The most work that a kill may cost. `None` is 10 minutes, or 50 times a save's duration if that is more.
            `rescue=False` and `save_strategy="no"` turn these saves off.
    """

    enabled: bool = _setting("enabled", True)
    on_non_finite: Literal["skip", "raise", "log"] = _setting("on_non_finite", "skip")
    max_consecutive_skips: int = _setting("max_consecutive_skips", 10)
    replay: bool = _setting("replay", True)
    on_spike: Literal["log", "skip"] = _setting("on_spike", "log")
    max_rollbacks: int = _setting("max_rollbacks", 0)
    nan_safe_allreduce: bool = _setting("nan_safe_allreduce", False)
    severity: Mapping[str, str] = _setting("severity", {})
    strict: bool = _setting("strict", False)
    rescue: bool = _setting("rescue", True)
    split_on_oom: bool = _setting("split_on_oom", True)
    stall_seconds: float | None = _setting("stall_seconds", None)
    mend: bool = _setting("mend", True)
    samples: Literal["file", "tracker", "off"] = _setting("samples", "file")
    auto_resume: bool = _setting("auto_resume", True)
    save_seconds: float | None = _setting("save_seconds", None)

    def __post_init__(self) -> None:
        for name in (each.name for each in fields(self)):
            value = getattr(self, name)
            if valid := _valid_instead(name, value):
                raise ValueError(f"GuardConfig.{name} ({_variable(name)}) is {value!r}, but must be {valid}.")
        object.__setattr__(self, "severity", dict(self.severity))
        # Other unknown codes may belong to a check that is yet to be defined. `train()` refuses them if they do not.
        for code in map(str, self.severity.keys() - KNOWN_CODES):
            if difflib.get_close_matches(code, DEFAULT_SEVERITY, n=1, cutoff=_ALIKE):
                raise ValueError(_unknown(code, KNOWN_CODES))

    def unknown_code(self, known: set[str]) -> str | None:
        """What is wrong with `severity`, if it names a code that is not among these."""
        return next((_unknown(code, known) for code in sorted(map(str, self.severity.keys() - known))), None)

    def wants(self, code: str) -> bool:
        """Whether incidents with this code are reported at all."""
        return self.severity.get(code) != "ignore"


def _valid_instead(name: str, value: Any) -> str | None:
    """The valid values of the field `name`, in words, unless `value` is one of them."""
    if name == "severity":
        is_valid = isinstance(value, Mapping) and all(level in _LEVELS for level in value.values())
        valid = f"a mapping from incident codes to one of {', '.join(map(repr, _LEVELS))}"
    elif name in _CHOICES:
        is_valid = value in _CHOICES[name]
        valid = f"one of {', '.join(map(repr, _CHOICES[name]))}"
    elif name in _MINIMUM:
        is_valid = type(value) is int and value >= _MINIMUM[name]
        valid = f"an integer of {_MINIMUM[name]} or more"
    elif name in ("stall_seconds", "save_seconds"):
        is_valid = value is None or (type(value) in (int, float) and 0 < value < math.inf)
        valid = "a number of seconds above 0, or None"
    else:
        is_valid = isinstance(value, bool)
        valid = f"True or False (in the environment: {', '.join(_BOOLEANS)})"
    return None if is_valid else valid


def _unknown(code: str, known: set[str]) -> str:
    advice = did_you_mean(code, sorted(known))
    return f"GuardConfig.severity ({_variable('severity')}) names {code!r}, which no check has. {advice}"
