"""Training rows without their padding, as a language model can be given them one by one.

For an encoder-decoder model, a row's `ids` are the encoder's, and its `labels` have a length of their own.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from ..upstream.kinds import Trainer, tokenizer_of
from ..upstream.transformers import language_model
from .expectations import expectations, token_table
from .sample import Document, documents_in, spread

_ROWS = 64


def stored_pairs(trainer: Trainer, dataset: Any = None) -> list[Document] | None:
    """A sample of an encoder-decoder model's stored rows; `None` where only the batches can tell what it gets."""
    if dataset is None:
        dataset = trainer.train_dataset
    table = token_table(dataset)
    columns = {"input_ids", "labels"}
    if table is None or not columns <= table.types.keys() & expectations(trainer).model_columns(dataset):
        return None
    blocks = (table.block(columns, range(row, row + 1)) for row in spread(len(table), _ROWS))
    return [Document(ids=block.ids.values, labels=block.columns["labels"].values) for block in blocks]


def rows_in(batch: Any, model: Any) -> list[Document]:
    """The rows of a batch that has tokens as its inputs and its labels."""
    if language_model.is_causal(model):
        return documents_in(batch, model)
    if not isinstance(batch, Mapping):
        return []
    columns = [batch.get("input_ids"), batch.get("labels")]
    if not all(torch.is_tensor(each) and each.ndim == 2 and not each.is_floating_point() for each in columns):
        return []
    ids, labels = batch["input_ids"].cpu().numpy(), batch["labels"].cpu().numpy()
    if ids.shape != labels.shape and not language_model.is_seq2seq(model):
        return []
    return [Document(ids=tokens, labels=targets) for tokens, targets in zip(ids, labels, strict=False)]


def without_padding(trainer: Trainer, rows: list[Document]) -> list[Document]:
    """The rows less the pad tokens at their ends, and less those that are then left without a label."""
    config = language_model.base_model(trainer.model).config
    pad = getattr(tokenizer_of(trainer) or config, "pad_token_id", None)
    is_seq2seq = language_model.is_seq2seq(trainer.model)
    trimmed = []
    for row in rows:
        inputs = _text_span(row.ids, pad)
        labels = inputs
        if is_seq2seq:
            labels = slice(_text_span(row.labels, pad).stop)
        trimmed.append(Document(ids=row.ids[inputs].astype(np.int64), labels=row.labels[labels].astype(np.int64)))
    return [row for row in trimmed if len(row.ids) and len(row.learnt)]


def _text_span(tokens: Any, pad: int | None) -> slice:
    places = np.flatnonzero((tokens != pad) & (tokens >= 0))
    if not len(places):
        return slice(0)
    start = places[0]
    if start == 1:  # a single pad token in front may be the start token too
        start = 0
    return slice(start, places[-1] + 1)
