"""The noise that the rules share, and the rules on runs that have nothing but noise."""

import math
import random

import pytest

from kit.noisy_logs import FAULTS, faulty_run, healthy_run
from kit.playback import alarms, in_the_report, while_training
from robust_trainer.curves.collapse import collapsed
from robust_trainer.curves.evaluations import against_the_loss
from robust_trainer.curves.log import Facts, Log
from robust_trainer.curves.noise import SURE, Noise, chance_bound
from tests.curves.test_divergence import found, run
from tests.curves.test_rules import evaluated, log, rl, said

pytestmark = pytest.mark.stackless


def draws(draw, count=2000, seed=0):
    rng = random.Random(seed)
    return [draw(rng) for _ in range(count)]


def successes(chance, rows):
    return lambda rng: sum(rng.random() < chance for _ in range(rows)) / rows


@pytest.mark.parametrize(
    ("draw", "deviation"),
    [(lambda rng: rng.gauss(5, 2), 2), (successes(0.03, 4), 0.085), (lambda rng: rng.lognormvariate(0, 0.8), 1.304)],
    ids=["normal", "sparse", "heavy-tailed"],
)
def test_the_deviation_is_the_true_one(draw, deviation):
    assert Noise(draws(draw)).deviation == pytest.approx(deviation, rel=0.15)


def test_a_trend_and_a_change_of_level_are_no_noise():
    values = draws(lambda rng: rng.gauss(0, 1), 200)
    shaped = [value + 3 * at + 500 * (at > 120) for at, value in enumerate(values)]
    assert Noise(shaped).deviation == pytest.approx(Noise(values).deviation, rel=0.05)


def test_noise_that_neighbours_share_averages_out_more_slowly():
    values = draws(lambda rng: rng.gauss(0, 1), 500)
    reused = [value for value in values for _ in range(4)]
    assert Noise(reused).error(64) == pytest.approx(Noise(values).error(16), rel=0.3)


def test_few_values_and_many_looks_widen_the_bound():
    assert chance_bound(10**6) == pytest.approx(SURE, rel=1e-3)
    assert chance_bound(1000) < chance_bound(1000, looks=10) < chance_bound(10, looks=10)


def collapses(rewards):
    return any(collapsed(Log({step: {"reward": each} for step, each in enumerate(rewards, 1)}), Facts()))


@pytest.mark.parametrize(
    "draw",
    [successes(0.03, 4), successes(0.15, 4), successes(0.1, 1), lambda rng: rng.lognormvariate(0, 1)],
    ids=["very sparse", "sparse", "one row", "heavy-tailed"],
)
def test_a_flat_reward_does_not_collapse(draw):
    assert sum(collapses(draws(draw, 40 + seed % 60, seed)) for seed in range(200)) == 0


def test_a_collapse_shows_through_the_noise_of_4_rows_a_step():
    for seed in range(20):
        assert collapses(draws(successes(0.6, 4), 60, seed) + draws(successes(0.05, 4), 40, seed))


def test_a_trend_that_bends_where_it_may_is_no_noise():
    values = draws(lambda rng: rng.gauss(0, 1), 200)
    bent = [value + 2 * at - 5 * abs(at - 70) for at, value in enumerate(values)]
    assert Noise(bent, bend=70).error(20) == pytest.approx(Noise(values).error(20), rel=0.05)
    assert Noise(bent).error(20) > 3 * Noise(values).error(20)


@pytest.mark.parametrize("hump", [lambda done: 1 - abs(2 * done - 1), lambda done: math.sin(math.pi * done)])
def test_a_reward_that_rises_and_falls_back_within_30_steps_collapses(hump):
    def rewards(seed):
        noise = draws(lambda rng: rng.gauss(0, 0.1), 30, seed)
        return [0.1 + 0.7 * hump(at / 29) + value for at, value in enumerate(noise)]

    assert sum(collapses(rewards(seed)) for seed in range(100)) >= 95


