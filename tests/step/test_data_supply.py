import math

import pytest
import torch

import kit
from kit.faults import On, logged, stop_at, stream, trained
from robust_trainer import TrainingFault

UNTRAINED_LOSS = pytest.approx(math.log(64), rel=0.2)
WINDOW = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 32}
LOWERED = {"severity": {"no_training_steps": "warning"}}


@pytest.mark.parametrize("rows", [1, 37])
@pytest.mark.parametrize("packing", [False, True])
@pytest.mark.parametrize("streamed", [False, True])
def test_a_small_dataset_trains_and_reports_its_loss(rows, packing, streamed):
    data = kit.dataset("SFTTrainer", rows)
    windows = []
    watch = On(step_begin=lambda args, **_: windows.append(args.gradient_accumulation_steps))
    trainer = trained(
        "SFTTrainer",
        data=stream(data) if streamed else data,
        callbacks=[watch],
        packing=packing,
        max_length=64,
        max_steps=2,
        accelerator_config={"dispatch_batches": False},
        **WINDOW,
    )
    assert trainer.state.global_step == 2
    assert logged(trainer, "loss")[0] == UNTRAINED_LOSS
    assert trainer.result.training_loss == UNTRAINED_LOSS
    assert not kit.same(kit.weights(trainer), kit.causal_lm().state_dict())
    assert kit.alarms(trainer) == []
    assert set(windows) == {32}


def test_a_short_stream_trains_like_the_same_rows_in_a_table():
    data = kit.dataset("Trainer", 5)
    streamed, sized = (trained(data=each, max_steps=2, optim="sgd", **WINDOW) for each in (stream(data), data))
    torch.testing.assert_close(kit.weights(streamed), kit.weights(sized))


def test_a_stream_that_fills_a_window_takes_stocks_steps_and_logs_true_losses():
    data = stream(kit.dataset("Trainer", 37))
    stock, ours = (trained(stock=stock, data=data, max_steps=3, **WINDOW) for stock in (True, False))
    assert kit.same(kit.weights(stock), kit.weights(ours))
    assert logged(ours, "grad_norm") == logged(stock, "grad_norm")
    assert logged(ours, "loss") == [UNTRAINED_LOSS] * 3
    assert trained(data=Once(37), max_steps=3, **WINDOW).result.training_loss == UNTRAINED_LOSS


STARVED = {
    "empty": ("Trainer", lambda: kit.dataset("Trainer", 0), {}, "0 rows"),
    "empty sft": ("SFTTrainer", lambda: kit.dataset("SFTTrainer", 0), {}, "0 rows"),
    "empty grpo": ("GRPOTrainer", lambda: kit.dataset("GRPOTrainer", 0), {}, "0 rows"),
    "empty stream": ("Trainer", lambda: stream(kit.dataset("Trainer", 0)), {}, "stream ended"),
    "empty sft stream": ("SFTTrainer", lambda: stream(kit.dataset("SFTTrainer", 0)), {}, "stream ended"),
    "drop_last": (
        "Trainer",
        lambda: kit.dataset("Trainer", 3),
        {"dataloader_drop_last": True},
        "3 rows.*dataloader_drop_last.* 4 rows",
    ),
    "drop_last by epochs": (
        "Trainer",
        lambda: kit.dataset("Trainer", 3),
        {"dataloader_drop_last": True, "max_steps": -1},
        "3 rows",
    ),
    "grpo": ("GRPOTrainer", lambda: kit.dataset("GRPOTrainer", 1), {}, "1 row,.*needs 2 prompts"),
    "rloo": ("RLOOTrainer", lambda: kit.dataset("RLOOTrainer", 1), {"max_steps": -1}, "1 row,.*needs 2 prompts"),
}


@pytest.mark.parametrize(("kind", "data", "settings", "says"), STARVED.values(), ids=STARVED)
def test_data_without_a_step_is_an_error_that_can_be_lowered(kind, data, settings, says):
    trainer = kit.make(kind, data=data(), **settings)
    with pytest.raises(TrainingFault, match=says) as raised:
        trainer.train()
    assert raised.value.incident.code == "no_training_steps"
    assert isinstance(raised.value, ValueError)

    lowered = trained(kind, data=data(), guard=LOWERED, **settings)
    assert (lowered.result.global_step, lowered.result.training_loss) == (0, 0.0)
    assert kit.alarms(lowered) == ["no_training_steps"]


def test_a_short_stream_under_drop_last_is_an_error_only_where_stock_takes_no_step():
    settings = {"dataloader_drop_last": True, "accelerator_config": {"dispatch_batches": False}}
    stock = trained(stock=True, data=stream(kit.dataset("Trainer", 3)), **settings)
    ours = trained(data=stream(kit.dataset("Trainer", 3)), guard=LOWERED, **settings)
    assert ours.state.global_step == stock.state.global_step
    assert kit.alarms(ours) == ["no_training_steps"] * (stock.state.global_step == 0)


def test_an_earlier_runs_finding_does_not_excuse_a_run_without_steps():
    trainer = kit.make(data=[{"input_ids": [5, 6], "labels": [-100, -100]}] * 8, dataloader_drop_last=True)
    with pytest.raises(TrainingFault, match="no_supervised_tokens"):
        trainer.train()
    trainer.train_dataset = kit.dataset("Trainer", 3)
    with pytest.raises(TrainingFault, match="no_training_steps"):
        trainer.train()


def test_exactly_one_batch_is_enough():
    assert kit.alarms(trained(data=kit.dataset("Trainer", 4), dataloader_drop_last=True)) == []
    assert kit.alarms(trained("GRPOTrainer", data=kit.dataset("GRPOTrainer", 2))) == []


@pytest.mark.parametrize("rows", [0, 8])
def test_zero_epochs_return_normally(rows):
    trainer = trained(data=kit.dataset("Trainer", rows), max_steps=-1, num_train_epochs=0)
    assert (trainer.result.global_step, trainer.result.training_loss, kit.said(trainer)) == (0, 0.0, [])


def test_a_stop_inside_the_first_window_reports_the_loss_it_saw():
    stop = On(substep_end=lambda control, **_: setattr(control, "should_training_stop", True))
    trainer = trained(callbacks=[stop], **WINDOW)
    assert trainer.result.global_step == 0
    assert trainer.result.training_loss == trainer.result.metrics["train_loss"] == UNTRAINED_LOSS
    assert kit.said(trainer) == []


def test_stops_that_were_asked_for_are_quiet():
    cut_epochs = On(step_end=lambda control, **_: setattr(control, "should_epoch_stop", True))
    for callback in (stop_at(2), cut_epochs):
        trainer = trained(callbacks=[callback], max_steps=-1, num_train_epochs=2)
        assert (trainer.state.global_step, kit.said(trainer)) == (2, [])


class Once(torch.utils.data.IterableDataset):
    def __init__(self, rows):
        self.rows = iter(kit.dataset("Trainer", rows).to_list())

    def __iter__(self):
        return self.rows


class Overstated(Once):
    def __len__(self):
        return 40


@pytest.mark.parametrize(
    ("data", "settings"), [(Once, {"max_steps": 10}), (Overstated, {"max_steps": -1, "num_train_epochs": 1})]
)
def test_a_run_that_ends_short_says_so(data, settings):
    trainer = trained(data=data(8), **settings)
    assert kit.alarms(trainer) == ["steps_missing"]
    assert kit.said(trainer)[-1].details == {"taken": 2, "planned": 10}
