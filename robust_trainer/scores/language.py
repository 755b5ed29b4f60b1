"""Judges a language model against its own start, and asks whether its answers depend on their prompts."""

from collections.abc import Iterable, Iterator
from itertools import islice
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from ..data import model_rows
from ..data.exchanges import Exchange, exchanges
from ..data.sample import Document
from ..data.table import IGNORED
from ..probes.forward import Forward
from ..probes.prompts import answer_loss
from ..probes.scoring import MOST_SCORED, answered, labelled_places, longest_row, token_losses
from ..upstream.kinds import Trainer
from ..upstream.transformers import language_model
from .paired import FEWEST_ROWS, Estimate, estimate, fall
from .scorer import Judgement, Result, Scorer, affordable

_FEWEST = 8  # rows, as is the next
_MOST = 64
_LONGEST_PROMPT = 2048
_CONTEXT = 192  # tokens of a plain text

# Shares of the loss at the start.
_LEARNED = 0.04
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


class LanguageScorer(Scorer):
    """For causal, masked and encoder-decoder models. `batches` must give the same rows each time."""

    def __init__(self, trainer: Trainer, batches: Iterable[Any]) -> None:
        self._trainer = trainer
        self._batches = batches

    def before(self, forward: Forward, steps: int) -> list[float]:
        rows = islice(self._rows(), min(max(steps // 2, _FEWEST), _MOST))
        return [fmean(token_losses(forward, row.document)) for row in affordable(rows, steps=steps, fewest=_FEWEST)]

    def after(self, forward: Forward, before: list[float], steps: int) -> Judgement | None:
        rows = list(islice(self._rows(), len(before)))
        if len(rows) < max(len(before), FEWEST_ROWS):
            return None
        after = [fmean(token_losses(forward, row.document)) for row in rows]
        start = fmean(before)
        result = _against_start(fall(before, after), start)
        figures = f"the loss went from {start:.3g} to {fmean(after):.3g}"

        found = [row.exchange for row in rows if row.exchange]
        if result == "better" and found and fmean(after) > max(_OUT_OF_REACH, (1 - _SLIGHT) * start):
            result = "slight"
        if result == "better" and (trivial := _triviality(found)):
            result = trivial
        if result == "better" and (gain := _gain_from_prompt(forward, rows, after)):
            figures += f", and it is {fmean(after) + gain.mean:.3g} after another row's prompt"
            if _is_no_gain(gain, fmean(after)):
                result = "format"
            elif gain.low <= 0:
                result = "unclear"
        return Judgement(
            result=result, figures=figures, rows=len(rows), measure="loss", before=start, after=fmean(after)
        )

    def _rows(self) -> Iterator[_Row]:
        trainer = self._trainer
        for batch in self._batches:
            for document in model_rows.without_padding(trainer, model_rows.rows_in(batch, trainer.model)):
                row = _row(trainer, document)
                fits = len(row.document.ids) + MOST_SCORED <= longest_row(trainer.model) or row.exchange is None
                if (
                    fits
                    and len(row.document.ids) <= _LONGEST_PROMPT
                    and len(labelled_places(trainer.model, row.document))
                ):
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
    if gain.exceeds(_LEARNED * start):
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


def _gain_from_prompt(forward: Forward, rows: list[_Row], losses: list[float]) -> Estimate | None:
    """By how much an answer's own prompt lowers its loss. It stops as soon as that is clear.

    `None` unless the rows have different prompts with different answers.
    """
    scored = [(row.exchange, loss) for row, loss in zip(rows, losses, strict=True) if row.exchange]
    gains: list[float] = []
    for number, (own, loss) in enumerate(scored):
        others = (other for other, _ in scored[number + 1 :] + scored[:number] if _differs(own, other))
        if other := next(others, None):
            gains.append(answer_loss(forward, other.prompt, own.answer) - loss)
            if estimate(gains).low > 0:
                break
    if len(gains) < FEWEST_ROWS:
        return None
    return estimate(gains)


def _differs(one: Exchange, other: Exchange) -> bool:
    return not np.array_equal(one.prompt, other.prompt) and not np.array_equal(one.answer, other.answer)
