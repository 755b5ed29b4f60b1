"""Judges a language model against its own start, and asks whether its answers depend on their prompts."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from ..data import model_rows
from ..data.exchanges import ANSWER_TOKENS, Exchange, exchanges
from ..data.sample import Document
from ..data.table import IGNORED
from ..data.templates import split_at_template
from ..probes.forward import Forward
from ..probes.prompts import answer_loss
from ..probes.scoring import MOST_SCORED, answered, labelled_places, longest_row, token_losses
from ..upstream.kinds import Trainer, tokenizer_of
from ..upstream.transformers import language_model
from .paired import FEWEST_ROWS, Estimate, estimate, fall
from .scorer import Judgement, Result, Scorer, affordable

ROWS_READ = 32  # to find a template, also where fewer are scored
_FEWEST = 8  # rows, as are the next two
_MOST = 64
_MOST_SWAPPED = 16  # unless more are scored
_LONGEST_PROMPT = 2048
_CONTEXT = 192  # tokens of a plain text
_SEARCHED_TOKENS = 512  # of each, for a template

# Shares of the loss at the start.
_LEARNED = 0.04
_LARGE = 0.2
_UNMOVED = 0.01
_WORSE = 0.1
_SLIGHT = 0.25
_OUT_OF_REACH = 2.5  # nats for each token of an answer, which the model would hardly ever write
_SOLVED = 0.05  # nats; a start below this leaves nothing to learn
_NO_GAIN = 0.03  # of the loss after another row's prompt


class _Row(NamedTuple):
    """The tokens that are scored and, if they are an answer, its exchange."""

    document: Document
    exchange: Exchange | None


class _Swap(NamedTuple):
    """The mean loss of some answers, and by how much it is higher after another row's prompt."""

    rows: int
    own_loss: float
    gain: Estimate

    def words(self) -> str:
        """What to say of a gain that is not clear."""
        return (
            f"the answers have a loss of {self.own_loss:.3g} after their own prompt and "
            f"{self.own_loss + self.gain.mean:.3g} after another row's, so the model may have learned only the format"
        )


