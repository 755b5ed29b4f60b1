"""The pure rule for what may be deleted, over seeded histories of saves, rescues, failures, relaunches and limits."""

import random
from dataclasses import replace
from itertools import count
from pathlib import Path

import pytest

from robust_trainer.checkpoints.inspect import Checkpoint
from robust_trainer.checkpoints.retention import Attempt, deletable
from robust_trainer.checkpoints.state_file import SavedState

pytestmark = pytest.mark.stackless


def checkpoint(step, run="a", saved_at=None, defect="", unchecked="", **state):
    return Checkpoint(
        Path(f"checkpoint-{step}"),
        state=SavedState(run=run, **state),
        saved_at=step if saved_at is None else saved_at,
        defect=defect,
        unchecked=unchecked,
    )


def kept(checkpoints, **attempt):
    gone = deletable(checkpoints, Attempt(**attempt))
    return sorted(each.step for each in checkpoints if each not in gone)


def test_a_healthy_run_keeps_what_stock_keeps():
    saves = [checkpoint(step) for step in (10, 20, 30, 40)]
    steps = {"own": {10, 20, 30, 40}, "saved": {10, 20, 30, 40}}
    assert kept(saves, limit=None, **steps) == [10, 20, 30, 40]
    assert kept(saves, limit=2, **steps) == [30, 40]
    assert kept(saves, limit=2, best=10, **steps) == kept(saves, limit=1, best=10, **steps) == [10, 40]


@pytest.mark.parametrize("limit", [None, 1, 2])
def test_a_rescue_counts_for_nothing_and_goes_when_it_is_replaced(limit):
    folder = [checkpoint(10), checkpoint(15, rescue=True)]
    assert kept(folder, limit=limit, own={10, 15}) == [10, 15]
    steps = {"own": {10, 15, 20}, "saved": {20}}
    assert 15 in kept([*folder, checkpoint(20, failing="diverged")], limit=limit, **steps)
    assert 15 in kept([*folder, checkpoint(20)], limit=limit, doubted={20}, **steps)
    assert kept([*folder, checkpoint(20)], limit=limit, **steps) == ([20] if limit == 1 else [10, 20])


def test_a_rescue_is_not_replaced_by_a_checkpoint_that_its_run_went_back_from():
    folder = [checkpoint(10), checkpoint(20), checkpoint(15, saved_at=99, rescue=True)]
    assert kept(folder, own={10, 15}, saved={15}) == [10, 15, 20]


def test_an_earlier_attempts_furthest_stays_until_it_is_passed_or_the_run_has_finished():
    earlier = [checkpoint(20), checkpoint(30), checkpoint(40, failing="diverged")]
    at_5, at_35 = ([*earlier, checkpoint(step, run="b")] for step in (5, 35))
    assert kept(at_5, limit=1, own={5}, saved={5}) == [5, 30]
    assert kept(at_5, limit=1, own={5}, saved={5}, has_finished=True) == [5]
    assert kept(at_35, limit=1, own={35}, saved={35}) == [35]
    assert kept(at_35, limit=1, own={35}, saved={35}, doubted={35}, has_finished=True) == [30, 35]


def test_what_could_not_be_checked_is_neither_deleted_nor_counted():
    folder = [checkpoint(10), checkpoint(20, unchecked="ESTALE"), checkpoint(30, unchecked="ESTALE")]
    assert kept(folder, limit=1, own={10, 20, 30}, saved={10, 20, 30}) == [10, 20, 30]


class Simulation:
    """One output folder under the guard, beside what stock keeps of the same scheduled saves."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.clock = count(1)
        self.ours, self.stocks, self.once_best = {}, {}, []

    def launch(self, number):
        draw = self.random
        good = [each for each in self.ours.values() if each.is_good]
        start = max(good, key=lambda each: each.saved_at) if good and draw.random() < 0.5 else None
        self.run = start.state.run if start else f"run {number}"
        self.step = start.step if start else 0
        own = {each.step for each in self.ours.values() if each.state.run == self.run and each.step <= self.step}
        self.attempt = Attempt(own=own, saved=set())
        limit, every = draw.choice([None, 1, 1, 2, 3]), draw.choice([2, 3, 5])
        keeps_best = draw.random() < 0.3
        for _ in range(draw.randrange(1, 25)):
            self.step += 1
            if self.step % every == 0:
                self.scheduled_save(limit, is_best=keeps_best and draw.random() < 0.4)
        ending = draw.choice(["rescue", "rescue", "kill", "kill in a rescue", "finish"])
        if ending == "finish":
            self.scheduled_save(limit, is_best=False, has_finished=True)
        elif ending != "kill" and self.step not in self.ours:
            self.rescue(defect="cut off" if ending == "kill in a rescue" else "")

    def scheduled_save(self, limit, is_best, has_finished=False):
        draw = self.random
        new = self.write(failing="diverged" if draw.random() < 0.2 else "")
        self.once_best += [new] * is_best
        best = self.step if is_best else self.attempt.best
        self.attempt = replace(self.attempt, limit=limit, best=best, has_finished=has_finished)
        self.stocks.pop(self.step, None)
        self.stocks[self.step] = new
        for step in list(self.stocks)[:-1]:
            if limit and len(self.stocks) > limit and step != best:
                del self.stocks[step]
        self.prune()

    def rescue(self, defect):
        before = {step for step, each in self.ours.items() if not each.state.rescue}
        self.write(rescue=True, defect=defect)
        self.prune()
        assert self.step in self.ours
        assert before <= self.ours.keys(), "a rescue has pushed a scheduled checkpoint out"

    def write(self, **facts):
        self.ours[self.step] = checkpoint(self.step, run=self.run, saved_at=next(self.clock), **facts)
        self.attempt.own.add(self.step)
        self.attempt.saved.add(self.step)
        return self.ours[self.step]

    def prune(self):
        before = list(self.ours.values())
        self.random.shuffle(before)
        for each in deletable(before, self.attempt):
            del self.ours[each.step]
        assert deletable(list(self.ours.values()), self.attempt) == []
        self.assert_nothing_is_lost(before)
        self.assert_little_is_hoarded()

    def assert_nothing_is_lost(self, before):
        def has_later_good(lost):
            return any(e.is_good and e.state.run == lost.state.run and e.step > lost.step for e in self.ours.values())

        reached = max((e.step for e in before if e.is_good and e.step in self.attempt.own), default=0)
        for lost in (each for each in before if each.step not in self.ours):
            assert lost.step not in (self.attempt.best, reached)
            if self.stocks.get(lost.step) == lost:  # an earlier attempt's best, which a higher limit has left room for
                assert lost in self.once_best and has_later_good(lost)
            is_passed = lost.step < reached or self.attempt.has_finished
            assert not lost.is_good or is_passed or has_later_good(lost)

    def assert_little_is_hoarded(self):
        own = [each for each in self.ours.values() if each.step in self.attempt.saved]
        assert not any(each.state.rescue and each.step < later.step for each in own for later in own if later.is_good)
        if limit := self.attempt.limit:
            assert sum(not each.state.rescue for each in own) <= 2 * limit + 1


@pytest.mark.parametrize("first_seed", [0, 500])
def test_histories(first_seed):
    for seed in range(first_seed, first_seed + 500):
        simulation = Simulation(seed)
        for number in range(5):
            simulation.launch(number)
