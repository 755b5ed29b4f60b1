"""Measures whether one packed document influences the next, in the user's own model and collator.

It makes two short forward passes, with only the first document changed. `wrapped` packing promises no isolation, and is
not probed. A collator of the user's is called only by `check()`.
"""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import torch

from ...data.documents import BOUNDARIES, packed_rows
from ...data.expectations import Expectations, expectations, is_stored
from ...data.table import KNOWN, Table
from ...incidents import Incident, defaults
from ...messages.check_skipped import CannotCheck, step_aside_on_error
from ...probes.batches import batch_maker
from ...probes.forward import forward_passes
from ...probes.influence import Span, influence
from ...upstream import user_code
from ...upstream.kinds import Trainer, tokenizer_of
from ...upstream.transformers import cache, collation, language_model
from ..base import Run
from ..extra_hooks import ModelCheck
from ..surveys import Survey

_LENGTH = 5  # tokens of each of the probe's documents
_HIGHEST_TOKEN = 10_000  # a tokenizer's later tokens may be special or untrained
_SAMPLED_ROWS = 256
_WITHOUT_CACHE = "the loss is computed with use_cache=False, which keeps them apart. Nothing to do."
_BOUNDARY_INPUTS = ("position_ids", "seq_idx", "cu_seq_lens_q")


class Isolation(ModelCheck):
    """Yields `packing_leak` if documents that are meant to stay apart share a row, and do not stay apart."""

    name = "The packing leak probe"
    codes = defaults("packing_leak")

    def on_model(self, run: Run) -> Iterator[Survey]:
        """The probe reads no rows, but as a survey it runs once for the same model, collator and data."""
        if run.rank != 0:
            return
        collator = run.trainer.data_collator
        # A user's collator may count its calls, where that cannot be undone.
        may_collate = run.is_preview or not user_code.is_users(collator)
        yield Survey(
            title=self.name,
            identity=(id(run.model), id(collator), id(run.trainer.train_dataset), may_collate, run.is_rehearsal),
            readers=[],
            conclude=lambda: self._probe(run, may_collate),
        )

    def _probe(self, run: Run, may_collate: bool) -> list[Incident]:
        trainer = run.trainer
        expected = expectations(trainer)
        strategy = collation.packing_strategy(trainer)
        if not expected.causal or strategy == "wrapped":
            return []
        columns = _packed_columns(trainer.train_dataset, strategy)
        joins = expected.collation is not None and expected.collation.joins_rows and trainer.args.train_batch_size > 1
        if columns is None and not joins:
            return []
        if collation.has_own_loader(trainer):
            raise CannotCheck("the trainer builds its own batches")
        if not may_collate:
            raise CannotCheck("it would call the script's own collator. trainer.check() runs it")

        first, other, second = _documents(trainer, expected)
        with forward_passes(trainer, is_rehearsal=run.is_rehearsal) as forward:
            batch = _collate(trainer, columns, [first, second])
            changed = _collate(trainer, columns, [other, second])
            measure = partial(
                influence, forward, batch, changed, source=_span(batch, first), watched=_span(batch, second)
            )
            change = measure()
            if change is not None and run.mends and cache.may_join_documents(trainer):
                with cache.turned_off(run.model):
                    if measure() is None:
                        return [_leak(run, batch, change).as_mended(_WITHOUT_CACHE)]
        if change is None:
            return []
        return [_leak(run, batch, change)]


def _packed_columns(dataset: Any, strategy: str | None) -> list[str] | None:
    """The token columns of `dataset`, if its rows hold several documents."""
    if is_stored(dataset):
        table = Table(dataset)
        if not len(table) or "input_ids" not in table.types or not table.types.keys() & set(BOUNDARIES):
            return None
        # Packers put the longest documents first, each in a row of its own.
        every_row = range(len(table))
        ends = [every_row[:_SAMPLED_ROWS], every_row[-_SAMPLED_ROWS:]]
        packed = strategy is not None or any(len(packed_rows(table.block(BOUNDARIES, rows))) for rows in ends)
        if not packed:
            return None
        return list(table.types)
    names = getattr(dataset, "column_names", None) or ()
    if "seq_lengths" in names:
        return [name for name in KNOWN if name in names]
    if strategy is None:
        return None
    return ["input_ids", "seq_lengths"]


