"""A good checkpoint is one from which training can go on. Rotation, rollback and the report go by that one rule."""

import contextlib
import json
import math
import os
import random
import shutil
import signal
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

import kit
from kit.faults import On, finite, poisoned, stop_at, trained
from robust_trainer import TrainingFault
from robust_trainer.checkpoints.state_file import STATE_FILE, SavedState
from tests.checkpoints.test_save import in_process, names
from tests.report.folders import report

SAVING = {"save_strategy": "steps", "save_steps": 2, "max_steps": 6}
NEWEST = Path("out/checkpoint-4")


def at(step, action, event="step_end"):
    return On(**{event: lambda state, **kwargs: state.global_step == step and action(**kwargs)})


def spoil_optimizer(optimizer, **_):
    next(iter(optimizer.state.values()))["exp_avg"].view(-1)[0] = math.nan


def kill_weights(model, **_):
    """They stay finite, and give only NaN losses."""
    for weight in model.model.layers[0].mlp.parameters():
        weight.data.fill_(1e30)


def blow_up(model, **_):
    for weight in model.parameters():
        weight.data.mul_(12)


def zero(name):
    return lambda **_: (NEWEST / name).write_bytes(bytes((NEWEST / name).stat().st_size))


def nan_in_the_file(**_):
    state = torch.load(NEWEST / "optimizer.pt")
    state["state"][0]["exp_avg"].fill_(math.nan)
    torch.save(state, NEWEST / "optimizer.pt")


def offered():
    return Path(report()["resume_from"]).name


DAMAGE = {
    "optimizer": [at(4, spoil_optimizer)],
    "dead at the save": [at(4, kill_weights)],
    "dead before it": [at(3, kill_weights)],
    "zeroed file": [at(4, zero("optimizer.pt"), "save"), stop_at(5)],
    "NaN in the file": [at(4, nan_in_the_file, "save"), stop_at(5)],
}


@pytest.mark.parametrize("callbacks", DAMAGE.values(), ids=DAMAGE)
def test_a_checkpoint_that_is_not_good_rotates_none_away_and_is_not_offered(callbacks):
    with contextlib.suppress(TrainingFault):
        trained(callbacks=callbacks, save_total_limit=1, **SAVING | {"max_steps": 30})
    assert "checkpoint-2" in names() and len(names()) <= 3
    assert offered() == "checkpoint-2"


@pytest.mark.parametrize("damage", [at(4, spoil_optimizer), at(4, kill_weights)], ids=["optimizer", "dead weights"])
def test_nor_does_a_rollback_choose_it(damage):
    guard = {"max_rollbacks": 1, "max_consecutive_skips": 3}
    trainer = trained(callbacks=[damage], guard=guard, save_total_limit=1, **SAVING | {"max_steps": 12})
    assert kit.incidents(trainer, "rolled_back")[0].details["checkpoint"] == "out/checkpoint-2"
    assert finite(trainer) and names() == ["checkpoint-12"]


def test_an_optimizer_that_is_not_finite_is_named_when_it_is_saved():
    trainer = trained(callbacks=[at(4, spoil_optimizer)], **SAVING | {"max_steps": 4})
    assert [(each.code, each.details["checkpoint"]) for each in kit.said(trainer)] == [
        ("checkpoint_unusable", "out/checkpoint-2")
    ]


def test_checkpoints_from_a_stretch_of_bad_data_are_good_once_the_run_goes_on():
    trained(cls=poisoned("Trainer", {3, 4}), callbacks=[stop_at(5)], save_total_limit=1, **SAVING)
    assert (names(), offered()) == (["checkpoint-4"], "checkpoint-4")


def test_a_run_that_ends_with_masked_batches_ends_with_stocks_checkpoints():
    trained(cls=poisoned("Trainer", {5, 6}, spoil=lambda loss: loss * 0 + math.nan), save_total_limit=1, **SAVING)
    assert (names(), offered()) == (["checkpoint-6"], "checkpoint-6")


