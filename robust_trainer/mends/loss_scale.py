"""Mends the scale of a loss of upstream's that takes `num_items_in_batch` and ignores it.

The trainer adds up such losses, over the micro-batches and the ranks, where it should average them. The mend tells it
that the model takes no count, so that it averages them as it does for any other such model.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from ..guard.context import Context
from ..incidents import Incident
from ..messages.loss import count_ignored
from ..probes.batches import preview_batches
from ..probes.count import is_own_mean
from ..probes.excerpts import labelled_excerpt
from ..probes.forward import forward_passes
from ..upstream import user_code
from ..upstream.kinds import Trainer
from ..upstream.transformers import collation, language_model, training_loop
from ..upstream.trl import fused_head

TITLE = "The test of whether the loss uses num_items_in_batch"
_MOST_STEPS = 8  # that are searched for a label
_SETTING = "trainer.model_accepts_loss_kwargs = False"


def _can_apply(trainer: Trainer) -> bool:
    """Whether the trainer adds up several losses for a step, and no code of the user's has a say in them."""
    if trainer.args.gradient_accumulation_steps == 1 and training_loop.loss_multiplier(trainer) == 1:
        return False
    if not trainer.model_accepts_loss_kwargs or getattr(trainer, "loss_is_scaled_for_ga", None) is not None:
        return False
    if trainer.compute_loss_func is not None or not collation.has_upstream_loss(trainer):
        return False
    if language_model.has_own_loss(trainer.model) or user_code.is_users(trainer.label_smoother):
        return False
    return not user_code.overrides(trainer, "training_step", "get_batch_samples") and not fused_head.is_installed(
        trainer
    )


def _ignores_count(trainer: Trainer, batches: list[Any]) -> bool | None:
    """Whether the loss is each micro-batch's own mean; `None` if these batches have no label to try it on."""
    for batch in batches:
        if isinstance(batch, Mapping) and (inputs := labelled_excerpt(batch, trainer.model)):
            with forward_passes(trainer) as forward:
                return is_own_mean(forward.loss, inputs, trainer.args.device)
    return None


def preview(context: Context) -> Iterator[Incident]:
    """What `train()` would say."""
    trainer = context.trainer
    if _can_apply(trainer) and _ignores_count(trainer, list(preview_batches(trainer, count=1))):
        yield _incident(trainer, mend=context.config.mend)


def _incident(trainer: Trainer, *, mend: bool) -> Incident:
    """What there is to say of a loss that ignores the count."""
    author = type(language_model.base_model(trainer.model)).__name__
    if trainer.label_smoother is not None:
        author = "label smoothing"
    batches = trainer.args.gradient_accumulation_steps
    warning = count_ignored(author, batches, training_loop.loss_multiplier(trainer), _SETTING)
    if mend:
        return warning.as_mended("the losses of a step are averaged, and not added up. Nothing to do.")
    return warning


class LossScaleMend:
    """Tries the loss on the first labelled row that the loop fetches, before any update.

    The mend outlasts the loop, so that a later evaluation has the same scale. The next `train()` starts without it.
    """

    def __init__(self, context: Context) -> None:
        self._context = context
        if context.memory.withholds_count:
            context.memory.withholds_count = False
            context.trainer.model_accepts_loss_kwargs = True
        self._steps_left = _MOST_STEPS if _can_apply(context.trainer) else 0

    def count_for(self, batches: list[Any], num_items: Any) -> Any:
        """The `num_items_in_batch` that the loop is to pass on with these batches. Every rank must call this."""
        if self._steps_left and num_items is not None and self._mends(batches):
            return None
        return num_items

    def _mends(self, batches: list[Any]) -> bool:
        """Decides, and tells whether the count is withheld from now on."""
        context = self._context
        trainer = context.trainer
        own_answer: bool | None = False  # if the test steps aside
        with context.optional(TITLE):
            own_answer = _ignores_count(trainer, batches)
        answers = set(context.ranks.gather(own_answer)) - {None}
        self._steps_left = 0 if answers else self._steps_left - 1
        if answers != {True}:
            return False
        context.journal.record(_incident(trainer, mend=context.config.mend).at_step(context.steps_done))
        if context.config.mend:
            context.memory.withholds_count = True
            trainer.model_accepts_loss_kwargs = False
        return context.config.mend