def test_a_first_loss_that_is_low_by_chance_is_no_divergence():
    def rows(noise):
        return [(1, 1.0, 0.3), *run(steps=60, noise=noise)[1:]]

    assert not found(rows(noise=0.6), "diverged")
    assert found(rows(noise=0.1), "diverged")


def test_an_evaluation_loss_must_rise_by_more_than_it_wobbles():
    ending = [1.0, 1.15, 1.32]
    assert said(evaluated([1.2, 1.08, 1.21, 1.1, 1.19, 1.07, 1.2, *ending])) == {}
    assert "overfitting" in said(evaluated([1.5, 1.3, 1.2, 1.12, 1.07, 1.04, 1.02, *ending]))


def test_a_small_rise_over_three_evaluations_needs_a_training_loss_that_fell():
    assert said(evaluated([1.0, 1.08, 1.2], log(loss=1.0))) == {}
    assert "overfitting" in said(evaluated([1.0, 1.08, 1.2], log(loss=lambda done: 1.2 - done)))


def test_a_window_may_end_in_a_step_without_signal():
    assert said(rl(steps=50, grad_norm=0.0, frac_reward_zero_std=0.45)) == {}
    assert "not_learning" in said(rl(steps=50, grad_norm=0.0, frac_reward_zero_std=0.05))


def test_a_reward_that_often_paused_is_not_dead_when_it_pauses_again():
    def rewards(values):
        rows = rl(steps=10 * len(values), rewards__other=0.4)
        return [row | {"rewards/task": value} for row, value in zip(rows, values, strict=True)]

    assert said(rewards([0.1, 0, 0.2, 0.1, 0, 0, 0.3, 0.1, 0.1, 0, 0.2, 0, 0, 0])) == {}
    assert "reward_function_dead" in said(rewards([0.1, 0.2, 0.3] * 7 + [0, 0, 0]))


@pytest.mark.parametrize(("scores", "warns"), [([0.6, 0.58, 0.5], False), ([0.9, 0.72, 0.5], True)])
def test_three_evaluations_must_fall_evenly_to_show_a_backward_metric(scores, warns):
    rows = {step: {"eval_loss": 1 / step, "eval_score": score} for step, score in enumerate(scores, 1)}
    assert any(against_the_loss(Log(rows), "eval_score", greater_is_better=True)) == warns


def test_extreme_values_break_no_rule():
    rng = random.Random(0)
    values = [0.0, -1.0, 5e-324, 1e-30, 0.5, 1.0, 1e30, 1e99, 1e308, -1e308, math.inf, math.nan]
    shared = ["loss", "grad_norm", "eval_loss"]
    preferences = ["logps/chosen", "rewards/chosen", "rewards/margins"]
    rollouts = ["reward", "rewards/task", "entropy", "frac_reward_zero_std", "completions/clipped_ratio"]
    for _ in range(60):
        keys = shared + rng.choice([[], preferences, rollouts])
        pools = [{key: rng.sample(values, 2) for key in keys} for _ in range(3)]
        rows = [{key: rng.choice(pool[key]) for key in keys} for pool in pools for _ in range(rng.randint(1, 20))]
        assert isinstance(said([row | {"step": 5 * at} for at, row in enumerate(rows, 1)]), dict)


def test_a_sample_of_the_benchmarks_healthy_runs_is_quiet():
    """At the benchmark's limit of 0.2%, a third of all samples of this size have one false alarm."""
    runs = {seed: healthy_run(seed) for seed in range(200_000, 200_200)}
    wrong = [seed for seed, each in runs.items() if alarms(while_training(each) + in_the_report(each))]
    assert len(wrong) <= 1


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_named_in_a_noisy_run(fault):
    runs = (faulty_run(seed, fault) for seed in range(200_000, 200_040))
    codes = FAULTS[fault][1]
    assert any(codes & alarms(in_the_report(each)) & alarms(while_training(each)) for each in runs)
