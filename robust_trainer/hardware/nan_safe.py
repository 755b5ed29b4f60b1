"""`nan_safe_allreduce`: turns every NaN and -Inf in DDP's gradient buckets into +Inf before they are summed.

DDP takes one communication hook. So a hook that accelerate or the script registers on this trainer's model gets ours in
front of it, and a plain all-reduce is registered only if nobody has by the first step.
"""

import math
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ..upstream.kinds import Trainer
from ..upstream.transformers.seams import Seams


def attach(seams: Seams, trainer: Trainer) -> None:
    """Makes safe the hook that is registered during this loop. Call it before upstream wraps the model."""
    accelerator = trainer.accelerator

    def prepare_model(call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        handler = accelerator.ddp_handler
        if handler is not None:
            accelerator.ddp_handler = _SafeHandler(handler, seams)
        try:
            return call(*args, **kwargs)
        finally:
            accelerator.ddp_handler = handler

    def on_train_begin(call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        _intercept_hook(seams, trainer.model_wrapped)  # the script or an earlier loop may have wrapped it
        return call(*args, **kwargs)

    seams.wrap(accelerator, "prepare_model", prepare_model)
    seams.wrap(trainer.callback_handler, "on_train_begin", on_train_begin)


def complete(model: Any) -> str | None:
    """Registers a safe all-reduce unless there is a safe hook. Call it before the first backward pass.

    Returns why the buckets cannot be made safe, if so.
    """
    if not isinstance(model, DistributedDataParallel) or _is_safe(model):
        return None
    try:
        model.register_comm_hook(model.process_group, _average)
    except RuntimeError:
        return "a communication hook was registered before train(); register it in on_train_begin instead"
    return None


class _SafeHandler:
    """Stands in for accelerate's DDP settings, which register their hook on a model that nobody else has seen yet.

    Their own method cannot be wrapped, because accelerate takes each of their attributes for an argument of DDP.
    """

    def __init__(self, handler: Any, seams: Seams) -> None:
        self._handler = handler
        self._seams = seams

    def __getattr__(self, name: str) -> Any:
        return getattr(self._handler, name)

    def register_comm_hook(self, model: nn.Module) -> None:
        _intercept_hook(self._seams, model)
        self._handler.register_comm_hook(model)


def _intercept_hook(seams: Seams, wrapped: nn.Module) -> None:
    """Puts our hook in front of the one that is registered on this model, which may be compiled around its DDP."""
    model: Any = next((module for module in wrapped.modules() if isinstance(module, DistributedDataParallel)), None)
    if model is None or _is_safe(model):
        return
    until_registered = seams.enter_context(Seams(model))

    def register(call: Callable[..., None], state: Any, hook: Callable[..., Any]) -> None:
        call(state, _made_safe(hook))
        model.nan_safe_buckets = True
        until_registered.close()

    if "register_comm_hook" not in vars(model):
        until_registered.wrap(model, "register_comm_hook", register)


def _is_safe(model: nn.Module) -> bool:
    return getattr(model, "nan_safe_buckets", False)


def _made_safe(hook: Callable[..., Any]) -> Callable[..., Any]:
    def safe_hook(state: Any, bucket: Any) -> Any:
        bucket.buffer().nan_to_num_(nan=math.inf, posinf=math.inf, neginf=math.inf)
        return hook(state, bucket)

    safe_hook.__annotations__.clear()  # DDP accepts only its own classes as annotations, or none
    return safe_hook


def _average(group: Any, bucket: Any) -> Any:
    # DDP without a hook multiplies by the reciprocal; torch's ready-made hook divides, which rounds differently.
    gradients = bucket.buffer().mul_(1 / group.size())
    work = dist.all_reduce(gradients, group=group, async_op=True)
    return work.get_future().then(lambda done: done.value()[0])
