"""Cuts a batch down to a few tokens of one row, so that an experiment on it costs little time and no peak memory."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..data.table import IGNORED
from ..upstream.transformers import additive, language_model

Inputs = dict[str, Any]
LENGTH = 32  # tokens of an excerpt
_OF_WHOLE_BATCH = ("num_items_in_batch", "cu_seq_lens", "max_length_", "seq_idx", "logits_to_keep")


def one_row(batch: Mapping[str, Any], row: int, model: nn.Module) -> Inputs:
    """The inputs of one row, as a batch of one.

    A decoder that can write without its images and sounds gets none, since their first dimension need not be the rows.
    """
    rows = count_rows(batch)
    is_text_enough = language_model.is_decoder(model)
    inputs = {}
    for name, value in batch.items():
        if name.startswith(_OF_WHOLE_BATCH) or (is_text_enough and additive.is_media(name)):
            continue
        if isinstance(value, Tensor) and value.shape[:1] == (rows,):
            value = value[row : row + 1]
        inputs[name] = value
    return inputs


def with_columns(inputs: Inputs, columns: Tensor, names: list[str]) -> Inputs:
    """The inputs with only these positions of the named ones. A four-dimensional mask loses its queries as well."""
    kept = dict(inputs)
    for name in names:
        value = inputs[name]
        index = columns.to(value.device)
        if value.ndim == 4:
            kept[name] = value[..., index, :][..., index]
        else:
            kept[name] = value[:, index]
    return kept


def names_along_input(inputs: Inputs, model: nn.Module) -> list[str]:
    """The inputs that have a value for each position of `input_ids`."""
    if not isinstance(ids := inputs.get("input_ids"), Tensor) or ids.ndim != 2:
        return []
    length = ids.shape[1]
    others = _names_along_target(inputs, model)
    names = []
    for name, value in inputs.items():
        if not isinstance(value, Tensor) or name in others or (name == "labels" and value.is_floating_point()):
            continue
        is_square_mask = name == "attention_mask" and value.shape[2:] == (length, length)
        if is_square_mask or (value.ndim < 4 and value.shape[:2] == ids.shape):
            names.append(name)
    return names


def with_short_target(inputs: Inputs, model: nn.Module) -> Inputs:
    """The inputs with only the start of what an encoder-decoder model is to write."""
    return inputs | {name: inputs[name][:, :LENGTH].contiguous() for name in _names_along_target(inputs, model)}


def excerpt(batch: Mapping[str, Any], model: nn.Module, row: int, end: int | None = None) -> Inputs:
    """A few tokens of one row, as a batch of one. They stop before the position `end`, or else where the text does."""
    inputs = with_short_target(one_row(batch, row, model), model)
    inputs.pop("position_ids", None)  # they would no longer start at 0, which flash attention relies on
    names = names_along_input(inputs, model)
    if not names or additive.has_media(inputs):
        return inputs
    columns = torch.arange(inputs["input_ids"].shape[1])
    mask = inputs.get("attention_mask")
    if "attention_mask" in names and isinstance(mask, Tensor) and mask.ndim == 2 and mask.any():
        columns = columns[mask[0].cpu() != 0]
    if end is not None:
        columns = columns[columns < end]
    return with_columns(inputs, columns[-LENGTH:], names)


def labelled_excerpt(batch: Mapping[str, Any], model: nn.Module) -> Inputs | None:
    """An excerpt of the row that has the most labels, which ends at its last one. `None` if no row has any."""
    labels = batch.get("labels")
    if not isinstance(labels, Tensor) or not labels.ndim:
        return None
    is_labelled = labels.ne(IGNORED).reshape(len(labels), -1).cpu()
    row = int(is_labelled.sum(1).argmax())
    if not is_labelled[row].any():
        return None
    if "labels" not in names_along_input(dict(batch), model) or labels.ndim != 2:
        return excerpt(batch, model, row)
    return excerpt(batch, model, row, end=int(is_labelled[row].nonzero().max()) + 1)


def twice(inputs: Inputs) -> Inputs:
    """A batch of one as a batch of two equal rows."""
    rows = {name: value for name, value in inputs.items() if isinstance(value, Tensor) and value.shape[:1] == (1,)}
    return inputs | {name: torch.cat([value, value]) for name, value in rows.items()}


def count_rows(batch: Mapping[str, Any]) -> int:
    """How many rows a batch has."""
    tensors = (batch.get(name) for name in ("input_ids", "labels", *batch))
    return next((len(value) for value in tensors if isinstance(value, Tensor) and value.ndim), 0)


def _names_along_target(inputs: Inputs, model: nn.Module) -> list[str]:
    if not language_model.is_seq2seq(model):
        return []
    names = ("labels", "decoder_input_ids", "decoder_attention_mask")
    return [name for name in names if isinstance(inputs.get(name), Tensor) and inputs[name].ndim == 2]
