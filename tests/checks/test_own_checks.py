"""Checks that users write, `on_incident`, `strict`, and the counts in the logs."""

import dataclasses
import json
import math
from pathlib import Path

import pytest
import torch
from transformers import TrainerCallback

import kit
import robust_trainer
from kit.faults import On, break_weights_at, logged, poisoned, same_run, stop_at, trained, with_scaler
from robust_trainer import Check, GuardConfig, TrainingFault

SAVING = {"save_strategy": "steps", "save_steps": 2, "max_steps": 6}


class AtStep(Check):
    codes = {"at_step": "warning"}

    def __init__(self, step=2):
        self.step = step

    def on_step(self, run, step):
        if step.step == self.step:
            yield run.finding("at_step", "it is the step.", loss=torch.tensor(1.5), step=step.step)


class Counting(Check):
    def __init__(self):
        self.steps, self.best = [], math.inf

    def on_step(self, run, step):
        self.steps.append(step.step)

    def state_dict(self):
        return {"steps": self.steps, "best": self.best}

    def load_state_dict(self, state):
        self.steps, self.best = list(state["steps"]), state["best"]


class Listener(TrainerCallback):
    def __init__(self):
        self.heard = []

    def on_incident(self, args, state, control, incident, **kwargs):
        self.heard.append(incident)
        self.keywords = kwargs


def test_the_hooks_come_in_order_and_change_nothing():
    calls = []

    class Noting(Check):
        def before_training(self, run):
            calls.append(("before", run.model, run.tokenizer, run.args, run.rank))

        def on_batch(self, run, batch):
            calls.append(tuple(batch["input_ids"].shape))

        def on_step(self, run, step):
            calls.append(step)

        def on_log(self, run, logs):
            calls.append("mean_token_accuracy" in logs)

        def on_save(self, run, folder):
            calls.append((folder / "trainer_state.json").exists())

        def on_end(self, run):
            calls.append("end")

    settings = SAVING | {"max_steps": 2, "data": kit.dataset("Trainer")}
    trainer = trained("SFTTrainer", checks=[Noting()], **settings)
    same_run(trained("SFTTrainer", stock=True, **settings), trainer)
    first, second = (
        robust_trainer.Step(step, pytest.approx(loss, abs=1e-4), pytest.approx(norm), "applied")
        for step, loss, norm in zip((1, 2), logged(trainer, "loss"), logged(trainer, "grad_norm"), strict=True)
    )
    before = ("before", trainer.model, trainer.processing_class, trainer.args, 0)
    assert calls == [before, (4, 9), first, True, (4, 9), second, True, True, "end", False]
    with pytest.raises(dataclasses.FrozenInstanceError):
        calls[2].loss = 0.0


def steps_of(trainer):
    seen = []
    trainer.add_check(type("Steps", (Check,), {"on_step": lambda self, run, step: seen.append(step)})())
    trainer.train()
    return [(each.outcome, each.loss is None, each.grad_norm is None) for each in seen]


def test_a_check_that_has_seen_enough_steps_still_gets_the_end():
    seen = []

    class Early(Check):
        def on_step(self, run, step):
            seen.append(step.step)
            self.follows_steps = step.step < 2

        def on_end(self, run):
            seen.append("end")

    trained(checks=[Early()], max_steps=4)
    assert seen == [1, 2, "end"]


@pytest.mark.parametrize("how", ["added", "woken"])
def test_a_check_can_begin_to_follow_the_steps_late(how):
    seen = []

    class Late(Check):
        follows_steps = how == "added"

        def on_loss(self, run, loss, num_items):
            seen.append(run.steps_done + 1)

    def begin(state, **_):
        if state.global_step == 2:
            trainer.add_check(check) if how == "added" else setattr(check, "follows_steps", True)

    check = Late()
    trainer = kit.make(checks=[check] * (how == "woken"), init={"callbacks": [On(step_end=begin)]})
    trainer.train()
    assert seen == [3, 4] and "backward" not in vars(trainer.accelerator)


