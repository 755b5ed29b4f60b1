"""Reads how a loss was put together from its graph, while its own backward pass runs. Nothing is computed again."""

from functools import partial
from typing import Any, Literal, NamedTuple

import torch

Reduction = Literal["mean", "sum", "unknown"]
_REDUCTIONS: dict[int, Reduction] = {1: "mean", 2: "sum"}
_JOINS = ("Stack", "Cat", "Gather", "CopySlices")  # their parts may be whole losses, each with its own scale


class Term(NamedTuple):
    """A place where many values become one, and the weight with which that one enters the loss."""

    reduction: Reduction
    is_cross_entropy: bool
    weight: float


class LossGraph:
    """The part of a loss's graph that works on single numbers. Read it after the backward pass."""

    def __init__(self, loss: torch.Tensor) -> None:
        self._factors: list[torch.Tensor] = []
        self._terms: list[tuple[Reduction, bool, torch.Tensor]] = []
        self._root: list[torch.Tensor] = []
        waiting: list[Any] = [loss.grad_fn] if loss.grad_fn is not None and loss.ndim == 0 else []
        for node in waiting:
            node.register_prehook(partial(_keep, self._root.append))
        seen = set(waiting)
        while waiting:
            node = waiting.pop()
            scalars = {each for each, at in node.next_functions if each and not each._input_metadata[at].shape}
            if not scalars:
                term = partial(self._add_term, _reduction(node), node.name().startswith("NllLoss"))
                node.register_prehook(partial(_keep, term))
            elif node.name().startswith(("DivBackward", "MulBackward")):
                node.register_hook(self._add_factors)
            waiting += scalars - seen
            seen |= scalars

    def factors(self) -> list[float]:
        """Each number by which some part was multiplied; a divisor as its inverse."""
        return [abs(float(each)) for each in self._factors]

    def terms(self) -> list[Term]:
        weights = [(kind, entropy, abs(float(each / self._root[0]))) for kind, entropy, each in self._terms]
        return [Term(*each) for each in weights if each[2]]

    def _add_term(self, reduction: Reduction, is_cross_entropy: bool, gradient: torch.Tensor) -> None:
        self._terms.append((reduction, is_cross_entropy, gradient))

    def _add_factors(self, inputs: tuple[Any, ...], outputs: tuple[Any, ...]) -> None:
        if outputs[0] is not None:
            self._factors += [
                each.detach().float() / outputs[0].detach().float() for each in inputs if each is not None
            ]


def _keep(take: Any, gradients: tuple[Any, ...]) -> None:
    for each in [each for each in gradients if each is not None and each.ndim == 0][:1]:
        take(each.detach().to(torch.float32, copy=True))


def _reduction(node: Any) -> Reduction:
    if any(each and each.name().startswith(_JOINS) for each, _ in node.next_functions if not _is_pick(each)):
        return "unknown"
    if node.name().startswith(("MeanBackward", "SumBackward")):
        return "mean" if node.name().startswith("Mean") else "sum"
    return _REDUCTIONS.get(getattr(node, "_saved_reduction", 0), "unknown")


def _is_pick(node: Any) -> bool:
    """`torch.gather`, which shares its name with the function that joins the losses of several devices."""
    return node is not None and node.name() == "GatherBackward0"
