"""Exceptions that end a run."""

import copy

import pytest
from transformers import default_data_collator

import kit
from kit.faults import On, poisoned, same_run, trained
from kit.mishaps import RARELY, at, saved_steps
from robust_trainer import TrainingFault
from tests.monitor.test_signals import assert_resumes_exactly, with_dropout
from tests.report.folders import call, report

ERROR = LookupError("the judge is away")


def fail(*_, **__):
    raise ERROR


def crash(trainer):
    with pytest.raises(LookupError) as raised:
        trainer.train()
    assert raised.value is ERROR
    [incident] = kit.incidents(trainer, "run_crashed")
    assert (incident.severity, report()["status"]) == ("error", "crashed")
    return incident


def failing_pass(trainer, step, phase):
    """The second micro-batch of the step after `step` fails."""
    calls = []

    def hook(_, __, output):
        calls.extend([1] * (trainer.state.global_step == step))
        if len(calls) == 2:
            output.register_hook(fail) if phase == "backward pass" else fail()

    trainer.model.model.layers[0].mlp.register_forward_hook(hook)
    return trainer


@pytest.mark.parametrize("step", [2, 4, 5], ids=["within an epoch", "after an epoch", "within the second"])
@pytest.mark.parametrize("phase", ["forward pass", "backward pass"])
def test_in_a_pass(phase, step):
    trainer = kit.make(model=with_dropout(), gradient_accumulation_steps=2, **RARELY)
    incident = crash(failing_pass(trainer, step, phase))
    assert (incident.step, incident.details["phase"], saved_steps()) == (step + 1, phase, [step])
    assert incident.details["lengths"] == [9] * 4 and len(incident.details["dataset_rows"]) == 4
    assert_resumes_exactly(model=with_dropout, gradient_accumulation_steps=2)


@pytest.mark.parametrize("kind", kit.RL_KINDS)
def test_in_a_reward_function(kind):
    def judge(completions, trainer_state, **_):
        return fail() if trainer_state.global_step == 5 else kit.varied_reward(completions)

    incident = crash(kit.make(kind, init={"reward_funcs": judge}, **RARELY))
    assert (incident.details["phase"], saved_steps()) == ("reward functions", [5])
    code, text, _ = call("out")
    assert code == 1 and "LookupError: the judge is away" in text and "in fail" in text
    assert_resumes_exactly(kind)


def test_in_a_collator_it_names_the_rows():
    data = kit.dataset("Trainer", 400)
    trainer = kit.make(data=data, **RARELY)
    failed = []

    def collate(rows):
        if trainer.state.global_step == 3 and not failed:
            failed.extend(row["input_ids"] for row in rows)
            fail()
        return default_data_collator(rows)

    trainer.data_collator = collate
    incident = crash(trainer)
    assert (incident.details["phase"], saved_steps()) == ("data loading", [3])
    assert sorted(data[incident.details["dataset_rows"]]["input_ids"]) == sorted(failed)
    assert_resumes_exactly(data=data)


def test_after_the_loader_has_done_its_part_no_rows_are_blamed():
    class Counting(kit.trainer_class("Trainer")):
        def get_batch_samples(self, *args):
            window = super().get_batch_samples(*args)
            return fail() if self.state.global_step == 3 else window

    incident = crash(kit.make(cls=Counting, data=kit.dataset("Trainer", 400), **RARELY))
    assert incident.details["phase"] == "data loading" and "dataset_rows" not in incident.details


def test_a_callback_can_still_change_and_copy_the_batch_sampler():
    def halve(train_dataloader, **_):
        train_dataloader.batch_sampler.batch_size = 2
        assert len(next(iter(copy.deepcopy(train_dataloader.batch_sampler)))) == 2

    same_run(*(trained(stock=stock, callbacks=[On(train_begin=halve)]) for stock in (True, False)))


def test_in_a_metric():
    init = {"eval_dataset": kit.dataset("Trainer", 8, 1), "compute_metrics": fail}
    incident = crash(kit.make(init=init, eval_strategy="steps", eval_steps=5, **RARELY))
    assert (incident.step, incident.details["phase"], saved_steps()) == (5, "evaluation", [5])
    assert "bit-identical" not in incident.message
    assert_resumes_exactly()


@pytest.mark.parametrize(
    ("event", "saved"),
    [("step_begin", [3]), ("step_end", [3]), ("log", [3]), ("optimizer_step", []), ("train_begin", [])],
)
def test_in_a_callback(event, saved):
    trainer = kit.make(**RARELY)
    trainer.add_callback(at(event, 3 * (event != "train_begin"), fail))
    incident = crash(trainer)
    assert saved_steps() == saved and ("saved nothing" in incident.message) == (not saved)
    if saved:
        assert_resumes_exactly()


def test_an_update_that_broke_off_is_not_saved():
    trainer = kit.make(**RARELY | {"save_steps": 2})
    trainer.add_callback(at("step_begin", 3, lambda: trainer.optimizer.optimizer.register_step_post_hook(fail)))
    assert "half updated" in crash(trainer).message and saved_steps() == [2]


def test_a_rescue_that_fails_loses_nothing_and_hides_no_exception():
    class FullDisk(kit.trainer_class("Trainer")):
        def _save_optimizer_and_scheduler(self, folder):
            if self.state.global_step == 5:
                raise OSError("No space left on device")
            super()._save_optimizer_and_scheduler(folder)

    trainer = kit.make(cls=FullDisk, **RARELY | {"save_steps": 4, "save_total_limit": 1})
    trainer.add_callback(at("step_begin", 5, fail))
    message = crash(trainer).message
    assert "No space left" in message and "checkpoint-4" in message and saved_steps() == [4]
    assert_resumes_exactly()


@pytest.mark.parametrize("settings", [{"guard": {"rescue": False}}, {"save_strategy": "no"}])
def test_without_a_rescue_the_crash_is_still_recorded(settings):
    trainer = kit.make(**RARELY | settings)
    trainer.add_callback(at("step_begin", 3, fail))
    assert crash(trainer).details["checkpoint"] is None and saved_steps() == []


def test_a_training_fault_has_its_own_incident():
    trainer = kit.make(cls=poisoned("Trainer", {3}), guard={"on_non_finite": "raise"}, **RARELY)
    with pytest.raises(TrainingFault):
        trainer.train()
    assert not kit.incidents(trainer, "run_crashed") and report()["status"] == "crashed"


def test_a_script_that_leaves_on_purpose_has_not_crashed():
    with pytest.raises(SystemExit):
        trained(callbacks=[On(step_end=lambda **_: exit(0))], **RARELY)
    assert (report()["status"], report()["verdict"], saved_steps()) == ("finished", "healthy", [])


def test_training_inside_an_except_block_is_no_crash():
    try:
        fail()
    except LookupError:
        trained(**RARELY)
    assert report()["status"] == "finished"
