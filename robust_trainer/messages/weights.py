"""The wordings of `non_finite_weights`: as a scan finds them, and as a report infers them from a run's files."""

from pathlib import Path

from ..incidents import NAMED, Incident, finding
from ..runtime.text import listed

_REMEDY = (
    "Start a new run from weights saved before that step. Use bf16 rather than fp16 or lower learning_rate, "
    "or run it under `robust-trainer run`, which withholds such a step and names its cause."
)


# What a scan finds.


def before_training(*, names: list[str], trainable: bool) -> Incident:
    """The model came with NaNs. In frozen weights they may never be used, so that is only a warning."""
    kind = "trainable" if trainable else "frozen"
    return finding(
        "non_finite_weights",
        f"before training, {kind} weights hold NaN: {listed(names)}.\n"
        "The model came from a damaged checkpoint, or a new layer was never initialised. Load it anew.",
        severity="error" if trainable else "warning",
        tensors=names[:NAMED],
        last_good_checkpoint=None,
    )


def during_training(*, step: int, names: list[str], cause: str, last_good: Path | None, ranks: list[int]) -> Incident:
    """Weights that were finite are so no longer."""
    way_back = "There is no good checkpoint yet"
    if last_good:
        way_back = f"Resume from {last_good}, the last good checkpoint"
    return finding(
        "non_finite_weights",
        f"weights hold NaN or Inf: {listed(names)}. They are not saved.\n"
        f"Likely cause: {cause}.\n{way_back}; max_rollbacks=1 lets a run go back by itself.",
        step=step,
        tensors=names[:NAMED],
        cause=cause,
        last_good_checkpoint=str(last_good) if last_good else None,
        ranks=ranks,
    )


# What a report infers.


def in_checkpoint(*, step: int, name: str) -> Incident:
    """The newest checkpoint is marked as holding them."""
    message = f"{name} holds non-finite weights.\nGo back to an earlier checkpoint."
    return finding("non_finite_weights", message, step=step)


def logged_mean_loss(*, step: int) -> Incident:
    """The log has no steps, and its `train_loss` is not finite."""
    return _from_log("the run's mean loss is not finite, and no step was logged.", step, last_good=0)


def logged_nothing_withheld(*, step: int, last_good: int) -> Incident:
    """The guard has counted only faults from here on, and was not allowed to skip."""
    return _from_log(
        "every loss and gradient from here on was non-finite, and no update was withheld.", step, last_good
    )


def logged_nan_to_the_end(*, step: int, loss: float | None, has_grad_norm: bool, last_good: int) -> Incident:
    """The log ends in non-finite rows, of which the last has this `loss`."""
    seen = f"from here to the end the log shows a loss of {'nothing' if loss is None else loss}"
    if has_grad_norm:
        seen += " with a non-finite gradient norm"
    seen += ": the model computes NaN"
    if loss == 0:
        seen += ", which the logging filter hides"
    return _from_log(f"{seen}.", step, last_good)


def logged_zero_to_the_end(*, step: int, loss_before: float | None, last_good: int) -> Incident:
    """The log ends in losses of exactly 0."""
    seen = "the loss is exactly 0 from here to the end"
    if loss_before is not None:
        seen += f", straight after {loss_before:.3g}"
    return _from_log(
        f"{seen}. That is how the logging filter shows NaN, unless every label is masked.", step, last_good
    )


def _from_log(seen: str, step: int, last_good: int) -> Incident:
    return finding("non_finite_weights", f"{seen}\n{_REMEDY}", step=step, last_good=last_good)
