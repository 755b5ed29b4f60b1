"""Finds where a non-finite value first appears in a replayed step. It syncs freely: only faulty steps come here."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import nn

from ..upstream.torch.tensors import as_real, local, plain_name
from ..upstream.trl import batch_formats
from .faulty_rows import FaultyRows

Kind = Literal["output", "gradient", "loss"]


@dataclass(kw_only=True)
class NanSource:
    """The place of a step's first non-finite value.

    Attributes:
        kind: The module's output or its gradient; `"loss"` if every output was finite and the loss was not.
        micro_batch: Its position in the step.
        rows: Positions in the micro-batch; empty where the tensor's shape does not tell.
        positions: For each of `rows`, the tokens that were affected.
        samples: The text of the first few documents that hold them.
        dataset_rows: Where those are in the user's dataset.
        is_local: It arose on this rank. A weight's bad gradient may have come from another.
    """

    kind: Kind
    module: str
    micro_batch: int
    rows: list[int] = field(default_factory=list)
    positions: list[list[int]] = field(default_factory=list)
    samples: list[str] = field(default_factory=list)
    dataset_rows: FaultyRows | None = None
    is_local: bool = True

    def details(self) -> dict[str, Any]:
        """What goes into the details of `step_skipped`."""
        return {
            "kind": self.kind,
            "module": self.module,
            "micro_batch": self.micro_batch,
            "rows": self.rows,
            "samples": self.samples,
        }


class NanSearch(ExitStack):
    """Watches a model's passes over a step's `batches`, until its `with` block ends.

    Forward, it looks for NaN and +Inf in module outputs; -Inf is what masks are made of. Backward, it hooks every
    autograd node, credited to the innermost module that made it, and looks for the first to pass on a bad gradient.

    It must fit where a healthy step fits. So it holds no node, which would keep that node's activations alive, and it
    reads tensors through reductions.
    """

    def __init__(self, model: nn.Module, batches: list[Any]) -> None:
        super().__init__()
        self._model = model
        self._batches = batches
        self._micro_batch = 0
        self._is_watching = False
        self._running_modules: list[str] = []  # the innermost last
        self._first_nan: NanSource | None = None
        self._first_infinities: dict[int, NanSource] = {}  # by micro-batch
        self._first_bad_gradient: NanSource | None = None
        self._bad_weight_gradient: NanSource | None = None

    def watch(self) -> None:
        """Hooks every module."""
        self._is_watching = True
        self.callback(setattr, self, "_is_watching", False)  # hooks on nodes go only when their graph does
        for path, module in self._model.named_modules():
            if isinstance(module, torch.jit.ScriptModule):
                continue
            name = plain_name(path) or type(module).__name__
            self.enter_context(module.register_forward_pre_hook(_harmless(self._enter, name), with_kwargs=True))
            self.enter_context(module.register_forward_hook(_harmless(self._leave, name), always_call=True))

    def begin(self, micro_batch: int) -> None:
        """Says which micro-batch runs next."""
        self._micro_batch = micro_batch

    def inspect_weights(self) -> None:
        """Finds the last weight with a bad gradient. Call it before clipping, which spreads a NaN to all of them."""
        for name, weight in reversed(list(self._model.named_parameters())):
            if not all(_is_finite(gradient) for gradient in _floats(weight.grad)):
                module = plain_name(name).rpartition(".")[0] or name
                self._bad_weight_gradient = NanSource(
                    kind="gradient", module=module, micro_batch=self._micro_batch, is_local=False
                )
                return

    def result(self, losses: list[float]) -> NanSource | None:
        """The source, given the loss of each micro-batch. An infinity counts only if it led to a NaN or a bad loss."""
        if self._first_nan is not None:
            return self._first_infinities.get(self._first_nan.micro_batch, self._first_nan)
        for micro_batch, infinity in self._first_infinities.items():
            if not math.isfinite(losses[micro_batch]):
                return infinity
        source = self._first_bad_gradient
        if source is None:
            return self._bad_weight_gradient
        if not math.isfinite(losses[source.micro_batch]):
            source.kind = "loss"
        return source

    def _enter(self, name: str, _module: nn.Module, args: Any, kwargs: Any) -> None:
        if self._running_modules:
            self._hook_new_nodes((args, kwargs), self._running_modules[-1])
        self._running_modules.append(name)

    def _leave(self, name: str, _module: nn.Module, _args: Any, output: Any) -> None:
        if self._running_modules:
            self._running_modules.pop()
        self._hook_new_nodes(output, name)
        if self._first_nan is not None:
            return
        for tensor in _floats(output):
            if not tensor.dim():  # a scalar is a loss, and names no row
                continue
            highest = float(tensor.amax())
            if math.isnan(highest):
                self._first_nan = self._source("output", name, tensor)
                return
            if highest == math.inf and self._micro_batch not in self._first_infinities and not _is_mask(tensor):
                self._first_infinities[self._micro_batch] = self._source("output", name, tensor)

    def _hook_new_nodes(self, values: Any, name: str) -> None:
        """Credits this module with the autograd nodes behind `values` that no other has been credited with."""
        nodes: list[Any] = [tensor.grad_fn for tensor in _tensors(values)]
        while nodes:
            node = nodes.pop()
            if node is not None and node.next_functions and node.metadata.get(__name__) != id(self):
                node.metadata[__name__] = id(self)
                node.register_hook(_harmless(self._backward, name))
                nodes += [earlier for earlier, _ in node.next_functions]

    def _backward(self, name: str, passed_on: Any, received: Any) -> None:
        """The first bad gradient names the module. The first that is shaped like the batch names the rows."""
        if not self._is_watching:
            return
        known = self._first_bad_gradient
        if known is not None and (known.rows or known.micro_batch != self._micro_batch):
            return
        module = name if known is None else known.module
        for tensor in _floats((received, passed_on)):
            if not _is_finite(tensor):
                self._first_bad_gradient = self._source("gradient", module, tensor)
                if self._first_bad_gradient.rows:
                    return

    def _source(self, kind: Kind, module: str, tensor: torch.Tensor) -> NanSource:
        source = NanSource(kind=kind, module=module, micro_batch=self._micro_batch)
        bad_tokens = _bad_tokens(tensor, self._batches[self._micro_batch], is_gradient=kind == "gradient")
        if bad_tokens is not None:
            source.rows = bad_tokens.any(-1).nonzero().flatten().tolist()
            source.positions = [bad_tokens[row].nonzero().flatten().tolist() for row in source.rows]
        return source


def _bad_tokens(tensor: torch.Tensor, batch: Any, is_gradient: bool) -> torch.Tensor | None:
    """A mask, by row and token, of where `tensor` is bad; `None` if it is not shaped like the batch."""
    if not tensor.dim():
        return None
    rows, length = batch_formats.shape(batch)
    is_flat = length > 0 and len(tensor) == rows * length  # experts see all tokens in one dimension
    if not is_flat and len(tensor) != rows:
        return None
    is_by_token = not is_flat and length > 0 and tensor.shape[1:2] in ((length,), (length - 1,))  # a loss shifts

    features = tuple(range(2 if is_by_token else 1, tensor.dim()))
    highest = tensor.amax(features) if features else tensor
    is_bad = ~(highest < math.inf)
    if is_gradient:
        lowest = tensor.amin(features) if features else tensor
        is_bad |= lowest.isneginf()
    is_bad = is_bad.reshape(rows, -1)
    if length and not is_flat and not is_by_token:  # any document of the row may be the cause
        return is_bad.expand(rows, length)
    return is_bad


def _harmless(hook: Callable[..., None], name: str) -> Callable[..., None]:
    """A hook that cannot fail the replay, which on one rank would leave the others waiting."""

    def guarded(*args: Any) -> None:
        with suppress(Exception):
            hook(name, *args)

    return guarded


def _is_finite(tensor: torch.Tensor) -> bool:
    return math.isfinite(tensor.amax()) and math.isfinite(tensor.amin())


def _is_mask(tensor: torch.Tensor) -> bool:
    """Whether it has finite values, and they are all 0."""
    infinite = int(tensor.isposinf().count_nonzero()) + int(tensor.isneginf().count_nonzero())
    return infinite == int(tensor.count_nonzero()) < tensor.numel()


def _tensors(values: Any) -> Iterator[torch.Tensor]:
    if isinstance(values, torch.Tensor):
        yield values
    elif isinstance(values, Mapping):
        yield from _tensors(list(values.values()))
    elif isinstance(values, tuple | list):
        for value in values:
            yield from _tensors(value)


def _floats(values: Any) -> Iterator[torch.Tensor]:
    """This rank's part of each tensor in `values` that can be reduced: not sparse, not empty and not of 8 bits."""
    for tensor in _tensors(values):
        if tensor.is_floating_point() or tensor.is_complex():
            shard = as_real(local(tensor).detach())
            if shard.layout is torch.strided and shard.element_size() > 1 and shard.numel():
                yield shard
