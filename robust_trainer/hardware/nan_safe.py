"""`nan_safe_allreduce`: turns every NaN and -Inf in DDP's gradient buckets into +Inf before they are summed.

DDP takes one communication hook. So a hook that anyone registers during the run gets ours in front of it, and a
plain all-reduce is registered only if nobody has by the first step.
"""

import math
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from ..upstream.transformers.seams import Seams


def attach(seams: Seams) -> None:
    seams.wrap_shared(DistributedDataParallel, "register_comm_hook", _register)


def complete(model: Any) -> str | None:
    """Call before the first backward pass. Returns why the buckets cannot be made safe, if so."""
    if not isinstance(model, DistributedDataParallel) or getattr(model, "nan_safe_buckets", False):
        return None
    try:
        model.register_comm_hook(model.process_group, _average)
    except RuntimeError:
        return "a communication hook was registered before train(); register it in on_train_begin instead"
    return None


def _register(register: Callable[..., None], model: Any, state: Any, hook: Callable[..., Any]) -> None:
    def safe_hook(state: Any, bucket: Any) -> Any:
        bucket.buffer().nan_to_num_(nan=math.inf, posinf=math.inf, neginf=math.inf)
        return hook(state, bucket)

    safe_hook.__annotations__.clear()  # DDP compares annotations with its own classes, and ours are strings
    register(model, state, safe_hook)
    model.nan_safe_buckets = True


def _average(group: Any, bucket: Any) -> Any:
    # DDP without a hook multiplies by the reciprocal; torch's ready-made hook divides, which rounds differently.
    gradients = bucket.buffer().mul_(1 / group.size())
    work = dist.all_reduce(gradients, group=group, async_op=True)
    return work.get_future().then(lambda done: done.value()[0])
