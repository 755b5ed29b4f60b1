"""A rescue only adds, and holds the last finished step or is not offered."""

import contextlib
import json
import logging
import signal
from concurrent.futures import Future
from pathlib import Path

import pytest
import torch
import transformers

import kit
from kit.faults import On, logged, poisoned, stop_at, trained
from kit.hub import route_uploads
from kit.mishaps import RARELY, at, forked, saved_steps, sender
from robust_trainer import TrainingFault
from robust_trainer.checkpoints.inspect import inspect
from robust_trainer.upstream.versions import ROTATES_BY_FUNCTION
from tests.checkpoints.test_resume_identity import resumed
from tests.report.folders import report

LIMITED = {"save_strategy": "steps", "save_steps": 4, "max_steps": 12}
ROWS = kit.dataset("Trainer", 64)  # more than the run reads, since transformers 4 cannot resume within a later epoch


def fail(*_, **__):
    raise LookupError


def crashed(callbacks, **settings):
    """The trainer of a run that an exception has ended."""
    trainer = kit.make(**settings)
    for callback in callbacks:
        trainer.add_callback(callback)
    with pytest.raises(LookupError):
        trainer.train()
    return trainer


def ending(trainer):
    return kit.incidents(trainer, "run_crashed")[0]


@pytest.mark.parametrize("limit", [None, 1, 2])
def test_a_rescue_does_not_count_and_goes_when_a_later_checkpoint_replaces_it(limit):
    settings = LIMITED | {"save_total_limit": limit, "max_steps": 16}
    crashed(callbacks=[at("step_begin", 9, fail)], **settings)
    scheduled = [8] if limit == 1 else [4, 8]
    assert saved_steps() == [*scheduled, 9]
    assert forked(lambda: trained(resume=True, callbacks=[at("step_begin", 11, sender())], **settings))
    assert saved_steps() == [*scheduled, 11]
    trained(resume=True, **settings)
    trained(stock=True, output_dir="stock", **settings)
    assert saved_steps() == saved_steps("stock")


def test_a_rescue_that_a_kill_cut_short_goes_too():
    def job():
        trainer = kit.make(init={"callbacks": [at("step_begin", 5, sender())]}, **LIMITED)
        trainer._save_rng_state = lambda _: trainer.state.global_step == 5 and sender(signal.SIGKILL)()
        trainer.train()

    assert (forked(job), saved_steps()) == (-signal.SIGKILL, [4, 5])
    assert resumed(**LIMITED)[1] == 4
    assert saved_steps() == [4, 8, 12]


@pytest.mark.skipif(ROTATES_BY_FUNCTION, reason="rotation is no method of the trainer")
def test_a_rotation_of_the_scripts_own_never_sees_a_rescue():
    class KeepsTwo(kit.trainer_class("Trainer")):
        def _rotate_checkpoints(self, **kwargs):
            seen.append([Path(each).name for each in self._sorted_checkpoints(**kwargs)])

    seen = []
    crashed(cls=KeepsTwo, callbacks=[at("step_begin", 5, fail)], **LIMITED)
    trained(cls=KeepsTwo, resume=True, callbacks=[stop_at(8)], **LIMITED)
    assert seen == [["checkpoint-4"], ["checkpoint-4", "checkpoint-8"]]


def test_a_subclass_and_the_stored_arguments_see_the_limit_as_it_was_set():
    class Curious(kit.trainer_class("Trainer")):
        def _save_checkpoint(self, *args, **kwargs):
            super()._save_checkpoint(*args, **kwargs)
            seen.append(self.args.save_total_limit)

    seen = []
    trained(cls=Curious, save_total_limit=1, **LIMITED)
    assert seen == [1] * 3 and saved_steps() == [12]
    assert torch.load("out/checkpoint-12/training_args.bin", weights_only=False).save_total_limit == 1


@pytest.mark.parametrize("earlier_is_stock", [False, True])
def test_a_forgotten_resume_keeps_the_earlier_attempt_and_says_so(earlier_is_stock, caplog):
    settings = {"save_strategy": "steps", "save_steps": 2, "save_total_limit": 1, "max_steps": 14}
    trained(stock=earlier_is_stock, callbacks=[stop_at(10)], **settings)
    with caplog.at_level(logging.WARNING, "robust_trainer"):
        trainer = crashed(callbacks=[at("step_begin", 5, fail)], **settings)
    [note] = kit.incidents(trainer, "earlier_attempt")
    assert (note.severity, note.step) == ("info", 0) and "out/checkpoint-10" in caplog.text
    assert saved_steps() == [4, 5, 10]
    assert resumed(note.details["checkpoint"], **settings)[1] == 10  # its remedy


