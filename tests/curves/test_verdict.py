"""The verdict, from logs and incidents as `report` reads them."""

import math

import pytest

from robust_trainer.incidents import DEFAULT_SEVERITY
from tests.curves.test_rules import evaluated, falling, line, log, rl
from tests.report.folders import alarms, call, report, write_incident, write_log

pytestmark = pytest.mark.stackless


def settling(start, end, speed=20):
    return lambda done: end + (start - end) * math.exp(-speed * done)


def losses(*values):
    return [{"step": 50 * at, "loss": value} for at, value in enumerate(values, 1)]


LANGUAGE_MODEL = log(loss=falling, mean_token_accuracy=0.6)
REWARD_MODEL = log(loss=0.693, accuracy=0.5, margin=0.01)
LOGS = {
    "learned": {
        "a language model": LANGUAGE_MODEL,
        "a steep fall in two rows": losses(3.87, 0.55),
        "a steep fall and a plateau": losses(3.87, 0.9, 0.56, 0.55),
        "a fall before the first evaluation": evaluated([0.56, 0.55, 0.55], losses(3.87, 0.6, 0.55)),
        "a loss near 0": log(loss=settling(0.69, 0.01)),
        "an evaluation loss": evaluated([1.5, 1.3, 1.2]),
        "a metric": evaluated([1.3, 1.31, 1.3], eval_f1=[0.5, 0.6, 0.7]),
        "a perfect metric": evaluated([0.3, 0.2, 0.1], eval_accuracy=[1.0] * 3),
        "a reward": rl(reward=line(0.2, 0.6)),
        "preferences": log(loss=line(0.69, 0.45), rewards__accuracies=line(0.5, 0.8)),
        "a reward model": log(loss=line(0.69, 0.45), accuracy=line(0.5, 0.8), margin=line(0, 1)),
    },
    "cannot tell": {
        "six steps": log(6, 1, loss=line(4, 0.5)),
        "a flat loss": log(loss=1.5),
        "the commonest of two classes": log(every=1, loss=settling(0.69, 0.325)),
        "the commonest class, slowly": log(loss=settling(1.6, 0.9, speed=3)),
        "the commonest tag": log(every=1, loss=settling(2.2, 0.5)),
        "the mean of a regression": log(every=1, loss=settling(9, 2.1, speed=40)),
        "a blow-up that ends at chance": losses(4.2, 0.8, 0.7, 0.695),
        "evaluations that end at chance": evaluated([1.5, 0.9, 0.7], eval_accuracy=[0.47, 0.53, 0.53]),
        "one class in every evaluation": evaluated([0.5, 0.4, 0.33], eval_accuracy=[0.9] * 3),
        "an untrained head": [{"step": 0, "eval_loss": 0.7}, *evaluated([0.33, 0.33], log(loss=0.33))],
        "word frequencies": log(loss=settling(18, 5.7), mean_token_accuracy=0.1),
        "evaluations that wobble": evaluated([1.3, 1.5, 1.25, 1.45, 1.2], log(loss=1.3)),
        "a metric that moves alone": evaluated([1.3, 1.31, 1.3], log(loss=1.3), eval_f1=[0.5, 0.55, 0.6]),
        "rows that were memorised": evaluated([1.8, 1.8, 1.8], LANGUAGE_MODEL),
        "the largest reward": evaluated([1.3, 1.3], log(loss=falling), eval_max_reward=[0.1, 2.0]),
        "a flat reward": rl(),
        "a reward for the form": rl(reward=line(0.2, 0.6), rewards__format=line(0.1, 0.5), rewards__right=0.1),
        "pairs that were memorised": evaluated(
            [0.69, 0.69], log(loss=line(0.69, 0.2), accuracy=line(0.5, 0.9), margin=1), eval_accuracy=[0.5, 0.5]
        ),
    },
    "did not learn": {
        "a coin": evaluated([0.69, 0.69], REWARD_MODEL, eval_max_reward=[0.1, 2.0]),
        "a reward that fell": rl(reward=line(0.6, 0.4)),
        "worse than at first": evaluated([1.9, 2.5, 3.7]),
        "a rate of 0": log(loss=1.5, learning_rate=0.0),
    },
}


