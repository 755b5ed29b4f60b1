"""A malformed row stops a run only if the run would read it. The judge of that is what stock does."""

import random
from contextlib import nullcontext

import numpy as np
import pytest
import transformers
from datasets import Dataset

import kit
from kit.faults import On, same_run, stop_at, trained
from kit.numbered import numbered, rows_read
from robust_trainer import TrainingFault
from robust_trainer.upstream.transformers import data_order
from robust_trainer.upstream.versions import EVALUATES_LAST_STEP, RESUMES_IN_OWN_ORDER, TRANSFORMERS_5

BY_LENGTH = {"train_sampling_strategy": "group_by_length"} if TRANSFORMERS_5 else {"group_by_length": True}


def certain(trainer, before_train):
    rows = range(len(trainer.train_dataset))
    return {row for row in rows if data_order.trains_on_any(trainer, np.array([row]), before_train)}


def drawn(seed):
    rng = random.Random(seed)
    settings = {
        "data": numbered(rng.randint(9, 30)),
        "seed": seed,
        "data_seed": rng.choice([None, 5]),
        "per_device_train_batch_size": rng.randint(2, 4),
        "gradient_accumulation_steps": rng.randint(1, 3),
        "dataloader_drop_last": rng.random() < 0.5,
        "ignore_data_skip": rng.random() < 0.3,
    }
    if TRANSFORMERS_5 and rng.random() < 0.3:
        settings["train_sampling_strategy"] = "sequential"
    lengths = [{"max_steps": rng.randint(2, 6)}, {"max_steps": -1, "num_train_epochs": rng.choice([0.6, 1, 1.5])}]
    return settings | rng.choice(lengths)


@pytest.mark.parametrize("seed", range(20))
def test_the_rows_of_a_run_are_foreseen(seed):
    settings = drawn(seed)
    assert certain(kit.make(**settings), before_train=True) == rows_read(kit.make(stock=True, **settings))


@pytest.mark.parametrize("seed", range(20))
def test_the_rows_of_a_resumed_run_are_foreseen(seed):
    settings, foreseen = drawn(seed) | {"save_strategy": "steps", "save_steps": 1}, []
    first = trained(**settings, callbacks=[stop_at(1 + seed % 4)])
    trainer = kit.make(**settings)
    trainer.add_callback(On(train_begin=lambda **_: foreseen.extend(certain(trainer, before_train=False))))
    read = rows_read(trainer, resume=True)
    is_order_known = RESUMES_IN_OWN_ORDER or first.state.epoch <= 1
    assert {*foreseen} == read if is_order_known else {*foreseen} <= read


def verdicts(trainer):
    return [(each.severity, each.step) for each in kit.incidents(trainer, "malformed_row")]


def make(callbacks=(), **settings):
    trainer = kit.make(**settings)
    for callback in callbacks:
        trainer.add_callback(callback)
    return trainer


def assert_stops_at_once(**settings):
    trainer = make(**settings)
    assert [each.severity for each in trainer.check() if each.code == "malformed_row"] == ["error"]
    with pytest.raises(TrainingFault, match="malformed_row"):
        trainer.train()
    assert verdicts(trainer) == [("error", 0)]


def assert_goes_on(severity="warning", model=kit.causal_lm, **settings):
    stock, guarded = (trained(stock=stock, model=model(), **settings) for stock in (True, False))
    same_run(stock, guarded)
    assert verdicts(guarded) == [(severity, 0)]
    assert "not certain to read such a row" in kit.incidents(guarded, "malformed_row")[0].message


@pytest.mark.parametrize("kind", ["Trainer", "SFTTrainer"])
@pytest.mark.parametrize(
    "settings",
    [
        {"max_steps": 2},
        {"max_steps": -1, "num_train_epochs": 0.5},
        {"max_steps": -1, "num_train_epochs": 1, "dataloader_drop_last": True},
    ],
    ids=str,
)
def test_a_row_stops_the_run_only_if_it_is_reached(kind, settings):
    read = rows_read(kit.make(kind, stock=True, data=numbered(30), **settings))
    unread = {*range(30)} - read
    assert_goes_on(kind=kind, data=numbered(30, bad=unread), **settings)
    assert_stops_at_once(kind=kind, data=numbered(30, bad={*unread, max(read)}), **settings)


def classifier():
    transformers.set_seed(0)
    return transformers.AutoModelForSequenceClassification.from_config(kit.causal_lm().config)


def labelled(bad):
    return Dataset.from_list([{"input_ids": [5, 6, 7], "labels": 9 if at == bad else at % 2} for at in range(30)])


def test_a_class_label_stops_the_run_only_if_it_is_reached():
    read = rows_read(kit.make(stock=True, data=numbered(30)))
    assert_goes_on(model=classifier, data=labelled(min({*range(30)} - read)))
    assert_stops_at_once(model=classifier(), data=labelled(min(read)))


