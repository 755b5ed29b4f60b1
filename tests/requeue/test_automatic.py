"""A plain `train()` after an attempt that has died: when it goes on, when it starts over, and what it says."""

import json
import signal
import time
from pathlib import Path

import pytest
import torch
import transformers
from peft import get_peft_model

import kit
from kit.faults import On, lora, stream, trained
from kit.mishaps import at, broken_off, first_step, forked, saved_steps, sender, started
from robust_trainer.requeue import last_attempt

JOB = {"max_steps": 10, "save_strategy": "steps", "save_steps": 4, "save_total_limit": 1}
STATUS = Path("out/_robust_trainer_status.json")


def make(kind="Trainer", **settings):
    return kit.make(kind, **{"model": kit.causal_lm(attention_dropout=0.1)} | JOB | settings)


def again(trainer, resume=None):
    """The step at which the trainer begins."""
    began = first_step(trainer)
    trainer.train(resume_from_checkpoint=resume)
    return began[0]


def unbroken(build=make, *args, **settings):
    trainer = build(*args, **settings, stock=True, output_dir="stock")
    trainer.train()
    return kit.weights(trainer)


def reason(trainer):
    (note,) = kit.incidents(trainer, "earlier_attempt")
    assert note.step == 0 and f"resume_from_checkpoint={note.details['checkpoint']!r}" in note.message
    return note.message


@pytest.mark.parametrize(
    ("kind", "number", "step"),
    [*((kind, signal.SIGTERM, 6) for kind in kit.KINDS), ("Trainer", signal.SIGHUP, 6), ("Trainer", signal.SIGKILL, 4)],
)
def test_the_same_script_goes_on_and_ends_as_an_unbroken_run(kind, number, step, caplog):
    broken_off(make(kind), 6, number)
    trainer = make(kind)
    assert again(trainer) == step and saved_steps() == [10]
    assert f"goes on from out/checkpoint-{step}" in caplog.text and "resume_incomplete" not in kit.alarms(trainer)
    assert kit.same(kit.weights(trainer), unbroken(make, kind))


def test_it_goes_on_after_each_of_several_breaks():
    for step, number in ((3, signal.SIGTERM), (5, signal.SIGKILL), (7, signal.SIGTERM)):
        broken_off(make(), step, number)
    trainer = make()
    assert again(trainer) == 7 and kit.same(kit.weights(trainer), unbroken())


def raises():
    raise ZeroDivisionError


@pytest.mark.parametrize(
    ("ending", "words"), [(sender(signal.SIGINT), "Ctrl-C"), (raises, "an exception"), (lambda: None, "had finished")]
)
def test_after_any_other_ending_it_starts_over_and_says_why(ending, words, caplog):
    forked(lambda: trained(**JOB, model=kit.causal_lm(attention_dropout=0.1), callbacks=[at("step_begin", 6, ending)]))
    trainer = make()
    assert again(trainer) == 0 and words in reason(trainer) and words in caplog.text
    assert kit.same(kit.weights(trainer), unbroken())


@pytest.mark.parametrize(("guard", "resume"), [({"auto_resume": False}, None), (None, False)])
def test_it_can_be_turned_off(guard, resume):
    broken_off(make(), 6)
    assert again(make(guard=guard), resume) == 0


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (lambda: {"data": stream(kit.dataset("Trainer", 64))}, "a stream"),
        (lambda: {"save_only_model": True}, "save_only_model"),
        (lambda: {"ignore_data_skip": True}, "ignore_data_skip"),
    ],
)
def test_in_doubt_it_starts_over_and_the_way_that_it_names_works(settings, words):
    broken_off(make(**settings()), 6)
    trainer = make(**settings())
    trainer.add_callback(On(step_end=lambda control, **_: setattr(control, "should_training_stop", True)))
    assert again(trainer) == 0 and words in reason(trainer)
    assert again(make(**settings()), kit.incidents(trainer, "earlier_attempt")[0].details["checkpoint"]) == 6


def test_a_stock_checkpoint_is_not_taken():
    broken_off(make(), 2, signal.SIGKILL)
    broken_off(make(stock=True), 6, signal.SIGKILL)
    trainer = make()
    assert again(trainer) == 0 and "does not record which job" in reason(trainer)


def test_a_damaged_checkpoint_is_passed_over():
    broken_off(make(), 6)
    Path("out/checkpoint-6/model.safetensors").write_bytes(b"cut")
    trainer = make()
    assert again(trainer) == 4 and kit.same(kit.weights(trainer), unbroken())


def test_the_checkpoint_of_another_job_that_is_further_is_left_alone():
    broken_off(make(learning_rate=1e-3), 7)
    broken_off(make(), 5)
    trainer = make()
    assert again(trainer) == 5 and kit.same(kit.weights(trainer), unbroken())


