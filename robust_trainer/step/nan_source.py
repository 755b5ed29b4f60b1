"""Says which rows a faulty micro-batch blames: their indices, and text that a user can search their data for.

Finds where a non-finite value first appears in a replayed step. It syncs freely: only faulty steps come here.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn

from ..data.origins import with_rows
from ..data.search import Passage, RowSearch, Unknown, passages
from ..incidents import TRAINING_SET, Incident, shorten
from ..upstream.torch.tensors import as_real, local, plain_name
from ..upstream.trl import batch_formats

_SAMPLES, _LENGTHS = 3, 8
_HEAD, _AROUND = 64, 16  # tokens shown from the start, and on either side of the fault
_LONGEST, _SHORT_OPENING = 480, 8


class Blame(NamedTuple):
    """Indices in the training set as the user passed it; or `None`, and why they are not known."""

    rows: list[int] | None
    reason: str = ""

    def added_to(self, incident: Incident) -> Incident:
        return with_rows(incident, TRAINING_SET, self.rows, self.reason)


def blame(find: Callable[[], list[int]]) -> Blame:
    """A search runs a user's dataset and collator, and must not fail the run."""
    try:
        return Blame(find())
    except Unknown as reason:
        return Blame(None, str(reason))
    except Exception as error:
        return Blame(None, f"the search for it raised {type(error).__name__}")


def together(everyones: list[Blame]) -> Blame:
    return Blame(sorted(row for each in everyones for row in each.rows or ()) or None, everyones[0].reason)


def lengths(batch: Any) -> list[int]:
    """The tokens in each row of a batch, or in each document of a packed one."""
    with suppress(Exception):
        return [len(each.tokens) for row in range(batch_formats.shape(batch)[0]) for each in passages(batch, row)]
    return []


def quotes(search: RowSearch, batches: list[Any], at: int, places: dict[int, list[int]], tokenizer: Any) -> list[str]:
    """The first few documents that are concerned, each from where it differs from other rows."""
    try:
        found = [each for row, positions in places.items() for each in passages(batches[at], row, positions)]
        return [_excerpt(each, search.shared_opening(each.tokens, batches), tokenizer) for each in found[:_SAMPLES]]
    except Exception:  # no tokenizer, or ids that it does not know
        return []


def _excerpt(passage: Passage, shared: int, tokenizer: Any) -> str:
    def text(start: int, end: int) -> str:
        return str(tokenizer.decode([each for each in passage.tokens[max(start, 0) : end] if each >= 0]))

    start, at = min(shared, len(passage.tokens) - 1) if shared > _SHORT_OPENING else 0, passage.places[0]
    opening = "... " * bool(start)
    if at < start + _HEAD + _AROUND:
        return shorten(opening + text(start, start + _HEAD + 2 * _AROUND), _LONGEST)
    head, near = opening + text(start, start + _HEAD), text(at - _AROUND, at + _AROUND)
    return f"{shorten(head, _LONGEST - 165)} ... {shorten(near)}"


@dataclass
class Culprit:
    """The first non-finite value.

    Attributes:
        kind: `"output"` or `"gradient"` of the module; `"loss"` if every output was finite and the loss was not.
        micro_batch: Its position in the step.
        rows: Positions in the micro-batch; empty where the tensor's shape does not tell.
        positions: For each of `rows`, the tokens that were affected.
        samples: The text of the first few documents that hold them.
        blame: Where those are in the user's dataset.
    """

    kind: str
    module: str
    micro_batch: int
    rows: list[int] = field(default_factory=list)
    positions: list[list[int]] = field(default_factory=list)
    samples: list[str] = field(default_factory=list)
    blame: Blame | None = None

    def details(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if key not in ("positions", "blame")}


