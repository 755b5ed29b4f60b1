"""Decides which checkpoints may be deleted. It is a pure function, whose answer `history.py` carries out.

It keeps what stock keeps under `save_total_limit`, and beside that:

- as many good checkpoints again, so that a ruined one never pushes a good one out;
- each rescue and each save by the clock, until a later good checkpoint of its run replaces it;
- each earlier attempt's furthest good checkpoint, until this attempt has passed it or has finished;
- whatever could not be checked, and what another attempt left incomplete.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from .inspect import Checkpoint


@dataclass(frozen=True, kw_only=True)
class Attempt:
    """One call of `train()`, as retention sees it. Checkpoints go by their steps.

    Attributes:
        limit: `save_total_limit`; `None` keeps every scheduled checkpoint.
        best: The checkpoint with the best model.
        own: Those that it has saved, the one that it resumed from, and those before that one.
        saved: Those that it has saved.
        doubted: Those of its own that are not known to be good, whatever their files say.
        passed_over: Those that its resume has refused.
        has_finished: It has taken its last step.
        spare: The saves by the clock that it has no more use for, or no room.
    """

    limit: int | None = None
    best: int | None = None
    own: Collection[int] = ()
    saved: Collection[int] = ()
    doubted: Collection[int] = ()
    passed_over: Collection[int] = ()
    has_finished: bool = False
    spare: Collection[int] = ()


def deletable(checkpoints: Sequence[Checkpoint], attempt: Attempt) -> list[Checkpoint]:
    """Those of a folder's checkpoints that may go now."""
    oldest_first = sorted(checkpoints, key=lambda each: _age(each, attempt))
    doubted = {*attempt.doubted, *attempt.passed_over}
    good = [each for each in oldest_first if each.is_good and each.step not in doubted]

    gone = {each.step for each in oldest_first if _is_replaced_rescue(each, good, attempt)}
    gone |= {each.step for each in oldest_first if each.state.by_clock and each.step in attempt.spare}
    if attempt.limit:
        gone |= _over_the_limit(oldest_first, good, attempt, attempt.limit)
    return [each for each in oldest_first if each.step in gone and each.step != attempt.best]


def _age(checkpoint: Checkpoint, attempt: Attempt) -> tuple[bool, float, int]:
    """A key that sorts the newest last. The clocks of earlier attempts may be wrong, so this one's saves come last."""
    if checkpoint.step in attempt.saved:
        return True, 0.0, checkpoint.step
    return False, checkpoint.saved_at, checkpoint.step


def _is_replaced_rescue(checkpoint: Checkpoint, good: list[Checkpoint], attempt: Attempt) -> bool:
    if not checkpoint.state.rescue or checkpoint.unchecked:
        return False
    further = [each for each in good if each.state.run == checkpoint.state.run and each.step > checkpoint.step]
    return any(_age(each, attempt) > _age(checkpoint, attempt) for each in further)


def _over_the_limit(oldest_first: list[Checkpoint], good: list[Checkpoint], attempt: Attempt, limit: int) -> set[int]:
    judged = [each for each in oldest_first if not _is_left_alone(each, attempt)]
    kept = _as_stock_keeps(judged, attempt.best, limit) | _as_stock_keeps(good, attempt.best, limit)
    kept |= {each.step for each in judged if each.state.rescue and each.step in attempt.own}

    reached = max((each.step for each in good if each.step in attempt.own and not each.state.rescue), default=0)
    kept.add(reached)
    if not (attempt.has_finished and reached):
        kept |= {step for step in _furthest_of_earlier_attempts(good, attempt) if step > reached}
    return {each.step for each in judged} - kept


def _is_left_alone(checkpoint: Checkpoint, attempt: Attempt) -> bool:
    if checkpoint.unchecked or checkpoint.step in attempt.passed_over:
        return True
    return bool(checkpoint.defect) and checkpoint.step not in attempt.own


def _as_stock_keeps(oldest_first: list[Checkpoint], best: int | None, limit: int) -> set[int]:
    """The newest scheduled checkpoint, the best one, and the next newest up to the limit."""
    newest_first = [each.step for each in reversed(oldest_first) if not each.state.rescue]
    best_first = sorted(newest_first, key=lambda step: step != best)
    return {*newest_first[:1], *best_first[:limit]}


def _furthest_of_earlier_attempts(good: list[Checkpoint], attempt: Attempt) -> set[int]:
    earlier = sorted((each for each in good if each.step not in attempt.own), key=lambda each: each.step)
    by_run = {each.state.run: each.step for each in earlier}
    return set(by_run.values())
