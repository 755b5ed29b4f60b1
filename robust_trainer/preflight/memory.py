"""Measures the peak memory of a rehearsal's passes, together with an optimizer's state that does not exist yet."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from ..upstream.kinds import Trainer
from ..upstream.torch import sizes


def is_measured(device: torch.device) -> bool:
    """Whether the backend keeps a peak of its memory, as CUDA does. The CPU and MPS do not."""
    backend = torch.get_device_module(device)
    return hasattr(backend, "max_memory_allocated") and hasattr(backend, "reset_peak_memory_stats")


@contextmanager
def tracking_peak(trainer: Trainer, device: torch.device, optimizer_bytes: int) -> Iterator[Callable[[], int]]:
    """Gives a function that tells the peak in the block so far, in bytes.

    A device that counts its memory really gets the optimizer's state. On any other, the peak is added up.
    """
    if is_measured(device):
        backend = torch.get_device_module(device)
        backend.reset_peak_memory_stats(device)
        optimizer_state = torch.empty(optimizer_bytes, dtype=torch.uint8, device=device)
        yield lambda: int(backend.max_memory_allocated(device))
        del optimizer_state
    else:
        weights: list[torch.Tensor] = list(trainer.model.parameters())
        gradient_bytes = sizes.bytes_of(sizes.trained(trainer))
        fixed_bytes = sizes.bytes_of(weights) + gradient_bytes + optimizer_bytes
        activations = _Activations(weights)
        with torch.autograd.graph.saved_tensors_hooks(activations.pack, activations.unpack):
            yield lambda: fixed_bytes + activations.peak_bytes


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
