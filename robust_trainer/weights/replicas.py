"""Finds out whether data-parallel ranks hold the same weights, by checksums of their bits."""

from collections.abc import Mapping

import torch

from ..incidents import NAMED, Incident, finding
from ..runtime.text import listed
from ..upstream.torch.tensors import replicated


@torch.no_grad()
def checksums(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """The sum of the bits of each replicated weight, on its device.

    Integer sums wrap around, so unlike those of floats they do not depend on the order in which a device adds.
    """
    found = {}
    for name, values in replicated(model).items():
        flat = values.detach().reshape(-1)
        fits_int32 = flat.nbytes % 4 == 0 and flat.data_ptr() % 4 == 0
        bits = flat.view(torch.int32 if fits_int32 else torch.int16)
        found[name] = bits.sum(dtype=bits.dtype)
    return found


def total(sums: Mapping[str, torch.Tensor], device: torch.device) -> torch.Tensor:
    """One number for all the `checksums`, which is enough to tell that ranks agree."""
    if not sums:
        return torch.zeros((), dtype=torch.int64, device=device)
    return torch.stack([checksum.to(device, torch.int64) for checksum in sums.values()]).sum()


def diverged(by_rank: list[dict[str, int]], step: int) -> Incident | None:
    """The incident that names the weights whose `checksums` differ from the first rank's, if any do."""
    first = by_rank[0]
    differing = [[name for name in first if name in sums and sums[name] != first[name]] for sums in by_rank]
    names = list(dict.fromkeys(name for of_rank in differing for name in of_rank))
    if not names:
        return None
    ranks = [rank for rank, of_rank in enumerate(differing) if of_rank]
    message = (
        f"rank {listed(list(map(str, ranks)))} holds other weights than rank 0: {listed(names)}. The ranks average "
        "their gradients over different models, and only rank 0's is saved.\nLook for code that edits weights on one "
        "rank or with a random number of its own, and for a forward pass that bypasses the DDP wrapper. To test the "
        "devices, run `robust-trainer doctor`."
    )
    return finding("replicas_diverged", message, step=step, tensors=names[:NAMED], ranks=ranks)
