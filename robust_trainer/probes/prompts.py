"""How much an answer's own prompt tells a model about it, beside the prompt of another row."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from math import sqrt
from statistics import fmean, stdev
from typing import NamedTuple

import numpy as np

from ..data.exchanges import Exchange, shared_end, shared_start
from ..data.sample import Document
from ..data.table import Array
from ..upstream.transformers import language_model
from ..upstream.transformers.pretrained import token_ids
from .forward import Forward
from .scoring import answered, chance_loss, token_losses

FEWEST_ROWS = 12  # for a verdict that the answers are unrelated
MOST_ROWS = 24

# In nats for each token. With SmolLM2-135M on GSM8K, an answer gains 0.5 to 1.8 from its own prompt.
_CLEAR_GAIN = 0.3
_NO_GAIN = 0.18
_STANDARD_ERRORS = 2
# What the first half of a text must give its second. A cipher gains up to 0.6, from words that recur.
_COHERENT_ANSWERS = 0.4
_COHERENT_PROMPTS = 0.9
_FLUENT = 0.6  # of the loss at chance
_ROWS_BEFORE_CONTROL = 4
_HALF = 16  # tokens, at most


class Gain(NamedTuple):
    """An answer's mean token loss after its own prompt, and after another row's."""

    own: float
    other: float

    @property
    def nats(self) -> float:
        """By how much the own prompt lowers the loss."""
        return self.other - self.own


def gains(forward: Forward, exchanges: Sequence[Exchange]) -> Iterator[tuple[Gain, Gain]]:
    """Yields the gains of two rows at a time, which lend each other their prompts. Each yield costs four passes."""
    return _swapped(partial(answer_loss, forward), exchanges)


def answer_loss(forward: Forward, prompt: Array, answer: Array) -> float:
    """The mean token loss of an answer after a prompt."""
    return fmean(token_losses(forward, answered(forward.model, prompt, answer)))


def _continuation_loss(forward: Forward, start: Array, rest: Array) -> float:
    """The loss of the rest of a text. An encoder-decoder model is not trained to go on, but its decoder alone does."""
    if not language_model.is_seq2seq(forward.model):
        return answer_loss(forward, start, rest)
    ends = token_ids(language_model.base_model(forward.model).config.eos_token_id)
    row = Document(ids=np.array(ends[:1]), labels=np.concatenate([start, rest]))
    return fmean(token_losses(forward, row)[len(start) :])


def _swapped(loss: Callable[[Array, Array], float], exchanges: Sequence[Exchange]) -> Iterator[tuple[Gain, Gain]]:
    for first, second in zip(exchanges[::2], exchanges[1::2], strict=False):
        yield (
            Gain(own=loss(first.prompt, first.answer), other=loss(second.prompt, first.answer)),
            Gain(own=loss(second.prompt, second.answer), other=loss(first.prompt, second.answer)),
        )


def mean_gain(measured: Sequence[Gain]) -> Gain:
    """The mean of each of the two losses."""
    return Gain(own=fmean(gain.own for gain in measured), other=fmean(gain.other for gain in measured))


def unrelated(forward: Forward, exchanges: Sequence[Exchange]) -> list[Gain] | None:
    """The gains of a few rows, if they show that the answers do not belong to their prompts.

    A task that the model cannot do gives no gain either. So the model must first show that it can follow both the
    prompts and the answers, which it cannot with digits, keys or a cipher.
    """
    fluent = _FLUENT * chance_loss(forward.model)
    measured: list[Gain] = []
    for pair in gains(forward, exchanges[:MOST_ROWS]):
        measured += pair
        mean = mean_gain(measured)
        if mean.own > fluent or _is_clear(measured):
            return None
        if len(measured) == _ROWS_BEFORE_CONTROL and not _follows_both(forward, exchanges[: len(measured)]):
            return None
        if len(measured) >= FEWEST_ROWS and _highest_plausible(measured) < _NO_GAIN:
            return measured
    return None


def _highest_plausible(measured: list[Gain]) -> float:
    """The mean gain plus its error. Two rows that lend each other their prompts make one sample."""
    pairs = [mean_gain(measured[at : at + 2]).nats for at in range(0, len(measured), 2)]
    return fmean(pairs) + _STANDARD_ERRORS * stdev(pairs) / sqrt(len(pairs))


def _is_clear(measured: list[Gain]) -> bool:
    """Whether the prompts help, beyond doubt. The more rows agree, the less each must gain."""
    nats = mean_gain(measured).nats
    least = min(gain.nats for gain in measured)
    if len(measured) == 2:  # one row may gain by chance
        return nats > _CLEAR_GAIN and least > _NO_GAIN
    return nats > _CLEAR_GAIN or (least > 0 and nats > _NO_GAIN)


def _follows_both(forward: Forward, exchanges: Sequence[Exchange]) -> bool:
    prompts = [exchange.prompt for exchange in exchanges]
    answers = [exchange.answer for exchange in exchanges]
    return _follows(forward, prompts, _COHERENT_PROMPTS) and _follows(forward, answers, _COHERENT_ANSWERS)


def _follows(forward: Forward, texts: list[Array], least_gain: float) -> bool:
    """Whether the model reads these texts with ease, and the start of each tells it how that one goes on."""
    start = shared_start(texts)  # a template says nothing about its row
    end = shared_end(texts)
    halves = []
    for text in texts:
        own = text[start : len(text) - end][: 2 * _HALF]
        if len(own) < 2:
            return False
        first, second = np.array_split(own, 2)
        opening = text[: min(start, 1)]  # some models read nothing without their start token
        halves.append(Exchange(prompt=np.concatenate([opening, first]), answer=second))
    pairs = _swapped(partial(_continuation_loss, forward), halves)
    mean = mean_gain([gain for pair in pairs for gain in pair])
    return mean.nats > least_gain and mean.own < _FLUENT * chance_loss(forward.model)
