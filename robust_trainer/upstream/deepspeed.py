"""DeepSpeed takes its step inside `backward`, and most of its optimizers skip a bad one without a word."""

import math
from collections.abc import Callable
from typing import Any

import torch

from .kinds import Trainer
from .torch.optimizer import gradient_norm
from .transformers.seams import Seams
from .versions import at_least


def attach(seams: Seams, trainer: Trainer, should_apply: Callable[[Any, bool], bool]) -> str | None:
    """Calls `should_apply` at every engine step, with the gradient norm and whether the step can still be skipped.

    Where the optimizer skips by itself, the call comes after the fact, with an infinite norm for a skipped step.
    Returns why a bad step cannot be kept out of the weights, if so.
    """
    engine: Any = trainer.model_wrapped
    optimizer = engine.optimizer
    if optimizer is engine.basic_optimizer:
        trainer.optimizer.__has_overflow__ = True  # makes the loop read `overflow` and hold its schedule
        optimizer.overflow = False

        def decide_first(call: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
            optimizer.overflow = not should_apply(gradient_norm(trainer), True)
            with Seams(trainer) as veto:
                if optimizer.overflow:
                    veto.wrap(optimizer, "step", lambda *_: None)
                call(*args, **kwargs)

        seams.wrap(engine, "_take_model_step", decide_first)
        return None

    judges_by_norm = at_least("deepspeed", "0.20.3")
    stage = engine.zero_optimization_stage()
    if getattr(optimizer, "check_grad_overflow", None) is False and (engine.bfloat16_enabled() or not judges_by_norm):
        optimizer.check_grad_overflow = True
    checks_nothing = stage == 3 and not judges_by_norm and not engine.fp16_enabled()

    def report_after(call: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        if checks_nothing:
            optimizer.check_overflow()
        call(*args, **kwargs)
        skipped = bool(getattr(optimizer, "overflow", False))
        norm = math.inf if skipped else engine.get_global_grad_norm()
        should_apply(0.0 if norm is None else norm, skipped)

    seams.wrap(engine, "_take_model_step", report_after)
    return None if hasattr(optimizer, "overflow") else f"DeepSpeed's {type(optimizer).__name__} cannot skip a step"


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
