"""Whether data-parallel ranks hold the same weights, by checksums of their bits."""

from collections.abc import Mapping

import torch

from ..incidents import NAMED, Incident, finding, listed
from ..upstream.torch.tensors import replicated


@torch.no_grad()
def checksums(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Integer sums wrap around, so unlike those of floats they do not depend on the order in which a device adds."""
    found = {}
    for name, values in replicated(model).items():
        flat = values.detach().reshape(-1)
        is_wide = not flat.nbytes % 4 and not flat.data_ptr() % 4
        bits = flat.view(torch.int32 if is_wide else torch.int16)
        found[name] = bits.sum(dtype=bits.dtype)
    return found


def total(sums: Mapping[str, torch.Tensor], device: torch.device) -> torch.Tensor:
    parts = [each.to(device, torch.int64) for each in sums.values()]
    return torch.stack(parts).sum() if parts else torch.zeros((), dtype=torch.int64, device=device)


def diverged(everyones: list[dict[str, int]], step: int) -> Incident | None:
    first = everyones[0]
    differing = [[name for name in first if each.get(name, first[name]) != first[name]] for each in everyones]
    if not (names := list(dict.fromkeys(name for each in differing for name in each))):
        return None
    ranks = [rank for rank, each in enumerate(differing) if each]
    message = (
        f"rank {listed(list(map(str, ranks)))} holds other weights than rank 0: {listed(names)}. The ranks average "
        "their gradients over different models, and only rank 0's is saved.\nLook for code that edits weights on one "
        "rank or with a random number of its own, and for a forward pass that bypasses the DDP wrapper. To test the "
        "devices, run `robust-trainer doctor`."
    )
    return finding("replicas_diverged", message, step=step, tensors=names[:NAMED], ranks=ranks)
