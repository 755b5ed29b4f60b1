"""The state of every random generator that a training step can draw from."""

from __future__ import annotations

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


class RandomState:
    """A snapshot of Python's, NumPy's and torch's generators. Taking one needs no host sync."""

    __slots__ = ("_cpu", "_devices", "_numpy", "_python")

    def __init__(self, devices: list[torch.device]) -> None:
        self._python = random.getstate()
        self._numpy = np.random.get_state()
        self._cpu = torch.get_rng_state()
        self._devices = [(at, torch.get_device_module(at).get_rng_state(at)) for at in devices if at.type != "cpu"]

    def restore(self) -> None:
        random.setstate(self._python)
        np.random.set_state(self._numpy)
        torch.set_rng_state(self._cpu)
        for device, state in self._devices:
            torch.get_device_module(device).set_rng_state(state, device)


@contextmanager
def undisturbed(device: torch.device) -> Iterator[None]:
    """Puts the generators back as they were when the block ends."""
    state = RandomState([device])
    try:
        yield
    finally:
        state.restore()
