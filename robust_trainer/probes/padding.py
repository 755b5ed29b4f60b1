"""Measures whether a row's result depends on its padding: the row alone, against the row as the collator pads it.

Rounding alone makes the two differ, by an amount that depends on the dtype, the depth and any quantization. That amount
is measured too, by disturbing the embeddings in their last bits.
"""

from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from ..data.special_tokens import SpecialTokens
from ..messages.check_skipped import CannotCheck
from ..upstream.transformers import additive, language_model
from . import excerpts
from .excerpts import Inputs
from .forward import Forward

_ABOVE_ROUNDING = 6
_LEAST_DISTURBANCE = 2**-13  # a GPU may multiply float32 matrices with 10 bits


@dataclass(frozen=True, kw_only=True)
class PaddedRow:
    """A batch of one short row, with some of its padding.

    Attributes:
        names: The inputs that have a value for each position.
        left: How many pad tokens stand before the text; `right` is how many follow it.
    """

    inputs: Inputs
    names: list[str]
    left: int
    right: int

    @property
    def is_text(self) -> Tensor:
        """For each position, whether it is no padding."""
        positions = torch.arange(self.inputs["input_ids"].shape[1])
        return (positions >= self.left) & (positions < len(positions) - self.right)

    @property
    def is_masked(self) -> bool:
        """Whether an attention mask marks the padding."""
        return "attention_mask" in self.names and not bool(self.inputs["attention_mask"].all())

    @property
    def pad_token(self) -> int:
        """The id that it is padded with."""
        return int(self.inputs["input_ids"][0].cpu()[~self.is_text][0])

    def alone(self) -> "PaddedRow":
        """The row without its padding."""
        columns = self.is_text.nonzero().flatten()
        return replace(self, inputs=excerpts.with_columns(self.inputs, columns, self.names), left=0, right=0)

    def with_mask(self) -> "PaddedRow":
        """The row with an attention mask over its padding."""
        inputs = self.inputs | {"attention_mask": self.is_text.long().unsqueeze(0)}
        return replace(self, inputs=inputs, names=[*{*self.names, "attention_mask"}])

    def on_the_right(self) -> "PaddedRow":
        """The row with all its padding after the text."""
        columns = torch.arange(len(self.is_text)).roll(-self.left)
        inputs = excerpts.with_columns(self.inputs, columns, self.names)
        return replace(self, inputs=inputs, left=0, right=self.left + self.right)

    def on_the_left(self) -> "PaddedRow":
        """The row with all its padding before the text."""
        columns = torch.arange(len(self.is_text)).roll(self.right)
        inputs = excerpts.with_columns(self.inputs, columns, self.names)
        return replace(self, inputs=inputs, left=self.left + self.right, right=0)

    def padded_with(self, token: int) -> "PaddedRow":
        """The row with another pad token."""
        ids = self.inputs["input_ids"].cpu().masked_fill(~self.is_text, token)
        return replace(self, inputs=self.inputs | {"input_ids": ids})


def most_padded_row(inputs: Inputs, model: nn.Module, tokens: SpecialTokens) -> PaddedRow | None:
    """The row of these inputs that has the most padding. `None` if none has any, or if they are not plain rows."""
    is_text = _is_text(inputs, tokens)
    if is_text is None or additive.has_media(inputs):
        return None
    lengths = is_text.sum(1)
    row = int(lengths.masked_fill(lengths < 2, is_text.shape[1]).argmin())
    text = is_text[row].nonzero().flatten()
    if not 2 <= len(text) < is_text.shape[1] or int(text[-1] - text[0]) != len(text) - 1:
        return None

    single = excerpts.with_short_target(excerpts.one_row(inputs, row, model), model)
    every_column = torch.arange(is_text.shape[1])
    positions = single.get("position_ids")
    if isinstance(positions, Tensor) and torch.equal(positions.cpu(), every_column.unsqueeze(0)):
        del single["position_ids"]  # they are the default, which the row alone would get anew
    elif positions is not None and (positions.ndim != 2 or positions[0].cpu()[text].diff().ne(1).any()):
        return None  # the row is packed
    left = every_column[: text[0]][-excerpts.LENGTH :]
    right = every_column[text[-1] + 1 :][: excerpts.LENGTH]
    names = excerpts.names_along_input(single, model)
    short = excerpts.with_columns(single, torch.cat([left, text[-excerpts.LENGTH :], right]), names)
    return PaddedRow(inputs=short, names=names, left=len(left), right=len(right))


