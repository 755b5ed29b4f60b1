"""The table of evaluations that upstream draws in a notebook, which makes a column of every key that it is given."""

from collections.abc import Callable
from typing import Any

from ..kinds import Trainer
from .seams import Seams


def keep_from_table(seams: Seams, trainer: Trainer, is_hidden: Callable[[str], bool]) -> None:
    def draw(call: Callable[..., Any], *args: Any, metrics: dict[str, Any] | None = None, **kwargs: Any) -> Any:
        if metrics is None:
            return call(*args, **kwargs)
        hidden = {key: metrics.pop(key) for key in list(metrics) if is_hidden(key)}
        try:
            return call(*args, metrics=metrics, **kwargs)  # it takes keys out of the caller's dict, as under stock
        finally:
            rest = dict(metrics)
            metrics.clear()
            metrics.update(hidden | rest)

    for callback in trainer.callback_handler.callbacks:
        if any(cls.__name__ == "NotebookProgressCallback" for cls in type(callback).__mro__):  # importing needs IPython
            seams.wrap(callback, "on_evaluate", draw)