def test_the_earlier_attempt_goes_once_it_is_passed_or_the_run_has_finished():
    settings = {"save_strategy": "steps", "save_total_limit": 1, "max_steps": 14}
    trained(callbacks=[stop_at(10)], save_steps=5, **settings)
    trained(callbacks=[stop_at(9)], save_steps=4, **settings)
    assert saved_steps() == [8, 10]
    trained(resume=True, callbacks=[stop_at(13)], save_steps=4, **settings)
    assert saved_steps() == [12]
    trained(save_steps=4, **settings | {"max_steps": 6})
    assert saved_steps() == [6]


def test_upstreams_last_clean_up_spares_it_in_a_run_that_a_callback_has_only_paused():
    for stop in (8, 4):
        choosing("steps", stop, [stop_at(stop)]).train()
    assert saved_steps() == [4, 8]


def test_a_rescue_in_a_layout_of_the_scripts_own_stays():
    class OwnFiles(kit.trainer_class("Trainer")):
        def _save_checkpoint(self, model, trial):
            folder = Path(f"out/checkpoint-{self.state.global_step}")
            folder.mkdir(exist_ok=True)
            torch.save(model.state_dict(), folder / "own.pt")

    trainer = crashed([at("step_begin", 3, fail)], cls=OwnFiles, **RARELY)
    assert Path(ending(trainer).details["checkpoint"], "own.pt").is_file()


def test_a_run_condemns_no_checkpoint_in_another_folder():
    trained(output_dir="shared", callbacks=[stop_at(4)], **LIMITED)
    trainer = kit.make(
        cls=poisoned("Trainer", range(5, 99)), guard={"max_consecutive_skips": 2, "replay": False}, **LIMITED
    )
    with pytest.raises(TrainingFault, match="skip_limit"):
        trainer.train(resume_from_checkpoint="shared/checkpoint-4")
    assert inspect(Path("shared/checkpoint-4")).is_good


def test_a_checkpoint_that_has_been_deleted_is_not_called_the_last_good_one():
    trainer = kit.make(save_total_limit=1, guard={"rescue": False}, **LIMITED)

    def condemn():
        trainer._guard_session._loop.training.checkpoints.history.condemn(8, "a later divergence began there")
        fail()

    trainer.add_callback(at("step_begin", 10, condemn))
    with pytest.raises(LookupError):
        trainer.train()
    assert saved_steps() == [8] and "There is no checkpoint to resume from" in ending(trainer).message


def test_a_fresh_folder_and_a_resume_hear_of_no_earlier_attempt():
    assert kit.said(trained(callbacks=[stop_at(8)], **LIMITED)) == []
    assert kit.said(trained(resume=True, **LIMITED)) == []


def test_a_rescue_writes_over_no_checkpoint_of_an_earlier_attempt():
    trained(stock=True, seed=1, **LIMITED | {"save_steps": 3, "max_steps": 3})
    before = Path("out/checkpoint-3/model.safetensors").read_bytes()
    assert "earlier attempt" in ending(crashed(callbacks=[at("step_begin", 3, fail)], **RARELY)).message
    assert forked(lambda: trained(callbacks=[at("step_begin", 3, sender())], **RARELY)) == -signal.SIGTERM
    assert saved_steps() == [3, 4] and Path("out/checkpoint-3/model.safetensors").read_bytes() == before


def test_nor_does_a_save_that_stock_would_not_have_lived_to_make():
    trained(stock=True, seed=1, **LIMITED | {"max_steps": 4})
    before = Path("out/checkpoint-4/model.safetensors").read_bytes()
    assert forked(lambda: trained(callbacks=[at("step_end", 4, sender())], **LIMITED)) == -signal.SIGTERM
    assert saved_steps() == [4] and Path("out/checkpoint-4/model.safetensors").read_bytes() == before


@pytest.mark.parametrize(
    ("change", "began"), [({}, 8), ({"learning_rate": 1e-3}, 2), ({"data": ROWS}, 2)], ids=["same job", "rate", "data"]
)
def test_the_rescue_of_a_forgotten_resume_does_not_hide_the_same_jobs_further_checkpoint(change, began):
    trained(callbacks=[stop_at(8)], **LIMITED)
    crashed(callbacks=[at("step_begin", 2, fail)], **LIMITED, **change)
    assert resumed(**LIMITED, **change)[1] == began


def explode_at(step):
    def explode(state, optimizer, **_):
        if state.global_step == step:
            optimizer.param_groups[0]["lr"] = 30.0

    return On(step_begin=explode)


