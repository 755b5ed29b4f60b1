"""The loss that a language model gives to a few tokens of a row, one row to a pass.

The head sees only the positions that are scored, so a long row costs no more logits than a short one.
"""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn

from ..data.sample import Document
from ..data.table import IGNORED, Array
from ..messages.check_skipped import CannotCheck
from ..upstream.transformers import language_model
from .forward import Forward

MOST_SCORED = 48  # tokens of one row
_RESERVED_POSITIONS = 2  # RoBERTa and its kin count from 2


def chance_loss(model: nn.Module) -> float:
    """The loss of a model that gives each token of its vocabulary the same probability."""
    return math.log(_vocabulary(model))


def mean_loss(forward: Forward, rows: Iterable[Document]) -> float | None:
    """The mean loss of the first labelled tokens of these rows; `None` if they have none.

    A row's labels are those that a batch would hold. For an encoder-decoder model, its `ids` are the encoder's.
    """
    losses = [loss for row in rows for loss in token_losses(forward, row)]
    if not losses:
        return None
    return float(np.mean(losses))


def token_losses(forward: Forward, row: Document) -> list[float]:
    """The loss of each of the row's first `MOST_SCORED` labels."""
    places = labelled_places(forward.model, row)
    if not len(places):
        return []
    _require_in_range(row.labels[places], _vocabulary(forward.model))
    scores = log_probabilities(forward, row)
    targets = torch.tensor(row.labels[places].tolist(), device=scores.device)
    losses = -scores.gather(1, targets[:, None])[:, 0]
    return losses.clamp(max=2 * chance_loss(forward.model)).tolist()  # a token that is ruled out must not decide a mean


def labelled_places(model: nn.Module, row: Document) -> Array:
    """The places of the labels that are scored. A causal model predicts no first token."""
    places = np.flatnonzero(row.labels >= 0)
    if language_model.is_causal(model):
        places = places[places > 0]
    return places[:MOST_SCORED]


def log_probabilities(forward: Forward, row: Document) -> torch.Tensor:
    """The model's prediction for each of `labelled_places`, over the whole vocabulary."""
    model = forward.model
    places = labelled_places(model, row)
    end = int(places[-1]) + 1
    if language_model.is_seq2seq(model):
        # The model makes its decoder's inputs from the labels, each family in its own way.
        labels = np.maximum(row.labels[:end], 0)
        inputs = _inputs(model, row.ids) | {"labels": _inputs(model, labels)["input_ids"]}
        return _normalised(forward.output(inputs)["logits"][0, places.tolist()])
    ids = row.ids
    if language_model.is_causal(model):
        ids = ids[: end - 1]
        places = places - 1
    from_end = (places - len(ids)).tolist()  # a soft prompt puts positions in front
    with head_only_at(model, from_end) as calls:
        logits = forward.logits(_inputs(model, ids))[0]
    if not calls:
        logits = logits[from_end]
    return _normalised(logits)


def answered(model: nn.Module, prompt: Array, answer: Array) -> Document:
    """The row in which a causal or an encoder-decoder model gives this answer to this prompt."""
    if language_model.is_seq2seq(model):
        return Document(ids=prompt, labels=answer)
    labels = np.concatenate([np.full(len(prompt), IGNORED), answer])
    return Document(ids=np.concatenate([prompt, answer]), labels=labels)


def longest_row(model: nn.Module) -> float:
    """How many tokens the model surely has positions for."""
    positions = getattr(language_model.base_model(model).config, "max_position_embeddings", None)
    if not isinstance(positions, int) or positions <= 0:
        return math.inf
    return positions - _RESERVED_POSITIONS


def _vocabulary(model: nn.Module) -> int:
    size = language_model.classes(model) or language_model.vocabulary(model)
    if not size:
        raise CannotCheck("the size of the model's vocabulary is not known")
    return size


def _inputs(model: nn.Module, ids: Array) -> dict[str, torch.Tensor]:
    """A batch of one row. On a GPU, an index out of range would end the process, so none may reach the model."""
    _require_in_range(ids, language_model.vocabulary(model) or _vocabulary(model))
    if len(ids) > longest_row(model):
        raise CannotCheck("a row has more tokens than the model has positions")
    batch = torch.tensor([ids.tolist()], dtype=torch.long)
    return {"input_ids": batch, "attention_mask": torch.ones_like(batch)}


def _require_in_range(ids: Array, size: int) -> None:
    if not len(ids) or ids.min() < 0 or ids.max() >= size:
        raise CannotCheck("a row is empty, or has tokens that the model lacks")


def _normalised(logits: torch.Tensor) -> torch.Tensor:
    scores = logits.log_softmax(-1, dtype=torch.float32)
    if scores.isnan().any():
        raise CannotCheck("the model's logits are not finite")
    return scores


@contextmanager
def head_only_at(model: nn.Module, positions: list[int]) -> Iterator[list[bool]]:
    """Hands the head only these positions. The list stays empty if the model computes its logits in another way."""
    calls: list[bool] = []

    def select(module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        if not args or args[0].ndim != 3:
            return args
        calls.append(True)
        return (args[0][:, positions], *args[1:])

    head = language_model.output_layer(model)
    if head is None:
        raise CannotCheck("the model has no head that scores tokens")
    with head.register_forward_pre_hook(select):
        yield calls
