"""Attaches the guard to DeepSpeed's optimizer step, and finds the weights that it updates.

DeepSpeed takes its step inside `backward`, and most of its optimizers skip a bad one without a word.
"""

import math
from collections.abc import Callable
from typing import Any

import torch

from .kinds import Trainer
from .torch.optimizer import gradient_norm
from .transformers.seams import Seams
from .versions import at_least

ShouldApply = Callable[[Any, bool], bool]


def attach(seams: Seams, trainer: Trainer, should_apply: ShouldApply) -> str | None:
    """Calls `should_apply` at every engine step, with the gradient norm and whether the step can still be skipped.

    Where the optimizer skips by itself, the call comes after the fact, with an infinite norm for a skipped step.
    Returns why a bad step cannot be kept out of the weights, if so.
    """
    engine: Any = trainer.model_wrapped
    optimizer = engine.optimizer
    if optimizer is engine.basic_optimizer:
        _decide_before_step(seams, trainer, should_apply)
        return None
    _report_after_step(seams, engine, should_apply)
    if hasattr(optimizer, "overflow"):
        return None
    return f"DeepSpeed's {type(optimizer).__name__} cannot skip a step"


def _decide_before_step(seams: Seams, trainer: Trainer, should_apply: ShouldApply) -> None:
    """For a bare optimizer, which would apply any gradients."""
    engine: Any = trainer.model_wrapped
    optimizer = engine.optimizer
    trainer.optimizer.__has_overflow__ = True  # makes the loop read `overflow` and hold its schedule
    optimizer.overflow = False

    def take_step(call: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        optimizer.overflow = not should_apply(gradient_norm(trainer), True)
        with Seams(trainer) as withholding:
            if optimizer.overflow:
                withholding.wrap(optimizer, "step", lambda *_: None)
            call(*args, **kwargs)

    seams.wrap(engine, "_take_model_step", take_step)


def _report_after_step(seams: Seams, engine: Any, should_apply: ShouldApply) -> None:
    """For one of DeepSpeed's own wrappers. Their check for overflow is turned on where it is off."""
    optimizer = engine.optimizer
    judges_by_norm = at_least("deepspeed", "0.20.3")
    if getattr(optimizer, "check_grad_overflow", None) is False and (engine.bfloat16_enabled() or not judges_by_norm):
        optimizer.check_grad_overflow = True
    checks_nothing = engine.zero_optimization_stage() == 3 and not judges_by_norm and not engine.fp16_enabled()

    def take_step(call: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        if checks_nothing:
            optimizer.check_overflow()
        call(*args, **kwargs)
        if getattr(optimizer, "overflow", False):
            should_apply(math.inf, True)
        else:
            norm = engine.get_global_grad_norm()
            should_apply(0.0 if norm is None else norm, False)

    seams.wrap(engine, "_take_model_step", take_step)


def can_lower_scale(trainer: Trainer) -> bool:
    """Whether the engine's dynamic fp16 loss scale is still above its floor."""
    engine: Any = trainer.model_wrapped
    return bool(engine.fp16_enabled() and engine.dynamic_loss_scale() and engine.optimizer.loss_scale > 1)


def master_weights(trainer: Trainer) -> list[tuple[torch.Tensor, int]]:
    """This rank's part of the weights that are really updated, perhaps as fp32 copies, each with its group's number."""
    engine: Any = trainer.model_wrapped
    optimizer = engine.optimizer
    if engine.zero_optimization_stage() == 3:
        parts = enumerate(optimizer.fp32_partitioned_groups_flat)
        return [(weight, optimizer.sub_group_to_group_id[number]) for number, weight in parts]
    inner = getattr(optimizer, "optimizer", optimizer)
    groups = getattr(optimizer, "fp32_groups", None) or [group["params"] for group in inner.param_groups]
    return [(weight, number) for number, group in enumerate(groups) for weight in group]
