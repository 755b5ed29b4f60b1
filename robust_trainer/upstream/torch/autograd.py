"""Reads how a loss was put together from its graph, while its own backward pass runs. Nothing is computed again."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal, NamedTuple

import torch

Reduction = Literal["mean", "sum", "unknown"]
_REDUCTIONS: dict[int, Reduction] = {1: "mean", 2: "sum"}  # as torch's loss functions number them
_JOINS = ("Stack", "Cat", "Gather", "CopySlices")  # their parts may be whole losses, each with its own scale


class Term(NamedTuple):
    """A place where many values become one, and the weight with which that one enters the loss."""

    reduction: Reduction
    is_cross_entropy: bool
    weight: float


class LossGraph:
    """The part of a loss's graph that works on single numbers.

    Make it before the backward pass, and read it afterwards. Until then the numbers stay on the device.
    """

    def __init__(self, loss: torch.Tensor) -> None:
        self._factors: list[torch.Tensor] = []
        self._term_gradients: list[tuple[Reduction, bool, torch.Tensor]] = []
        self._loss_gradients: list[torch.Tensor] = []
        if loss.grad_fn is not None and loss.ndim == 0:
            self._add_hooks(loss.grad_fn)

    def factors(self) -> list[float]:
        """Each number by which some part was multiplied; a divisor as its inverse."""
        return [abs(float(factor)) for factor in self._factors]

    def terms(self) -> list[Term]:
        """The terms that count towards the loss."""
        terms = []
        for reduction, is_cross_entropy, gradient in self._term_gradients:
            if weight := abs(float(gradient / self._loss_gradients[0])):
                terms.append(Term(reduction=reduction, is_cross_entropy=is_cross_entropy, weight=weight))
        return terms

    def _add_hooks(self, root: Any) -> None:
        """Walks from the loss through the nodes that have single numbers as their inputs."""
        root.register_prehook(partial(_pass_scalar_gradient, self._loss_gradients.append))
        unvisited = [root]
        seen = {root}
        while unvisited:
            node = unvisited.pop()
            scalars = {
                source for source, index in node.next_functions if source and not source._input_metadata[index].shape
            }
            if not scalars:
                add_term = partial(self._add_term, _reduction(node), node.name().startswith("NllLoss"))
                node.register_prehook(partial(_pass_scalar_gradient, add_term))
            elif node.name().startswith(("DivBackward", "MulBackward")):
                node.register_hook(self._add_factors)
            unvisited += scalars - seen
            seen |= scalars

    def _add_term(self, reduction: Reduction, is_cross_entropy: bool, gradient: torch.Tensor) -> None:
        self._term_gradients.append((reduction, is_cross_entropy, gradient))

    def _add_factors(self, input_gradients: tuple[Any, ...], output_gradients: tuple[Any, ...]) -> None:
        """The ratio of the gradients on the two sides of a product is its other factor."""
        if output_gradients[0] is None:
            return
        for gradient in input_gradients:
            if gradient is not None:
                self._factors.append(gradient.detach().float() / output_gradients[0].detach().float())


def _pass_scalar_gradient(receive: Callable[[torch.Tensor], None], gradients: tuple[Any, ...]) -> None:
    """A node's hook, which gives `receive` a copy of the first gradient that is a single number."""
    for gradient in gradients:
        if gradient is not None and gradient.ndim == 0:
            receive(gradient.detach().to(torch.float32, copy=True))
            return


def _reduction(node: Any) -> Reduction:
    if any(_is_join(source) for source, _ in node.next_functions):
        return "unknown"
    if node.name().startswith("MeanBackward"):
        return "mean"
    if node.name().startswith("SumBackward"):
        return "sum"
    return _REDUCTIONS.get(getattr(node, "_saved_reduction", 0), "unknown")


def _is_join(node: Any) -> bool:
    """`torch.gather` is none, but shares its name with the function that joins the losses of several devices."""
    return node is not None and node.name().startswith(_JOINS) and node.name() != "GatherBackward0"
