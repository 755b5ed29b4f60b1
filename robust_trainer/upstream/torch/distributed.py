"""What a rank can learn of the others, and do without them, when a collective might never return."""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch.distributed as dist

from ..kinds import Trainer
from ..transformers.seams import Seams

_LONGEST_WAIT = 10  # seconds; torchrun gives the other ranks 30 once one has ended


def collectives_begun() -> int | None:
    """How many this rank has entered. The rank that the others wait for has the fewest."""
    with suppress(Exception):
        group: Any = dist.distributed_c10d._get_default_group()
        return int(group._get_sequence_number_for_group())
    return None


def all_come(name: str, place: list[int], patience: float = _LONGEST_WAIT) -> bool:
    """Whether every rank comes to this `place` of the loop with no collective left open. All there get one answer.

    A rank waits for `patience` seconds, and longer once it knows that the others are on their way. It does not wait if
    another is further on already, so that it can catch up and call again there.
    """
    with suppress(Exception):  # the store may have gone with the first rank
        store = dist.distributed_c10d._get_default_store()
        keys = [f"{name}/{rank}" for rank in range(dist.get_world_size())]
        verdict = f"{name}/{place}"
        mine = [*place, collectives_begun() or 0]
        store.set(keys[dist.get_rank()], json.dumps(mine))
        began = time.monotonic()
        while True:
            places = [json.loads(each) for each in store.multi_get(keys)] if store.check(keys) else []
            have_come = places == [mine] * len(keys)
            is_late = time.monotonic() - began >= (_LONGEST_WAIT if places else min(patience, _LONGEST_WAIT))
            if have_come or is_late or max(places, default=mine) > mine or store.check([verdict]):
                return bool(store.compare_set(verdict, "", "yes" if have_come else "no") == b"yes")
            time.sleep(0.02)
    return False


@contextmanager
def saving_alone(trainer: Trainer) -> Iterator[None]:
    """Under DDP, upstream's save needs the other ranks only to count operations and to wait."""
    with Seams(trainer) as seams:
        seams.wrap(trainer, "store_flos", lambda _: None)
        seams.wrap_shared(dist, "barrier", lambda *_, **__: None)
        yield
