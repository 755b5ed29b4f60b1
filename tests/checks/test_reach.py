"""A malformed row stops a run only if the run would read it. The judge of that is what stock does."""

import random

import numpy as np
import pytest
import transformers
from datasets import Dataset

import kit
from kit.faults import On, same_run, stop_at, trained
from kit.numbered import numbered, rows_read
from robust_trainer import TrainingFault
from robust_trainer.upstream import reach
from robust_trainer.upstream.versions import EVALUATES_LAST_STEP, RESUMES_IN_OWN_ORDER, TRANSFORMERS_5

BY_LENGTH = {"train_sampling_strategy": "group_by_length"} if TRANSFORMERS_5 else {"group_by_length": True}


def certain(trainer, before_train):
    rows = range(len(trainer.train_dataset))
    return {row for row in rows if reach.trains_on_any(trainer, np.array([row]), before_train)}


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


def assert_stops_at_once(**settings):
    trainer = kit.make(**settings)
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


def test_a_class_label_stops_the_run_only_if_it_is_reached():
    def classifier():
        transformers.set_seed(0)
        return transformers.AutoModelForSequenceClassification.from_config(kit.causal_lm().config)

    def labelled(bad):
        return Dataset.from_list([{"input_ids": [5, 6, 7], "labels": 9 if at == bad else at % 2} for at in range(30)])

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
