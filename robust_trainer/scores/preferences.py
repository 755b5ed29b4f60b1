"""Judges DPO and reward models against a coin: how often the trained model prefers the chosen answer."""

import math
from collections.abc import Iterator
from itertools import islice
from statistics import fmean
from typing import NamedTuple

import numpy as np
import torch

from ..data.exchanges import shared_start
from ..data.table import Array
from ..probes.forward import Forward
from ..probes.scoring import MOST_SCORED, answered, longest_row, token_losses
from ..upstream.kinds import Trainer, is_reward_model
from ..upstream.trl import chat, preferences
from .paired import FEWEST_ROWS, estimate
from .rows import StoredRows
from .scorer import Judgement, Result, Scorer, affordable

_FEWEST = 8  # pairs, as is the next
_MOST = 128
_LONGEST = 2048  # tokens
_COIN = math.log(2)
_LEARNED = 0.02  # of a coin's loss
_UNMOVED = 0.01


class _Pair(NamedTuple):
    """The tokens of a prompt with its chosen answer, and with its rejected one."""

    chosen: Array
    rejected: Array


class PreferenceScorer(Scorer):
    """A reward model gives an answer a score. In DPO, that is how much likelier the answer has become."""

    def __init__(self, trainer: Trainer, rows: StoredRows) -> None:
        self._trainer = trainer
        self._rows = rows

    def before(self, forward: Forward, steps: int) -> list[float]:
        pairs = islice(self._pairs(), min(max(steps, _FEWEST), _MOST))
        return [self._margin(forward, pair) for pair in affordable(pairs, steps=steps // 2, fewest=_FEWEST)]

    def after(self, forward: Forward, before: list[float], steps: int) -> Judgement | None:
        margins = [self._margin(forward, pair) for pair in islice(self._pairs(), len(before))]
        if len(margins) < max(len(before), FEWEST_ROWS):
            return None
        moves = [end - start for start, end in zip(before, margins, strict=True)]
        if not is_reward_model(self._trainer):
            margins = [vars(self._trainer.args)["beta"] * move for move in moves]
        losses = [float(np.logaddexp(0, -margin)) for margin in margins]
        share = fmean(margin > 0 for margin in margins)
        return Judgement(
            result=_result(margins, losses, moves),
            figures=f"it prefers the chosen answer in {share:.0%}, with a loss of {fmean(losses):.3g}, where a coin "
            f"has 50% and {_COIN:.3g}",
            rows=len(margins),
            measure="preference loss",
            before=None,
            after=fmean(losses),
            baseline=_COIN,
        )

    def _pairs(self) -> Iterator[_Pair]:
        longest = min(longest_row(self._trainer.model), _LONGEST)
        for row in chat.read(self._rows.dataset, self._rows.numbers()[: 2 * _MOST], preferences.COLUMNS):
            layout = preferences.pairing(self._trainer, row)
            if layout is None or len(layout.answers) != 2:
                return
            prompt = row[layout.prompt] if layout.prompt else []
            chosen, rejected = (np.array([*prompt, *row[name]], np.int64) for name in layout.answers)
            shared = shared_start([chosen, rejected])
            if not is_reward_model(self._trainer):
                chosen = chosen[: shared + MOST_SCORED]
                rejected = rejected[: shared + MOST_SCORED]
            lengths = (len(chosen), len(rejected))
            if 0 < shared < min(lengths) and max(lengths) <= min(longest, layout.limit or longest):
                yield _Pair(chosen=chosen, rejected=rejected)

    def _margin(self, forward: Forward, pair: _Pair) -> float:
        """By how much the model prefers the chosen answer, from where the two part."""
        if is_reward_model(self._trainer):
            chosen, rejected = (float(forward.logits({"input_ids": torch.tensor(ids)[None]})[0, 0]) for ids in pair)
            return chosen - rejected
        shared = shared_start(pair)
        chosen, rejected = (
            sum(token_losses(forward, answered(forward.model, ids[:shared], ids[shared:]))) for ids in pair
        )
        return rejected - chosen


def _result(margins: list[float], losses: list[float], moves: list[float]) -> Result:
    gain = estimate([_COIN - loss for loss in losses])
    wins = estimate([float(np.sign(margin)) for margin in margins])
    has_moved_right = estimate(moves).low > 0
    if has_moved_right and (gain.exceeds(_LEARNED * _COIN) or (wins.low > 0 and fmean(margins) > 2 * _LEARNED)):
        return "better"
    if wins.low > 0 and fmean(margins) > 2 * _LEARNED:
        return "unclear"  # a reward model that was as good at its start
    if wins.high < 0 and fmean(margins) < -2 * _LEARNED:
        return "reversed"
    if gain.high < _UNMOVED * _COIN:
        return "unmoved" if gain.low > -_UNMOVED * _COIN else "baseline"
    return "unclear"
