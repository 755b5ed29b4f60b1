"""The direction of an error for the best model and early stopping, and that of a score for a plateau scheduler."""

import math
import sys
from pathlib import Path

import pytest
import torch
import transformers

import kit
from kit.faults import On, logged, same_run, stop_at, trained
from robust_trainer.curves.metrics import is_error
from robust_trainer.upstream.versions import TRANSFORMERS_5

ERRORS = [0.6, 0.3, 0.5, 0.7]


def make(values, name="wer", losses=None, callbacks=(), **settings):
    """A run that evaluates and saves at each step, with these values of the metric and of the evaluation loss."""

    class Scripted(kit.trainer_class("Trainer", settings.pop("stock", False))):
        def evaluation_loop(self, *args, **kwargs):
            output = super().evaluation_loop(*args, **kwargs)
            at = self.state.global_step - 1
            output.metrics.update({f"eval_{name}": values[at], "eval_loss": losses[at] if losses else 4.0})
            return output

    every = {"eval_strategy": "steps", "eval_steps": 1, "save_strategy": "steps", "save_steps": 1}
    best = {"load_best_model_at_end": True, "metric_for_best_model": name, "max_steps": len(values)}
    init = {"eval_dataset": kit.dataset("Trainer", 4, seed=1), "callbacks": list(callbacks)}
    return kit.make(cls=Scripted, init=init, **every | best | settings)


def run(*args, resume=None, **settings):
    trainer = make(*args, **settings)
    trainer.train(resume_from_checkpoint=resume)
    return trainer


def mends(source):
    return [each.code for each in getattr(source, "incidents", source) if each.is_mended]


@pytest.mark.stackless
def test_only_a_name_that_leaves_no_doubt_is_an_error():
    errors = ["wer", "cer", "mse", "RMSE", "perplexity", "librispeech_test_wer", "word_error_rate", "wer_ortho"]
    others = ["neg_mse", "-mse", "1-wer", "100_wer", "one_minus_wer", "wer_improvement", "wer_score", "error_free"]
    others += ["forget_perplexity", "PER", "f1_over_loss", "distance", "accuracy", "wer_accuracy", "badness"]
    assert [name for name in errors + others if is_error(f"eval_{name}")] == errors


def test_the_run_is_stocks_with_the_right_direction_and_the_arguments_stay():
    def save(state, **_):
        ours.save_model(f"from_callback_{state.global_step}")

    settings = {"save_total_limit": 1, "values": [*ERRORS, 0.1]}
    ours = make(callbacks=[transformers.EarlyStoppingCallback(2), On(evaluate=save)], **settings)
    assert mends(ours.check()) == ["best_model_wrong"]
    ours.train()
    stopping = [transformers.EarlyStoppingCallback(2)]
    same_run(ours, run(stock=True, greater_is_better=False, output_dir="stock", callbacks=stopping, **settings))
    assert (ours.state.best_metric, ours.state.global_step) == (0.3, 4)
    assert [path.name for path in Path("out").glob("checkpoint-*")] == ["checkpoint-2"]
    assert mends(ours) == ["best_model_wrong"] and kit.alarms(ours) == []
    stored = [
        torch.load(f"{at}/training_args.bin", weights_only=False) for at in ("out/checkpoint-2", "from_callback_2")
    ]
    assert [args.greater_is_better for args in (ours.args, *stored)] == [True] * 3


def test_without_the_mend_it_is_a_warning_whose_remedy_works():
    ours = run(ERRORS, guard={"mend": False})
    same_run(ours, run(ERRORS, stock=True, output_dir="stock"))
    assert ours.state.best_metric == 0.7 and "Set greater_is_better=False." in kit.said(ours)[0].message
    remedied = run(ERRORS, guard={"mend": False}, greater_is_better=False, output_dir="remedied")
    assert remedied.state.best_metric == 0.3 and kit.said(remedied) == []
    assert logged(remedied, "loss") == logged(ours, "loss")


@pytest.mark.parametrize(
    ("settings", "warns"),
    [
        ({"values": [math.nan, -0.6, -0.3, -0.5]}, False),
        ({"values": [0.4, 0.7, 0.8, 0.6], "losses": [2.0, 1.0, 0.9, 1.0]}, True),
        ({"values": ERRORS, "name": "wer_improvement"}, False),
        ({"values": ERRORS, "name": "task_loss", "greater_is_better": True}, True),
    ],
    ids=["negated", "one minus the error", "a doubtful name", "not the default"],
)
def test_where_more_may_be_better_the_run_is_stocks(settings, warns):
    ours = run(callbacks=[transformers.EarlyStoppingCallback(2)], **settings)
    stock = run(callbacks=[transformers.EarlyStoppingCallback(2)], stock=True, output_dir="stock", **settings)
    assert kit.same(kit.weights(ours), kit.weights(stock)) and ours.state.best_metric == stock.state.best_metric
    assert mends(ours) == [] and kit.alarms(ours) == ["best_model_wrong"] * warns


