"""The verdicts on evaluations and curves, in real runs. `tests/curves/test_rules.py` has the rules' edges."""

import math

import pytest
import torch

import kit
from kit.faults import On, poisoned, trained
from tests.report.folders import alarms

STOPS = {"generation_kwargs": {"forced_eos_token_id": kit.EOS}}


def evaluating(every=2, metric=None, **init):
    init |= {"eval_dataset": kit.dataset("Trainer", 8, seed=1)} | ({"compute_metrics": metric} if metric else {})
    return {"eval_strategy": "steps", "eval_steps": every, "init": init}


def keeping_best(name, values, **settings):
    """A run whose metric takes these values."""
    values = iter(values)
    settings |= {"save_strategy": "steps", "save_steps": 2, "save_total_limit": 1, "max_steps": 10}
    made = evaluating(metric=lambda _: {name: next(values)})
    made["init"]["eval_dataset"] = kit.dataset("Trainer", 8)
    guard = {"severity": {"eval_overlap": "ignore"}}  # so that the evaluation loss falls
    settings |= {"load_best_model_at_end": True, "metric_for_best_model": name, "data": kit.dataset("Trainer", 8)}
    return trained(guard=guard, **made, **settings)


def steps(trainer, code):
    return [each.step for each in kit.incidents(trainer, code) if each.severity != "info"]


FALLING, RISING = [0.9, 0.7, 0.5, 0.3, 0.1], [0.1, 0.3, 0.5, 0.7, 0.9]


@pytest.mark.parametrize(
    ("name", "values", "greater_is_better", "at"),
    [
        ("wer", FALLING, None, []),
        ("wer", FALLING, False, []),
        ("wer", [-each for each in FALLING], True, []),
        ("accuracy", RISING, False, [2]),
        ("accuracy", FALLING, None, []),
        ("badness", FALLING, None, [6]),
        ("badness", FALLING, False, []),
        ("goodness", RISING, None, []),
        ("goodness", [0.5, 0.4, 0.6, 0.5, 0.45], None, []),
        ("f1", [math.nan] * 5, None, [4]),
        ("f1", [math.nan, *RISING], None, []),
    ],
)
def test_the_choice_of_the_best_model(name, values, greater_is_better, at):
    assert steps(keeping_best(name, values, greater_is_better=greater_is_better), "best_model_wrong") == at


def test_a_check_knows_the_wrong_direction_by_the_name():
    for name, found in ("wer", True), ("f1", False):
        trainer = kit.make(metric_for_best_model=name, **evaluating())
        assert any(each.code == "best_model_wrong" for each in trainer.check()) == found


