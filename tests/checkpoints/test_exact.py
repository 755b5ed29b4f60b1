"""A resumed run is the unbroken run, also where upstream's own resume is not."""

import random
import signal

import pytest
import torch
import transformers

import kit
from kit.faults import logged, stop_at, stream, trained
from kit.mishaps import broken_off
from robust_trainer.upstream.versions import TRANSFORMERS_5

BY_LENGTH = {"train_sampling_strategy": "group_by_length"} if TRANSFORMERS_5 else {"group_by_length": True}
SYNCED = {"beta": 0.1, "sync_ref_model": True, "ref_model_sync_steps": 2}
WORKERS = {"dataloader_num_workers": 1, "dataloader_persistent_workers": True}


def masking(rows):
    batch = transformers.default_data_collator(rows)
    batch["labels"][:, 1 + random.randrange(4)] = -100
    batch["input_ids"][torch.rand(batch["input_ids"].shape) < 0.2] = kit.UNK
    return batch


def pretrained():
    kit.causal_lm(attention_dropout=0.1).save_pretrained("base")
    return transformers.AutoModelForCausalLM.from_pretrained("base")


def evaluating(**init):
    return {"eval_strategy": "steps", "eval_steps": 2, "init": {"eval_dataset": kit.dataset("Trainer", 4, 1), **init}}


def short(kind="Trainer", rows=14):
    return {"kind": kind, "data": kit.dataset(kind, rows)}


def shuffled_stream():
    return kit.dataset("Trainer", 16).to_iterable_dataset(num_shards=4).shuffle(seed=0, buffer_size=8)


# Each has epochs of 4 steps or fewer.
SETTINGS = {
    "GRPO": lambda: short("GRPOTrainer", 8),
    "RLOO with a synced reference": lambda: short("RLOOTrainer", 8) | {"model": pretrained()} | SYNCED,
    "by length": lambda: short("SFTTrainer") | BY_LENGTH,
    "by length with persistent workers": lambda: short("SFTTrainer") | BY_LENGTH | WORKERS,
    "persistent workers": lambda: short() | WORKERS | evaluating(),
    "a collator that draws": lambda: short() | {"init": {"data_collator": masking}},
    "the same with accumulation": lambda: (
        short(rows=28) | {"init": {"data_collator": masking}, "gradient_accumulation_steps": 2}
    ),
    "a stream": lambda: {"data": stream(kit.dataset("Trainer", 14))},
    "a shuffled stream and a collator that draws": lambda: {
        "data": shuffled_stream(),
        "init": {"data_collator": masking},
    },
}


def make(name, **more):
    settings = {"model": kit.causal_lm(attention_dropout=0.1), "max_steps": 10, "save_strategy": "steps"}
    return kit.make(**settings | SETTINGS[name]() | more)


@pytest.mark.parametrize("name", SETTINGS)
def test_a_resume_from_any_step_ends_as_the_unbroken_run(name):
    whole = make(name, stock=True, save_strategy="no")
    whole.train()
    make(name, save_steps=1).train()
    for step in (1, 3, 4, 6, 8):
        resumed = make(name, output_dir="resumed", save_strategy="no")
        resumed.train(resume_from_checkpoint=f"out/checkpoint-{step}")
        assert kit.same(kit.weights(resumed), kit.weights(whole)), step
        assert logged(resumed, "epoch") == logged(whole, "epoch")
        assert all(each.is_mended for each in kit.incidents(resumed, "resume_incomplete"))


@pytest.mark.parametrize("name", ["GRPO", "by length", "a collator that draws", "a stream"])
def test_so_does_one_from_a_rescue_and_from_the_rescue_of_a_resumed_run(name):
    broken_off(make(name), 5)
    broken_off(make(name), 7, resume=True)
    resumed = make(name)
    resumed.train(resume_from_checkpoint=True)
    whole = make(name, stock=True, save_strategy="no")
    whole.train()
    assert kit.same(kit.weights(resumed), kit.weights(whole))


@pytest.mark.parametrize("name", ["GRPO", "by length", "a stream"])
def test_without_the_mend_it_is_stocks_resume_and_a_warning(name):
    make(name, save_steps=6).train()
    ours = make(name, save_strategy="no", guard={"mend": False})
    ours.train(resume_from_checkpoint="out/checkpoint-6")
    stock = make(name, save_strategy="no", stock=True)
    stock.train(resume_from_checkpoint="out/checkpoint-6")
    assert kit.same(kit.weights(ours), kit.weights(stock)) and "resume_incomplete" in kit.alarms(ours)


def test_a_resume_that_upstream_gets_right_draws_no_word():
    trained(max_steps=6, save_strategy="steps", save_steps=1)
    for step in (1, 3):
        assert kit.said(trained(max_steps=6, output_dir="resumed", resume=f"out/checkpoint-{step}")) == []


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (lambda: {"kind": "GRPOTrainer", "num_iterations": 2}, "middle of a rollout"),
        (lambda: {"init": {"data_collator": masking}, "dataloader_num_workers": 1}, "in the loader's workers"),
    ],
)
def test_what_cannot_be_made_exact_is_printed(settings, words, caplog):
    trained(max_steps=6, save_strategy="steps", save_steps=3, callbacks=[stop_at(3)], **settings())
    trained(max_steps=6, resume=True, **settings())
    assert words in caplog.text


def test_a_stock_checkpoint_does_not_know_its_place(caplog):
    make("by length", stock=True, save_steps=6).train()
    make("by length", save_strategy="no").train(resume_from_checkpoint="out/checkpoint-6")
    assert "does not record its place" in caplog.text


def stopping_early(**more):
    callbacks = [transformers.EarlyStoppingCallback(4)]
    best = {"load_best_model_at_end": True, "metric_for_best_model": "accuracy"}
    evaluation = evaluating(callbacks=callbacks, compute_metrics=lambda _: {"accuracy": 0.5})
    return kit.make(max_steps=40, save_strategy="steps", save_steps=2, **best, **evaluation, **more)


@pytest.mark.parametrize("eval_on_start", [False, True])
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_early_stopping_keeps_its_patience(number, eval_on_start):
    broken_off(stopping_early(eval_on_start=eval_on_start), 9, number)
    assert stopping_early(eval_on_start=eval_on_start).train().global_step == 10


def test_a_run_that_has_stopped_early_takes_no_further_step():
    stopping_early().train()
    resumed = stopping_early()
    assert resumed.train(resume_from_checkpoint=True).global_step == 10 and kit.incidents(resumed, "already_finished")
