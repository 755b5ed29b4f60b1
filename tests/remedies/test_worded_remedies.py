"""Applies remedies as their messages word them. The fault must go, and no other alarm may take its place."""

import random
import re
import shutil
from contextlib import suppress
from pathlib import Path

import peft
import pytest
import torch
import transformers
import trl
import trl.trainer.sft_trainer
from datasets import Dataset

import kit
from kit import heads
from kit.catalogue.tasks import counting, table
from kit.faults import break_weights_at, finite, logged, lora, poisoned, same_run, stop_at, stream, trained
from kit.mishaps import small_device
from robust_trainer import TrainingFault
from robust_trainer.cli import main
from robust_trainer.upstream.torch.sizes import checkpoint_bytes

SAVING = {"save_strategy": "steps", "save_steps": 2}


def told(code, *args, resume=None, callbacks=(), **settings):
    """The message of a run that records this code, whether or not it is an error."""
    trainer = kit.make(*args, **settings)
    for callback in callbacks:
        trainer.add_callback(callback)
    with suppress(TrainingFault):
        trainer.train(resume_from_checkpoint=resume)
    return kit.incidents(trainer, code)[-1].message


def cured(*args, **settings):
    trainer = trained(*args, **settings)
    assert kit.alarms(trainer) == [] and trainer.state.global_step > 0 and finite(trainer)
    return trainer


def setting(name, message):
    """The number that a message gives for a setting, as a keyword."""
    return {name: int(re.search(rf"{name}=(\d+)", message)[1])}


def test_a_dropped_batch():
    short = {"data": kit.dataset("Trainer", 3), "dataloader_drop_last": True}
    message = told("no_training_steps", **short)
    assert "Set dataloader_drop_last=False, lower per_device_train_batch_size" in message
    cured(**short | {"dataloader_drop_last": False})
    cured(**short, per_device_train_batch_size=3)


def test_too_few_prompts():
    few = {"data": kit.dataset("GRPOTrainer", 2), "gradient_accumulation_steps": 2, "max_steps": 1}
    message = told("no_training_steps", "GRPOTrainer", **few)
    assert "lower per_device_train_batch_size, gradient_accumulation_steps or generation_batch_size" in message
    for lowered in (
        {"per_device_train_batch_size": 2},
        {"gradient_accumulation_steps": 1},
        {"generation_batch_size": 4},
    ):
        cured("GRPOTrainer", **few | lowered)


class OnePass(torch.utils.data.IterableDataset):
    def __init__(self):
        self.rows = iter(kit.dataset("Trainer", 8))

    def __iter__(self):
        return self.rows


def test_a_stream_that_runs_out():
    message = told("steps_missing", data=OnePass())
    assert "a stream that can be read again" in message and "lower max_steps" in message
    cured(data=OnePass(), max_steps=2)
    cured(data=stream(kit.dataset("Trainer", 8)))


@pytest.mark.stackless
def test_a_stretch_of_bad_steps():
    bad = {"cls": poisoned("Trainer", {2, 3}), "max_steps": 6}
    assert "raise max_consecutive_skips" in told("skip_limit", guard={"max_consecutive_skips": 2}, **bad)
    assert set(kit.alarms(trained(guard={"max_consecutive_skips": 3}, **bad))) == {"step_skipped"}


def test_an_evaluation_row_without_labels():
    rows = kit.dataset("Trainer", 4, 1).to_list()
    masked = Dataset.from_list([*rows, rows[0] | {"labels": [-100] * 9}])
    every_row = {"eval_strategy": "steps", "eval_steps": 4, "per_device_eval_batch_size": 1}
    own_loss = {"compute_loss_func": lambda output, labels, **_: mean_loss(output.logits, labels)}
    assert "labels are all masked" in told("non_finite_eval", init={"eval_dataset": masked} | own_loss, **every_row)
    cured(init={"eval_dataset": masked.take(4)} | own_loss, **every_row)


def mean_loss(logits, labels):
    return torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())


@pytest.mark.stackless
def test_fp16_weights_under_adam():
    message = told("non_finite_weights", model=kit.causal_lm().half(), optim="adamw_torch")
    assert "Load the model in float32 or bfloat16" in message
    cured(model=kit.causal_lm().bfloat16(), optim="adamw_torch")


