"""What the rules read: a run's `log_history` as numbers by step, and the facts that a log does not hold.

The history may come from a live trainer or from a file of any age, so every value is parsed with care.
"""

from __future__ import annotations

import re
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from functools import lru_cache
from math import inf, isfinite, nan
from typing import Any, NamedTuple

Row = dict[str, float]
Series = list[tuple[int, float]]  # steps, each with its value

COUNT_LIMIT = 2**63  # no step or count reaches it

_SYNONYMS = {
    "lr": "learning_rate",
    "objective/scores": "reward",
    "train/loss": "loss",
    "train/grad_norm": "grad_norm",
    "completion_length": "completions/mean_length",
}
_KNOWN_METRICS = re.compile(
    r"loss|grad_norm|learning_rate|train_loss|skipped_steps|(.*_)?frac_non_finite_(loss|grad|reward)|eval_.*"
    r"|reward|reward_std|frac_reward_zero_std|kl|entropy|rewards/.*|logps/chosen|sampling/.*/mean"
    r"|accuracy|margin|mean_token_accuracy"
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

    def series(self, key: str) -> Series:
        """The values of one metric."""
        return [(step, row[key]) for step, row in self.rows.items() if key in row]

    def finite_series(self, key: str) -> Series:
        """The finite values of one metric."""
        return [(step, value) for step, value in self.series(key) if isfinite(value)]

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
        """The furthest step that the run is known to have reached."""
        return max(self.global_step or 0, next(reversed(self.rows), 0))

    @property
    def shipped_step(self) -> int:
        """The step of the model that the run ships: that of its best checkpoint if it keeps one, and else the last."""
        named = re.search(r"checkpoint-(\d{1,18})[/\\]?$", self.best_checkpoint or "")
        return min(int(named[1]), self.last_step) if named else self.last_step

    def up_to(self, last: int) -> Log:
        """The log as it was at this step."""
        return replace(self, rows={step: row for step, row in self.rows.items() if step <= last}, global_step=last)

    def is_rl(self) -> bool:
        """Whether the run learns from rewards, as GRPO and RLOO do."""
        return any(
            "reward" in row or "reward_std" in row or "frac_reward_zero_std" in row for row in self.rows.values()
        )

    def is_guarded(self) -> bool:
        """Whether the guard wrote the end of this log. A stock run may have written the beginning."""
        last = next((row for row in reversed(self.rows.values()) if "loss" in row or "train_loss" in row), {})
        return "frac_non_finite_grad" in last or "frac_non_finite_loss" in last or "skipped_steps" in last

    def without_counted_faults(self) -> Log:
        """A copy without the training values of windows in which the guard met non-finite ones.

        The guard may have logged substitutes there.
        """
        never_a_loss = all(row.get("frac_non_finite_loss") == 1 for _, row in self.training())

        def kept(row: Row) -> Row:
            if never_a_loss and not row.get("frac_non_finite_grad"):  # stock's log would say the same
                return row
            if row.get("frac_non_finite_loss") or row.get("frac_non_finite_grad"):
                return {key: value for key, value in row.items() if key.startswith("eval_")}
            return row

        return replace(self, rows={step: kept(row) for step, row in self.rows.items()})

    def continues(self, earlier: Log) -> bool:
        """Whether this is the same run as `earlier`, at the same step or later."""
        earlier_losses = earlier.series("loss")
        own_losses = self.series("loss")[: len(earlier_losses)]
        return self.last_step >= earlier.last_step and repr(own_losses) == repr(earlier_losses)  # NaN equals NaN here


class Facts(NamedTuple):
    """What the rules know about a run besides its log. The defaults are for a file, which tells less than a live run.

    Attributes:
        keeps_best: The best checkpoint is the one that is kept.
        warned_of: The codes of the warnings and errors so far. A rule does not repeat what one of them explains.
        has_ended: No step will follow.
        batch_factors: By how much accumulation and ranks could multiply the loss; `None` if that is not known.
        logs_true_norm: False where a gradient norm of 0 may be logged for a step that had gradients.
        zero_weight_functions: The reward functions whose weight is 0.
        masks_truncated: Truncated completions are left out of the loss.
    """

    keeps_best: bool = False
    warned_of: Collection[str] = ()
    has_ended: bool = True
    batch_factors: Collection[int] | None = None
    logs_true_norm: bool = True
    zero_weight_functions: Collection[str] = ()
    masks_truncated: bool = False

    @property
    def has_blown_up(self) -> bool:
        """Whether a divergence or non-finite weights have been reported, which explains any loss that rose."""
        return "diverged" in self.warned_of or "non_finite_weights" in self.warned_of


def log_of(state: Any) -> Log:
    """The log in a live trainer's `state`. This reads all of `log_history`."""
    return Log(
        rows=rows_by_step(state.log_history, 1, state.global_step),
        global_step=state.global_step,
        max_steps=state.max_steps,
        best_metric=number(state.best_metric),
        best_checkpoint=str(state.best_model_checkpoint) if state.best_model_checkpoint else None,
    )


def rows_by_step(history: list[Any], logging_steps: int, global_step: int | None) -> dict[int, Row]:
    """Parses a `log_history`. Entries of one step are merged. Where a resumed run logged a step again, its values win.

    Raises `ValueError` for a loss that has digits and yet is no number.
    """
    rows: dict[int, Row] = {}
    previous = 0
    went_back = False
    for entry in history:
        if not isinstance(entry, dict):
            continue
        row = _row_of(entry)
        step = _step_of(entry)
        if step is None:
            step = previous
            if "loss" in row:
                step += logging_steps
        went_back |= step < previous
        previous = step
        if step in rows:
            rows[step].update(row)
        elif row:
            rows[step] = row
    if not went_back:
        return rows
    return {step: rows[step] for step in sorted(rows) if not global_step or step <= global_step}


def _row_of(entry: dict[Any, Any]) -> Row:
    row = {}
    for key, logged in entry.items():
        name = _metric_name(key)
        if name is None:
            continue
        value = number(logged)
        if value is not None:
            row[name] = value
        elif name.startswith("rewards/") and logged is None:  # the function applied to no completion
            row[name] = nan
        elif name == "loss" and isinstance(logged, str) and re.search(r"\d", logged):
            raise ValueError(f"the loss {logged[:40]!r}, which is no number")
    return row


@lru_cache(maxsize=4096)  # a log repeats the same few keys in every row
def _metric_name(key: Any) -> str | None:
    """The name by which the rules know a logged key; `None` if they do not read it."""
    name = str(key)
    if name in _SYNONYMS:
        return _SYNONYMS[name]
    return name if _KNOWN_METRICS.fullmatch(name) else None


def _step_of(entry: dict[Any, Any]) -> int | None:
    stated = entry.get("step", entry.get("global_step"))
    if type(stated) is int and 0 <= stated < COUNT_LIMIT:
        return stated
    return count(stated)


def number(value: object) -> float | None:
    """`value` as a float, if it is a number or spells one."""
    if type(value) is float:  # nearly every value of a long log
        return value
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
    parsed = number(value)
    if parsed is not None and 0 <= parsed < COUNT_LIMIT:
        return int(parsed)
    return None


def require_finite(value: Any) -> Any:
    """Returns a value from a saved state. Raises `ValueError` unless it is a finite number."""
    if not isinstance(value, int | float) or not isfinite(value):
        raise ValueError(f"{value!r:.40} stands where a finite number belongs")
    return value
