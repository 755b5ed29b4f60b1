"""Withholding an update from accelerate's optimizer, and the fp16 scaler's part in that."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from accelerate.optimizer import AcceleratedOptimizer
from torch.amp.grad_scaler import OptState

from .tensors import edit_counts, local


def is_prepared(optimizer: Any) -> bool:
    """Whether accelerate has wrapped the optimizer, which an earlier `train()` does."""
    return isinstance(optimizer, AcceleratedOptimizer)


def may_act_at_a_distance(trainer: Any) -> bool:
    """Whether weights that the optimizer does not hold may still move: by a `step` of the user's own, or by hooks."""
    library = type(trainer.optimizer).step.__module__.partition(".")[0]
    hooked = any(weight._post_accumulate_grad_hooks for weight in trainer.model.parameters())
    return hooked or library not in ("torch", "transformers", "bitsandbytes")


def apply(trainer: Any, step: Callable[[], Any]) -> Any:
    """Takes the step. Without a scaler, nothing else clears the mark that `withhold` leaves."""
    trainer.optimizer._is_overflow = False
    return step()


def withhold(trainer: Any, step: Callable[[], Any]) -> None:
    """Leaves weights and optimizer state as they are, and makes the loop hold the schedule."""
    optimizer = trainer.optimizer
    if scaler := _scaler(trainer):
        # A scaler must see every step, or its next `unscale_` fails. Told of an overflow, it skips by itself.
        record = scaler._per_optimizer_states[id(optimizer.optimizer)]
        if record["stage"] is OptState.READY:
            scaler.unscale_(optimizer.optimizer)
        for flag in record["found_inf_per_device"].values():
            flag.fill_(1.0)
        step()
    optimizer.zero_grad()  # the loop clears only the model's, and a loss may have weights of its own
    optimizer._is_overflow = True


def forget_gradients(trainer: Any) -> None:
    """Drops the gradients and what the scaler has learned about them, so that the step can be computed anew."""
    trainer.model_wrapped.zero_grad()
    trainer.optimizer.optimizer.zero_grad()
    if scaler := _scaler(trainer):
        scaler._per_optimizer_states.clear()


def can_lower_scale(trainer: Any) -> bool:
    """Whether an fp16 scaler can still answer an overflow with a smaller loss scale."""
    scaler = _scaler(trainer)
    return scaler is not None and scaler.get_scale() > 1


def gradient_norm(trainer: Any) -> torch.Tensor:
    """The norm of this rank's gradients, for set-ups in which upstream computes none."""
    gradients = [local(p.grad) for p in trainer.model_wrapped.parameters() if p.grad is not None]
    norm = torch.nn.utils.get_total_norm([each.coalesce().values() if each.is_sparse else each for each in gradients])
    scaler = _scaler(trainer)
    return norm / scaler.scale(torch.ones_like(norm, dtype=torch.float32)) if scaler else norm


def gradient_marks(trainer: Any) -> object:
    """A value that changes when a gradient is replaced or edited in place, and needs no look at its numbers."""
    gradients = [weight.grad for weight in trainer.model_wrapped.parameters()]
    return list(map(id, gradients)), edit_counts(gradients)


def _scaler(trainer: Any) -> Any:
    scaler = getattr(trainer.optimizer, "scaler", None)
    return scaler if scaler is not None and scaler.is_enabled() else None