class LanguageScorer(Scorer):
    """For causal, masked and encoder-decoder models. `batches` must give the same rows each time."""

    def __init__(self, trainer: Trainer, batches: Iterable[Any]) -> None:
        self._trainer = trainer
        self._batches = batches

    def before(self, forward: Forward, steps: int) -> list[float]:
        rows = islice(self._rows(), min(max(steps // 2, _FEWEST), _MOST))
        return [fmean(token_losses(forward, row.document)) for row in affordable(rows, steps=steps, fewest=_FEWEST)]

    def after(self, forward: Forward, before: list[float], steps: int) -> Judgement | None:
        at_hand = list(islice(self._rows(), max(len(before), _MOST_SWAPPED)))
        found = [row.exchange for row in at_hand if row.exchange]
        rows = at_hand[: len(before)]
        if len(rows) < max(len(before), FEWEST_ROWS):
            return _without_start(forward, found or self._split_texts())
        after = [fmean(token_losses(forward, row.document)) for row in rows]
        start = fmean(before)
        result = _against_start(fall(before, after), start)
        figures = f"the loss went from {start:.3g} to {fmean(after):.3g}"

        if result == "better" and found and fmean(after) > max(_OUT_OF_REACH, (1 - _SLIGHT) * start):
            result = "slight"
        if result == "better" and (trivial := _triviality(found)):
            result = trivial
        known = [loss for row, loss in zip(rows, after, strict=True) if row.exchange]
        if result == "better" and (swap := _swap_prompts(forward, found, known)):
            figures += f", and it is {fmean(after) + swap.gain.mean:.3g} after another row's prompt"
            if _is_no_gain(swap.gain, fmean(after)):
                result = "format"
            elif swap.gain.low <= 0:
                result = "unclear"
        # The parts of a plain text need not be a prompt and its answer, so there a lack of gain proves no failure.
        if result == "better" and not found and (doubt := _doubt(forward, self._split_texts())):
            result = "unclear"
            figures += f". But the texts follow a template, and {doubt.words()}"
        return Judgement(
            result=result, figures=figures, rows=len(rows), measure="loss", before=start, after=fmean(after)
        )

    def _split_texts(self) -> list[Exchange]:
        """The two parts of a few plain texts, if they follow a template."""
        model = self._trainer.model
        length = int(min(_SEARCHED_TOKENS, longest_row(model) - ANSWER_TOKENS))
        if length <= 0 or not language_model.is_causal(model):
            return []
        texts = [document.ids[:length] for document in islice(self._documents(), ROWS_READ)]
        stop = getattr(tokenizer_of(self._trainer), "eos_token_id", None)
        return split_at_template(texts, stop)[:_MOST_SWAPPED]

    def _documents(self) -> Iterator[Document]:
        for batch in self._batches:
            yield from model_rows.without_padding(self._trainer, model_rows.rows_in(batch, self._trainer.model))

    def _rows(self) -> Iterator[_Row]:
        model = self._trainer.model
        for document in self._documents():
            row = _row(self._trainer, document)
            length = len(row.document.ids)
            fits = length + MOST_SCORED <= longest_row(model) or row.exchange is None
            if fits and length <= _LONGEST_PROMPT and len(labelled_places(model, row.document)):
                yield row


def _row(trainer: Trainer, document: Document) -> _Row:
    """The answer of a row that has one. Of a plain text its end, since all may begin with the same words."""
    model = trainer.model
    if language_model.target(model) != "masked token" and (found := exchanges(trainer, [document])):
        return _Row(document=answered(model, found[0].prompt, found[0].answer), exchange=found[0])
    length = int(min(_CONTEXT, longest_row(model)))
    if not language_model.is_causal(model):
        return _Row(document=Document(ids=document.ids[:length], labels=document.labels[:length]), exchange=None)
    ids = document.ids[:length]
    labels = document.labels[:length]
    is_early = np.arange(len(ids)) < len(ids) - MOST_SCORED
    return _Row(document=Document(ids=ids, labels=np.where(is_early, IGNORED, labels)), exchange=None)


def _against_start(gain: Estimate, start: float) -> Result:
    if gain.exceeds(_LEARNED * start) or gain.probably_exceeds(_LARGE * start):
        return "better"
    if start < _SOLVED:
        return "unclear"
    if gain.high < 0 and gain.mean < -_WORSE * start:
        return "worse"
    if gain.high < _UNMOVED * start:
        return "unmoved"
    if gain.high < _LEARNED * start:
        return "slight"
    return "unclear"


def _is_no_gain(gain: Estimate, own_loss: float) -> bool:
    """Whether an answer's own prompt does not help it.

    Short answers make the gain too noisy to prove it negligible. It is then enough that none shows, and that chance
    could hide only a slight one.
    """
    other_loss = own_loss + gain.mean
    if gain.high < _NO_GAIN * other_loss:
        return True
    return gain.low <= 0 and gain.mean < _NO_GAIN * other_loss and gain.high < _SLIGHT * other_loss


def _triviality(found: list[Exchange]) -> Result | None:
    """Finds rows whose loss can fall although they hold no task."""
    if len({tuple(exchange.prompt) for exchange in found}) < _FEWEST:
        return None
    if len({tuple(exchange.answer) for exchange in found}) == 1:
        return "one answer"
    if all(np.array_equal(exchange.answer, exchange.prompt) for exchange in found):
        return "copy"
    return None


def _without_start(forward: Forward, found: list[Exchange]) -> Judgement | None:
    """Where too few rows were scored before training, the log must decide, unless the prompts show no gain."""
    doubt = _doubt(forward, found)
    if doubt is None:
        return None
    return Judgement(
        result="unclear", figures=doubt.words(), rows=doubt.rows, measure="loss", before=None, after=doubt.own_loss
    )


def _doubt(forward: Forward, found: list[Exchange]) -> _Swap | None:
    """The swap of these rows' prompts, if it fails to show a gain that matters."""
    swap = _swap_prompts(forward, found)
    if swap and (swap.gain.low <= 0 or _is_no_gain(swap.gain, swap.own_loss)):
        return swap
    return None


def _swap_prompts(forward: Forward, found: list[Exchange], known: Sequence[float] = ()) -> _Swap | None:
    """Gives answers another row's prompt, and stops as soon as that clearly raises their loss.

    `None` unless the rows have different prompts with different answers.

    Args:
        known: The losses of the first answers after their own prompts.
    """
    own_losses: list[float] = []
    gains: list[float] = []
    for number, own in enumerate(found):
        others = (other for other in found[number + 1 :] + found[:number] if _differs(own, other))
        if other := next(others, None):
            loss = known[number] if number < len(known) else answer_loss(forward, own.prompt, own.answer)
            own_losses.append(loss)
            gains.append(answer_loss(forward, other.prompt, own.answer) - loss)
            if estimate(gains).low > 0:
                break
    if len(gains) < FEWEST_ROWS:
        return None
    return _Swap(rows=len(gains), own_loss=fmean(own_losses), gain=estimate(gains))


def _differs(one: Exchange, other: Exchange) -> bool:
    """An answer that is the other's beginning counts as the same, since both follow either prompt."""
    length = min(len(one.answer), len(other.answer))
    has_same_answer = np.array_equal(one.answer[:length], other.answer[:length])
    return not has_same_answer and not np.array_equal(one.prompt, other.prompt)