def _documents(trainer: Trainer, expected: Expectations) -> list[list[int]]:
    """Three documents of ordinary tokens, with none in common."""
    tokenizer = tokenizer_of(trainer)
    with step_aside_on_error("the model does not tell the size of its vocabulary"):
        config = language_model.base_model(trainer.model).config.get_text_config()
        size = min(expected.vocabulary or config.vocab_size, _HIGHEST_TOKEN)
    special = {getattr(config, "pad_token_id", None)}
    if tokenizer is not None:
        special.update(tokenizer.all_special_ids)
    tokens = [token for token in range(size // 8, size, max(size // 32, 1)) if token not in special]
    if len(tokens) < 3 * _LENGTH:
        raise CannotCheck("the vocabulary is too small")
    return [tokens[start : 3 * _LENGTH : 3] for start in range(3)]


def _collate(trainer: Trainer, columns: list[str] | None, documents: list[list[int]]) -> Any:
    """The documents as the trainer would batch them: in one row with the training set's `columns`, or one a row."""
    if columns is None:
        rows = [{"input_ids": list(document), "labels": list(document)} for document in documents]
    else:
        rows = [_packed_row(trainer, columns, documents)]
    with step_aside_on_error("the collator does not take the probe's rows"), batch_maker(trainer, rows) as make_batch:
        batch = make_batch(list(range(len(rows))))
    ids = batch.get("input_ids") if isinstance(batch, Mapping) else None
    if not torch.is_tensor(ids) or ids.ndim != 2:
        raise CannotCheck("the collator makes no rows of input_ids")
    return {name: value for name, value in batch.items() if name not in ("labels", "shift_labels")}


def _packed_row(trainer: Trainer, columns: list[str], documents: list[list[int]]) -> dict[str, list[int]]:
    """One row that holds the documents, and marks their boundaries as the training set does."""
    tokens = [token for document in documents for token in document]
    values = {
        "input_ids": tokens,
        "labels": list(tokens),
        "seq_lengths": [_LENGTH] * len(documents),
        "position_ids": [*range(_LENGTH)] * len(documents),
        "token_type_ids": [0] * len(tokens),
    }
    if {"seq_lengths", "position_ids"}.isdisjoint(columns) or _has_numbered_mask(trainer.train_dataset):
        values["attention_mask"] = [1 + index // _LENGTH for index in range(len(tokens))]
    return {name: values.get(name, [1] * len(tokens)) for name in columns}


def _has_numbered_mask(dataset: Any) -> bool:
    """Whether the attention mask numbers the documents of a row, as in 1, 1, 2, 2."""
    if not is_stored(dataset):
        return False
    mask = (
        Table(dataset).block(["attention_mask"], range(min(len(dataset), _SAMPLED_ROWS))).columns.get("attention_mask")
    )
    return mask is not None and bool((mask.values > 1).any())


def _span(batch: Mapping[str, Any], document: list[int]) -> Span:
    """Where `document` stands in the batch."""
    for row, tokens in enumerate(batch["input_ids"].tolist()):
        for start in range(len(tokens)):
            if tokens[start : start + _LENGTH] == document:
                return Span(row=row, positions=slice(start - len(tokens), start + _LENGTH - len(tokens) or None))
    raise CannotCheck("the collator rewrote the probe's tokens")


def _leak(run: Run, batch: Mapping[str, Any], change: float) -> Incident:
    base = language_model.base_model(run.model)
    attention = language_model.attention(run.model)
    mask = batch.get("attention_mask")
    if not any(name in batch for name in _BOUNDARY_INPUTS) and (mask is None or (mask.ndim == 2 and mask.max() <= 1)):
        remedy = (
            "The batches carry no boundaries: the collator drops them. With SFTTrainer, put them in seq_lengths and "
            "set padding_free=True."
        )
    elif mask is not None and mask.ndim == 2:
        remedy = (
            "Given a two-dimensional attention_mask, the model ignores the boundaries. Use a collator that passes "
            "position_ids and no mask, or train without packing."
        )
    else:
        remedy = (
            "Train without packing and padding_free, or use a model and an attention implementation that respect "
            "the boundaries, with use_cache=False."
        )
    return run.finding(
        "packing_leak",
        f"packed documents influence each other in {type(base).__name__} with {attention} attention: changing one "
        f"document moved the logits of the next by {100 * change:.2g}%.\n{remedy}",
        model=type(base).__name__,
        attention=attention,
        relative_change=change,
    )
