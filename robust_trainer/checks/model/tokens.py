"""Finds tokens that the model is to write, although it has never learnt them and cannot learn them now."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from ...data.sample import Document, learns_tokens
from ...incidents import Incident, defaults, finding, listed, quoted
from ...upstream import peft
from ...upstream.torch.tensors import readable
from ...upstream.transformers import language_model, loading
from ..base import Run
from ..extra_hooks import SampleCheck

_COLUMNS = 32  # of each row; they tell rows apart as well as all of them do
# As a share of the rows' usual distance from their mean. The end-of-turn token of SmolLM2-135M lies 0.025 from its
# nearest neighbour, and 0.18 after instruction tuning.
_SAME = 0.06
_MOST_TOKENS = 64


class _Side(NamedTuple):
    """The input embedding or the head. `sketch` holds a few columns of each row, if they can be read."""

    name: str
    is_trained: bool
    trained_rows: set[int]
    sketch: torch.Tensor | None
    blank: int | None

    def untrained(self, tokens: list[int], published: int | None) -> dict[int, str]:
        """Why each of these tokens has never been learnt, for those that have not."""
        found = {token: "added" for token in tokens if published is not None and token >= published}
        rows = (
            [] if self.sketch is None else [each for each in tokens if each < len(self.sketch) and each != self.blank]
        )
        if self.sketch is None or not rows:
            return found
        mean = self.sketch.mean(0, keepdim=True)
        others = torch.cat([torch.zeros_like(mean), mean, self.sketch])
        distances = torch.cdist(self.sketch[rows], others)
        distances[range(len(rows)), [each + 2 for each in rows]] = torch.inf
        near = distances < _SAME * (self.sketch - mean).norm(dim=1).median()
        flat = {row: "zero" if each[0] else "a copy" for row, each in zip(rows, near, strict=True) if each.any()}
        return flat | found


class Tokens(SampleCheck):
    name = "The search for tokens that cannot be learnt"
    codes = defaults("tokens_untrainable")
    _sides: tuple[_Side, _Side] | None = None

    def before_wrapping(self, run: Run) -> None:
        if run.engine.takes_model_apart and run.rank == 0:  # the others may not have loaded the weights
            self._sides = _sides(run)

    def on_sample(self, run: Run, documents: list[Document]) -> Iterator[Incident]:
        sides = self._sides if run.engine.takes_model_apart else _sides(run)
        self._sides = None
        if sides is None or not documents:
            return
        (table, head), published, tokenizer = sides, loading.published_vocabulary(run.model), run.tokenizer
        added = set(tokenizer.added_tokens_decoder) - {tokenizer.unk_token_id} if tokenizer else set()
        counts = Counter(token for each in documents for token in np.unique(each.learnt[1:]).tolist())
        # Any vocabulary has ordinary tokens that pretraining never met. They matter only if most rows ask for them.
        used = [
            token
            for token, count in counts.most_common()
            if token in added or 2 * count > len(documents) or token >= (published or np.inf)
        ]
        used = sorted(used, key=lambda token: (token < (published or 0), token not in added))[:_MOST_TOKENS]
        used = [token for token in used if token not in table.trained_rows | head.trained_rows]
        stuck = [{} if side.is_trained else side.untrained(used, published) for side in sides]
        if not (tokens := stuck[0] | stuck[1]):
            return
        names = [quoted(str((tokenizer and tokenizer.convert_ids_to_tokens(token)) or token)) for token in tokens]
        frozen = list(dict.fromkeys(side.name for side, each in zip(sides, stuck, strict=True) if each))
        effect = "tell them apart as input" if head.is_trained else "learn to write them"
        remedy = f"Add modules_to_save={[table.name, head.name]} to the PEFT config"
        yield finding(
            "tokens_untrainable",
            f"the labels use {listed(names)}, whose rows in {' and '.join(frozen)} are untrained "
            f"({' or '.join(dict.fromkeys(tokens.values()))}) and frozen, so the model cannot {effect}.\n"
            f"{remedy if peft.configs(run.model) else 'Unfreeze those layers'}, or use a model that knows them.",
            severity="info" if head.is_trained else None,
            tokens=list(tokens),
            modules=frozen,
        )


def _sides(run: Run) -> tuple[_Side, _Side] | None:
    """`None` if nothing is frozen, or if the script looks tokens up in a way of its own."""
    model = run.model
    table, head = language_model.embedding(model), language_model.output_layer(model)
    if table is None or head is None or not learns_tokens(run.trainer) or (_is_trained(table) and _is_trained(head)):
        return None
    if not isinstance(peft.original(table), nn.Embedding) or not isinstance(peft.original(head), nn.Linear):
        return None
    names = {module: name.rpartition(".")[2] for name, module in model.named_modules()}
    padding = peft.original(table).padding_idx  # torch starts that row at zero

    def side(module: nn.Module, blank: int | None) -> _Side:
        inner = peft.original(module).weight
        whole = not _is_trained(module) and readable(inner) is not None and readable(inner).shape == inner.shape  # type: ignore[union-attr]
        sketch = inner.detach()[:, :: max(inner.shape[1] // _COLUMNS, 1)].float().cpu() if whole else None
        return _Side(names[module], _is_trained(module), peft.trained_rows(module) or set(), sketch, blank)

    return side(table, padding), side(head, None if loading.was_loaded(model) else padding)


def _is_trained(module: nn.Module) -> bool:
    """Whether every row is."""
    trained = any(each.requires_grad and each.ndim > 1 for each in module.parameters())
    return trained and peft.trained_rows(module) is None
