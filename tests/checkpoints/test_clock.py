"""Saves by the clock, on SIGUSR1 and ahead of Slurm's deadline."""

import errno
import faulthandler
import os
import shutil
import signal
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import transformers

import kit
from kit.faults import On, same_run, stop_at, trained
from kit.mishaps import RARELY, at, broken_off, first_step, forked, saved_steps, sender
from robust_trainer.checkpoints import clock
from robust_trainer.upstream.torch import sizes

ALWAYS = {"save_seconds": 1e-9}


@pytest.fixture
def hours(monkeypatch):
    """A callback under which each step takes a minute on the guard's clock."""
    now = [0.0]
    start = time.time()
    monkeypatch.setattr(clock, "time", SimpleNamespace(monotonic=lambda: now[0], time=lambda: start + now[0]))
    return On(step_begin=lambda **_: now.append(now.pop() + 60))


def folders_seen(*callbacks, **settings):
    """The trainer, and the checkpoints that were there as each step began."""
    seen = []
    watch = On(step_begin=lambda **_: seen.append(saved_steps()))
    return trained(callbacks=[*callbacks, watch], **RARELY | settings), seen


def ever(seen):
    return sorted({step for steps in seen for step in steps})


def test_by_default_ten_minutes_of_work_are_saved_and_only_the_newest_is_kept(hours):
    _, seen = folders_seen(hours, max_steps=35)
    assert ever(seen) == [10, 20, 30] and seen[22] == [20] and saved_steps() == [35]


def test_a_scheduled_save_starts_the_clock_again_and_the_limit_does_not_count_the_others(hours):
    _, seen = folders_seen(hours, max_steps=16, save_steps=5, save_total_limit=1, guard={"save_seconds": 170})
    assert ever(seen) == [3, 5, 8, 10, 13, 15] and seen[9] == [5, 8] and saved_steps() == [16]


def test_slow_saves_come_more_rarely():
    timer = clock.SaveClock(SimpleNamespace(why_no_rescue=str, config=SimpleNamespace(save_seconds=None)), int)
    timer.note_save(seconds=60)
    assert timer._due_at - time.monotonic() == pytest.approx(3000, abs=5)


@pytest.mark.parametrize("settings", [{"save_strategy": "no"}, {"guard": ALWAYS | {"rescue": False}}])
def test_they_can_be_turned_off(settings):
    assert ever(folders_seen(**{"guard": ALWAYS} | settings)[1]) == []


@pytest.mark.parametrize("kind", ["Trainer", "SFTTrainer", "GRPOTrainer"])
@pytest.mark.parametrize("strategy", ["steps", "epoch"])
def test_they_change_no_weight_and_no_log_and_call_no_callback(kind, strategy):
    def run(**more):
        saves = []
        noting = On(save=lambda state, **_: saves.append(state.global_step))
        settings = {"model": kit.causal_lm(attention_dropout=0.1), "data": kit.dataset(kind, 12), "max_steps": 7}
        return trained(kind, save_strategy=strategy, save_steps=5, callbacks=[noting], **settings, **more), saves

    (stock, theirs), (ours, saves) = run(stock=True, output_dir="stock"), run(guard=ALWAYS)
    same_run(stock, ours)
    assert saves == theirs and saved_steps() == saved_steps("stock")
    assert not any("by the clock" in each.message for each in ours.incidents)


def test_none_becomes_the_best_model_and_none_is_left_after_an_early_stop():
    def run(**more):
        scores = iter([0.1, 0.9, 0.2, 0.3, 0.3, 0.3])
        init = {"eval_dataset": kit.dataset("Trainer", 4, 1), "compute_metrics": lambda _: {"accuracy": next(scores)}}
        best = {"load_best_model_at_end": True, "metric_for_best_model": "accuracy", "init": init}
        schedule = {"max_steps": 20, "eval_strategy": "steps", "eval_steps": 2, "save_strategy": "steps"}
        return trained(save_steps=6, callbacks=[transformers.EarlyStoppingCallback(3)], **best, **schedule, **more)

    stock, ours = run(stock=True, output_dir="stock"), run(guard=ALWAYS)
    same_run(stock, ours)
    assert ours.state.best_model_checkpoint == stock.state.best_model_checkpoint
    assert saved_steps() == saved_steps("stock") == [6]


