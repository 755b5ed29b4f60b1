"""Spares a guarded loop upstream's NaN filter, which waits twice for the device after every micro-batch.

The loop reads `logging_nan_inf_filter` between `training_step` and `floating_point_ops`, where none of a script's code
runs. The setting is off for that moment only. The guard reads the losses once a step, and mends the running sum itself.
"""

from collections.abc import Callable
from typing import Any

from .kinds import Trainer
from .seams import Seam, Seams


class NanFilter:
    """Turns upstream's filter off when `training_step` returns, and on again at the loop's next call."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._is_paused = False
        self._guarded_step: Any = None

    def attach(self, seams: Seams) -> None:
        """Call once the guard has wrapped `training_step`."""
        self._guarded_step = seams.current(Seam.MICRO_BATCH)
        seams.around(Seam.FLOPS, self._count_flops)
        seams.callback(self.resume)

    def pause(self) -> None:
        """Call as the guard's `training_step` returns. If a script has wrapped that, its code would see the setting."""
        if self._trainer.training_step is self._guarded_step and self._trainer.args.logging_nan_inf_filter is True:
            self._is_paused = True
            self._trainer.args.logging_nan_inf_filter = False

    def resume(self) -> None:
        if self._is_paused:
            self._is_paused = False
            self._trainer.args.logging_nan_inf_filter = True

    def _count_flops(self, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.resume()
        return call(*args, **kwargs)