@pytest.mark.parametrize("order", [BY_LENGTH, {"accelerator_config": {"use_seedable_sampler": False}}], ids=str)
def test_in_an_unknown_order_a_row_must_be_read_in_any_order(order):
    unread = {*range(30)} - rows_read(kit.make(stock=True, data=numbered(30), **order))
    assert_goes_on(data=numbered(30, bad=unread), **order)
    assert_stops_at_once(data=numbered(30, bad=range(len(unread) + 1)), **order)
    assert_stops_at_once(data=numbered(30, bad=[7]), max_steps=8, **order)


def test_a_verdict_is_not_kept_for_a_longer_run():
    unread = {*range(30)} - rows_read(kit.make(stock=True, data=numbered(30)))
    trainer = trained(data=numbered(30, bad=unread))
    trainer.args.max_steps = 8
    with pytest.raises(TrainingFault, match="malformed_row"):
        trainer.train()


EPOCH = {"max_steps": -1, "num_train_epochs": 1}
DROPPING = {"eval_strategy": "epoch", "dataloader_drop_last": True}


@pytest.mark.parametrize(
    ("settings", "unreached"),
    [
        ({"eval_strategy": "steps", "eval_steps": 0.5}, None),
        ({"eval_strategy": "steps", "eval_steps": 9}, None if EVALUATES_LAST_STEP else "info"),
        ({"eval_strategy": "steps", "eval_steps": 9, **EPOCH}, None if EVALUATES_LAST_STEP else "warning"),
        ({"eval_strategy": "steps", "eval_steps": 2, "eval_delay": 4}, None),
        ({"eval_strategy": "steps", "eval_steps": 2, "eval_delay": 5}, "warning"),
        ({"eval_strategy": "steps", "eval_steps": 2, "eval_delay": 5, "eval_on_start": True}, None),
        ({"eval_strategy": "epoch", "eval_delay": 1, **EPOCH}, None),
        ({"eval_strategy": "epoch", "eval_delay": 1}, "warning"),
        ({"per_device_eval_batch_size": 3, **DROPPING}, None),
        ({"per_device_eval_batch_size": 4, **DROPPING}, "warning"),
    ],
    ids=str,
)
def test_an_evaluation_row_stops_the_run_only_if_it_is_reached(settings, unreached):
    settings = settings | {"init": {"eval_dataset": numbered(10, bad=[8])}}
    if unreached:
        assert_goes_on(unreached, **settings)
    else:
        assert_stops_at_once(**settings)
        with pytest.raises(IndexError):
            trained(stock=True, **settings)


def cut_epoch(state, control, **_):
    control.should_epoch_stop |= state.global_step % 2 == 0


def stop(control, **_):
    control.should_training_stop = True


def stops_in_its_log(stock):
    class Stopping(kit.trainer_class("Trainer", stock)):
        def log(self, *args, **kwargs):
            self.control.should_training_stop = True
            return super().log(*args, **kwargs)

    return Stopping


EVALUATING = {"eval_strategy": "steps", "eval_steps": 1, "metric_for_best_model": "loss", "learning_rate": 0.0}
EARLY_ENDS = {
    "after a step": lambda: {"callbacks": [stop_at(2)]},
    "at the start": lambda: {"callbacks": [On(train_begin=stop)], "gradient_accumulation_steps": 2},
    "within a step": lambda: {"callbacks": [On(substep_end=stop)], "gradient_accumulation_steps": 2},
    "at a log": lambda: {"callbacks": [On(log=stop)]},
    "at a save": lambda: {"callbacks": [On(save=stop)], "save_strategy": "steps", "save_steps": 2},
    "at an evaluation": lambda: {"callbacks": [On(evaluate=stop)], **EVALUATING},
    "by patience": lambda: {"callbacks": [transformers.EarlyStoppingCallback(2)], **EVALUATING},
    "of each epoch": lambda: {"callbacks": [On(step_end=cut_epoch)], **EPOCH},
}


def ending_early(how, stock, data, **settings):
    settings = {"max_steps": 500, "init": {"eval_dataset": numbered(4)}} | settings
    if how == "in a subclass":
        return make(cls=stops_in_its_log(stock), stock=stock, data=data, **settings)
    return make(stock=stock, data=data, **settings | EARLY_ENDS[how]())


@pytest.mark.parametrize("how", [*EARLY_ENDS, "in a subclass"])
def test_a_run_that_the_script_ends_before_the_row_is_not_stopped(how):
    unread = {*range(30)} - rows_read(ending_early(how, True, numbered(30)))
    stock, guarded = (ending_early(how, stock, numbered(30, bad=unread)) for stock in (True, False))
    stock.train(), guarded.train()
    if stock.state.global_step:  # with no finished step, the guard corrects upstream's train_loss
        same_run(stock, guarded)
    assert (guarded.state.global_step, verdicts(guarded)) == (stock.state.global_step, [("warning", 0)])


