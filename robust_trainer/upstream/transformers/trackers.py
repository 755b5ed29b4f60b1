"""Whether an experiment tracker is on, and how to send it a table.

Most trackers upload the console, and some can upload all of `output_dir`.
"""

import importlib
import sys
from collections.abc import Callable
from typing import Any

from ...runtime.text import printable

_LOCAL_INTEGRATIONS = ("tensorboard", "codecarbon")

# How to ask each library for its current run. Being imported says little: TRL imports several if they are installed.
_CURRENT_RUN: dict[str, Callable[[Any], object]] = {
    "clearml": lambda clearml: clearml.Task.current_task(),
    "comet_ml": lambda comet_ml: comet_ml.get_running_experiment(),
    "mlflow": lambda mlflow: mlflow.active_run(),
    "swanlab": lambda swanlab: swanlab.get_run(),
    "trackio": lambda trackio: trackio.context_vars.current_run.get(),
    "wandb": lambda wandb: wandb.run,
}

# These cannot be asked, and are imported only in order to be used.
_ON_IF_IMPORTED = ("aim", "dagshub", "dvclive", "neptune", "neptune_scale", "sacred")


def has_tracker_callback(trainer: Any) -> bool:
    """Whether the trainer reports to a tracker, through `report_to` or a callback that was added by hand."""
    from transformers.integrations.integration_utils import INTEGRATION_TO_CALLBACK

    trackers = tuple(cls for name, cls in INTEGRATION_TO_CALLBACK.items() if name not in _LOCAL_INTEGRATIONS)
    return any(isinstance(callback, trackers) for callback in trainer.callback_handler.callbacks)


def has_tracker_run() -> bool:
    """Whether a tracker has a run in this process, whoever started it. This imports no tracker."""
    if any(sys.modules.get(name) for name in _ON_IF_IMPORTED):
        return True
    return any(_has_run(name) for name in _CURRENT_RUN if sys.modules.get(name))


def _has_run(library: str) -> bool:
    try:
        return _CURRENT_RUN[library](sys.modules[library]) is not None
    except Exception:  # a release that answers in another way may well be running
        return True


def send_table(trainer: Any, name: str, rows: list[dict[str, str]]) -> None:
    """Sends rows of text to each of TensorBoard, W&B, MLflow and trackio that is on."""
    from transformers.integrations.integration_utils import TensorBoardCallback

    for callback in trainer.callback_handler.callbacks:
        if isinstance(callback, TensorBoardCallback) and callback.tb_writer is not None:
            callback.tb_writer.add_text(name, _as_code_block(rows), trainer.state.global_step)
    columns = {title: [row[title] for row in rows] for title in rows[0]}
    if wandb := running("wandb"):
        table = wandb.Table(columns=list(columns), data=[list(row.values()) for row in rows])
        wandb.log({name: table}, commit=False)  # it joins the run's last log, so that W&B counts no further step
    if mlflow := running("mlflow"):
        mlflow.log_table(data=columns, artifact_file=f"{name}.json")
    if trackio := running("trackio"):
        pandas = importlib.import_module("pandas")  # datasets depends on it
        trackio.log({name: trackio.Table(dataframe=pandas.DataFrame(columns))})


def running(library: str) -> Any:
    """The library's module, if it has a run."""
    module = sys.modules.get(library)
    if module is None or not _has_run(library):
        return None
    return module


def _as_code_block(rows: list[dict[str, str]]) -> str:
    """TensorBoard reads text as Markdown, in which only an indented block stays as it is."""
    blocks = ["\n".join(f"    {title}: {printable(cell)}" for title, cell in row.items()) for row in rows]
    return "\n\n".join(blocks)