def test_weights_that_two_jobs_have_trained_are_never_taken():
    broken_off(make(data=kit.dataset("Trainer", seed=1)), 3)
    broken_off(make(), 6, resume=True)
    assert again(make()) == 0


def test_the_names_of_a_launch_do_not_count(monkeypatch):
    monkeypatch.setattr("sys.argv", ["train.py", "--run_name", "monday", "--lr", "3", "trainer.run_name=a"])
    broken_off(make(run_name="monday"), 6)
    monkeypatch.setattr("sys.argv", ["train.py", "--run-name=tuesday", "--lr", "3", "trainer.run_name=b"])
    assert again(make(run_name="tuesday")) == 6


@pytest.mark.parametrize("new_part", ["adapter", "head", "tokens"])
@pytest.mark.parametrize("seeds", [(2**40, 2**41), (1, 2)], ids=["no seed", "two seeds"])
def test_new_weights_count_only_if_the_script_has_set_a_seed(new_part, seeds):
    kit.causal_lm().save_pretrained("base")

    def build(seed):
        torch.manual_seed(seed)
        if new_part == "head":
            model = transformers.AutoModelForSequenceClassification.from_pretrained("base")
            return kit.make(model=model, data=kit.dataset("Trainer").map(lambda _: {"labels": 1}), **JOB)
        model = transformers.AutoModelForCausalLM.from_pretrained("base")
        if new_part == "adapter":
            return kit.make(model=get_peft_model(model, lora()), **JOB)
        model.resize_token_embeddings(66)
        return kit.make(model=model, **JOB)

    broken_off(build(seeds[0]), 6)
    assert again(build(seeds[1])) == (6 if seeds[0] > 2**32 else 0)


def test_an_evaluation_at_the_start_does_not_hide_that_the_loss_is_the_same():
    class Mine(kit.trainer_class("Trainer")):
        def compute_loss(self, *args, return_outputs=False, **kwargs):
            result = super().compute_loss(*args, return_outputs=return_outputs, **kwargs)
            return result if return_outputs else result * (1 + self.state.global_step / self.state.max_steps)

    def build():
        evaluation = {"init": {"eval_dataset": kit.dataset("Trainer", 4, seed=1)}, "eval_strategy": "steps"}
        return make(cls=Mine, eval_on_start=True, eval_steps=5, **evaluation)

    broken_off(build(), 6)
    assert again(build()) == 6


def test_an_attempt_that_is_alive_is_named_and_not_resumed():
    def waits():
        Path("waiting").touch()
        time.sleep(60)

    other = started(lambda: trained(**JOB, model=make().model, callbacks=[at("step_begin", 6, waits)]))
    try:
        while not Path("waiting").exists() and other.is_alive():
            time.sleep(0.05)
        trainer = make()
        assert again(trainer) == 0
    finally:
        other.kill()
    alive = kit.incidents(trainer, "earlier_attempt")[0]
    assert alive.severity == "warning" and f"process {other.pid}" in alive.message


@pytest.mark.parametrize("beats", [False, True])
def test_an_attempt_on_another_machine_is_alive_if_its_heartbeat_goes_on(beats, monkeypatch):
    def beat(*_):
        STATUS.write_text(json.dumps(json.loads(STATUS.read_text()) | {"host": "other", "heartbeat": time.time()}))

    broken_off(make(), 6, signal.SIGKILL)
    beat()
    monkeypatch.setattr(last_attempt, "_LONGEST_SILENCE", 1.0)
    if beats:
        monkeypatch.setattr(time, "sleep", beat)
    trainer = make()
    assert again(trainer) == (0 if beats else 4) and ("earlier_attempt" in kit.alarms(trainer)) == beats


def test_resume_true_serves_the_first_start(caplog):
    trainer = make()
    assert again(trainer, resume=True) == 0 and "has no checkpoint yet" in caplog.text
    assert kit.alarms(trainer) == [] and kit.same(kit.weights(trainer), unbroken())


def test_resume_true_gets_over_a_kill_in_the_first_save():
    trainer = make()
    trainer._save_rng_state = lambda _: sender(signal.SIGKILL)()
    assert forked(trainer.train) == -signal.SIGKILL and saved_steps() == [4]
    assert again(make(), resume=True) == 0


def test_resume_true_takes_the_furthest_attempt_at_the_same_job():
    broken_off(make(), 9, signal.SIGKILL)
    broken_off(make(), 5, signal.SIGKILL, resume=False)
    assert saved_steps() == [4, 8] and again(make(), resume=True) == 8