@pytest.mark.parametrize("steps", [65, 73, 250], ids=["ends at once", "ends soon", "goes on"])
def test_an_exploded_run_keeps_its_last_good_checkpoint_and_few_others(steps):
    settings = {"save_strategy": "steps", "save_steps": 10, "save_total_limit": 1, "max_steps": steps}
    trainer = trained(callbacks=[at(60, blow_up)], learning_rate=1e-4, **settings)
    assert (names(), offered()) == ([f"checkpoint-{steps}", "checkpoint-50"], "checkpoint-50")
    assert kit.alarms(trainer) == ["diverged" if steps > 65 else "not_learning"]


def test_a_resumed_run_remembers_that_it_has_diverged():
    settings = {
        "save_strategy": "steps",
        "save_steps": 10,
        "save_total_limit": 1,
        "max_steps": 120,
        "learning_rate": 1e-4,
    }
    trained(callbacks=[at(60, blow_up), stop_at(100)], **settings)
    trained(resume="out/checkpoint-100", **settings)
    assert names() == ["checkpoint-120", "checkpoint-50"]


def test_after_a_blow_up_the_messages_point_at_the_spike():
    def messages(callbacks):
        trainer = kit.make(
            init={"callbacks": callbacks, "eval_dataset": kit.dataset("Trainer", 8)},
            max_steps=40,
            eval_strategy="steps",
            eval_steps=14,
        )
        with pytest.raises(TrainingFault, match="skip_limit"):
            trainer.train()
        return [kit.incidents(trainer, code)[0].message for code in ("step_skipped", "non_finite_eval", "skip_limit")]

    for message in messages([at(10, blow_up), at(12, kill_weights)]):
        assert "spiked at step 11" in message and "fp16" not in message and "row" not in message.replace("in a row", "")
    assert not any("spike" in message for message in messages([at(12, kill_weights)]))


@pytest.mark.parametrize("stock", [True, False], ids=["saved by stock", "saved guarded"])
@pytest.mark.parametrize("name", ["optimizer.pt", "scheduler.pt", "rng_state.pth", "model.safetensors", "config.json"])
@pytest.mark.parametrize("content", [bytes, random.Random(0).randbytes], ids=["zeroed", "garbage"])
def test_a_file_that_does_not_load_is_passed_over(stock, name, content):
    trained(stock=stock, **SAVING | {"max_steps": 4})
    (NEWEST / name).write_bytes(content((NEWEST / name).stat().st_size))
    (incident,) = kit.said(trained(resume=True, max_steps=6))
    assert (incident.code, incident.details["checkpoint"]) == ("checkpoint_unusable", "out/checkpoint-2")
    assert name in incident.message


def edit_weights():
    save_file(
        {name: each * 0.5 for name, each in load_file(NEWEST / "model.safetensors").items()},
        NEWEST / "model.safetensors",
    )


def flip_a_bit():
    file = NEWEST / "model.safetensors"
    times, data = file.stat(), bytearray(file.read_bytes())
    data[-4] ^= 1
    file.write_bytes(data)
    os.utime(file, ns=(times.st_atime_ns, times.st_mtime_ns))


@pytest.mark.parametrize("edit", [edit_weights, flip_a_bit])
def test_a_sound_file_that_has_changed_is_named_and_used(edit):
    trained(callbacks=[stop_at(4)], **SAVING)
    edit()
    stock, ours = (trained(stock=stock, resume=True, max_steps=6) for stock in (True, False))
    assert [(each.code, each.severity, each.details["files"]) for each in kit.said(ours)] == [
        ("resume_mismatch", "warning", ["model.safetensors"])
    ]
    assert kit.same(kit.weights(stock), kit.weights(ours))


def test_the_report_and_a_rollback_pass_over_tensors_that_have_changed():
    damage = [at(5, lambda **_: edit_weights()), at(5, lambda model, **_: model.lm_head.weight.data.fill_(math.nan))]
    trainer = trained(callbacks=damage, guard={"max_rollbacks": 1}, **SAVING)
    assert kit.incidents(trainer, "rolled_back")[0].details["checkpoint"] == "out/checkpoint-2"
    trained(callbacks=[stop_at(4)], **SAVING)
    edit_weights()
    assert offered() == "checkpoint-2"


