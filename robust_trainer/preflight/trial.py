"""What the parts of a rehearsal share: a trainer that may be run without consequence, and a clock."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any, TypeVar

import torch

from ..probes.no_trace import no_trace
from ..runtime.randomness import undisturbed
from ..upstream import engines
from ..upstream.kinds import Trainer

Result = TypeVar("Result")


@contextmanager
def trial_run(trainer: Trainer, generators_of: Iterable[Any] = ()) -> Iterator[None]:
    """A block in which the guard is off, and after which the trainer and each device's generator are as before."""
    with ExitStack() as undo:
        for device in engines.devices(trainer):
            undo.enter_context(undisturbed(device))
        undo.enter_context(no_trace(trainer.args.device, generators_of=generators_of, trainer=trainer))
        attributes = vars(trainer)
        attributes["_guard_config"] = replace(attributes["_guard_config"], enabled=False)
        yield


def timed(devices: list[torch.device], work: Callable[[], Result]) -> tuple[Result, float]:
    """What `work` returns, and the seconds until all devices have done it."""
    _wait_for(devices)
    start = time.perf_counter()
    result = work()
    _wait_for(devices)
    return result, time.perf_counter() - start


def _wait_for(devices: list[torch.device]) -> None:
    """A read comes after all the work that is queued, on any backend."""
    for device in devices:
        torch.zeros((), device=device).item()