def rows_of_step(step, **settings):
    before, after = (rows_read(make(stock=True, data=numbered(30), max_steps=n, **settings)) for n in (step - 1, step))
    return sorted(after - before)


def listening(*events):
    return [On(**dict.fromkeys(events, lambda **_: None))]


def test_no_callback_can_come_before_the_first_batch():
    first = rows_read(make(stock=True, data=numbered(30), max_steps=1))
    assert_stops_at_once(data=numbered(30, bad=[max(first)]), callbacks=listening("step_end"))


@pytest.mark.parametrize(
    ("events", "settings"),
    [
        (["train_begin", "train_end"], {}),
        (["epoch_end"], {}),
        (["evaluate"], {}),
        (["evaluate"], {"eval_strategy": "epoch"}),
        (["evaluate"], {"eval_strategy": "steps", "eval_steps": 4}),
    ],
    ids=str,
)
def test_a_callback_whose_turn_comes_after_the_row_changes_nothing(events, settings):
    data, init = numbered(30, bad=rows_of_step(4)[:1]), {"eval_dataset": numbered(4)}
    assert_stops_at_once(data=data, init=init, callbacks=listening(*events), max_steps=20, **settings)


@pytest.mark.parametrize("accumulation", [1, 2])
@pytest.mark.parametrize("kind", ["Trainer", "SFTTrainer"])
def test_a_row_that_does_come_stops_the_run_and_no_step_is_lost(kind, accumulation):
    batching = {"kind": kind, "gradient_accumulation_steps": accumulation}
    settings = batching | {"save_strategy": "steps", "save_steps": 100, "max_steps": 6}
    for row in rows_of_step(3, **batching)[::3]:
        settings["output_dir"] = f"row-{row}"
        trainer = make(data=numbered(30, bad=[row]), callbacks=listening("step_end"), **settings)
        with pytest.raises(TrainingFault, match=rf"(?s)row {row} of the training set.*Every finished step is in"):
            trainer.train()
        assert verdicts(trainer) == [("warning", 0), ("error", 3)]
        assert trainer.incidents[-1].details["dataset_rows"] == [row]

        mended = make(data=numbered(30), **settings)
        mended.train(resume_from_checkpoint=True)
        whole = trained(stock=True, data=numbered(30), **settings | {"output_dir": "whole"})
        assert kit.same(kit.weights(mended), kit.weights(whole))


def test_a_class_label_that_does_come_stops_the_run():
    row = rows_of_step(3)[0]
    trainer = make(model=classifier(), data=labelled(row), callbacks=listening("step_end"))
    with pytest.raises(TrainingFault, match=f"row {row} of the training set"):
        trainer.train()
    assert verdicts(trainer) == [("warning", 0), ("error", 3)]


def test_a_token_that_a_callback_adds_in_time_is_no_error():
    def resize(state, model, optimizer, **_):
        if state.global_step == 2:
            model.resize_token_embeddings(1000, mean_resizing=False)
            optimizer.state.clear()

    assert_goes_on(data=numbered(30, bad=rows_of_step(3)), callbacks=[On(step_begin=resize)])


def test_a_token_that_a_later_hook_gives_a_meaning_is_no_error():
    def hook(state, model, **_):
        if state.global_step == 2:
            model.get_input_embeddings().register_forward_pre_hook(lambda _, args: args[0].clamp(max=63))

    assert_goes_on(data=numbered(30, bad=rows_of_step(3)), callbacks=[On(step_begin=hook)])


def test_an_evaluation_that_a_callback_may_forestall_is_not_certain():
    settings = {"init": {"eval_dataset": numbered(10, bad=[8])}, "eval_strategy": "steps", "eval_steps": 3}
    assert_goes_on(callbacks=[stop_at(2)], **settings)
    assert_stops_at_once(callbacks=[On(evaluate=stop)], **settings)


@pytest.mark.parametrize(("last", "expected"), [(2, ["warning"]), (3, ["warning", "error"])])
def test_a_streamed_row_waits_for_its_batch_where_a_callback_may_stop_the_run(last, expected):
    data = numbered(30, bad=[9]).to_iterable_dataset()
    trainer = make(data=data, max_steps=500, callbacks=[stop_at(last)])
    with pytest.raises(TrainingFault, match="row 9 of the training stream") if "error" in expected else nullcontext():
        trainer.train()
    assert [severity for severity, _ in verdicts(trainer)] == expected and trainer.state.global_step == 2