@pytest.mark.parametrize("steps_later", [2, 5])
def test_exploded_weights_are_neither_rescued_nor_offered(steps_later):
    settings = {"save_strategy": "steps", "save_steps": 5, "save_total_limit": 1, "max_steps": 30}
    trainer = crashed(callbacks=[explode_at(13), at("step_begin", 13 + steps_later, fail)], **settings)
    assert "not one to go on from" in ending(trainer).message
    assert (saved_steps(), report()["resume_from"]) == ([10, 15], "out/checkpoint-10")

    trainer, began = resumed(**settings)
    [incident] = kit.incidents(trainer, "checkpoint_unusable")
    assert (began, incident.severity) == (10, "warning") and "passed over checkpoint-15" in incident.message


def test_a_hard_batch_is_no_explosion():
    cls = poisoned("Trainer", {7}, spoil=lambda loss: loss * 4)
    crashed(cls=cls, callbacks=[at("step_begin", 7, fail)], **RARELY)
    assert report()["resume_from"] == "out/checkpoint-7"


def test_a_failing_checkpoint_is_taken_if_it_is_named_or_the_only_one():
    settings = {"cls": poisoned("Trainer", {5, 6}), "save_strategy": "steps", "save_steps": 3, "max_steps": 6}
    trained(**settings)
    trainer, began = resumed("out/checkpoint-6", save_strategy="no")
    assert began == 6 and "It was named" in kit.incidents(trainer, "checkpoint_unusable")[0].message
    assert resumed(save_strategy="no")[1] == 3
    trained(output_dir="one", **settings | {"save_steps": 6})
    assert resumed(output_dir="one")[1] == 6


@contextlib.contextmanager
def shifted(weights):
    """Changes weights through `.data`, which leaves no trace in their version, and puts them back unless it fails."""
    weights = list(weights)
    before = [each.data.clone() for each in weights]
    for each in weights:
        each.data.view(-1)[-1 if len(weights) == 1 else 0] += 1e-3
    yield
    for each, values in zip(weights, before, strict=True):
        each.data.copy_(values)


def swapping(where, trouble):
    """A trainer class that changes its weights for a while, and meets `trouble` meanwhile, after step 3."""

    class Swapping(kit.trainer_class("Trainer")):
        def meanwhile(self, weights):
            with shifted(weights):
                if self.state.global_step == 3:
                    trouble()

    class InEvaluation(Swapping):
        def evaluate(self, *args, **kwargs):
            with shifted(self.model.parameters()):
                if self.state.global_step == 3:
                    trouble()
                return super().evaluate(*args, **kwargs)

    class InStep(Swapping):
        def training_step(self, *args, **kwargs):
            loss = super().training_step(*args, **kwargs)
            self.meanwhile([self.model.lm_head.weight] if where == "one value in a step" else self.model.parameters())
            return loss

    class InCallback(Swapping):
        def train(self, **kwargs):
            self.add_callback(On(step_end=lambda model, **_: self.meanwhile(model.parameters())))
            return super().train(**kwargs)

    return {"evaluation": InEvaluation, "callback": InCallback}.get(where, InStep)


def swap_settings():
    init = {"eval_dataset": kit.dataset("Trainer", 16, 1)}
    model = kit.causal_lm(vocab_size=128)
    return RARELY | {"eval_strategy": "steps", "eval_steps": 3, "init": init, "data": ROWS, "model": model}


SWAPS = ["evaluation", "step", "one value in a step", "callback"]


@pytest.mark.parametrize("where", SWAPS)
def test_weights_that_the_script_has_swapped_are_not_rescued(where):
    trainer = crashed([], cls=swapping(where, fail), **swap_settings())
    assert saved_steps() == [] and "had changed the weights" in ending(trainer).message


@pytest.mark.parametrize("where", SWAPS)
def test_a_signal_waits_until_they_are_back(where):
    assert forked(lambda: trained(cls=swapping(where, sender()), **swap_settings())) == -signal.SIGTERM
    cls = swapping(where, lambda: None)
    ours = trained(cls=cls, resume=True, **swap_settings())
    assert kit.same(kit.weights(ours), kit.weights(trained(cls=cls, output_dir="unbroken", **swap_settings())))


def test_a_script_that_has_put_its_weights_back_is_rescued():
    crashed(
        cls=swapping("step", lambda: None),
        callbacks=[at("substep_end", 2, fail)],
        **swap_settings(),
        gradient_accumulation_steps=2,
    )
    assert saved_steps() == [2]


SCHEDULES = {
    "epochs": {"eval_strategy": "epoch", "save_strategy": "epoch"},
    "steps": {"eval_strategy": "steps", "eval_steps": 4, "save_strategy": "steps", "save_steps": 4},
    "best": {"eval_strategy": "steps", "eval_steps": 4, "save_strategy": "best"},
}