def test_a_step_tells_its_outcome():
    assert steps_of(kit.make(cls=poisoned("Trainer", {2})))[:2] == [("applied", False, False), ("skipped", True, True)]
    assert steps_of(kit.make(cls=poisoned("Trainer", {1}, once=True)))[0] == ("healed", False, False)
    assert steps_of(with_scaler(kit.make(), init_scale=2.0**30))[0] == ("overflow", False, True)


def test_a_finding_is_an_incident_like_any_other(caplog):
    (incident,) = kit.said(trained(checks=[AtStep()]))
    assert incident == robust_trainer.Incident("at_step", "warning", 2, "it is the step.", {"loss": 1.5, "step": 2})
    assert json.loads(Path("out/incidents.jsonl").read_text().splitlines()[-1])["code"] == "at_step"
    assert "robust_trainer [at_step] step 2" in caplog.text
    with pytest.raises(TrainingFault, match="at_step"):
        trained(checks=[AtStep()], guard={"severity": {"at_step": "error"}})


def test_an_ignored_check_does_not_run():
    check = AtStep()
    check.on_step = lambda *_: pytest.fail("it ran")
    assert kit.said(trained(checks=[check], guard={"severity": {"at_step": "ignore"}})) == []


def test_a_severity_may_precede_its_check_but_not_lack_one():
    guard = GuardConfig(severity={"defined_later": "info"})
    trainer = kit.make(init={"guard": guard})
    with pytest.raises(ValueError, match=r"'defined_later', which no check has"):
        trainer.train()
    assert trainer.state.global_step == 0

    class Later(Check):
        codes = {"defined_later": "error"}

        def before_training(self, run):
            return run.finding("defined_later", "here.")

    trainer.add_check(Later())
    assert [(each.code, each.severity) for each in kit.said(trainer.check())] == [("defined_later", "info")]
    assert trainer.train().global_step == 4


def test_a_code_that_resembles_a_built_in_one_is_allowed_once_it_is_declared():
    type("DoubleEos", (Check,), {"codes": {"double_eos": "warning"}})
    assert GuardConfig(severity={"double_eos": "error"}).wants("double_eos")


@pytest.mark.parametrize(
    ("check", "error"), [(AtStep, TypeError), (type("Loud", (Check,), {"codes": {"a": "loud"}})(), ValueError)]
)
def test_what_is_no_check_is_refused(check, error):
    with pytest.raises(error, match=r"instance|each code"):
        kit.make().add_check(check)


@pytest.mark.breaks_a_check
@pytest.mark.parametrize("hook", ["before_training", "on_batch", "on_step", "on_log", "on_save", "on_end"])
@pytest.mark.parametrize(
    "misdeed", [lambda run: 1 / 0, lambda run: run.finding("undeclared", ""), lambda run: ["text"]], ids=range(3)
)
def test_a_check_that_raises_is_warned_of_and_not_called_again(hook, misdeed):
    calls = []
    broken = type("Broken", (Check,), {hook: lambda self, run, *_: calls.append(1) or misdeed(run)})()
    trainer = trained(checks=[broken, AtStep(5)], **SAVING)
    assert [each.details["check"] for each in kit.incidents(trainer, "check_skipped")] == ["Broken"]
    alarms = ["at_step", "check_skipped"] if hook == "on_end" else ["check_skipped", "at_step"]
    assert (calls, kit.alarms(trainer), trainer.state.global_step) == ([1], alarms, 6)


def test_state_survives_a_resume_for_each_instance():
    first, second = Counting(), Counting()
    second.steps.append(0)
    trained(checks=[first, second], callbacks=[stop_at(4)], **SAVING)
    first, second = Counting(), Counting()
    assert kit.said(trained(checks=[first, second], resume=True, **SAVING)) == []
    assert (first.steps, second.steps, first.best) == ([1, 2, 3, 4, 5, 6], [0, 1, 2, 3, 4, 5, 6], math.inf)


