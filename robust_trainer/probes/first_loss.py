"""Why a pretrained language model starts near the loss of chance.

A high loss alone proves nothing: the rows may be in a new language, or the weights random on purpose. So each cause
is named only on evidence of its own. A run that starts well costs one pass over a short row.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median
from typing import Any, Literal

import numpy as np
import torch

from ..data.sample import Document
from ..data.table import IGNORED, Array
from ..upstream.kinds import Trainer, tokenizer_of
from ..upstream.transformers import language_model, pretrained, unloaded
from .forward import Forward, forward_passes
from .scoring import MOST_SCORED, answered, chance_loss, labelled_places, log_probabilities, mean_loss

# Shares of the loss at chance. On GSM8K, SmolLM2-135M starts at 0.1 to 0.25, and at 0.8 or more with any of the faults.
_HIGH = 0.6
_CLEAR_DROP = 0.2

_ROWS = 4
_FEWEST_TOKENS = 16  # labels, for any verdict
_ENOUGH_TOKENS = 4  # labels, to call a start healthy
_CONTEXT = 16  # tokens before a causal row's first label
_LONGEST_INPUT = 128
_MASK_EVERY = 6
_COUNTED_ROWS = 32
_KEPT_BY_OWN_TOKENIZER = 0.96  # of the tokens; a prompt and its answer may have been tokenized apart
PLAIN_TEXT = (
    "It was late in the evening when she came home from work, and the children were already asleep. "
    "She made a cup of tea, sat down at the kitchen table, and began to read the newspaper."
)

Cause = Literal["weights", "labels", "tokenizer", "tokenized rows"]


@dataclass(frozen=True, kw_only=True)
class BadStart:
    """A first loss near chance, with its cause.

    Attributes:
        cause: `"tokenized rows"` means that the rows were made by another tokenizer than the trainer has, if any.
        control: The loss once the cause is taken away, where that could be tried.
        weights: The names of the weights that the checkpoint did not have.
    """

    cause: Cause
    loss: float
    chance: float
    control: float | None = None
    weights: Sequence[str] = ()


def bad_start(trainer: Trainer, rows: Sequence[Document], is_rehearsal: bool = False) -> BadStart | None:
    """Scores a few of `rows`. Gives `None` if the loss is low, or if nothing shows why it is high."""
    excerpts = _excerpts(trainer.model, rows)
    if not excerpts:
        return None
    with forward_passes(trainer, is_rehearsal=is_rehearsal) as forward:
        high = _HIGH * chance_loss(forward.model)
        if len(excerpts[0].learnt) >= _ENOUGH_TOKENS and _loss(forward, excerpts[:1]) < high:
            return None
        loss = _loss(forward, excerpts)
        if loss < high:
            return None
        return _Search(trainer, forward, rows, excerpts, loss).cause()


def _loss(forward: Forward, rows: Sequence[Document]) -> float:
    loss = mean_loss(forward, rows)
    return chance_loss(forward.model) if loss is None else loss


def _excerpts(model: Any, rows: Sequence[Document]) -> list[Document]:
    """Short parts of the first rows. Tokens that were added to the model have no label: it cannot know them yet."""
    first_new = pretrained.published_vocabulary(model) or np.inf
    excerpts = []
    for row in rows:
        known = Document(ids=row.ids, labels=np.where(row.labels < first_new, row.labels, IGNORED))
        excerpt = _excerpt(model, known)
        if len(labelled_places(model, excerpt)):
            excerpts.append(excerpt)
        if len(excerpts) == _ROWS:
            break
    return excerpts


def _excerpt(model: Any, row: Document) -> Document:
    if language_model.is_seq2seq(model):
        return Document(ids=row.ids[:_LONGEST_INPUT], labels=row.labels[:MOST_SCORED])
    if not language_model.is_causal(model):
        return Document(ids=row.ids[:_LONGEST_INPUT], labels=row.labels[:_LONGEST_INPUT])
    first_label = int(np.argmax(row.labels >= 0))
    start = max(first_label - _CONTEXT, 1)
    places = [0, *range(start, min(start + MOST_SCORED, len(row.ids)))]  # some models need their start token
    return Document(ids=row.ids[places], labels=row.labels[places])


class _Search:
    """The experiments that tell the causes of a high loss apart."""

    def __init__(
        self, trainer: Trainer, forward: Forward, rows: Sequence[Document], excerpts: list[Document], loss: float
    ) -> None:
        self._forward = forward
        self._model = forward.model
        self._tokenizer: Any = tokenizer_of(trainer)
        self._rows = rows
        self._excerpts = excerpts
        self._loss = loss
        self._chance = chance_loss(forward.model)
        self._is_seq2seq = language_model.is_seq2seq(forward.model)
        self._is_causal = language_model.is_causal(forward.model)

    def cause(self) -> BadStart | None:
        """The first cause for which there is evidence."""
        if not self._is_seq2seq:
            inputs_loss = _loss(self._forward, self._inputs_as_labels())
            if self._is_low(inputs_loss):  # so the weights and the tokenizer are sound
                return self._found("labels", inputs_loss) if self._labels_differ() else None
        if weights := unloaded.weights_not_loaded(self._model):
            return BadStart(cause="weights", loss=self._loss, chance=self._chance, weights=weights)
        own = pretrained.published_tokenizer(self._model)
        return self._wrong_tokenizer(own) or self._wrongly_tokenized(self._tokenizer or own)

    def _found(self, cause: Cause, control: float | None = None) -> BadStart:
        return BadStart(cause=cause, loss=self._loss, chance=self._chance, control=control)

    def _is_low(self, loss: float) -> bool:
        return loss < min(_HIGH * self._chance, self._loss - _CLEAR_DROP * self._chance)

    def _inputs_as_labels(self) -> list[Document]:
        """The excerpts as plain text to predict. New tokens stay without a label."""
        first_new = pretrained.published_vocabulary(self._model) or np.inf
        rows = [self._as_task(row.ids, self._tokenizer) for row in self._excerpts]
        return [Document(ids=row.ids, labels=np.where(row.labels < first_new, row.labels, IGNORED)) for row in rows]

    def _labels_differ(self) -> bool:
        """Whether most labels are not the tokens in their places. Otherwise the answers are merely unexpected."""
        mask = getattr(self._tokenizer, "mask_token_id", None)
        ids = np.concatenate([row.ids for row in self._excerpts])
        labels = np.concatenate([row.labels for row in self._excerpts])
        compared = (labels >= 0) & (ids != mask)
        differing = np.count_nonzero(compared & (ids != labels))
        return bool(differing >= _FEWEST_TOKENS and 2 * differing > np.count_nonzero(labels >= 0))

    def _wrong_tokenizer(self, own: Any) -> BadStart | None:
        """Has the model read the same text through its `own` tokenizer. Without that, it must fail on plain English."""
        tokenizer = self._tokenizer
        if tokenizer is None:
            return None
        if own is not None:
            if own.get_vocab().items() <= tokenizer.get_vocab().items():
                return None
            control = _loss(self._forward, [self._encoded_anew(row, own) for row in self._excerpts])
            if self._is_low(control):
                return self._found("tokenizer", control)
            # A short answer may surprise the model through any tokenizer.
            is_only_own_read = self._reads_plain_text(own) and not self._reads_plain_text(tokenizer)
            return self._found("tokenizer") if is_only_own_read else None
        if tokenizer.name_or_path == pretrained.origin(self._model) or self._reads_plain_text(tokenizer):
            return None
        return self._found("tokenizer") if self._is_trained() else None

    def _wrongly_tokenized(self, tokenizer: Any) -> BadStart | None:
        """Finds rows that are some language, but none that this tokenizer would have written."""
        texts = [self._text_ids(row)[:_LONGEST_INPUT] for row in self._rows[:_COUNTED_ROWS]]
        if not _is_like_language(texts):
            return None
        if tokenizer is None:
            return self._found("tokenized rows") if self._is_causal and self._is_trained() else None
        if _is_own_encoding(tokenizer, texts):
            return None
        return self._found("tokenized rows") if self._reads_plain_text(tokenizer) else None

    def _reads_plain_text(self, tokenizer: Any) -> bool:
        ids = np.array(tokenizer.encode(PLAIN_TEXT, verbose=False)[:MOST_SCORED])
        return _loss(self._forward, [self._as_task(ids, tokenizer)]) < _HIGH * self._chance

    def _is_trained(self) -> bool:
        """Whether the model shows training, whatever the tokens mean.

        One that writes text repeats what it has seen. A masked one is far from even odds, unlike a new one.
        """
        if self._is_causal or self._is_seq2seq:
            ids = max((self._text_ids(row) for row in self._excerpts), key=len)[: MOST_SCORED // 2]
            return self._is_low(_loss(self._forward, [answered(self._model, ids, ids)]))
        probabilities = log_probabilities(self._forward, self._excerpts[0]).exp()
        entropy = float(torch.special.entr(probabilities).sum(-1).mean())
        return entropy < (1 - _CLEAR_DROP) * self._chance

    def _text_ids(self, row: Document) -> Array:
        """The tokens of the text that a row asks for, with any that are masked put back."""
        if self._is_seq2seq:
            return row.learnt
        if self._is_causal:
            return row.ids
        return np.where(row.labels >= 0, row.labels, row.ids)

    def _encoded_anew(self, row: Document, own: Any) -> Document:
        def encode(ids: Array, longest: int) -> Array:
            known = ids[ids < len(self._tokenizer)].tolist()
            text = self._tokenizer.decode(known, skip_special_tokens=True)
            return np.array(own.encode(text, verbose=False)[:longest], np.int64)

        text = encode(self._text_ids(row), MOST_SCORED)
        if self._is_seq2seq:
            return Document(ids=encode(row.ids, _LONGEST_INPUT), labels=text)
        return self._as_task(text, own)

    def _as_task(self, ids: Array, tokenizer: Any) -> Document:
        """A row that has this kind of model predict a text."""
        if self._is_causal:
            return Document(ids=ids, labels=ids)
        if self._is_seq2seq:
            first, second = np.array_split(ids, 2)
            return Document(ids=first, labels=second)
        mask = getattr(tokenizer, "mask_token_id", None)
        if mask is None:
            return Document(ids=ids, labels=np.full(len(ids), IGNORED))
        is_hidden = (np.arange(len(ids)) % _MASK_EVERY == _MASK_EVERY // 2) & (ids != mask)
        return Document(ids=np.where(is_hidden, mask, ids), labels=np.where(is_hidden, ids, IGNORED))


def _is_like_language(texts: list[Array]) -> bool:
    """Whether several tokens are far more frequent than most, as in any language and in no noise."""
    counts = sorted(Counter(np.concatenate(texts).tolist()).values(), reverse=True)
    return len(counts) > MOST_SCORED and counts[7] >= max(4 * median(counts), 8)


def _is_own_encoding(tokenizer: Any, texts: list[Array]) -> bool:
    """Whether the tokenizer would split the text of these tokens into much the same tokens again."""
    kept = 0
    for ids in texts:
        text = tokenizer.decode(ids[ids < len(tokenizer)].tolist(), clean_up_tokenization_spaces=False)
        again = tokenizer.encode(text, add_special_tokens=False, verbose=False)
        kept += (Counter(ids.tolist()) & Counter(again)).total()
    return kept >= _KEPT_BY_OWN_TOKENIZER * sum(map(len, texts))
