"""Finds tokens that the model is to write, although it has never learnt them and cannot learn them now."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from ...data.sample import Document, learns_tokens
from ...incidents import Incident, defaults
from ...messages.check_skipped import CannotCheck
from ...probes.first_loss import bad_start
from ...runtime.text import listed, quoted
from ...upstream import peft
from ...upstream.torch.tensors import readable
from ...upstream.transformers import language_model, pretrained
from ..base import Run
from ..extra_hooks import SampleCheck
from ..pretrained_rows import can_be_scored, stored_rows

_SAMPLED_COLUMNS = 32  # of each row; they tell rows apart as well as all of them do
# As a share of the rows' usual distance from their mean. The end-of-turn token of SmolLM2-135M lies 0.025 from its
# nearest neighbour, and 0.18 after instruction tuning.
_SAME_ROW_DISTANCE = 0.06
_MOST_TOKENS = 64


class _TokenLayer(NamedTuple):
    """The input embedding or the head, which both have a row for each token.

    Attributes:
        name: The last part of its name in the model.
        is_trained: All of its rows are.
        trained_rows: The rows that are trained although the others are not.
        columns: A few columns of each row, if the layer is frozen and they can be read.
        padding_row: The row that is zero by design.
    """

    name: str
    is_trained: bool
    trained_rows: set[int]
    columns: torch.Tensor | None
    padding_row: int | None

    def unlearnable(self, tokens: list[int], published_size: int | None) -> dict[int, str]:
        """Those of `tokens` whose rows are frozen and have never been trained, each with what shows that."""
        if self.is_trained:
            return {}
        added = {
            token: "were added after pretraining"
            for token in tokens
            if published_size is not None and token >= published_size
        }
        return self._blank_rows(tokens) | added

    def _blank_rows(self, tokens: list[int]) -> dict[int, str]:
        """The rows that lie at zero, at the mean, or at another row."""
        if self.columns is None:
            return {}
        rows = [token for token in tokens if token < len(self.columns) and token != self.padding_row]
        if not rows:
            return {}
        mean = self.columns.mean(0, keepdim=True)
        zero_and_mean = torch.cat([torch.zeros_like(mean), mean])
        distances = torch.cdist(self.columns[rows], torch.cat([zero_and_mean, self.columns]))
        distances[range(len(rows)), [len(zero_and_mean) + row for row in rows]] = torch.inf  # each from itself
        usual_distance = (self.columns - mean).norm(dim=1).median()
        found = {}
        for row, is_near in zip(rows, distances < _SAME_ROW_DISTANCE * usual_distance, strict=True):
            if is_near[0]:
                found[row] = "are nearly zero"
            elif is_near.any():
                found[row] = "hardly differ from other rows"
        return found


class Tokens(SampleCheck):
    """Compares the tokens in a sample of the labels with the frozen rows of the embedding and the head."""

    name = "The search for tokens that cannot be learnt"
    codes = defaults("tokens_untrainable")
    _layers_before_wrapping: tuple[_TokenLayer, _TokenLayer] | None = None

    def before_wrapping(self, run: Run) -> None:
        if run.engine.takes_model_apart and run.rank == 0:  # the others may not have loaded the weights
            self._layers_before_wrapping = _token_layers(run)

    def on_sample(self, run: Run, documents: list[Document]) -> Iterator[Incident]:
        layers = self._layers_before_wrapping if run.engine.takes_model_apart else _token_layers(run)
        self._layers_before_wrapping = None
        if layers is None or not documents:
            return
        embedding, head = layers
        published_size = pretrained.published_vocabulary(run.model)
        trained_rows = embedding.trained_rows | head.trained_rows
        candidates = [token for token in _candidates(run, documents, published_size) if token not in trained_rows]
        tokens: dict[int, str] = {}
        frozen: list[str] = []
        for layer in layers:
            found = layer.unlearnable(candidates, published_size)
            tokens |= found
            if found and layer.name not in frozen:
                frozen.append(layer.name)
        if tokens and not _has_foreign_tokens(run):
            yield _finding(run, tokens, frozen, embedding, head)


def _has_foreign_tokens(run: Run) -> bool:
    """Whether the tokens are another model's, which `tokenizer_mismatch` says better."""
    if "tokenizer_mismatch" in run.warned_of:
        return True
    if not run.wants("tokenizer_mismatch") or not can_be_scored(run):
        return False
    with suppress(CannotCheck):
        start = bad_start(run.trainer, stored_rows(run) or [], run.is_rehearsal)
        return start is not None and start.cause in ("tokenizer", "tokenized rows")
    return False