def test_a_rollback_rewinds_the_state():
    check = Counting()
    trained(checks=[check], callbacks=[break_weights_at(4)], guard={"max_rollbacks": 1}, **SAVING)
    assert check.steps == [1, 2, 5, 6]


@pytest.mark.breaks_a_check
def test_state_that_is_not_json_costs_only_that_state():
    odd, plain = Counting(), Counting()
    odd.best = object()
    trainer = trained(checks=[odd, plain], **SAVING)
    assert [each.details["check"] for each in kit.said(trainer)] == ["Saving the state of Counting"]
    saved = json.loads(Path("out/checkpoint-6/robust_trainer_state.json").read_text())["checks"]
    assert [name for name in saved if "Counting" in name] == ["Counting #1"]


def test_a_check_that_a_callback_adds_late_catches_up():
    trained(checks=[Counting()], callbacks=[stop_at(2)], **SAVING)
    check, trainer = Counting(), kit.make(**SAVING)
    check.before_training = lambda run: check.steps.append("before")
    trainer.add_callback(On(step_begin=lambda state, **_: state.global_step == 4 and trainer.add_check(check)))
    trainer.train(resume_from_checkpoint=True)
    assert check.steps == [1, 2, "before", 5, 6]


def test_callbacks_hear_of_each_incident_before_an_error_is_raised():
    listener = Listener()
    trainer = kit.make(
        cls=poisoned("Trainer", {2, 3}), guard={"max_consecutive_skips": 2}, init={"callbacks": [listener]}
    )
    with pytest.raises(TrainingFault):
        trainer.train()
    assert listener.heard == trainer.incidents and kit.alarms(trainer)[-1] == "skip_limit"
    assert listener.keywords["model"] is trainer.model


def test_a_callback_may_stop_the_run_on_an_incident():
    stop = On(incident=lambda control, incident, **_: setattr(control, "should_training_stop", incident.step > 0))
    trainer = trained(cls=poisoned("Trainer", {2}), callbacks=[stop])
    assert (trainer.state.global_step, kit.alarms(trainer)) == (2, ["step_skipped"])


def test_a_callback_that_answers_an_incident_with_a_save_does_not_recurse():
    trainer = kit.make(guard={"severity": {"non_finite_weights": "warning"}})
    trainer.add_callback(On(incident=lambda **_: trainer.save_model()))
    trainer.add_callback(break_weights_at(4))
    trainer.train()
    assert kit.alarms(trainer) == ["non_finite_weights"] * 2


def test_strict_makes_a_checks_warning_an_error_unless_its_code_is_named():
    with pytest.raises(TrainingFault, match="at_step"):
        trained(checks=[AtStep()], guard={"strict": True})
    with pytest.raises(TrainingFault, match="data_truncated"):
        trained("SFTTrainer", max_length=4, guard={"strict": True})
    assert kit.alarms(trained(checks=[AtStep()], guard={"strict": True, "severity": {"at_step": "warning"}})) == [
        "at_step"
    ]


def test_under_strict_a_recovery_stays_a_warning():
    trainer = trained(callbacks=[break_weights_at(3)], guard={"strict": True, "max_rollbacks": 1}, **SAVING)
    assert kit.alarms(trainer) == ["step_skipped", "non_finite_weights", "rolled_back"]
    assert kit.alarms(trained(cls=poisoned("Trainer", {2}, once=True), guard={"strict": True})) == ["step_retried"]


def test_counts_reach_the_logs():
    seen = []
    trainer = kit.make(cls=poisoned("Trainer", {2, 3}), guard={"max_consecutive_skips": 2})
    trainer.add_callback(On(log=lambda logs, **_: seen.append((logs.get("guard_warnings"), logs.get("guard_errors")))))
    with pytest.raises(TrainingFault):
        trainer.train()
    assert seen == [(0, 0), (1, 0), (2, 0), (2, 1)]
    assert logged(trainer, "guard_errors") == [0, 0, 0, 1]
    assert logged(trained(), "guard_warnings") == [0] * 5
