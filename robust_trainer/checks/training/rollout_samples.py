"""Keeps the best and the worst completion of an early and of a late rollout. It generates nothing."""

from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple

from ...curves.rollouts import Rollout
from ...incidents import defaults
from ...runtime.replies_file import RankedCompletion, Replies
from ...runtime.text import shorten
from ...upstream.kinds import is_rl
from .. import reply_records
from ..base import Check, Run


class _Seen(NamedTuple):
    step: int
    rollout: Rollout


class RolloutSamples(Check):
    """A check of rank 0. It reads its two rollouts only at a save and at the end, so no step waits for the device."""

    name = "The samples of the rollouts"
    codes = defaults("replies_degenerate")  # it finds nothing, and is turned off together with the replies
    follows_steps = False
    _first: _Seen | None = None
    _latest: _Seen | None = None

    def before_training(self, run: Run) -> None:
        self.follows_steps = is_rl(run.trainer) and reply_records.are_wanted(run)

    def on_rollout(self, run: Run, rollout: Rollout) -> None:
        self._latest = _Seen(step=run.steps_done + 1, rollout=rollout)
        self._first = self._first or self._latest

    def on_save(self, run: Run, folder: Path) -> None:
        if replies := self._replies(run):
            reply_records.keep(run, replies)

    def on_end(self, run: Run) -> None:
        if replies := self._replies(run):
            reply_records.keep(run, replies)
            reply_records.send(run, replies)

    def _replies(self, run: Run) -> Replies | None:
        if self._first is None or self._latest is None:
            return None
        replies = reply_records.so_far(run)
        early = [each for each in replies.rollouts if each.when == "early"]
        replies.rollouts = early or list(_extremes(self._first, "early"))
        if early or self._latest is not self._first:
            replies.rollouts += _extremes(self._latest, "late")
        return replies


def _extremes(seen: _Seen, when: Literal["early", "late"]) -> Iterator[RankedCompletion]:
    completions = sorted(seen.rollout.read(), key=lambda each: each.reward)
    if not completions:
        return
    ranks: dict[Literal["best", "worst"], int] = {"best": -1, "worst": 0}
    for rank, place in ranks.items():
        completion = completions[place]
        yield RankedCompletion(
            when=when,
            rank=rank,
            step=seen.step,
            reward=completion.reward,
            prompt=reply_records.end_of_prompt(completion.prompt),
            completion=shorten(completion.text, reply_records.LONGEST_TEXT),
        )
