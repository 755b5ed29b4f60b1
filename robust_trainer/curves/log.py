"""A run's `log_history` as numbers by step, whether it comes from a live trainer or from a file of any age.

Values that come back from a saved state.

What the rules know about a run besides its log. A live run knows more than a file tells.
"""

from __future__ import annotations

import re
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from math import inf, isfinite, nan
from typing import Any, NamedTuple

Row = dict[str, float]

_SYNONYMS = {
    "lr": "learning_rate",
    "objective/scores": "reward",
    "train/loss": "loss",
    "train/grad_norm": "grad_norm",
    "completion_length": "completions/mean_length",
}
_KEYS = re.compile(
    r"loss|grad_norm|learning_rate|train_loss|skipped_steps|(.*_)?frac_non_finite_(loss|grad|reward)|eval_.*"
    r"|reward|reward_std|frac_reward_zero_std|kl|entropy|rewards/.*|logps/chosen|sampling/.*/mean"
    r"|completions/(clipped_ratio|max_length|mean_length)"
)


@dataclass
class Log:
    """The metrics that the rules know, by step and in order. `global_step` is `None` where the file has none."""

    rows: dict[int, Row] = field(default_factory=dict)
    global_step: int | None = None
    max_steps: int | None = None
    best_metric: float | None = None
    best_checkpoint: str | None = None

    def series(self, key: str) -> list[tuple[int, float]]:
        return [(step, row[key]) for step, row in self.rows.items() if key in row]

    def keys(self, pattern: str) -> list[str]:
        """The names of the metrics that match."""
        return sorted(key for key in set().union(*self.rows.values()) if re.fullmatch(pattern, key))

    def training(self) -> list[tuple[int, Row]]:
        """The rows written by training steps."""
        return [
            (step, row) for step, row in self.rows.items() if "loss" in row or "grad_norm" in row or "reward" in row
        ]

    @property
    def last_step(self) -> int:
        return max(self.global_step or 0, next(reversed(self.rows), 0))

    def is_rl(self) -> bool:
        return any(
            "reward" in row or "reward_std" in row or "frac_reward_zero_std" in row for row in self.rows.values()
        )

    def is_guarded(self) -> bool:
        """Whether the guard wrote the end of this log. A stock run may have written the beginning."""
        last = next((row for row in reversed(self.rows.values()) if "loss" in row or "train_loss" in row), {})
        return "frac_non_finite_grad" in last or "frac_non_finite_loss" in last or "skipped_steps" in last

    def without_counted_faults(self) -> Log:
        """Without the training values of windows in which the guard met non-finite ones, and so may have stood in."""

        never_a_loss = all(row.get("frac_non_finite_loss") == 1 for _, row in self.training())

        def kept(row: Row) -> Row:
            if never_a_loss and not row.get("frac_non_finite_grad"):  # stock's log would say the same
                return row
            counted = row.get("frac_non_finite_loss") or row.get("frac_non_finite_grad")
            return {key: value for key, value in row.items() if key.startswith("eval_")} if counted else row

        return replace(self, rows={step: kept(row) for step, row in self.rows.items()})

    def continues(self, earlier: Log) -> bool:
        """Whether this is the same run as `earlier`, at the same step or later."""
        losses = earlier.series("loss")
        return self.last_step >= earlier.last_step and repr(self.series("loss")[: len(losses)]) == repr(losses)


def number(value: object) -> float | None:
    """`value` as a float, if it is a number or spells one."""
    if isinstance(value, bool) or not isinstance(value, int | float | str):
        return None
    try:
        return float(value)
    except ValueError:
        return None
    except OverflowError:
        return inf


def count(value: object) -> int | None:
    """`value` as a step or a count, if it can be one."""
    found = number(value)
    return int(found) if found is not None and 0 <= found < 2**63 else None


def rows_by_step(history: list[Any], logging_steps: int, global_step: int | None) -> dict[int, Row]:
    """Entries of one step are merged. Where a resumed run logged a step again, its values win."""
    rows: dict[int, Row] = {}
    names: dict[str, str] = {}
    step, went_back = 0, False
    for entry in history:
        if not isinstance(entry, dict):
            continue
        row = {}
        for key, value in entry.items():
            if (name := names.get(key)) is None:
                name = names[key] = _SYNONYMS.get(key) or (key if _KEYS.fullmatch(str(key)) else "")
            if not name:
                continue
            if type(value) is float or (value := number(value)) is not None:
                row[name] = value
            elif name.startswith("rewards/") and entry[key] is None:  # the function applied to no completion
                row[name] = nan
            elif name == "loss" and isinstance(text := entry[key], str) and re.search(r"\d", text):
                raise ValueError(f"the loss {text[:40]!r}, which is no number")
        stated = entry.get("step", entry.get("global_step"))
        if type(stated) is not int or not 0 <= stated < 2**63:
            stated = count(stated)
        previous, step = step, step + logging_steps * ("loss" in row) if stated is None else stated
        went_back |= step < previous
        if step in rows:
            rows[step].update(row)
        elif row:
            rows[step] = row
    if not went_back:
        return rows
    return {step: rows[step] for step in sorted(rows) if not global_step or step <= global_step}


def finite(value: Any) -> Any:
    """`value` itself. Raises `ValueError` unless it is a finite number."""
    if not isinstance(value, int | float) or not isfinite(value):
        raise ValueError(f"{value!r:.40} stands where a finite number belongs")
    return value


class Facts(NamedTuple):
    """The defaults are for a log that has been read from a file.

    Attributes:
        keeps_best: The best checkpoint is the one that is kept.
        said: The codes of the warnings and errors so far. A rule does not say again what one of them explains.
        has_ended: No step will follow.
        factors: By how much accumulation and ranks could multiply the loss; `None` if that is not known.
        logs_true_norm: False where a gradient norm of 0 may be logged for a step that had gradients.
        weightless: The reward functions whose weight is 0.
        masks_truncated: Truncated completions are left out of the loss.
    """

    keeps_best: bool = False
    said: Collection[str] = ()
    has_ended: bool = True
    factors: Collection[int] | None = None
    logs_true_norm: bool = True
    weightless: Collection[str] = ()
    masks_truncated: bool = False
