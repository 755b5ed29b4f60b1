"""Checks that a step could change the model at all."""

from collections.abc import Iterator

from ...incidents import Incident, defaults
from ...upstream import engines, user_code
from ...upstream.torch import optimizer
from ...upstream.transformers import language_model
from ..base import Check, Run


class Trainable(Check):
    """Looks for a model that is wholly frozen, and for an optimizer that holds none of its weights."""

    name = "The search for trainable weights"
    codes = defaults("nothing_trainable")

    def before_wrapping(self, run: Run) -> Iterator[Incident]:
        if run.world_size > 1 or run.engine.takes_model_apart:  # their wrappers fail on a frozen model
            yield from _frozen(run)
        if run.engine.takes_model_apart and not optimizer.is_prepared(run.trainer.optimizer):
            yield from _foreign_optimizer(run)

    def before_training(self, run: Run) -> Iterator[Incident]:
        if not run.engine.takes_model_apart:
            yield from _frozen(run)
            yield from _foreign_optimizer(run)


def _frozen(run: Run) -> Iterator[Incident]:
    if not any(weight.requires_grad for weight in run.model.parameters()) and not _trains_elsewhere(run):
        message = (
            "no parameter of the model requires a gradient, so nothing can be learned.\nLoad a PEFT adapter with "
            "is_trainable=True, or call requires_grad_(True) on the layers to train."
        )
        yield run.finding("nothing_trainable", message, cause="frozen")


def _foreign_optimizer(run: Run) -> Iterator[Incident]:
    held = {id(weight) for weight in optimizer.held_weights(run.trainer)}
    if not held or engines.updates_during_backward(run.trainer) or optimizer.may_move_unheld_weights(run.trainer):
        return
    if not any(id(weight) in held for weight in run.model.parameters()) and not _trains_elsewhere(run):
        message = (
            "the optimizer holds none of the model's parameters, so no step can change it.\nIt was "
            "built on another model or a copy. Build it from the parameters of the model that the trainer gets."
        )
        yield run.finding("nothing_trainable", message, cause="optimizer")


def _trains_elsewhere(run: Run) -> bool:
    """Whether the script's own code may move weights without gradients, or use weights that are outside the model."""
    trainer = run.trainer
    model = run.model
    if user_code.overrides(trainer, "training_step"):
        return True
    own_loss = user_code.overrides(trainer, "compute_loss") or user_code.is_users(trainer.compute_loss_func)
    own_pass = user_code.intercepts_passes(model.modules()) or language_model.has_own_loss(model)
    return (own_loss or own_pass) and any(weight.requires_grad for weight in optimizer.outside_weights(trainer))
