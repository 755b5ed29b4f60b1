import math

import numpy as np
import pytest
import torch
import transformers
from datasets import Dataset
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.tensorboard import SummaryWriter
from transformers.integrations import TensorBoardCallback

import kit
import robust_trainer
from kit.faults import MARK, On, logged, overflow_on_mark, poisoned, trained


@pytest.mark.parametrize("kind", kit.KINDS)
def test_a_poisoned_first_step_shows_on_that_step_alone(kind):
    trainer = trained(kind, cls=poisoned(kind, {1}))
    assert logged(trainer, "frac_non_finite_loss") == logged(trainer, "frac_non_finite_grad") == [1, 0, 0, 0]
    assert logged(trainer, "skipped_steps") == [1] * 5
    losses = logged(trainer, "loss")
    assert losses[0] == 0.0
    assert (
        trainer.result.training_loss == logged(trainer, "train_loss")[0] == pytest.approx(np.mean(losses[1:]), abs=1e-4)
    )


def test_the_loss_is_the_mean_of_the_finite_micro_batches():
    seen = []

    class Recording(poisoned("Trainer", {2, 5, 6}, micro_batch=1, spoil=lambda loss: loss + math.inf)):
        def training_step(self, *args):
            loss = super().training_step(*args)
            seen.append(2 * loss.item())
            return loss

    trainer = trained(cls=Recording, gradient_accumulation_steps=2, logging_steps=2, max_steps=7)
    mean = lambda values: np.mean([value for value in values if math.isfinite(value)])  # noqa: E731
    assert logged(trainer, "loss")[:3] == pytest.approx([mean(seen[at : at + 4]) for at in (0, 4, 8)], abs=1e-4)
    assert logged(trainer, "frac_non_finite_loss")[:3] == [0.25, 0, 0.5]
    assert trainer.result.training_loss == pytest.approx(mean(seen), abs=1e-5)


def test_rows_of_unequal_length_weigh_by_their_tokens():
    ids = [[5, 6], [7] * 40]
    data = Dataset.from_dict({"input_ids": ids, "labels": [[-100, 6], [-100] + [7] * 39]})
    for lost in (0, 1):
        cls = poisoned("Trainer", {1}, micro_batch=lost, spoil=lambda loss: loss + math.nan)
        trainer = trained(cls=cls, data=data, per_device_train_batch_size=1, gradient_accumulation_steps=2, max_steps=1)
        assert logged(trainer, "loss")[0] == pytest.approx(math.log(64), abs=0.3)


def test_a_window_without_a_finite_loss_repeats_the_last():
    losses = logged(trained(cls=poisoned("Trainer", {2, 3})), "loss")
    assert losses[0] == losses[1] == losses[2] != losses[3]


def test_without_the_filter_nan_shows_in_its_own_window_only():
    trainer = trained(cls=poisoned("Trainer", {2}), logging_nan_inf_filter=False)
    assert [math.isnan(loss) for loss in logged(trainer, "loss")] == [False, True, False, False]


@pytest.mark.parametrize("setting", [True, False])
def test_no_code_of_the_scripts_sees_the_filter_switched(setting):
    seen = set()

    def look(**_):
        seen.add(trainer.args.logging_nan_inf_filter)

    def step_by_hand(**_):
        trainer.training_step(trainer.model, next(iter(trainer.get_train_dataloader())))
        look()

    class Looking(robust_trainer.Trainer):
        def floating_point_ops(self, inputs):
            look()
            return 0

    events = dict.fromkeys(("substep_end", "pre_optimizer_step", "step_end", "log", "save", "train_end"), look)
    settings = {"gradient_accumulation_steps": 2, "save_strategy": "steps", "save_steps": 2}
    trainer = kit.make(cls=Looking, logging_nan_inf_filter=setting, **settings)
    trainer.add_callback(On(step_begin=step_by_hand, **events))
    trainer.train()
    saved = torch.load("out/checkpoint-2/training_args.bin", weights_only=False)
    assert seen | {saved.logging_nan_inf_filter, trainer.args.logging_nan_inf_filter} == {setting}


def test_a_loop_that_raises_at_the_filter_leaves_it_on():
    class Elsewhere(robust_trainer.Trainer):
        def training_step(self, *args):
            loss = super().training_step(*args)
            return loss.to("meta") if self.state.global_step == 2 else loss

    trainer = kit.make(cls=Elsewhere, save_strategy="steps")
    with pytest.raises(ValueError, match="original device"):
        trainer.train()
    saved = torch.load("out/checkpoint-2/training_args.bin", weights_only=False)
    assert saved.logging_nan_inf_filter and trainer.args.logging_nan_inf_filter