@pytest.mark.parametrize(("outcome", "title"), [(outcome, title) for outcome in LOGS for title in LOGS[outcome]])
def test_a_log_shows_no_more_than_it_can(outcome, title):
    result = report(write_log(LOGS[outcome][title]))
    assert (result["outcome"], result["learned"]) == (outcome, outcome == "learned"), result["figures"]


def scored(outcome, step=400):
    write_incident("scores", step, "info", message="on 64 rows\nit went from 2 to 1.", outcome=outcome)


def outcome_for(rows=LANGUAGE_MODEL):
    write_log(rows, "out")
    return report()["outcome"]


@pytest.mark.parametrize("outcome", LOGS)
def test_the_scores_overrule_the_log(outcome):
    scored(outcome)
    assert outcome_for() == outcome
    assert call("out")[1].startswith(f"{outcome.capitalize()}: on 64 rows it went from 2 to 1.\n")
    assert report()["findings"] == []


def test_scores_from_before_a_resume_do_not_count():
    scored("learned", step=200)
    assert outcome_for(log(loss=1.5)) == "cannot tell"


@pytest.mark.parametrize(
    ("code", "with_log", "with_scores"),
    [
        ("step_skipped", "learned", "learned"),
        ("disk_space_low", "learned", "learned"),
        ("labels_shifted", "cannot tell", "cannot tell"),
        ("run_crashed", "cannot tell", "cannot tell"),
        ("a_code_of_a_later_release", "cannot tell", "cannot tell"),
        ("not_learning", "cannot tell", "learned"),  # where the log shows that it did
        ("weights_unchanged", "cannot tell", "learned"),  # where the log shows that it did
    ],
)
def test_what_a_warning_does(code, with_log, with_scores):
    write_incident(code, 400, DEFAULT_SEVERITY.get(code, "warning"))
    assert outcome_for() == with_log
    assert (code in report()["figures"]) == (with_log != "learned")
    scored("learned")
    assert outcome_for() == with_scores


@pytest.mark.parametrize("code", ["not_learning", "weights_unchanged"])
def test_a_warning_that_nothing_contradicts_refutes_the_run(code):
    write_incident(code, 400, "warning")
    assert outcome_for(log(loss=2.0)) == "did not learn"


def test_a_rollback_undoes_only_the_divergence_before_it():
    write_incident("diverged", 100)
    write_incident("rolled_back", 100)
    assert outcome_for() == "learned"
    write_incident("diverged", 300)
    assert outcome_for() == "cannot tell"


@pytest.mark.parametrize(
    ("metric", "held_out", "is_wrong"),
    [
        ([0.0, 0.0, 0.0, 0.0], [4.65, 3.0, 2.0, 1.85], True),
        ([1.0, 1.0, 1.0, 1.0], [0.5, 0.3, 0.2, 0.1], False),
        ([0.9, 0.9, 0.9, 0.9], [0.3, 0.28, 0.26, 0.25], False),
        ([0.9, 0.8, 0.8, 0.8], [4.65, 3.0, 2.0, 1.85], False),
    ],
)
def test_a_tie_is_wrong_only_if_it_costs_something(metric, held_out, is_wrong):
    best = {"best_metric": metric[0], "best_model_checkpoint": "out/checkpoint-100"}
    path = write_log(evaluated(held_out, log(loss=held_out[-1]), eval_accuracy=metric), **best)
    assert alarms(path) == [("best_model_wrong", 400)] * is_wrong
    assert f"eval_loss {held_out[0]} -> {held_out[0]} in the best checkpoint, {held_out[-1]} at the" in call(path)[1]
    assert not report(path)["learned"]
