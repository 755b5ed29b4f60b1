"""Has a plateau scheduler look for a rise of a score, such as accuracy. Upstream makes it with `mode="min"`."""

import math

from ..checks.training.best_model import best_metric_key, metric_value
from ..checks.training.settings import plateau_looks_for_fall
from ..upstream.kinds import Trainer


def mend(trainer: Trainer) -> None:
    """Call it once upstream has made its own scheduler, and has loaded a checkpoint's state into it."""
    if not plateau_looks_for_fall(trainer.args):
        return
    scheduler = trainer.lr_scheduler
    if scheduler is None or getattr(scheduler, "mode", None) != "min":  # a mended run's checkpoint has the right one
        return
    metric = best_metric_key(trainer.args)
    logged = (metric_value(row.get(metric)) for row in trainer.state.log_history)
    best = max((value for value in logged if value is not None and math.isfinite(value)), default=-math.inf)
    scheduler.load_state_dict(scheduler.state_dict() | {"mode": "max", "best": best, "num_bad_epochs": 0})
