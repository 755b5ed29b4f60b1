"""The head that newer `SFTTrainer`s fuse with their loss, so that no logits are made."""

import inspect
from typing import Any

from ..kinds import Trainer, is_sft
from ..transformers import collation, language_model

SWITCH: dict[str, Any] = {"fused_lm_head": True}  # the inputs that turn it on


def is_installed(trainer: Trainer) -> bool:
    """Whether the trainer is an `SFTTrainer` that has given its model one. It then computes every loss itself."""
    forward = language_model.base_model(trainer.model).forward
    while is_sft(trainer) and forward is not None:
        if SWITCH.keys() <= inspect.signature(forward, follow_wrapped=False).parameters.keys():
            return True
        forward = getattr(forward, "__wrapped__", None)
    return False


def computes_loss(trainer: Trainer) -> bool:
    """Whether the loss of a training step comes from it."""
    needs_logits = trainer.compute_loss_func is not None or trainer.label_smoother is not None
    return not needs_logits and collation.has_upstream_loss(trainer) and is_installed(trainer)
