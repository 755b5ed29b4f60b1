"""The one way in which the guard reaches the other ranks."""

import json
import time
from contextlib import suppress
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from ..upstream.torch.distributed import collectives_begun, default_store

T = TypeVar("T")
_LONGEST_WAIT = 10.0  # seconds; torchrun gives the other ranks 30 once one has ended
_POLL_SECONDS = 0.02


class Ranks:
    """The processes of a run. With a single one, no method communicates.

    `table`, `any`, `gather` and `from_first` are collective calls, so every rank must make them. `meet` is for moments
    at which some may not come.
    """

    def __init__(self, device: torch.device, distributed: bool) -> None:
        self.device = device
        self.rank = 0
        self.world = 1
        if distributed and dist.is_available() and dist.is_initialized():
            self.rank = dist.get_rank()
            self.world = dist.get_world_size()

    def alone(self) -> "Ranks":
        """This rank as if it were the only one, for work in which the others may not take part."""
        return Ranks(self.device, distributed=False)

    def table(self, row: torch.Tensor) -> torch.Tensor:
        """Every rank's `row`, stacked, without a host sync. It must be finite, since some devices cannot sum a NaN."""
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

    def from_first(self, item: T) -> T:
        """The first rank's `item`."""
        return self.gather(item)[0]

    def meet(self, name: str, place: list[int], patience: float = _LONGEST_WAIT) -> bool:
        """Whether every rank comes to this `place` of the loop with no collective left open. All there get one answer.

        It goes through torch's key-value store, and so cannot hang. A rank waits for `patience` seconds, and longer
        once it knows that the others are on their way. It does not wait if another is further on already, so that it
        can catch up and call again there.
        """
        if self.world == 1:
            return True
        with suppress(Exception):  # the store may have gone with the first rank
            store = default_store()
            keys = [f"{name}/{rank}" for rank in range(self.world)]
            verdict = f"{name}/{place}"
            mine = [*place, collectives_begun() or 0]
            store.set(keys[self.rank], json.dumps(mine))
            began = time.monotonic()
            while True:
                places = []
                if store.check(keys):
                    places = [json.loads(each) for each in store.multi_get(keys)]
                    patience = _LONGEST_WAIT
                all_are_here = places == [mine] * self.world
                is_behind = max(places, default=mine) > mine
                is_late = time.monotonic() - began >= min(patience, _LONGEST_WAIT)
                if all_are_here or is_behind or is_late or store.check([verdict]):
                    return bool(store.compare_set(verdict, "", str(all_are_here)) == b"True")
                time.sleep(_POLL_SECONDS)
        return False