class Search(ExitStack):
    """Watches a model for the length of a `with` block.

    Forward, it looks for NaN and +Inf in module outputs; -Inf is what masks are made of. Backward, it hooks every
    autograd node, credited to the innermost module that made it, and looks for the first to pass on a bad gradient.

    It must fit where a healthy step fits. So it holds no node, which would keep that node's activations alive, and it
    reads tensors through reductions.
    """

    def __init__(self, model: nn.Module, batches: list[Any]) -> None:
        super().__init__()
        self._model, self._batches = model, batches
        self._index, self._watching = 0, False
        self._stack: list[str] = []
        self._infinities: dict[int, Culprit] = {}
        self._nan: Culprit | None = None
        self._gradient: Culprit | None = None
        self._weight: Culprit | None = None

    def watch(self) -> None:
        self._watching = True
        self.callback(setattr, self, "_watching", False)  # hooks on nodes go only when their graph does
        for name, module in self._model.named_modules():
            if not isinstance(module, torch.jit.ScriptModule):
                name = plain_name(name) or type(module).__name__
                self.enter_context(module.register_forward_pre_hook(_harmless(self._enter, name), with_kwargs=True))
                self.enter_context(module.register_forward_hook(_harmless(self._leave, name), always_call=True))

    def begin(self, micro_batch: int) -> None:
        self._index = micro_batch

    def inspect_weights(self) -> None:
        """Call before clipping, which spreads a NaN to every gradient."""
        for name, weight in reversed(list(self._model.named_parameters())):
            if not all(map(_is_finite, _floats(weight.grad))):
                self._weight = Culprit("gradient", plain_name(name).rpartition(".")[0] or name, self._index)
                return

    def result(self, losses: list[float]) -> tuple[Culprit | None, bool]:
        """The culprit, and whether it arose on this rank: a weight's bad gradient may have come from another."""
        harmful = (each for at, each in self._infinities.items() if not math.isfinite(losses[at]))
        earliest = self._nan and self._infinities.get(self._nan.micro_batch, self._nan)
        culprit = earliest or next(harmful, None) or self._gradient
        if culprit is None:
            return self._weight, False
        if culprit is self._gradient and not math.isfinite(losses[culprit.micro_batch]):
            culprit.kind = "loss"
        return culprit, True

    def _enter(self, name: str, _module: nn.Module, args: Any, kwargs: Any) -> None:
        if self._stack:
            self._claim((args, kwargs), self._stack[-1])
        self._stack.append(name)

    def _leave(self, name: str, _module: nn.Module, _args: Any, output: Any) -> None:
        del self._stack[-1:]
        self._claim(output, name)
        if self._nan is not None:
            return
        for tensor in _floats(output):
            if not tensor.dim() or (highest := float(tensor.amax())) < math.inf:  # a scalar is a loss, and names no row
                continue
            if math.isnan(highest):
                self._nan = self._found("output", name, tensor)
                return
            if self._index not in self._infinities and not _is_mask(tensor):
                self._infinities[self._index] = self._found("output", name, tensor)

    def _claim(self, values: Any, name: str) -> None:
        nodes: list[Any] = [tensor.grad_fn for tensor in _tensors(values)]
        while nodes:
            node = nodes.pop()
            if node is not None and node.next_functions and node.metadata.get(__name__) != id(self):
                node.metadata[__name__] = id(self)
                node.register_hook(_harmless(self._backward, name))
                nodes += [earlier for earlier, _ in node.next_functions]

    def _backward(self, name: str, passed_on: Any, received: Any) -> None:
        known = self._gradient
        if not self._watching or (known is not None and (known.rows or known.micro_batch != self._index)):
            return
        for tensor in _floats((received, passed_on)):
            if not _is_finite(tensor):
                # The first bad gradient names the module. The first that is shaped like the batch names the rows.
                self._gradient = self._found("gradient", self._gradient.module if self._gradient else name, tensor)
                if self._gradient.rows:
                    return

    def _found(self, kind: str, name: str, tensor: torch.Tensor) -> Culprit:
        culprit = Culprit(kind, name, self._index)
        rows, length = batch_formats.shape(self._batches[self._index])
        flat = bool(tensor.dim() and length and len(tensor) == rows * length)  # experts see all tokens in one dimension
        if flat or (tensor.dim() and len(tensor) == rows):
            by_token = not flat and bool(length) and tensor.shape[1:2] in ((length,), (length - 1,))  # a loss shifts
            within = tuple(range(1 + by_token, tensor.dim()))
            highest, lowest = (tensor.amax(within), tensor.amin(within)) if within else (tensor, tensor)
            tokens = (~(highest < math.inf) | (lowest.isneginf() & (kind == "gradient"))).reshape(rows, -1)
            if length and not flat and not by_token:  # any document of the row may be the cause
                tokens = tokens.expand(rows, length)
            culprit.rows = tokens.any(-1).nonzero().flatten().tolist()
            culprit.positions = [tokens[row].nonzero().flatten().tolist() for row in culprit.rows]
        return culprit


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
    elif isinstance(values, Mapping | tuple | list):
        for value in values.values() if isinstance(values, Mapping) else values:
            yield from _tensors(value)


def _floats(values: Any) -> Iterator[torch.Tensor]:
    numbers = (each for each in _tensors(values) if each.is_floating_point() or each.is_complex())
    shards = (as_real(local(each).detach()) for each in numbers)
    return (each for each in shards if each.layout is torch.strided and each.element_size() > 1 and each.numel())
