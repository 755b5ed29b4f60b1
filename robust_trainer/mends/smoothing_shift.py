"""Mends label smoothing for a decoder whose class name upstream does not list as causal.

Upstream then does not shift the labels, and each position is taught its own token. Where the labels are shifted
already, as a script does to work around that, nothing is changed.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor

from ..data.table import IGNORED
from ..guard.context import Context
from ..incidents import Incident
from ..messages.loss import smoothing_does_not_shift
from ..probes.batches import preview_batches
from ..upstream import user_code
from ..upstream.kinds import Trainer
from ..upstream.transformers import collation, language_model, training_loop
from ..upstream.transformers.seams import Argument, Seam, Seams
from ..upstream.trl import fused_head

TITLE = "The test of whether label smoothing shifts the labels"
_NEARLY_ALL = 0.95


def _can_apply(trainer: Trainer) -> bool:
    """Whether upstream's own label smoothing gets the labels of a decoder, and does not shift them."""
    if trainer.label_smoother is None or user_code.is_users(trainer.label_smoother):
        return False
    if trainer.compute_loss_func is not None or not collation.has_upstream_loss(trainer):
        return False
    if fused_head.is_installed(trainer) or training_loop.smoothing_shifts(trainer):
        return False
    return language_model.is_decoder(trainer.model)


def _labels_are_inputs(batch: Any) -> bool | None:
    """Whether the labels line up with `input_ids`; `None` if this batch cannot tell."""
    if not isinstance(batch, Mapping):
        return None
    ids = batch.get("input_ids")
    labels = batch.get("labels")
    if not isinstance(ids, Tensor) or not isinstance(labels, Tensor) or ids.shape != labels.shape:
        return None
    is_labelled = labels != IGNORED
    if is_labelled.sum() < 2:
        return None
    return bool((labels == ids)[is_labelled].float().mean() >= _NEARLY_ALL)


def preview(context: Context) -> Iterator[Incident]:
    """What `train()` would say."""
    trainer = context.trainer
    if _can_apply(trainer) and any(map(_labels_are_inputs, preview_batches(trainer, count=1))):
        yield _incident(trainer, mend=context.config.mend)


def _incident(trainer: Trainer, *, mend: bool) -> Incident:
    """What there is to say of labels that smoothing does not shift."""
    warning = smoothing_does_not_shift(type(language_model.base_model(trainer.model)).__name__)
    if mend:
        return warning.as_mended("the labels are shifted, as for any other decoder. Nothing to do.")
    return warning


class SmoothingShiftMend:
    """Decides on the first batch that has labels. Only in training it `speaks`: an evaluation may run on one rank."""

    def __init__(self, context: Context, *, speaks: bool) -> None:
        self._context = context
        self._speaks = speaks
        self._needs_shift: bool | None = None

    def attach(self, seams: Seams) -> None:
        """Wraps the loss and the smoothing."""
        trainer = self._context.trainer
        if _can_apply(trainer):
            seams.wrap(trainer, Seam.LOSS.value, self._loss)
            if self._context.config.mend:
                seams.wrap(trainer, "label_smoother", self._smooth)

    def _loss(self, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        context = self._context
        if self._needs_shift is None:
            self._needs_shift = _labels_are_inputs(Argument.LOSS_INPUTS.of(args, kwargs))
            if self._needs_shift and self._speaks:
                found = _incident(context.trainer, mend=context.config.mend)
                context.journal.record(found.at_step(context.steps_done), local=True)
        return call(*args, **kwargs)

    def _smooth(self, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._needs_shift:
            kwargs["shift_labels"] = True
        return call(*args, **kwargs)
