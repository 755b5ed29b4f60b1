import json
import math
import random

import pytest

from robust_trainer.curves.rollouts import Rollout, RolloutHealth

pytestmark = pytest.mark.stackless


def play(signals, truncated=None, groups=4, size=4, health=None):
    """The incidents of a run with so many groups with signal, and so many completions cut off, in each rollout."""
    health, found = health or RolloutHealth(64), []
    for step, (signal, cut) in enumerate(zip(signals, truncated or [0] * len(signals), strict=True), 1):
        found += health.observe(step, Rollout(groups, signal, groups * size, cut))
    return found + health.finish(len(signals))


def test_lasting_silence_is_reported_once_while_the_run_goes_on():
    [incident] = play([3] * 50 + [0] * 500)
    assert (incident.code, incident.severity, incident.details["onset"]) == ("no_reward_signal", "warning", 51)
    assert incident.step < 90


def test_next_to_no_signal_counts_as_none():
    [incident] = play([step % 10 == 0 for step in range(200)], groups=64)
    assert 0 < incident.details["share"] < 0.01


def test_a_few_large_silent_rollouts_are_no_episode():
    assert not play([60] * 5 + [0] * 15 + [60] * 5, groups=256)


def test_each_episode_is_reported():
    assert [each.details["onset"] for each in play([0] * 60 + [3] * 20 + [0] * 60)] == [1, 81]


@pytest.mark.parametrize(("groups", "size"), [(1, 2), (1, 8), (2, 2), (8, 4)])
def test_a_reward_that_succeeds_one_time_in_ten_is_healthy(groups, size):
    for seed in range(5):
        rng = random.Random(seed)
        signals = [
            sum(0 < sum(rng.random() < 0.1 for _ in range(size)) < size for _ in range(groups)) for _ in range(1000)
        ]
        assert not play(signals, groups=groups, size=size)


def test_a_short_run_without_any_signal_is_reported_at_its_end():
    [incident] = play([0] * 10, groups=2, size=2)
    assert (incident.code, incident.step) == ("no_reward_signal", 10)
    assert "whole run" in incident.message
    assert not play([0] * 9 + [1], groups=2, size=2)


@pytest.mark.parametrize("size", [2, 4, 8])
def test_a_smoke_run_is_too_little_evidence(size):
    assert not play([0] * 4, groups=2, size=size)


def test_truncation_names_the_limit():
    [incident] = play([4] * 100, [16] * 100)
    assert (incident.code, incident.step, incident.details["share"]) == ("completions_truncated", 20, 1)
    assert "max_completion_length=64" in incident.message
    assert "nothing to learn" not in incident.message


def test_a_fair_share_of_finished_completions_is_healthy():
    assert not play([4] * 300, [14] * 300)


def test_masking_makes_less_evidence_enough_and_is_named():
    assert not play([4], [16])
    [incident] = play([4], [16], health=RolloutHealth(64, masks_truncated=True))
    assert "there is nothing to learn from" in incident.message


def test_a_short_truncated_run_is_reported_at_its_end_and_once():
    health = RolloutHealth()
    assert [each.code for each in play([4] * 4, [16] * 4, health=health)] == ["completions_truncated"]
    assert not health.finish(4)


@pytest.mark.parametrize("unknown", [None, math.nan])
def test_what_is_unknown_is_no_evidence(unknown):
    assert not play([math.nan] * 100, [unknown] * 100)
    assert not play([])


@pytest.mark.parametrize("cut", [0, 10, 40, 70])
def test_a_resumed_judge_behaves_as_the_uninterrupted_one(cut):
    rollouts = [(step, Rollout(4, 3 * (60 < step < 80), 16, 16 * (step > 30))) for step in range(1, 150)]
    whole, resumed = RolloutHealth(8), RolloutHealth(8)
    for rollout in rollouts[:cut]:
        whole.observe(*rollout)
    resumed.restore(json.loads(json.dumps(whole.state(), allow_nan=False)))
    later = [whole.observe(*rollout) for rollout in rollouts[cut:]]
    assert any(later)
    assert [resumed.observe(*rollout) for rollout in rollouts[cut:]] == later
    assert resumed.finish(150) == whole.finish(150)