@pytest.mark.stackless
def test_weights_that_broke():
    message = told("non_finite_weights", callbacks=[break_weights_at(5)], max_steps=8, **SAVING)
    checkpoint = re.search(r"Resume from (\S+), the last good", message)[1]
    resumed = cured(resume=checkpoint, max_steps=8, **SAVING)
    assert kit.same(kit.weights(resumed), kit.weights(trained(stock=True, max_steps=8)))


@pytest.mark.stackless
def test_updates_that_are_rounded_away():
    slow = {"learning_rate": 1e-6, "max_steps": 6}
    message = told("weights_unchanged", model=kit.causal_lm().bfloat16(), **slow)
    assert "Load the model in float32 and set bf16=True" in message
    cured(bf16=True, **slow)


@pytest.mark.stackless
def test_a_rate_of_zero():
    assert "Set learning_rate" in told("weights_unchanged", learning_rate=0.0)
    cured(learning_rate=1e-3)


def test_adapters_behind_reentrant_checkpointing():
    def run(use_reentrant, needs_gradient=False):
        base = kit.causal_lm()
        base.gradient_checkpointing_enable({"use_reentrant": use_reentrant})
        model = peft.get_peft_model(base, lora(modules_to_save=["lm_head"]))
        base.get_input_embeddings()._forward_hooks.clear()  # as in a model for which PEFT adds none
        if needs_gradient:
            model.enable_input_require_grads()
        return {"model": model}

    message = told("weights_without_gradient", **run(use_reentrant=True))
    assert "pass use_reentrant=False or call model.enable_input_require_grads()" in message
    same_run(cured(**run(use_reentrant=False)), cured(**run(use_reentrant=True, needs_gradient=True)))


@pytest.mark.stackless
def test_more_classes_than_the_head_has():
    data = heads.labelled([row % 5 for row in range(32)])
    message = told("malformed_row", model=heads.bert(), data=data)
    cured(model=heads.bert(**setting("num_labels", message)), data=data)


@pytest.mark.stackless
def test_rows_without_a_class():
    labels = [-1 if row == 7 else row % 2 for row in range(32)]
    data = heads.labelled(labels)
    assert "Filter out rows that have no label, or give them -100" in told(
        "malformed_row", model=heads.bert(), data=data
    )
    cured(model=heads.bert(), data=data.filter(lambda row: row["labels"] >= 0))
    cured(model=heads.bert(), data=heads.labelled([-100 if label < 0 else label for label in labels]))


def test_an_added_token():
    tokenizer = kit.tokenizer()
    tokenizer.add_tokens(["new"])
    settings = {"data": table([[*row, 64] for row in counting(32)]), "init": {"processing_class": tokenizer}}
    model = kit.causal_lm()
    call = re.search(r"call (model\.resize\S+)\.", told("malformed_row", model=model, **settings))[1]
    eval(call)
    cured(model=model, **settings)


def test_rows_that_are_packed_already():
    rows = trl.pack_dataset(table(counting(48)).remove_columns("labels"), 32)
    message = told("packing_dropped_input", "SFTTrainer", data=rows, packing=True, max_length=32)
    assert "Set packing=False and padding_free=True" in message
    trainer = cured("SFTTrainer", data=rows, packing=False, padding_free=True, max_length=32)
    starts = (next(iter(trainer.get_train_dataloader()))["position_ids"] == 0).sum()
    assert starts == 4 * 3  # each row's three documents


def test_labels_that_packing_drops():
    ids = table(counting(48))["input_ids"][:]
    data = Dataset.from_dict({"input_ids": ids, "labels": [[-100] * 4 + row[4:] for row in ids]})
    packed = {"packing": True, "max_length": 32}
    unmended = kit.make("SFTTrainer", data=data, guard={"mend": False}, **packed)
    found = [each for each in unmended.check() if each.severity != "info"]
    if not found:
        pytest.skip("this release of trl keeps the labels")
    assert "in completion_mask and set completion_only_loss=True" in found[0].message
    data = data.add_column("completion_mask", [[0] * 4 + [1] * 5] * 48)
    trainer = cured("SFTTrainer", data=data, completion_only_loss=True, **packed)
    assert (next(iter(trainer.get_train_dataloader()))["labels"] != -100).sum() == 4 * 3 * 5


