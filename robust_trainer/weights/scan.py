"""Looks for NaN and Inf in a model's weights: a few fused reductions, one host sync, and no copy."""

import math
from collections import defaultdict
from collections.abc import Container, Mapping
from typing import NamedTuple

import torch

from ..upstream.torch.norms import fused_norms
from ..upstream.torch.tensors import readable

SCAN = "The weight scan"


class Count(NamedTuple):
    """The non-finite values of one tensor."""

    nan: float = 0
    inf: float = 0


@torch.no_grad()
def scan(tensors: Mapping[str, torch.Tensor], known: Container[str] = ()) -> dict[str, Count]:
    """The tensors that hold non-finite values. Those that are `known` to are counted without costing a second sync."""
    values = {name: plain for name, tensor in tensors.items() if (plain := readable(tensor)) is not None}
    groups: dict[tuple[torch.device, torch.dtype], list[str]] = defaultdict(list)
    for name, tensor in values.items():
        if name not in known:
            groups[tensor.device, tensor.dtype].append(name)
    normed = [name for names in groups.values() for name in names]
    counted = [name for name in values if name in known]
    group_norms = [torch.stack(list(fused_norms([values[name] for name in names]))) for names in groups.values()]
    numbers = _to_host([*group_norms, *(_count(values[name]) for name in counted)])
    norms = numbers[: len(normed)]
    counts = numbers[len(normed) :]

    # A norm can also overflow on values that are merely large, so suspects are counted exactly.
    suspects = [name for name, norm in zip(normed, norms, strict=True) if not math.isfinite(norm)]
    counts += _to_host([_count(values[name]) for name in suspects])
    found = zip(counted + suspects, counts[::2], counts[1::2], strict=True)
    return {name: Count(nan=nan, inf=inf) for name, nan, inf in found if nan or inf}


def _count(tensor: torch.Tensor) -> torch.Tensor:
    return torch.stack([tensor.isnan().count_nonzero(), tensor.isinf().count_nonzero()])


def _to_host(parts: list[torch.Tensor]) -> list[float]:
    """The numbers of all these vectors, with one host sync."""
    if not parts:
        return []
    device = next((part.device for part in parts if part.device.type != "cpu"), parts[0].device)
    return torch.cat([part.to(device, torch.float32) for part in parts]).tolist()


class Baseline:
    """The non-finite values that weights hold by design, as a mask or a CRF does.

    An infinity in a weight that is not trained always is. So is what a weight held when it was first seen, except a NaN
    in a trainable one. Callbacks rename and replace weights, so each is known both by its name and by its identity.
    """

    def __init__(self, tensors: Mapping[str, torch.Tensor], found: Mapping[str, Count]) -> None:
        self._names = {key: name for name, tensor in tensors.items() for key in (name, id(tensor))}
        self.counts: dict[str, Count] = {}
        for name in tensors.keys() & found.keys():
            self.counts[name] = Count(inf=found[name].inf) if tensors[name].requires_grad else found[name]

    def newly_bad(self, tensors: Mapping[str, torch.Tensor], found: Mapping[str, Count]) -> list[str]:
        """The names among `found` that hold more than they may. What the others hold joins the baseline."""
        bad = []
        for name, count in found.items():
            tensor = tensors[name]
            allowed = self._allowed(name, tensor, count)
            if count.nan > allowed.nan or (tensor.requires_grad and count.inf > allowed.inf):
                bad.append(name)
            else:
                self.counts[name] = Count(nan=max(count.nan, allowed.nan), inf=max(count.inf, allowed.inf))
        self._names |= {name: name for name in tensors if name not in bad}
        return bad

    def _allowed(self, name: str, tensor: torch.Tensor, found: Count) -> Count:
        known_as = self._names.get(name) or self._names.get(id(tensor))
        if known_as is not None:
            return self.counts.get(known_as, Count())
        if isinstance(tensor, torch.nn.Parameter):  # a new one may be a damaged one that was merged or copied
            return Count(inf=found.inf)
        return found  # a new buffer may be a placeholder
