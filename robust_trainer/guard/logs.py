"""The guard's part in the trainer's log: the true loss, its own counts, and the checks that read the log."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import MappingProxyType
from typing import Any

import torch
from transformers.trainer_utils import TrainOutput

from ..curves.guard_keys import ERRORS, SKIPPED_STEPS, WARNINGS
from ..monitor.run_monitor import RunMonitor
from ..step.metrics import Meter, Share
from ..step.reading import read
from ..step.step import Stepper
from ..upstream.kinds import is_rl
from ..upstream.transformers import training_loop
from ..upstream.transformers.seams import Argument, Seam, Seams
from .context import Context


class Logs:
    """Completes each log of one loop before upstream stores it."""

    def __init__(self, context: Context, monitor: RunMonitor, stepper: Stepper, meter: Meter) -> None:
        self._context = context
        self._monitor = monitor
        self._stepper = stepper
        self._meter = meter
        self._may_close_window = False
        self._train_loss: float | None = None
        monitor.begin_log(context.trainer.state.log_history)

    def attach(self, seams: Seams, before_final_log: Callable[[], None]) -> None:
        seams.around(Seam.LOG, partial(self._log, before_final_log))
        seams.around(Seam.ON_LOG, self._on_log)

    def correct(self, running_loss: torch.Tensor) -> None:
        """Takes the losses that were not finite, or were replayed, out of upstream's running sum."""
        self._meter.correct(running_loss, self._stepper.recorder.losses())

    @contextmanager
    def closing_window(self) -> Iterator[None]:
        """Marks the block in which upstream logs the training loss. A script may log a `loss` of its own elsewhere."""
        self._may_close_window = True
        try:
            yield
        finally:
            self._may_close_window = False

    def with_true_loss(self, output: TrainOutput) -> TrainOutput:
        return output if self._train_loss is None else output._replace(training_loss=self._train_loss)

    def _log(
        self, finish: Callable[[], None], call: Callable[..., Any], logs: dict[str, float], *args: Any, **kwargs: Any
    ) -> Any:
        trainer, history = self._context.trainer, self._context.journal.history
        if training_loop.is_final_log(logs) and self._train_loss is None:
            finish()
            self._train_loss = logs["train_loss"] = self._mean_loss(logs["train_loss"])
        elif self._may_close_window and "loss" in logs and trainer.control.should_log:
            self._meter.close_window(logs, rewards=is_rl(trainer))
        counts = {SKIPPED_STEPS: self._stepper.skips.total, WARNINGS: history.warnings.total(), ERRORS: history.errors}
        if "loss" not in logs and not training_loop.is_final_log(logs):  # `evaluate` returns what it has logged
            counts = {key: count for key, count in counts.items() if count}
        logs.update(counts)
        return call(logs, *args, **kwargs)

    def _on_log(self, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        logs = MappingProxyType(dict(Argument.LOGS.of(args, kwargs)))  # by now with TRL's own metrics
        self._monitor.extend_log()
        control = call(*args, **kwargs)
        self._context.checks.call("on_log", self._context.steps_done, logs)
        return control

    def _mean_loss(self, upstreams: float) -> float:
        context, recorder = self._context, self._stepper.recorder
        if context.steps_done > context.progress.first_step:
            return self._meter.train_loss(upstreams, any(each.last for each in recorder.batches))
        if not recorder.batches:
            return 0.0
        # The run ended inside its first window: upstream would divide a part of a step's loss by 0.001.
        seen = read(context.ranks, 0.0, recorder.losses())
        return Share(part=seen.loss, whole=recorder.finite_share(context.ranks, seen, with_unrun=True)).value()