@pytest.mark.stackless
def test_copies_on_both_sides_of_a_split():
    rows = kit.dataset("Trainer", 24).to_list()
    doubled = random.Random(0).sample(rows * 2, 48)
    distinct = list({tuple(row["input_ids"]): row for row in doubled}.values())

    def split(rows):
        init = {"eval_dataset": Dataset.from_list(rows[:8])}
        return {"data": Dataset.from_list(rows[8:]), "init": init, "eval_strategy": "steps", "eval_steps": 4}

    assert "Remove duplicates before you split the data" in told("eval_overlap", **split(doubled))
    cured(**split(distinct))


@pytest.mark.stackless
def test_a_batch_that_does_not_fit():
    def run(size):
        passes = iter(range(100))  # the first step fits
        return {
            "model": small_device(kit.causal_lm(), 20, when=lambda: next(passes)),
            "per_device_train_batch_size": size,
        }

    assert "lower per_device_train_batch_size" in told("out_of_memory", **run(4))
    assert cured(**run(2)).model.refusals == []


@pytest.mark.stackless
def test_a_first_batch_that_does_not_fit():
    crashing = kit.make(model=small_device(kit.causal_lm(), 20))
    with pytest.raises(torch.OutOfMemoryError):
        crashing.train()
    assert "Lower max_length or the batch size" in kit.incidents(crashing, "run_crashed")[0].message
    cured(model=small_device(kit.causal_lm(), 20), per_device_train_batch_size=2)


def test_a_packer_that_loses_rows(monkeypatch):
    pack = trl.trainer.sft_trainer.pack_dataset
    monkeypatch.setattr(trl.trainer.sft_trainer, "pack_dataset", lambda *args, **kwargs: pack(*args, **kwargs).skip(1))
    assert "set packing=False" in told("packing_corrupt", "SFTTrainer", packing=True, max_length=32)
    cured("SFTTrainer", packing=False, max_length=32)


@pytest.mark.stackless
def test_completions_that_are_cut_off():
    ends_after_two = {"min_new_tokens": 2, "sequence_bias": [[[kit.EOS], 30.0]]}
    run = {"generation_kwargs": ends_after_two, "max_steps": 20, "learning_rate": 1e-4}
    assert "Raise the limit" in told("completions_truncated", "GRPOTrainer", max_completion_length=1, **run)
    cured("GRPOTrainer", max_completion_length=3, **run)


@pytest.mark.stackless
def test_a_disk_that_is_too_small(monkeypatch):
    usage = shutil.disk_usage(".")._replace(free=int(3.5 * checkpoint_bytes(kit.make())))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    every_step = SAVING | {"save_steps": 1, "max_steps": 6}
    limit = setting("save_total_limit", told("disk_space_low", output_dir="first", **every_step))
    held = []

    class Counting(kit.trainer_class("Trainer")):
        def _save_optimizer_and_scheduler(self, folder):
            held.append(len(list(Path("out").glob("*checkpoint-*"))))
            super()._save_optimizer_and_scheduler(folder)

    cured(cls=Counting, **every_step, **limit)
    assert max(held) == 3


@pytest.mark.stackless
def test_overfitting():
    init = {"eval_dataset": kit.dataset("Trainer", 24, 1)}
    run = {"data": kit.dataset("Trainer", 8), "init": init, "max_steps": 60, "eval_strategy": "steps", "eval_steps": 10}
    assert "load_best_model_at_end=True and save as often as you evaluate" in told("overfitting", **run)
    trainer = trained(load_best_model_at_end=True, save_strategy="steps", save_steps=10, **run)
    assert set(kit.alarms(trainer)) <= {"not_learning"}  # no checkpoint can learn from rows of noise
    best = min(logged(trainer, "eval_loss"))
    assert trainer.evaluate()["eval_loss"] == pytest.approx(best)


