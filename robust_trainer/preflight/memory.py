"""Measures a rehearsal's peak memory, with an optimizer's state that does not exist yet, and the room that is left."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import torch

from ..upstream import engines
from ..upstream.kinds import Trainer
from ..upstream.torch import sizes

_CONTAINER = Path("/sys/fs/cgroup")


def is_measured(device: torch.device) -> bool:
    """Whether the backend keeps a peak of its memory, as CUDA does. The CPU and MPS do not."""
    backend = torch.get_device_module(device)
    return hasattr(backend, "max_memory_allocated") and hasattr(backend, "reset_peak_memory_stats")


@contextmanager
def tracking_peaks(trainer: Trainer, optimizer_bytes: int) -> Iterator[Callable[[], dict[str, int]]]:
    """Gives a function that tells the peak in the block so far, in bytes, by the name of the device.

    Devices that count their memory really get the optimizer's state. On any other, the peak is added up.
    """
    own = trainer.args.device
    if is_measured(own):
        backend = torch.get_device_module(own)
        devices = [device for device in engines.devices(trainer) if device.type == own.type]
        for device in devices:
            backend.reset_peak_memory_stats(device)
        shares = optimizer_shares(sizes.trained(trainer), optimizer_bytes)
        optimizer_state = [torch.empty(size, dtype=torch.uint8, device=device) for device, size in shares.items()]
        yield lambda: {str(device): int(backend.max_memory_allocated(device)) for device in devices}
        del optimizer_state
    else:
        weights: list[torch.Tensor] = list(trainer.model.parameters())
        gradient_bytes = sizes.bytes_of(sizes.trained(trainer))
        fixed_bytes = sizes.bytes_of(weights) + gradient_bytes + optimizer_bytes
        activations = _Activations(weights)
        with torch.autograd.graph.saved_tensors_hooks(activations.pack, activations.unpack):
            yield lambda: {str(own): fixed_bytes + activations.peak_bytes}


def optimizer_shares(trained: Iterable[torch.Tensor], optimizer_bytes: int) -> dict[torch.device, int]:
    """How much of the optimizer's state each device will hold. It lies beside the weights that it belongs to."""
    held = bytes_by_device(trained)
    return {device: optimizer_bytes * size // held.total() for device, size in held.items() if size}


def bytes_by_device(weights: Iterable[torch.Tensor]) -> Counter[torch.device]:
    """The size of these weights on each device."""
    held: Counter[torch.device] = Counter()
    for weight in weights:
        held[weight.device] += sizes.bytes_of([weight])
    return held


def in_words(peak_bytes: dict[str, int]) -> str:
    """The peaks for a message. A device is named only if there are several."""
    if len(peak_bytes) > 1:
        return ", ".join(f"{sizes.in_words(size)} on {device}" for device, size in peak_bytes.items())
    ((device, size),) = peak_bytes.items()
    if is_measured(torch.device(device)):
        return sizes.in_words(size)
    return f"about {sizes.in_words(size)}"


def free_bytes(device: torch.device) -> int:
    """How much more this process can allocate. A device that does not tell is taken to share the host's memory."""
    backend = torch.get_device_module(device)
    if hasattr(backend, "mem_get_info"):
        cached = backend.memory_reserved(device) - backend.memory_allocated(device)
        return int(backend.mem_get_info(device)[0] + cached)
    free = int(psutil.virtual_memory().available)
    with suppress(OSError, ValueError):  # there is no container, or its limit is "max"
        limit = int((_CONTAINER / "memory.max").read_text())
        usage = dict(line.split() for line in (_CONTAINER / "memory.stat").read_text().splitlines())
        free = min(free, limit - int(usage.get("anon", 0)) - int(usage.get("shmem", 0)))
    return free


class _Activations:
    """Adds up what autograd saves for a backward pass, other than the weights. Shared storage counts once."""

    def __init__(self, weights: list[torch.Tensor]) -> None:
        self.peak_bytes = 0
        self._weight_addresses = {
            weight.untyped_storage().data_ptr() for weight in weights if type(weight) is torch.nn.Parameter
        }
        self._bytes_by_address: dict[int, int] = {}

    def pack(self, tensor: torch.Tensor) -> torch.Tensor:
        if type(tensor) is torch.Tensor:
            storage = tensor.untyped_storage()
            if storage.data_ptr() not in self._weight_addresses:
                self._bytes_by_address[storage.data_ptr()] = storage.nbytes()
        return tensor.detach()

    def unpack(self, tensor: torch.Tensor) -> torch.Tensor:
        """The backward pass has begun, so all that was saved for it is there."""
        self.peak_bytes = max(self.peak_bytes, sum(self._bytes_by_address.values()))
        self._bytes_by_address.clear()
        return tensor
