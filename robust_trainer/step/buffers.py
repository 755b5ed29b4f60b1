"""Keeps a skipped step out of the statistics that a forward pass updates, such as BatchNorm's."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from ..upstream.torch.tensors import Outline, edit_counts, saved_buffers

_LARGEST = 1 << 20  # elements; larger buffers are tables and quantized weights, not statistics
Place = tuple[nn.Module, str]


class RunningBuffers:
    """A copy of the model's running buffers, from the start of the step.

    All small buffers are copied for the first step. After it, those that did not change are left alone, so a model
    without running statistics pays nothing. When a callback adds or removes a module or a tensor, this starts over.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._copies: dict[Place, torch.Tensor] = {}
        self._first_seen: dict[Place, tuple[torch.Tensor, list[int]]] | None = None
        self._settled = False
        self._survey()

    def save(self) -> None:
        """Call before a step's first forward pass."""
        if not self._outline.is_current():
            self._survey()
        if not self._places:
            return
        live = {place: each for place in self._places if (each := _at(place)) is not None}
        if not self._settled:
            live = self._settle(live)
        if [(place, _kind(each)) for place, each in live.items()] != [(at, _kind(c)) for at, c in self._copies.items()]:
            self._copies = {place: each.detach().clone() for place, each in live.items()}
            return
        for kind in {(each.dtype, each.device) for each in live.values()}:  # one fused kernel for each
            places = [place for place, each in live.items() if (each.dtype, each.device) == kind]
            torch._foreach_copy_([self._copies[at] for at in places], [live[at].detach() for at in places])

    @torch.no_grad()
    def restore(self) -> None:
        """Undoes what the step's forward passes wrote."""
        for place, copy in self._copies.items():
            if (live := _at(place)) is not None and _kind(live) == _kind(copy):
                live.copy_(copy)
            elif live is not None:
                setattr(*place, copy.clone())

    @contextmanager
    def restored(self) -> Iterator[None]:
        """`restore`, for the length of the block."""
        now = {place: live.detach().clone() for place in self._copies if (live := _at(place)) is not None}
        self.restore()
        try:
            yield
        finally:
            self._copies = now
            self.restore()

    def _survey(self) -> None:
        self._outline = Outline(self._model)
        self._places = [
            (module, name)
            for module, name in saved_buffers(self._model)
            if _keeps_statistics(module) or _is_small_float(getattr(module, name))
        ]
        self._copies, self._first_seen, self._settled = {}, None, False

    def _settle(self, live: dict[Place, torch.Tensor]) -> dict[Place, torch.Tensor]:
        if (seen := self._first_seen) is None:
            self._first_seen = {place: (each, edit_counts([each])) for place, each in live.items()}
            return live

        def is_still(place: Place, now: torch.Tensor) -> bool:
            first, edits = seen.get(place, (None, []))
            copy = self._copies.get(place)
            untouched = now is first and edit_counts([now]) == edits
            return untouched and copy is not None and _kind(now) == _kind(copy) and now.equal(copy)

        live = {place: each for place, each in live.items() if _keeps_statistics(place[0]) or not is_still(place, each)}
        self._places, self._copies, self._first_seen, self._settled = list(live), {}, None, True
        return live


def _at(place: Place) -> torch.Tensor | None:
    module, name = place
    buffer = module._buffers[name] if name in module._buffers else None  # noqa: SIM401 (a scripted module has no `get`)
    return None if buffer is None or nn.parameter.is_lazy(buffer) else buffer


def _kind(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.dtype, tensor.device


def _keeps_statistics(module: nn.Module) -> bool:
    """A norm layer, or an observer of quantization-aware training, which may be switched on at any step."""
    return bool(getattr(module, "track_running_stats", False)) or type(module).__module__.startswith("torch.ao.")


def _is_small_float(buffer: torch.Tensor) -> bool:
    plain = type(buffer) is torch.Tensor and not buffer.is_meta and not buffer.is_sparse
    return plain and (buffer.is_floating_point() or buffer.is_complex()) and buffer.numel() <= _LARGEST