def _candidates(run: Run, documents: list[Document], published_size: int | None) -> list[int]:
    """The tokens of the labels that would matter if they were untrained, the most suspect first.

    Any vocabulary has ordinary tokens that pretraining never met. They matter only if most rows ask for them.
    """
    added = set()
    if tokenizer := run.tokenizer:
        added = set(tokenizer.added_tokens_decoder) - {tokenizer.unk_token_id}
    counts = Counter(token for document in documents for token in np.unique(document.learnt[1:]).tolist())
    first_new = published_size or np.inf
    tokens = [
        token
        for token, count in counts.most_common()
        if token in added or token >= first_new or 2 * count > len(documents)
    ]
    tokens.sort(key=lambda token: (token < first_new, token not in added))
    return tokens[:_MOST_TOKENS]


def _finding(
    run: Run, tokens: dict[int, str], frozen: list[str], embedding: _TokenLayer, head: _TokenLayer
) -> Incident:
    names = [quoted(_token_text(run, token)) for token in tokens]
    signs = " or ".join(dict.fromkeys(tokens.values()))
    effect = "tell them apart as input" if head.is_trained else "learn to write them"
    remedy = "Unfreeze those layers"
    if peft.configs(run.model):
        remedy = f"Add modules_to_save={[embedding.name, head.name]} to the PEFT config"
    finding = run.finding(
        "tokens_untrainable",
        f"the labels use {listed(names)}, which the model has never learnt: their rows in {' and '.join(frozen)} "
        f"{signs}. Those rows are frozen, so it cannot {effect}.\n{remedy}, or use a model that knows them.",
        tokens=list(tokens),
        modules=frozen,
    )
    return finding.with_severity("info") if head.is_trained else finding


def _token_text(run: Run, token: int) -> str:
    if not run.tokenizer:
        return str(token)
    return str(run.tokenizer.convert_ids_to_tokens(token) or token)


def _token_layers(run: Run) -> tuple[_TokenLayer, _TokenLayer] | None:
    """The embedding and the head; `None` if nothing is frozen, or if the script looks tokens up in a way of its own."""
    model = run.model
    embedding = language_model.embedding(model)
    head = language_model.output_layer(model)
    if embedding is None or head is None or not learns_tokens(run.trainer):
        return None
    if _is_trained(embedding) and _is_trained(head):
        return None
    if not isinstance(peft.original(embedding), nn.Embedding) or not isinstance(peft.original(head), nn.Linear):
        return None
    names = {module: name.rpartition(".")[2] for name, module in model.named_modules()}
    padding_row = peft.original(embedding).padding_idx  # torch starts that row at zero
    heads_padding_row = None if pretrained.was_loaded(model) else padding_row
    return _token_layer(embedding, names[embedding], padding_row), _token_layer(head, names[head], heads_padding_row)


def _token_layer(module: nn.Module, name: str, padding_row: int | None) -> _TokenLayer:
    weight = peft.original(module).weight
    is_trained = _is_trained(module)
    columns = None
    if not is_trained and (values := readable(weight)) is not None and values.shape == weight.shape:
        stride = max(weight.shape[1] // _SAMPLED_COLUMNS, 1)
        columns = weight.detach()[:, ::stride].float().cpu()
    return _TokenLayer(
        name=name,
        is_trained=is_trained,
        trained_rows=peft.trained_rows(module) or set(),
        columns=columns,
        padding_row=padding_row,
    )


def _is_trained(module: nn.Module) -> bool:
    """Whether every row is trained."""
    has_trained_matrix = any(weight.requires_grad and weight.ndim > 1 for weight in module.parameters())
    return has_trained_matrix and peft.trained_rows(module) is None
