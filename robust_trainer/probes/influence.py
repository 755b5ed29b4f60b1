"""Measures whether some tokens influence the logits at other positions: later ones, or those of another document.

Two forward passes differ only in those tokens. If the logits are identical, there is no influence. If they are not,
rounding may be the cause: a mixture of experts multiplies matrices whose size depends on every token, and a quantized
layer may scale by the whole batch. A derivative settles it, since it is exactly zero where there is no path. So no
tolerance depends on the dtype.
"""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..messages.check_skipped import CannotCheck, step_aside_on_error
from ..upstream.transformers import language_model
from .forward import Forward

_NEGLIGIBLE = 1e-6  # of the gradient at the watched positions themselves


class Span(NamedTuple):
    """Positions of one row. They are counted from the right, because prompt tuning adds tokens on the left."""

    row: int
    positions: slice


def influence(
    forward: Forward, inputs: Mapping[str, Any], changed: Mapping[str, Any], *, source: Span, watched: Span
) -> float | None:
    """By what share the tokens at `source` move the logits at `watched`; `None` if they have no influence.

    `changed` is `inputs` with other tokens at `source`.
    """
    before = forward.training_logits(inputs)[watched].float()
    after = forward.training_logits(changed)[watched].float()
    if before.isnan().any() or after.isnan().any():
        raise CannotCheck("the model's logits are not finite")
    if torch.equal(before, after):
        return None
    change = (after - before).nan_to_num(nan=0.0)  # a model may rule tokens out with -Inf
    gradient = _gradient_of_embeddings(forward, inputs, watched, direction=change.sign())
    across = float(gradient[source].float().norm())
    within = float(gradient[watched].float().norm())
    if not across >= 0 or not within > 0:
        raise CannotCheck("the model's gradients are zero or not finite")
    if across <= _NEGLIGIBLE * within:
        return None
    return float(change.norm() / before.nan_to_num(neginf=0.0).norm())


def _gradient_of_embeddings(forward: Forward, inputs: Mapping[str, Any], watched: Span, direction: Tensor) -> Tensor:
    """The derivative of the watched logits along `direction`, with respect to the embeddings of the tokens."""
    ids = inputs["decoder_input_ids" if "decoder_input_ids" in inputs else "input_ids"]
    embedded: list[Tensor] = []

    def track(module: nn.Module, arguments: tuple[Any, ...], output: Tensor) -> Tensor | None:
        if not arguments or not torch.equal(arguments[0].cpu(), ids.cpu()):
            return None
        embedded.append(output.detach().requires_grad_())
        return embedded[-1].clone()

    with torch.enable_grad(), ExitStack() as hooks:
        for table in language_model.token_tables(forward.model):
            hooks.enter_context(table.register_forward_hook(track))
        logits = forward.training_logits(inputs)[watched].float()
        with step_aside_on_error("the logits have no gradient with respect to the embedding"):
            (gradient,) = torch.autograd.grad(logits, embedded[-1], direction)
    return gradient
