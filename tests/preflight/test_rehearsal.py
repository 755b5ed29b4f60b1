"""`check(rehearse=True)`."""

from pathlib import Path

import pytest
import torch
from datasets import Dataset

import kit
from kit.faults import lora, same_run, stream, trained
from kit.mishaps import RARELY, small_device
from tests.launch.processes import RUN, call, write


def rehearsed(trainer):
    return {each.code: each for each in kit.said(trainer.check(rehearse=True))}


def evaluating(kind, **init):
    init = {"eval_dataset": kit.dataset(kind, 24, 1)} | init
    return {"init": init, "eval_strategy": "steps", "eval_steps": 2, "per_device_eval_batch_size": 4}


def files():
    return {path: path.stat().st_mtime_ns for path in Path().rglob("*")}


@pytest.mark.parametrize("recomputes", [False, True])
@pytest.mark.parametrize("kind", kit.KINDS)
def test_it_changes_no_weight_generator_or_file(kind, recomputes):
    def make(**more):
        model = kit.causal_lm(attention_dropout=0.2)
        return kit.make(kind, model=model, **evaluating(kind), **kit.checkpointing(recomputes), **more)

    trainer = make()
    before = kit.weights(trainer), torch.get_rng_state(), files()
    assert list(rehearsed(trainer)) == ["rehearsal"]
    assert kit.same(before, (kit.weights(trainer), torch.get_rng_state(), files()))
    assert all(weight.grad is None for weight in trainer.model.parameters()) and not trainer.incidents
    trainer.train()
    stock = make(stock=True)
    stock.train()
    same_run(trainer, stock)


@pytest.mark.parametrize("init", [{}, {"peft_config": lora(r=8)}], ids=["full", "lora"])
def test_its_sizes_are_those_of_the_run(init):
    trainer = kit.make("SFTTrainer", model=kit.causal_lm(hidden_size=256), init=init, **RARELY)
    details = rehearsed(trainer)["rehearsal"].details
    trainer.train()
    moments = [each for state in trainer.optimizer.state.values() for each in state.values() if each.dim()]
    assert details["optimizer_bytes"] == sum(each.nbytes for each in moments) < details["peak_bytes"]
    on_disk = sum(path.stat().st_size for path in Path("out/checkpoint-12").iterdir())
    assert 0.75 * on_disk < details["checkpoint_bytes"] <= on_disk
    assert details["run_seconds"] == pytest.approx(12 * details["step_seconds"])


@pytest.mark.parametrize(("room", "code"), [(300, "rehearsal_failed"), (500, "rehearsal")])
def test_it_finds_the_longest_batch(room, code):
    rows = kit.dataset("Trainer", 2000).to_dict()["input_ids"]
    rows[1234] *= 12
    model = small_device(kit.causal_lm(), room)
    found = rehearsed(kit.make("SFTTrainer", model=model, data=Dataset.from_dict({"input_ids": rows})))
    assert list(found) == [code] and ("out of memory" if room == 300 else "108") in found[code].message


@pytest.mark.parametrize(
    ("metrics", "words"), [(lambda _: 1 / 0, "ZeroDivisionError"), (lambda _: {"accuracy": 1.0}, "eval_f1")]
)
def test_it_runs_the_metrics_and_looks_for_the_best_models_key(metrics, words):
    settings = evaluating("Trainer", compute_metrics=metrics)
    failed = rehearsed(kit.make(metric_for_best_model="f1", **settings))["rehearsal_failed"]
    assert failed.severity == "error" and words in failed.message


def test_one_batch_of_each_evaluation_set_is_enough():
    seen = []
    sets = {name: kit.dataset("Trainer", 24, seed) for seed, name in enumerate("ab", 1)}
    metrics = lambda given: seen.append(len(given.label_ids)) or {"f1": 1.0}  # noqa: E731
    settings = evaluating("Trainer", eval_dataset=sets, compute_metrics=metrics)
    assert list(rehearsed(kit.make(metric_for_best_model="b_f1", **settings))) == ["rehearsal"] and seen == [4, 4]


@pytest.mark.parametrize("kind", kit.RL_KINDS)
def test_it_calls_each_reward_function_once(kind):
    calls = []

    def first(completions, **_):
        calls.append("first")
        return kit.varied_reward(completions)

    def second(completions, answer, **_):
        return [0.0] * len(completions)

    failed = rehearsed(kit.make(kind, init={"reward_funcs": [first, second]}))["rehearsal_failed"]
    assert calls == ["first"] and "reward functions" in failed.message and "answer" in failed.message


def test_it_says_where_it_cannot_run():
    assert list(rehearsed(kit.make(data=stream(kit.dataset("Trainer"))))) == ["check_skipped"]


def test_a_plain_check_runs_nothing_of_it():
    assert kit.said(kit.make(**evaluating("Trainer", compute_metrics=lambda _: 1 / 0)).check()) == []
    assert not kit.incidents(trained(), "rehearsal")


@pytest.mark.stackless
@pytest.mark.parametrize(("metric", "code"), [("{}", 0), ("1 / 0", 1)])
def test_on_the_command_line(metric, code):
    script = f"""
        import kit
        init = {{"eval_dataset": kit.dataset("Trainer", 8, 1), "compute_metrics": lambda _: {metric}}}
        kit.make(stock=True, init=init).train()
    """
    result = call(*RUN, "--check", "--rehearse", write("job.py", script))
    assert result.returncode == code and "Peak memory" in result.stdout
    assert ("rehearsal_failed" in result.stdout) == bool(code)