def test_none_is_left_when_a_callback_ends_the_run():
    assert ever(folders_seen(stop_at(5), guard=ALWAYS)[1]) == [1, 2, 3, 4] and saved_steps() == []


def test_a_kill_costs_only_the_work_since_the_last_one(hours):
    def make(**more):
        trainer = kit.make(model=kit.causal_lm(attention_dropout=0.1), **RARELY, **more)
        trainer.add_callback(hours)
        return trainer

    broken_off(make(guard={"save_seconds": 200}), 11, signal.SIGKILL)
    resumed = make(guard={"save_seconds": 200})
    began = first_step(resumed)
    resumed.train()
    assert began == [8] and saved_steps() == [12]
    whole = make(stock=True, output_dir="stock")
    whole.train()
    assert kit.same(kit.weights(resumed), kit.weights(whole))


def test_they_wait_for_the_end_of_a_rollout():
    assert ever(folders_seen(kind="GRPOTrainer", num_iterations=3, max_steps=8, guard=ALWAYS)[1]) == [3, 6]


def test_one_comes_ahead_of_slurms_deadline(hours, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_END_TIME", str(int(time.time()) + 7 * 60 + 30))
    assert ever(folders_seen(hours)[1]) == [5]


def test_sigusr1_saves_and_the_run_and_its_workers_go_on():
    def job():
        to_all = at("step_begin", 4, lambda: os.killpg(0, signal.SIGUSR1))
        trainer, seen = folders_seen(to_all, dataloader_num_workers=1)
        assert ever(seen) == [5] and trainer.state.global_step == 12 and saved_steps() == [12]
        assert signal.getsignal(signal.SIGUSR1) == signal.SIG_DFL

    assert forked(job) == 0


@pytest.mark.parametrize("native", [False, True])
def test_sigusr1_is_left_to_whoever_handles_it(native):
    def job():
        with open("heard", "w") as file:
            if native:
                faulthandler.register(signal.SIGUSR1, file)
            else:
                signal.signal(signal.SIGUSR1, lambda *_: file.write("heard"))
            assert ever(folders_seen(at("step_begin", 4, sender(signal.SIGUSR1)))[1]) == []

    assert forked(job) == 0 and Path("heard").read_text()


def small_disk(monkeypatch, checkpoints):
    size = sizes.checkpoint_bytes(kit.make())

    def usage(_):
        return SimpleNamespace(total=1, free=int((checkpoints - len(saved_steps())) * size))

    monkeypatch.setattr(shutil, "disk_usage", usage)


def test_none_is_made_if_a_scheduled_one_would_then_not_fit(monkeypatch):
    small_disk(monkeypatch, 2)
    trainer, seen = folders_seen(guard=ALWAYS)
    assert ever(seen) == [] and "no room" in kit.incidents(trainer, "check_skipped")[-1].message


def test_it_goes_before_a_scheduled_one_that_needs_its_room(monkeypatch):
    there = []
    trainer = kit.make(guard=ALWAYS, **RARELY | {"max_steps": 4})
    trainer.add_callback(at("step_begin", 3, lambda: small_disk(monkeypatch, 1.5)))
    write = trainer._save_rng_state
    trainer._save_rng_state = lambda folder: there.append(saved_steps()) or write(folder)
    trainer.train()
    assert there[-2:] == [[2, 3], [4]]


def test_one_that_fails_leaves_nothing_and_the_run_goes_on():
    def write(folder):
        if not folder.endswith("-12"):
            raise OSError(errno.ENOSPC, "No space left on device")

    trainer = kit.make(guard=ALWAYS, **RARELY)
    trainer._save_rng_state = write
    trainer.train()
    assert saved_steps() == [12] and "No space" in kit.incidents(trainer, "check_skipped")[-1].message
    same_run(trained(stock=True, output_dir="stock", **RARELY), trainer)
