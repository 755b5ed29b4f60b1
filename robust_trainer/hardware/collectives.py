"""How ranks agree. Nothing that is summed here can hold a NaN, which some devices cannot take."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from ..upstream.seams import Seams

T = TypeVar("T")


class Ranks:
    """The processes of a run. With a single one, no method communicates."""

    def __init__(self, device: torch.device, distributed: bool) -> None:
        distributed = distributed and dist.is_initialized()
        self.device = device
        self.rank = dist.get_rank() if distributed else 0
        self.world = dist.get_world_size() if distributed else 1

    def table(self, row: torch.Tensor) -> torch.Tensor:
        """Every rank's finite `row`, stacked, by one small collective and without a host sync."""
        rows = row.new_zeros(self.world, len(row))
        rows[self.rank] = row
        if self.world > 1:
            dist.all_reduce(rows)
        return rows

    def any(self, flag: bool) -> bool:
        """Whether `flag` holds on any rank."""
        if self.world == 1:
            return flag
        return bool(self.table(torch.full((1,), float(flag), device=self.device)).any())

    def gather(self, item: T) -> list[T]:
        """Every rank's `item`. This pickles, so it is for the start, the end and faults."""
        if self.world == 1:
            return [item]
        items: list[Any] = [None] * self.world
        dist.all_gather_object(items, item)
        return items


class NanSafeBuckets:
    """Turns every NaN and -Inf in DDP's gradient buckets into +Inf before they are summed.

    DDP takes one communication hook. So a hook that anyone registers during the run gets ours in front of it, and a
    plain all-reduce is registered only if nobody has by the first step.
    """

    def __init__(self, seams: Seams) -> None:
        seams.wrap(DistributedDataParallel, "register_comm_hook", self._register)

    def complete(self, model: Any) -> str | None:
        """Call before the first backward pass. Returns why the buckets cannot be made safe, if so."""
        if not isinstance(model, DistributedDataParallel) or getattr(model, "nan_safe_buckets", False):
            return None
        try:
            model.register_comm_hook(model.process_group, _average)
        except RuntimeError:
            return "a communication hook was registered before train(); register it in on_train_begin instead"
        return None

    @staticmethod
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