def _is_text(inputs: Inputs, tokens: SpecialTokens) -> Tensor | None:
    """Where the rows are no padding: by the attention mask or, if that marks none, by runs of the pad token."""
    ids = inputs.get("input_ids")
    mask = inputs.get("attention_mask")
    if not isinstance(ids, Tensor) or ids.ndim != 2:
        return None
    if mask is not None:
        if not isinstance(mask, Tensor) or mask.shape != ids.shape or not ((mask == 0) | (mask == 1)).all():
            return None
        if not mask.all():
            return mask.cpu() != 0
    if tokens.pad is None:
        return None
    is_pad = ids.cpu() == tokens.pad
    leading = is_pad.cumprod(1).bool()
    trailing = is_pad.flip(1).cumprod(1).flip(1).bool()
    has_other_use = tokens.pad in tokens.stops or tokens.pad == tokens.bos
    if (is_pad & ~leading & ~trailing).any() and not has_other_use:
        return None  # the data uses this id as an ordinary token
    leading &= leading.sum(1, keepdim=True) >= tokens.shortest_padding
    trailing &= trailing.sum(1, keepdim=True) >= tokens.shortest_padding
    return ~(leading | trailing)


class PaddingProbe:
    """Compares ways to pad one row with that row alone."""

    def __init__(self, forward: Forward, row: PaddedRow) -> None:
        self._forward = forward
        self._alone = row.alone()
        self._expected = self._result(self._alone)
        self._rounding: float | None = None

    def change(self, row: PaddedRow) -> float | None:
        """By what share the padding of `row` moves its result; `None` if rounding explains that."""
        difference = self._difference(self._result(row))
        size = _typical_size(self._expected)
        if difference <= _ABOVE_ROUNDING * self._forward.epsilon() * size / 2:
            return None
        if self._rounding is None:
            self._rounding = max(self._difference(self._disturbed(seed)) for seed in range(2))
        if difference <= _ABOVE_ROUNDING * self._rounding:
            return None
        return difference / size

    def _result(self, row: PaddedRow) -> Tensor:
        """The row's logits, without those of its padding."""
        logits = self._forward.training_logits(row.inputs)[0].float()
        if logits.ndim > 1 and not language_model.is_seq2seq(self._forward.model):
            if len(logits) < len(row.is_text):
                raise CannotCheck("the model gives no logits for each token")
            logits = logits[-len(row.is_text) :][row.is_text.to(logits.device)]
        if logits.isnan().any():
            raise CannotCheck("the model's logits are not finite")
        return logits.nan_to_num(neginf=0.0)

    def _difference(self, result: Tensor) -> float:
        return _typical_size(result - self._expected)

    def _disturbed(self, seed: int) -> Tensor:
        generator = torch.Generator().manual_seed(seed)
        amount = max(self._forward.epsilon(), _LEAST_DISTURBANCE)

        def disturb(module: nn.Module, arguments: Any, output: Tensor) -> Tensor:
            noise = torch.randn(output.shape, generator=generator).to(output.device)
            return (output * (1 + amount * noise)).to(output.dtype)

        tables = language_model.token_tables(self._forward.model)
        if not tables:
            raise CannotCheck("the model has no input embedding")
        with ExitStack() as hooks:
            for table in tables:
                hooks.enter_context(table.register_forward_hook(disturb))
            return self._result(self._alone)


def _typical_size(logits: Tensor) -> float:
    """The norm at the median position. At a few, rounding may send a token to another expert."""
    return float(logits.norm(dim=-1).median())
