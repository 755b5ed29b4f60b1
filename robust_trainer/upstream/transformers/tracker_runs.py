"""How text reaches a run of TensorBoard, W&B, MLflow or trackio, and how that run is closed before a signal's death."""

import textwrap
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

from .trackers import running

_PREFIX = "robust_trainer"
_LONGEST_TEXT = 4000  # characters; W&B's alerts and MLflow's tags take no more
_ALERT_LEVELS = {"info": "INFO", "warning": "WARN", "error": "ERROR"}


@dataclass(frozen=True, kw_only=True)
class Story:
    """One piece of news. `level` is a severity."""

    title: str
    text: str
    step: int
    level: str
    is_alert: bool


class TrackerRun(ABC):
    """The current run of one tracker."""

    @abstractmethod
    def tell(self, story: Story) -> None:
        """Hands a story to the client."""

    @abstractmethod
    def close(self, exit_code: int) -> None:
        """Sends what is left, and marks the run as ended."""


def open_runs(trainer: Any, may_reopen: bool) -> dict[str, TrackerRun]:
    """The runs that this thread can see, by tracker. After training, TensorBoard's writer needs `may_reopen`."""
    from transformers.integrations.integration_utils import TensorBoardCallback

    runs: dict[str, TrackerRun] = {}
    for callback in trainer.callback_handler.callbacks:
        if isinstance(callback, TensorBoardCallback):
            if callback.tb_writer is None and may_reopen:
                callback.on_log(trainer.args, trainer.state, trainer.control, logs={})
            if callback.tb_writer is not None:
                runs["tensorboard"] = _TensorBoard(callback.tb_writer)
    for name, kind in (("wandb", _WandB), ("mlflow", _MLflow), ("trackio", _Trackio)):
        if library := running(name):
            runs[name] = kind(library)
    return runs


def _as_code(story: Story) -> str:
    """In Markdown, only an indented block stays as it is."""
    return textwrap.indent(story.text, "    ")


class _TensorBoard(TrackerRun):
    def __init__(self, writer: Any) -> None:
        self._writer = writer

    def tell(self, story: Story) -> None:
        self._writer.add_text(f"{_PREFIX}/{story.title}", _as_code(story), story.step)
        self._writer.flush()

    def close(self, exit_code: int) -> None:
        self._writer.flush()


class _WandB(TrackerRun):
    def __init__(self, wandb: Any) -> None:
        self._run = wandb.run

    def tell(self, story: Story) -> None:
        text = story.text[:_LONGEST_TEXT]
        self._run.summary[f"{_PREFIX}/{story.title}"] = text  # a log would count as a step
        if story.is_alert:
            self._run.alert(title=f"{_PREFIX}: {story.title}"[:63], text=text, level=_ALERT_LEVELS[story.level])

    def close(self, exit_code: int) -> None:
        self._run.finish(exit_code=exit_code)


class _MLflow(TrackerRun):
    def __init__(self, mlflow: Any) -> None:
        self._mlflow = mlflow
        self._client = mlflow.MlflowClient()
        self._id = mlflow.active_run().info.run_id

    def tell(self, story: Story) -> None:
        self._client.set_tag(self._id, f"{_PREFIX}.{story.title}.step_{story.step}", story.text[:_LONGEST_TEXT])

    def close(self, exit_code: int) -> None:
        self._client.set_terminated(self._id, "KILLED")
        self._mlflow.flush_async_logging()


class _Trackio(TrackerRun):
    def __init__(self, trackio: Any) -> None:
        self._trackio = trackio
        self._run = trackio.context_vars.current_run.get()

    def tell(self, story: Story) -> None:
        if story.is_alert:
            level = self._trackio.AlertLevel[_ALERT_LEVELS[story.level]]
            self._run.alert(title=f"{_PREFIX}: {story.title}", text=story.text, level=level)
        else:
            self._run.log({f"{_PREFIX}/{story.title}": self._trackio.Markdown(_as_code(story))})

    def close(self, exit_code: int) -> None:
        self._run.finish()