def choosing(schedule, best_step, callbacks=(), **settings):
    """Three epochs of four steps. Its evaluation draws random numbers, as one that samples does."""

    def score(_):
        return {"score": -abs(trainer.state.global_step - best_step) + torch.rand(()).item() / 10}

    init = {"eval_dataset": kit.dataset("Trainer", 16, 1), "compute_metrics": score, "callbacks": list(callbacks)}
    settings |= {"load_best_model_at_end": True, "metric_for_best_model": "score", "save_total_limit": 1}
    model, data = kit.causal_lm(attention_dropout=0.2), kit.dataset("Trainer", 16)
    trainer = kit.make(model=model, data=data, init=init, max_steps=12, **SCHEDULES.get(schedule, {}) | settings)
    return trainer


def outcome(trainer):
    state = trainer.state
    saved = saved_steps(trainer.args.output_dir)
    return logged(trainer, "eval_score"), logged(trainer, "loss"), state.best_metric, saved, kit.weights(trainer)


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize(
    ("event", "step", "by"),
    [
        ("prediction_step", 12, "exception"),
        ("evaluate", 8, "exception"),
        ("log", 8, "exception"),
        ("step_end", 8, "signal"),
        ("prediction_step", 8, "signal"),
    ],
)
def test_a_resume_makes_up_for_the_evaluation_and_the_choice_that_were_due(schedule, event, step, by):
    broken = choosing(schedule, step, [at(event, step, fail if by == "exception" else sender())])
    assert forked(broken.train) == (1 if by == "exception" else -signal.SIGTERM)
    assert saved_steps()[-1] == step and "bit-identical" not in str(report()["findings"])
    ours = choosing(schedule, step)
    ours.train(resume_from_checkpoint=True)
    unbroken = choosing(schedule, step, stock=True, output_dir="unbroken")
    unbroken.train()
    assert kit.same(outcome(ours), outcome(unbroken)) and abs(ours.state.best_metric) < 1


def test_the_evaluation_that_is_made_up_can_stop_the_run_early():
    def stopper():
        return transformers.EarlyStoppingCallback(1)

    assert forked(choosing("steps", 4, [stopper(), at("prediction_step", 8, fail)]).train) == 1
    ours = choosing("steps", 4, [stopper()])
    ours.train(resume_from_checkpoint=True)
    assert (ours.state.global_step, ours.state.best_global_step) == (8, 4)


def test_a_scheduled_checkpoint_serves_as_the_rescue_and_stays_scheduled():
    settings = {"eval_strategy": "epoch", "save_strategy": "steps", "save_steps": 8, "max_steps": 10}
    settings["init"] = {"eval_dataset": kit.dataset("Trainer", 8, 1)}
    crashed(callbacks=[at("prediction_step", 8, fail)], **settings)
    assert json.loads(Path("out/checkpoint-8/robust_trainer_state.json").read_text())["pending"] == ["epoch_end"]
    evaluated = [each["step"] for each in trained(resume=True, **settings).state.log_history if "eval_loss" in each]
    assert (evaluated, saved_steps()) == ([8, 10], [8, 10])


def test_a_rescue_never_becomes_the_best_model():
    settings = SCHEDULES["steps"] | {"eval_steps": 2}
    assert forked(choosing(None, 6, [at("step_begin", 6, fail)], data_seed=0, **settings).train) == 1
    ours = choosing(None, 6, data_seed=0, **settings)
    ours.train(resume_from_checkpoint=True)
    assert (ours.state.best_model_checkpoint, saved_steps()) == ("out/checkpoint-4", [4])


@pytest.mark.parametrize("by", ["exception", "signal"])
@pytest.mark.parametrize(("strategy", "uploaded"), [("checkpoint", [4, 6]), ("end", [])])
def test_a_rescue_reaches_the_hub_although_an_upload_is_under_way(monkeypatch, by, strategy, uploaded):
    class Slow(Future):
        def result(self, timeout=None):
            if not self.done():
                with open("uploaded", "a") as file:
                    print(self.folder, file=file)
                self.set_result(None)

    def upload(*_, folder_path, **__):
        job = Slow()
        job.folder = folder_path
        return job

    route_uploads(monkeypatch, upload)
    monkeypatch.setattr("transformers.utils.hub.futures.wait", lambda jobs: [each.result() for each in jobs])
    Path("uploaded").touch()
    callbacks = [at("step_begin", 6, fail if by == "exception" else sender())]
    assert forked(lambda: trained(callbacks=callbacks, push_to_hub=True, hub_strategy=strategy, **LIMITED))
    folders = Path("uploaded").read_text().split()
    assert [each for each in folders if each != "out"] == [f"out/checkpoint-{step}" for step in uploaded]