class Wrapper(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = kit.causal_lm()

    def forward(self, **batch):
        return {"loss": self.inner(**batch).loss}


def test_an_evaluation_that_measures_nothing():
    def make(**settings):
        return kit.make(model=Wrapper(), remove_unused_columns=False, **evaluating(), **settings)

    during, after, mended = make(), make(), make(label_names=["labels"])
    during.train(), mended.train(), mended.evaluate()
    assert steps(during, "evaluation_empty") == [2] and kit.alarms(mended) == []
    after.predict(after.eval_dataset)
    assert kit.alarms(after) == []
    after.evaluate({"a": after.eval_dataset, "b": after.eval_dataset})
    assert kit.alarms(after) == ["evaluation_empty"] and "label_names" in after.incidents[-1].message


def test_the_guards_counters_are_no_measure():
    trainer = trained(cls=poisoned("Trainer", {1}), model=Wrapper(), remove_unused_columns=False, **evaluating())
    assert steps(trainer, "evaluation_empty") == [2]


def test_a_script_may_add_its_metrics_afterwards():
    class Mine(kit.trainer_class("Trainer")):
        def evaluate(self, *args, **kwargs):
            return super().evaluate(*args, **kwargs) | {"eval_exact_match": 0.5}

    assert kit.alarms(trained(cls=Mine, model=Wrapper(), remove_unused_columns=False, **evaluating())) == []


@pytest.mark.parametrize("keeps_best", [False, True])
def test_overfitting_is_the_same_live_and_in_the_report_of_a_stock_run(keeps_best):
    settings = {"data": kit.dataset("Trainer", 8), "max_steps": 60, "load_best_model_at_end": keeps_best}
    settings |= {"save_strategy": "steps", "save_steps": 10}
    ours = trained(**settings, **evaluating(10))
    stock = trained(stock=True, output_dir="stock", **settings, **evaluating(10))
    assert [code for code, _ in alarms("stock")] == ["overfitting"] * (not keeps_best)
    assert [code for code in kit.alarms(ours) if code != "not_learning"] == ["overfitting"] * (not keeps_best)
    assert kit.incidents(ours, "scores")[0].details["outcome"] != "learned"  # the rows are noise
    assert keeps_best or "not_learning" in kit.alarms(ours)  # the best checkpoint is too near its start to tell
    assert [each for each in alarms("out") if each[0] != "not_learning"] == alarms("stock")
    assert kit.same(kit.weights(ours), kit.weights(stock))


@pytest.mark.parametrize("flips", [True, False])
def test_a_loss_that_ends_above_its_best(flips):
    def climb(state, optimizer, **_):
        optimizer.param_groups[0]["maximize"] = flips and 40 <= state.global_step < 52

    settings = {"max_steps": 60, "learning_rate": 2e-2, "lr_scheduler_type": "constant", "optim": "adamw_torch"}
    trainer = trained(data=kit.dataset("Trainer", 8), callbacks=[On(step_begin=climb)], **settings)
    assert kit.alarms(trainer) in ([["not_learning"], ["diverged"]] if flips else [[]])


def test_a_gradient_that_stays_0_is_said_while_the_run_goes_on():
    trainer = kit.make(max_steps=40, weight_decay=0.1)
    for weight in trainer.model.parameters():
        weight.register_hook(lambda gradient: gradient * (trainer.state.global_step < 2))
    trainer.train()
    assert steps(trainer, "not_learning") == [20]


@pytest.mark.parametrize("accumulation", [4, 1])
def test_a_training_loss_that_is_a_multiple_of_the_evaluations(accumulation):
    class Mine(kit.trainer_class("Trainer")):
        def log(self, logs, *args):
            super().log(logs | ({"loss": 4 * logs["loss"]} if "loss" in logs else {}), *args)

    trainer = trained(cls=Mine, max_steps=8, gradient_accumulation_steps=accumulation, **evaluating())
    trainer.save_state()
    assert kit.alarms(trainer) == [code for code, _ in alarms()] == ["loss_misscaled"] * (accumulation == 4)


@pytest.mark.parametrize("kind", kit.RL_KINDS)
@pytest.mark.parametrize(
    ("gives", "weight", "warns"), [(0.0, 1, True), (None, 1, True), (0.0, 0, False), (1.0, 1, False)]
)
def test_a_dead_reward_function(kind, gives, weight, warns):
    def correctness(completions, **_):
        return [gives] * len(completions)

    init = {"reward_funcs": [correctness, kit.varied_reward]}
    trainer = trained(kind, init=init, reward_weights=[weight, 1], max_steps=20, **STOPS)
    trainer.save_state()
    assert kit.alarms(trainer) == [code for code, _ in alarms()] == ["reward_function_dead"] * warns


def test_a_verdict_that_may_pass_waits_and_is_then_said_once():
    def run(wakes_at):
        def correctness(completions, trainer_state, **_):
            return [float(trainer_state.global_step >= wakes_at)] * len(completions)

        init = {"reward_funcs": [correctness, kit.varied_reward]}
        return trained("GRPOTrainer", init=init, max_steps=80, logging_steps=5, learning_rate=1e-4, **STOPS)

    assert steps(run(1000), "reward_function_dead") == [70] and kit.alarms(run(60)) == []


@pytest.mark.parametrize(("every", "alarms"), [(10, ["no_reward_signal"]), (2, [])])
def test_a_run_of_which_most_taught_nothing(every, alarms):
    def rare(completions, trainer_state, **_):
        return [float(at % 2 and trainer_state.global_step % every == 0) for at in range(len(completions))]

    trainer = trained("GRPOTrainer", init={"reward_funcs": rare}, max_steps=40, logging_steps=10, **STOPS)
    assert kit.alarms(trainer) == alarms
    assert [each.details["wasted_share"] for each in kit.incidents(trainer, "no_reward_signal")] == [0.9] * len(alarms)


@pytest.mark.parametrize(("gap", "at"), [(0.3, [20]), (0.01, [])])
def test_a_sampler_that_disagrees(gap, at):
    def as_with_vllm(**_):
        trainer._metrics["train"]["sampling/sampling_logp_difference/mean"].append(gap)

    trainer = kit.make("GRPOTrainer", max_steps=24, init={"callbacks": [On(step_end=as_with_vllm)]}, **STOPS)
    trainer.train()
    assert steps(trainer, "rollout_mismatch") == at
