"""Checks that a resumed checkpoint belongs to this run's data and seed.

It compares the number of rows and a digest of a few that lie evenly over the set, so an edit elsewhere goes unnoticed.
Of a dataset that is not stored only the length is known, and of a stream nothing. This is for a resume that the script
asks for: an automatic one compares every row, in `requeue/`.
"""

import json
from collections.abc import Iterator
from typing import Any

import xxhash
from transformers.trainer_utils import has_length

from ...data.expectations import is_stored
from ...data.sample import spread
from ...incidents import Incident, defaults
from ...messages.resume import belongs_to_another_run
from ...upstream.transformers import layout
from ...upstream.trl import chat, preferences
from .. import stored_names
from ..base import Check, Run

_SEEDS = ("seed", "data_seed")
_DIGESTED_ROWS = 256
_DIGESTED_VALUES = 256  # at each end of a list
_COLUMNS = tuple(dict.fromkeys(("input_ids", "labels", "label", "text", "prompt", *preferences.COLUMNS)))


class Identity(Check):
    """Keeps the seeds and a digest of the training set in each checkpoint, and compares them on a resume."""

    name = stored_names.IDENTITY
    codes = defaults("resume_mismatch")
    _now: dict[str, Any] | None = None
    _saved: dict[str, Any] | None = None

    def before_training(self, run: Run) -> Iterator[Incident]:
        if run.rank != 0 or run.is_preview:  # ranks may each hold a part of the data
            return
        now = {name: getattr(run.args, name) for name in _SEEDS} | _describe_data(run.trainer.train_dataset)
        self._now = now
        if run.resumed is None:
            return
        arguments = layout.saved_arguments(run.resumed.checkpoint)  # a checkpoint of stock's has only these
        saved = self._saved or {name: arguments[name] for name in _SEEDS if name in arguments}
        lines = _changes(saved, now)
        if not lines:
            return
        is_extended = run.args.ignore_data_skip and list(lines) == ["data"] and now["rows"] > saved["rows"]
        had_finished = run.steps_done >= run.trainer.state.max_steps
        incident = run.finding_from(belongs_to_another_run(run.resumed.checkpoint, lines, had_finished))
        yield incident.with_severity("info") if is_extended else incident

    def state_dict(self) -> dict[str, Any] | None:
        return self._now

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._saved = dict(state)


def _changes(saved: dict[str, Any], now: dict[str, Any]) -> dict[str, str]:
    """A phrase for each seed that differs, and one for the data if that does."""
    changed = [name for name in now if name in saved and saved[name] != now[name]]
    lines = {name: f"{name} was {saved[name]} and is now {now[name]}" for name in changed if name in _SEEDS}
    if "rows" in changed:
        lines["data"] = f"the training set had {saved['rows']:,} rows and now has {now['rows']:,}"
    elif "digest" in changed:
        lines["data"] = "the training set has other rows, or another order"
    return lines


def _describe_data(dataset: Any) -> dict[str, Any]:
    """The number of rows, and a digest of some that lie evenly over them. No path and no image is part of it."""
    if not has_length(dataset):
        return {}
    if not is_stored(dataset):
        return {"rows": len(dataset)}
    digest = xxhash.xxh3_64()
    for row in chat.read(dataset, spread(len(dataset), _DIGESTED_ROWS), _COLUMNS):
        cells = {name: _abridged(cell) for name, cell in row.items()}
        digest.update(json.dumps(cells, default=lambda _: None, skipkeys=True).encode())
    return {"rows": len(dataset), "digest": digest.hexdigest()}


def _abridged(cell: Any) -> Any:
    """A list or an array as its length and its two ends. Any other cell stays as it is."""
    if hasattr(cell, "tolist"):
        cell = cell.tolist()
    if isinstance(cell, list):
        return [len(cell), cell[:_DIGESTED_VALUES], cell[-_DIGESTED_VALUES:]]
    return cell
