"""Checks that an evaluation lets a seq2seq model write about as much as its labels hold.

It reads the predictions that an evaluation has gathered, so it sees none under `batch_eval_metrics`.
"""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from ...data.counts import length_that_keeps_most
from ...data.special_tokens import special_tokens
from ...data.table import Array
from ...incidents import Incident, defaults
from ...upstream.transformers import language_model, seq2seq
from ..base import Check, Run

_TOLERATED_SHARE = 0.2  # of the labels' tokens
_LONGEST_PREFIX = 8  # tokens that count towards the limit, and that Whisper leaves out of its output


class GenerationLength(Check):
    """Compares the generations that ran into their limit with their labels."""

    name = "The check of the generations' length"
    codes = defaults("generations_truncated")
    _has_warned = False

    def on_predictions(self, run: Run, predictions: Any, labels: Any) -> Iterator[Incident]:
        generates = getattr(run.args, "predict_with_generate", False) and language_model.is_seq2seq(run.model)
        if self._has_warned or not generates or not _are_tokens(predictions) or not _are_tokens(labels):
            return
        tokens = special_tokens(run.tokenizer, run.model)
        padding = [tokens.pad, getattr(language_model.base_model(run.model).config, "pad_token_id", None)]
        written = _lengths(predictions, padding)
        wanted = _lengths(labels, padding)
        longest = int(written.max())
        limit = seq2seq.generation_limit(run.trainer)
        if len(written) != len(wanted) or not longest or longest + _LONGEST_PREFIX < limit.tokens:
            return

        is_cut = written == longest
        is_end_forced = seq2seq.forced_token(run.model, "forced_eos_token_id") is not None and longest >= limit.tokens
        if not is_end_forced:
            is_cut &= ~np.isin(predictions[:, longest - 1], list(tokens.stops))
        is_cut &= wanted > written
        share = float((wanted - written)[is_cut].sum() / max(wanted.sum(), 1))
        if share <= _TOLERATED_SHARE:
            return
        self._has_warned = True
        enough = (
            length_that_keeps_most(Counter(wanted.tolist())) + 2
        )  # with a start, and an end that looks like padding
        yield run.finding(
            "generations_truncated",
            f"{is_cut.sum():,} of {len(is_cut):,} generations of the evaluation were cut off at {longest} tokens, "
            f"where their labels have {wanted[is_cut].mean():.0f} on average. {share:.0%} of the labels' tokens could "
            f"not be written, so the metrics measure the limit and not the model.\nSet {limit.setting}={enough}.",
            share=share,
            limit=limit.tokens,
            suggested_limit=enough,
        )


def _are_tokens(values: Any) -> bool:
    return isinstance(values, np.ndarray) and values.ndim == 2 and values.dtype.kind == "i" and values.size > 0


def _lengths(rows: Array, padding: list[int | None]) -> Array:
    """The length of each row, up to its last token that is not padding."""
    is_token = (rows >= 0) & ~np.isin(rows, [token for token in padding if token is not None])
    lengths: Array = (is_token * np.arange(1, rows.shape[1] + 1)).max(1)
    return lengths