@pytest.mark.stackless
def test_a_rate_that_rises_too_high():
    run = {"data": table(counting(1600)), "per_device_train_batch_size": 16, "lr_scheduler_type": "constant"}
    model = kit.causal_lm()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 if step < 70 else 300)
    init = {"optimizers": (optimizer, schedule)}
    ruined = trained(model=model, init=init, max_steps=100, save_strategy="steps", save_steps=60, **run)
    (found,) = kit.incidents(ruined, "diverged")
    assert "start a new run from weights saved before that step, with a lower learning_rate" in found.message
    assert found.details["onset"] > 60
    model = transformers.AutoModelForCausalLM.from_pretrained("out/checkpoint-60")
    again = cured(model=model, output_dir="again", learning_rate=1e-3, max_steps=10, **run)
    assert max(logged(again, "loss")) < min(logged(ruined, "loss")[-10:])


def test_a_rate_that_a_resume_ignores():
    trained(callbacks=[stop_at(2)], **SAVING)
    lower = {"learning_rate": 1e-3, "lr_scheduler_type": "constant"}
    message = told("resume_incomplete", resume=True, **lower)
    assert "load the weights with from_pretrained and start a new run" in message
    model = transformers.AutoModelForCausalLM.from_pretrained("out/checkpoint-2")
    assert set(logged(cured(model=model, output_dir="new", **lower), "learning_rate")) == {1e-3}


def test_a_stream_that_a_resume_loses_its_place_in():
    def run(**settings):
        return {"data": stream(kit.dataset("Trainer", 8)), "max_steps": 6, "save_strategy": "steps"} | settings

    trained(callbacks=[stop_at(3)], **run(save_steps=3))
    assert "mend=True" in told("resume_incomplete", resume="out/checkpoint-3", guard={"mend": False}, **run())
    resumed = cured(resume="out/checkpoint-3", **run())
    assert kit.same(kit.weights(resumed), kit.weights(trained(stock=True, **run(output_dir="stock"))))


@pytest.mark.stackless
def test_a_checkpoint_of_other_data():
    trained(callbacks=[stop_at(2)], **SAVING)
    other = kit.dataset("Trainer", seed=1)
    assert "use another output_dir and no resume_from_checkpoint" in told("resume_mismatch", resume=True, data=other)
    same_run(cured(data=other, output_dir="new"), trained(stock=True, data=other))


@pytest.mark.stackless
def test_a_damaged_checkpoint():
    whole = trained(max_steps=6, **SAVING)
    Path("out/checkpoint-2/model.safetensors").write_bytes(b"")
    shutil.rmtree("out/checkpoint-6")
    message = told("checkpoint_unusable", resume="out/checkpoint-2", max_steps=6)
    offered = re.search(r"resume_from_checkpoint='(\S+)'", message)[1]
    assert kit.same(kit.weights(cured(resume=offered, max_steps=6)), kit.weights(whole))


def test_a_run_that_had_finished():
    trained(**SAVING)
    assert told("already_finished", resume=True)
    longer = cured(resume=True, max_steps=6)
    assert longer.state.global_step == 6 and not kit.incidents(longer, "already_finished")
    assert max(logged(longer, "learning_rate")[4:]) > 0


@pytest.mark.stackless
def test_an_infinite_reward():
    def run(instead):
        def reward(completions, **_):
            return [instead, *kit.varied_reward(completions)[1:]]

        return {"init": {"reward_funcs": [kit.varied_reward, reward]}, "max_steps": 1}

    assert "Return a finite number, or None" in told("non_finite_reward", "GRPOTrainer", **run(float("-inf")))
    cured("GRPOTrainer", **run(None))
    cured("GRPOTrainer", **run(-1.0))


def advice_of_report(capsys):
    capsys.readouterr()
    with suppress(SystemExit):
        main(["report", "out"])
    return capsys.readouterr().out.partition("Rows to inspect")[2]


@pytest.mark.stackless
def test_the_report_offers_no_filter_that_would_drop_most_rows_or_sound_ones(capsys):
    told("data_truncated", "SFTTrainer", data=Dataset.from_dict({"text": kit.sentences(48, 0, 40, 40)}), max_length=16)
    advice = advice_of_report(capsys)
    assert f"rows = {list(range(48))}" in advice and "filter" not in advice
    for bad, is_offered in ((48, False), (1, True)):
        shutil.rmtree("out")
        told("malformed_row", data=table([[99 if at < bad else 5, *row] for at, row in enumerate(counting(48))]))
        advice = advice_of_report(capsys)
        assert f"rows = {list(range(bad))}" in advice and ("filter" in advice) == is_offered