@pytest.mark.stackless
def test_a_direction_from_the_command_line_is_the_users(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py", "--greater_is_better", "True"])
    ours = run(ERRORS[:2])
    assert ours.state.best_metric == 0.6 and kit.alarms(ours) == ["best_model_wrong"]


@pytest.mark.stackless
def test_an_error_that_rose_at_first_is_mended_once_it_falls():
    ours = run([0.5, 0.9, 0.4, 0.45], losses=[2.0, 1.5, 1.0, 1.0])
    assert ours.state.best_model_checkpoint == "out/checkpoint-3" and mends(ours) == ["best_model_wrong"]


@pytest.mark.parametrize(
    ("limit", "greater_is_better", "best"), [(None, None, 2), (None, False, 2), (2, None, 5)], ids=str
)
def test_a_resume_chooses_anew_among_the_checkpoints_that_are_left(limit, greater_is_better, best):
    values = [*ERRORS, 0.4, 0.45]
    run(values, stock=True, callbacks=[stop_at(4)], save_total_limit=limit)
    ours = run(values, resume=True, greater_is_better=greater_is_better, save_total_limit=limit)
    assert (ours.state.best_model_checkpoint, ours.state.best_metric) == (f"out/checkpoint-{best}", values[best - 1])
    loaded = transformers.AutoModelForCausalLM.from_pretrained(f"out/checkpoint-{best}")
    assert kit.same(kit.weights(ours), dict(loaded.state_dict())) and kit.alarms(ours) == []


def plateau(name="accuracy", values=(0.1, 0.2, 0.3, 0.3, 0.4), scheduler="reduce_lr_on_plateau", mode=None, **settings):
    options = {"patience": 0} | ({"mode": mode} if mode else {})
    return run(list(values), name, lr_scheduler_type=scheduler, lr_scheduler_kwargs=options, **settings)


@pytest.mark.parametrize("scheduler", ["reduce_lr_on_plateau", *["greedy"] * TRANSFORMERS_5])
def test_a_plateau_scheduler_looks_for_a_rise_of_a_score(scheduler):
    ours = plateau(scheduler=scheduler)
    same_run(ours, plateau(scheduler=scheduler, stock=True, mode="max", output_dir="stock"))
    assert mends(ours) == ["setting_ineffective"] and ours.args.lr_scheduler_kwargs == {"patience": 0}


def test_a_plateau_scheduler_without_the_mend_and_after_a_resume():
    warned = plateau(guard={"mend": False}, callbacks=[stop_at(2)], load_best_model_at_end=False)
    assert "Set lr_scheduler_kwargs={'patience': 0, 'mode': 'max'}." in kit.said(warned)[0].message
    assert warned.optimizer.param_groups[0]["lr"] == pytest.approx(1e-3)
    resumed = plateau(resume=True)
    assert resumed.optimizer.param_groups[0]["lr"] == pytest.approx(1e-4)  # once more, where the score stalls


@pytest.mark.stackless
@pytest.mark.parametrize("settings", [{"mode": "min"}, {"mode": "max"}, {"name": "wer"}, {"name": "badness"}], ids=str)
def test_a_plateau_scheduler_that_is_right_or_was_told_is_left_alone(settings):
    ours = plateau(values=(0.2, 0.1), **settings)
    assert ours.lr_scheduler.mode == settings.get("mode", "min") and kit.incidents(ours, "setting_ineffective") == []


@pytest.mark.stackless
def test_a_script_that_chooses_its_best_model_itself_is_not_mended():
    class Own(kit.trainer_class("Trainer")):
        def _determine_best_metric(self, metrics, trial):
            return super()._determine_best_metric(metrics, trial)

    init = {"eval_dataset": kit.dataset("Trainer", 4, seed=1), "compute_metrics": lambda _: {"wer": next(values)}}
    values = iter(ERRORS)
    ours = trained(cls=Own, init=init, eval_strategy="steps", eval_steps=2, metric_for_best_model="wer")
    assert ours.state.best_metric == 0.6 and mends(ours) == []
