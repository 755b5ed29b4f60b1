"""Legitimate scripts end exactly as under stock, and lose no checkpoint when they are broken.

`benchmarks.differential` runs many more of them.
"""

import shutil

import pytest

import robust_trainer
from kit.scripts import settings
from kit.scripts.breaks import Launch, compare_broken, compose_broken
from kit.scripts.compare import Script, compare, compose
from kit.scripts.edits import EDITS

PLAIN = Script("lm", "llama", None, "table", [], "adamw", "plain", [], False, "keep 1", "every 2", False, "save")


@pytest.mark.parametrize("edit", EDITS)
def test_a_callback_or_hook_that_edits_the_model(edit):
    assert compare(PLAIN._replace(edits=[edit])) == []


@pytest.mark.parametrize("edit", ["mask_of_infinities", "averaged_copy", "own_files_in_checkpoints", "save_once_more"])
def test_and_then_a_resume(edit):
    assert compare(PLAIN._replace(edits=[edit], resumes=True, evaluation="best is first")) == []


@pytest.mark.parametrize("on_instance", [False, True])
@pytest.mark.parametrize("override", settings.OVERRIDES)
def test_an_overridden_method(override, on_instance):
    script = PLAIN._replace(overrides=[override], on_instance=on_instance, resumes=True, saving="every step, keep 2")
    assert (
        compare(script._replace(evaluation="best is first" if override != "slim older checkpoints" else "never")) == []
    )


@pytest.mark.parametrize("optimizer", settings.OPTIMIZERS)
def test_an_optimizer(optimizer):
    assert compare(PLAIN._replace(optimizer=optimizer, resumes=True)) == []


def test_a_probe_fires_no_hook_and_a_merged_model_may_hold_a_mask():
    script = PLAIN._replace(task="packed sft", adapter="lora", ending="merge and save")
    assert compare(script._replace(edits=["hook_that_counts", "mask_of_infinities"])) == []


def test_gradients_that_a_callback_will_clean_cost_no_second_pass_through_a_hook():
    assert compare(PLAIN._replace(edits=["hook_that_counts", "clean_spoilt_gradients"])) == []


@pytest.mark.parametrize("first", range(0, 40, 10))
def test_a_sample_of_composed_scripts(first):
    results = {seed: compare(compose(seed)) for seed in range(first, first + 10)}
    assert {seed: each for seed, each in results.items() if each} == {}
    assert list(results.values()).count([]) >= 5


def test_a_difference_is_noticed(monkeypatch):
    inherited = robust_trainer.Trainer.compute_loss
    monkeypatch.setattr(robust_trainer.Trainer, "compute_loss", lambda *a, **k: inherited(*a, **k) * 1.001)
    assert {"weights differs", "logs differs"} <= {*compare(PLAIN._replace(evaluation="never"))}


@pytest.mark.parametrize("cause", ["SIGINT", "exception"])
def test_a_forgotten_resume_that_is_broken_at_once_costs_no_checkpoint(cause):
    launches = [
        Launch(resumes=False, cause="SIGTERM", event="step_begin", step=4),
        Launch(resumes=False, cause=cause, event="step_begin", step=1),
        Launch(resumes=True),
    ]
    assert compare_broken(PLAIN._replace(evaluation="never"), launches) == []


def test_the_rescue_of_a_forgotten_resume_does_not_hide_the_earlier_run():
    launches = [
        Launch(resumes=False, cause="exception", event="step_begin", step=2),
        Launch(resumes=False, cause="SIGINT", event="step_begin", step=1),
        Launch(resumes=True, cause="SIGTERM", event="log", step=4),
    ]
    assert compare_broken(PLAIN._replace(evaluation="never"), launches) == []


def test_a_save_that_stock_does_not_live_to_make_writes_over_no_other_run():
    launches = [
        Launch(resumes=False, cause="exception", event="step_begin", step=2),
        Launch(resumes=False, cause="SIGINT", event="log", step=2),
    ]
    assert compare_broken(PLAIN._replace(evaluation="never"), launches) == []


def test_a_sample_of_broken_scripts():
    results = {seed: compare_broken(*compose_broken(seed)) for seed in range(5, 11)}
    assert {seed: each for seed, each in results.items() if each} == {}
    assert list(results.values()).count([]) >= 3


def test_a_lost_checkpoint_is_noticed(monkeypatch):
    inherited = robust_trainer.Trainer.train

    def train(trainer, **kwargs):
        shutil.rmtree("out/checkpoint-4", ignore_errors=True)
        return inherited(trainer, **kwargs)

    monkeypatch.setattr(robust_trainer.Trainer, "train", train)
    launches = [Launch(resumes=False, cause="exception", event="step_begin", step=step) for step in (4, 3)]
    [difference] = compare_broken(PLAIN._replace(evaluation="never", saving="every 2"), launches)
    assert difference.startswith("after launch 1, stock keeps checkpoint-4 of run 0, but")
