"""How ranks agree. Nothing that is summed here can hold a NaN, which some devices cannot take."""

from typing import Any, TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")


class Ranks:
    """The processes of a run. With a single one, no method communicates."""

    def __init__(self, device: torch.device, distributed: bool) -> None:
        distributed = distributed and dist.is_available() and dist.is_initialized()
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
