"""The state of every random generator that a training step can draw from. Reading it needs no host sync."""

import base64
import json
import random
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch


class RandomState(NamedTuple):
    """The state of the global generators at one moment."""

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

    def equals(self, other: "RandomState") -> bool:
        return self._as_lists() == other._as_lists()

    def encoded(self) -> str:
        """The state as text for a JSON file."""
        return base64.b64encode(zlib.compress(json.dumps(self._as_lists()).encode())).decode()

    @classmethod
    def decoded(cls, text: str, devices: list[torch.device]) -> "RandomState":
        """The state that `encoded` gave, for a process with these devices."""
        (version, words, gauss), numpy, cpu, of_devices = json.loads(zlib.decompress(base64.b64decode(text)))
        states = (torch.tensor(each, dtype=torch.uint8) for each in of_devices)
        return cls(
            python=(version, tuple(words), gauss),
            numpy=numpy,
            cpu=torch.tensor(cpu, dtype=torch.uint8),
            devices=list(zip((each for each in devices if each.type != "cpu"), states, strict=False)),
        )

    def _as_lists(self) -> list[Any]:
        inner = {name: np.asarray(value).tolist() for name, value in self.numpy["state"].items()}
        numpy = self.numpy | {"state": inner}
        return [self.python, numpy, self.cpu.tolist(), [state.tolist() for _, state in self.devices]]


class Generators:
    """Python's, NumPy's and torch's global generators, and those of some devices.

    A device whose generator cannot be restored is left out. What depends on it must ask `can_restore_generator`.
    """

    def __init__(self, devices: list[torch.device]) -> None:
        self._devices = [device for device in devices if device.type != "cpu" and can_restore_generator(device)]

    def state(self) -> RandomState:
        return RandomState(
            python=random.getstate(),
            numpy=np.random.get_state(legacy=False),
            cpu=torch.get_rng_state(),
            devices=[(device, torch.get_device_module(device).get_rng_state(device)) for device in self._devices],
        )


def was_seeded() -> bool:
    """Whether the process has set a seed. The one that torch picks for itself has 64 bits."""
    return torch.initial_seed() < 2**32


def can_restore_generator(device: torch.device) -> bool:
    """Whether torch can read and set the generator of `device`.

    XLA registers no device module, and the modules of other backends need not have these functions.
    """
    if device.type == "cpu":
        return True
    try:
        module = torch.get_device_module(device)
        module.get_rng_state(device)
    except Exception:  # each backend refuses in its own way
        return False
    return hasattr(module, "set_rng_state")


@contextmanager
def undisturbed(device: torch.device) -> Iterator[None]:
    """Puts the generators back as they were when the block ends."""
    state = Generators([device]).state()
    try:
        yield
    finally:
        state.restore()
