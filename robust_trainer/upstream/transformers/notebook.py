"""Keeps the guard's keys out of the table that upstream draws in a notebook, which makes a column of every key."""

from collections.abc import Callable
from typing import Any

from ..kinds import Trainer
from .seams import Seams


def keep_from_table(seams: Seams, trainer: Trainer, is_hidden: Callable[[str], bool]) -> None:
    """Hides the keys for which `is_hidden` holds from each notebook callback, while it draws an evaluation."""

    def draw(call: Callable[..., Any], *args: Any, metrics: dict[str, Any] | None = None, **kwargs: Any) -> Any:
        if metrics is None:
            return call(*args, **kwargs)
        hidden = {key: value for key, value in metrics.items() if is_hidden(key)}
        for key in hidden:
            del metrics[key]
        try:
            return call(*args, metrics=metrics, **kwargs)  # it takes keys out of the caller's dict, as under stock
        finally:
            rest = dict(metrics)
            metrics.clear()
            metrics.update(hidden | rest)

    for callback in trainer.callback_handler.callbacks:
        if any(cls.__name__ == "NotebookProgressCallback" for cls in type(callback).__mro__):  # importing needs IPython
            seams.wrap(callback, "on_evaluate", draw)