def test_a_bad_loss_in_a_window_that_is_cut_short_stays_out_of_the_runs_loss():
    def stop(state, control, **_):
        control.should_training_stop = state.global_step == 2

    cls = poisoned("Trainer", {3}, micro_batch=0)
    trainer = trained(cls=cls, gradient_accumulation_steps=2, callbacks=[On(substep_end=stop)])
    assert trainer.result.training_loss == pytest.approx(np.mean(logged(trainer, "loss")), abs=1e-4)


def test_the_keys_reach_the_console_and_tensorboard(capsys):
    trained(cls=poisoned("Trainer", {2}), callbacks=[TensorBoardCallback(SummaryWriter("board"))])
    events = EventAccumulator("board").Reload()
    assert [each.value for each in events.Scalars("train/frac_non_finite_loss")] == [0, 1, 0, 0]
    assert [each.value for each in events.Scalars("train/frac_non_finite_grad")] == [0, 1, 0, 0]
    assert [each.value for each in events.Scalars("train/skipped_steps")] == [0, 1, 1, 1, 1]
    assert capsys.readouterr().out.count("frac_non_finite_loss") == 4


def test_a_loss_function_of_the_users_is_covered():
    def loss_function(outputs, labels, num_items_in_batch=None):
        return outputs.logits.mean() * (math.nan if trainer.state.global_step == 1 else 1)

    trainer = kit.make(init={"compute_loss_func": loss_function})
    trainer.train()
    assert logged(trainer, "frac_non_finite_loss") == [0, 1, 0, 0]


def marked(rows, at):
    ids = kit.dataset("Trainer", rows, seed=1)["input_ids"][:]
    ids[at][2] = MARK
    return Dataset.from_dict({"input_ids": ids, "labels": ids})


def test_evaluations_count_their_bad_batches():
    sets = {"clean": kit.dataset("Trainer", 8), "dirty": marked(16, 5)}
    trainer = kit.make(
        model=overflow_on_mark(kit.causal_lm()), init={"eval_dataset": sets}, per_device_eval_batch_size=4
    )
    assert trainer.evaluate(sets["clean"])["eval_frac_non_finite_loss"] == 0
    assert kit.said(trainer) == []
    metrics = trainer.evaluate()
    assert (metrics["eval_clean_frac_non_finite_loss"], metrics["eval_dirty_frac_non_finite_loss"]) == (0, 0.25)
    assert trainer.predict(sets["dirty"]).metrics["test_frac_non_finite_loss"] == 0.25
    assert kit.alarms(trainer) == ["non_finite_eval"] * 2
    assert logged(trainer, "eval_dirty_frac_non_finite_loss") == [0.25]


@pytest.mark.parametrize("eval_strategy", ["no", "epoch"])
def test_a_search_gets_stocks_objective_and_each_trial_a_clean_guard(eval_strategy):
    def search(cls):
        init = {"model": None, "model_init": lambda: kit.causal_lm(), "eval_dataset": kit.dataset("Trainer", 8)}
        trainer = kit.make(cls=cls, init=init, eval_strategy=eval_strategy)
        space = lambda trial: {"learning_rate": trial.suggest_categorical("learning_rate", [0.01])}  # noqa: E731
        return trainer, trainer.hyperparameter_search(space, n_trials=2, backend="optuna").objective

    assert search(robust_trainer.Trainer)[1] == search(transformers.Trainer)[1] > 3
    trainer, objective = search(poisoned("Trainer", {2}))
    assert objective > 3
    assert logged(trainer, "skipped_steps")[-1] == 1


def test_a_second_train_starts_clean():
    trainer = trained(cls=poisoned("Trainer", {1, 4}), guard={"max_consecutive_skips": 2})
    assert trainer.train().metrics["skipped_steps"] == 2
    assert [each.step for each in kit.said(trainer)] == [1, 4, 1, 4]


def test_finding_a_batch_size_starts_clean():
    class Tight(poisoned("Trainer", {1})):
        def training_step(self, model, inputs, *args):
            if self.state.global_step == 2 and len(inputs["input_ids"]) > 3:
                raise torch.OutOfMemoryError("CUDA out of memory.")
            return super().training_step(model, inputs, *args)

    trainer = trained(cls=Tight, auto_find_batch_size=True)
    assert trainer.result.metrics["skipped_steps"] == 1
    assert logged(trainer, "frac_non_finite_grad") == [1, 0, 0, 0]
