"""Whether a checkpoint belongs to this run's data and seed."""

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
from ..base import Check, Run

_ROWS, _VALUES = 256, 256
_COLUMNS = tuple(dict.fromkeys(("input_ids", "labels", "label", "text", "prompt", *preferences.COLUMNS)))


class Identity(Check):
    name = "The comparison of the data and the seed"
    codes = defaults("resume_mismatch")
    _now: dict[str, Any] | None = None
    _saved: dict[str, Any] | None = None

    def before_training(self, run: Run) -> Iterator[Incident]:
        if run.rank or run.is_preview:  # ranks may each hold a part of the data
            return
        self._now = now = {"seed": run.args.seed, "data_seed": run.args.data_seed, **_data(run.trainer.train_dataset)}
        if run.resumed is None:
            return
        stock = layout.saved_arguments(run.resumed.checkpoint)
        saved = self._saved or {name: stock[name] for name in ("seed", "data_seed") if name in stock}
        changed = [name for name in now if saved.get(name, now[name]) != now[name]]
        lines = {name: f"{name} was {saved[name]} and is now {now[name]}" for name in changed if "seed" in name}
        if "rows" in changed:
            lines["data"] = f"the training set had {saved['rows']:,} rows and now has {now['rows']:,}"
        elif "digest" in changed:
            lines["data"] = "the training set has other rows, or another order"
        if not lines:
            return
        is_extended = run.args.ignore_data_skip and list(lines) == ["data"] and now["rows"] > saved["rows"]
        had_finished = run.steps_done >= run.trainer.state.max_steps
        incident = belongs_to_another_run(run.resumed.checkpoint, lines, had_finished)
        yield incident.with_severity("info") if is_extended else incident

    def state_dict(self) -> dict[str, Any] | None:
        return self._now

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._saved = dict(state)


def _data(dataset: Any) -> dict[str, Any]:
    """The number of rows, and a digest of some that lie evenly over them. No path and no image is part of it."""
    if not has_length(dataset):
        return {}
    if not is_stored(dataset):
        return {"rows": len(dataset)}
    digest = xxhash.xxh3_64()
    for row in chat.read(dataset, spread(len(dataset), _ROWS), _COLUMNS):
        cells = {name: _plain(cell) for name, cell in row.items()}
        digest.update(json.dumps(cells, default=lambda _: None, skipkeys=True).encode())
    return {"rows": len(dataset), "digest": digest.hexdigest()}


def _plain(cell: Any) -> Any:
    cell = cell.tolist() if hasattr(cell, "tolist") else cell
    return [len(cell), cell[:_VALUES], cell[-_VALUES:]] if isinstance(cell, list) else cell
