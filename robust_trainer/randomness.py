"""The state of every random generator that a training step can draw from. Reading it needs no host sync."""

import ctypes
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch

_TWISTER_BYTES = 625 * 4  # MT19937's 624 words, and its position among them
_PYTHON = vars(random)["_inst"]  # the generator behind the module's functions
_PYTHON_BYTES = (ctypes.c_char * random.Random.__basicsize__).from_address(id(_PYTHON))


class RandomState(NamedTuple):
    python: Any
    numpy: Any
    cpu: torch.Tensor
    devices: list[tuple[torch.device, torch.Tensor]]

    def restore(self) -> None:
        random.setstate(self.python)
        np.random.set_state(self.numpy)
        torch.set_rng_state(self.cpu)
        for device, state in self.devices:
            torch.get_device_module(device).set_rng_state(state, device)


class Generators:
    """Python's, NumPy's and torch's global generators, and those of some devices.

    NumPy takes 78 µs to hand over its state and Python 22, beside some 300 for all the rest of guarding a step, and few
    steps draw from them. So one reading serves until the generator's raw bytes, which take 1 µs, are seen to move.
    """

    def __init__(self, devices: list[torch.device]) -> None:
        self._devices = [(device, torch.get_device_module(device)) for device in devices if device.type != "cpu"]
        self._python: Any = None
        self._python_mark: object = None
        self._numpy = np.random.get_state(legacy=False)
        self._source = np.random.mtrand.get_bit_generator()  # held, so that its bytes stay where they are
        self._idle: bytes | None = None
        if type(self._source) is np.random.MT19937 and not self._numpy["has_gauss"]:  # a Gaussian leaves no trace there
            self._bytes = (ctypes.c_char * _TWISTER_BYTES).from_address(self._source.ctypes.state_address)
            self._idle = self._bytes.raw

    def state(self) -> RandomState:
        if (mark := (_PYTHON_BYTES.raw, _PYTHON.gauss_next)) != self._python_mark:
            self._python, self._python_mark = random.getstate(), mark
        if not self._idle or self._idle != self._bytes.raw or np.random.mtrand.get_bit_generator() is not self._source:
            self._numpy, self._idle = np.random.get_state(legacy=False), None
        devices = [(device, module.get_rng_state(device)) for device, module in self._devices]
        return RandomState(self._python, self._numpy, torch.get_rng_state(), devices)


@contextmanager
def undisturbed(device: torch.device) -> Iterator[None]:
    """Puts the generators back as they were when the block ends."""
    state = Generators([device]).state()
    try:
        yield
    finally:
        state.restore()