def test_a_copy_and_a_callbacks_edit_are_no_change():
    def cast(**_):
        file = NEWEST / "model.safetensors"
        save_file({name: each.double() for name, each in load_file(file).items()}, file)

    trained(callbacks=[at(4, cast, "save"), stop_at(4)], **SAVING)
    shutil.copytree("out", "moved", copy_function=shutil.copy)
    assert kit.said(trained(resume=True, output_dir="moved", max_steps=6)) == []
    assert Path(report("moved")["resume_from"]).name == "checkpoint-4"


@pytest.mark.parametrize("level", ["warning", "info", "ignore"])
def test_no_severity_loads_a_bad_checkpoint(level):
    trained(**SAVING)
    nan_in_the_file()
    with pytest.raises(TrainingFault, match="holds NaN"):
        trained(resume=str(NEWEST), guard={"severity": {"checkpoint_unusable": level}}, **SAVING)


def leaves(value, path=()):
    if isinstance(value, dict | list) and value:
        keys = list(value) if isinstance(value, dict) else [0]
        for key in keys[:1] if path == ("job",) else keys:  # its entries are all alike, as a list's are
            yield from leaves(value[key], (*path, key))
    yield path


@pytest.mark.parametrize("kind", ["Trainer", "GRPOTrainer"])
def test_any_damage_to_the_state_file_is_survived(kind):
    trained(kind, save_strategy="steps", save_steps=30, max_steps=30)
    file = Path("out/checkpoint-30", STATE_FILE)
    text, accepted = file.read_text(), []
    for *parents, last in filter(None, leaves(json.loads(text))):
        for value in ("x", None, -1, math.nan, [], {"x": 1}):
            part = state = json.loads(text)
            for key in parents:
                part = part[key]
            part[last] = value
            file.write_text(json.dumps(state))
            with contextlib.suppress(ValueError):
                SavedState.read(file.parent)
                accepted.append(json.dumps(state))
    assert 10 < len(accepted) < 200
    for damaged in (text.replace('"highest": ', '"highest": "x", "was": '), *random.Random(0).sample(accepted, 8)):
        file.write_text(damaged)
        assert trained(kind, resume=True, max_steps=32).state.global_step == 32


def test_a_resume_goes_on_where_the_device_cannot_scan(monkeypatch):
    trained(stock=True, **SAVING | {"max_steps": 4})
    monkeypatch.setattr(torch, "_foreach_norm", mock.Mock(side_effect=NotImplementedError("no such kernel")))
    trainer = trained(resume=True, max_steps=4)
    assert {each.details["check"] for each in kit.incidents(trainer, "check_skipped")} == {"The weight scan"}
    assert (kit.alarms(trainer), trainer.state.global_step) == ([], 4)


@pytest.mark.skipif(torch.cuda.is_available(), reason="a process that has used CUDA cannot fork")
def test_a_kill_at_any_point_of_a_second_save_leaves_the_first():
    def job(folder, point):
        left, trainer = [], kit.make(output_dir=folder, save_total_limit=1, **SAVING)

        def count(event, args):
            if (
                left
                and event in ("open", "os.rename", "os.remove", "os.rmdir")
                and "/site-packages/" not in str(args[0])
            ):
                left[0] -= 1
                if left[0] < 0:
                    os.kill(os.getpid(), signal.SIGKILL)

        def again(**_):
            left.append(point)
            trainer._save_checkpoint(trainer.model, trial=None)
            os._exit(0)

        sys.addaudithook(count)
        trainer.add_callback(at(4, again, "step_begin"))
        trainer.train()

    expected = kit.weights(trained(stock=True, output_dir="whole", **SAVING))
    for point in range(0, 200, 3):
        code = in_process(lambda: job(f"killed-{point}", point))  # noqa: B023
        resumed = trained(resume=True, output_dir=f"killed-{point}", **SAVING)
        assert kit.said(resumed) == [] and kit.same(kit.weights(resumed), expected), point
        assert not list(Path(f"killed-{point}").glob("_checkpoint*"))
        if code == 0:
            break
    assert code == 0 and point > 20
