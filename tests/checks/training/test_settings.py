"""Arguments that cannot do what they say."""

import re

import pytest
import torch

import kit
from kit.faults import On, logged, trained

BEST = {"load_best_model_at_end": True, "eval_strategy": "steps", "save_strategy": "steps"}


def ineffective(trainer):
    return [
        each.details["setting"] for each in kit.incidents(trainer, "setting_ineffective") if each.severity != "info"
    ]


@pytest.mark.parametrize("kind", kit.KINDS)
def test_a_warm_up_that_outlasts_the_run_is_named_before_it(kind):
    trainer = kit.make(kind, warmup_steps=40, max_steps=-1, num_train_epochs=1)
    (early,) = (each for each in trainer.check() if each.code == "setting_ineffective")
    trainer.train()
    assert kit.incidents(trainer, "setting_ineffective") == [early]
    assert early.details == {"setting": "warmup_steps", "warmup_steps": 40, "steps": trainer.state.global_step}


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"warmup_steps": 2}, []),
        ({"warmup_steps": 4}, []),
        ({"warmup_steps": 2, "lr_scheduler_type": "constant"}, ["warmup_steps"]),
        ({"warmup_steps": 2, "lr_scheduler_type": "constant_with_warmup"}, []),
        ({**BEST, "eval_steps": 100, "save_steps": 100}, ["load_best_model_at_end"]),
        ({**BEST, "eval_steps": 2, "save_steps": 2, "eval_delay": 50}, ["load_best_model_at_end"]),
        ({**BEST, "eval_steps": 2, "save_steps": 2}, []),
        ({"load_best_model_at_end": True}, ["load_best_model_at_end"]),
        ({"eval_strategy": "steps", "eval_steps": 100}, []),
    ],
)
def test_schedules(settings, named):
    assert ineffective(trained(init={"eval_dataset": kit.dataset("Trainer", 4)}, **settings)) == named


def remedied(**settings):
    """A run with these settings, and one that also has those which its warning says to set."""
    init = {"eval_dataset": kit.dataset("Trainer", 4, seed=1)}
    faulty = trained(init=init, **settings)
    (incident,) = kit.incidents(faulty, "setting_ineffective")
    told = re.findall(r"(\w+)=([\w'\"]+)", incident.message.rpartition("Set ")[2])
    trainer = trained(init=init, output_dir="remedied", **settings | {name: eval(value) for name, value in told})
    assert ineffective(trainer) == []
    return faulty, trainer


@pytest.mark.parametrize(
    ("settings", "rates"),
    [
        ({"warmup_steps": 2, "lr_scheduler_type": "constant"}, [0, 5e-3, 1e-2, 1e-2]),
        ({"warmup_steps": 40, "max_steps": 10}, [0, *(left / 900 for left in range(9, 0, -1))]),
    ],
)
def test_the_remedy_gives_a_warm_up_that_reaches_the_rate(settings, rates):
    _, trainer = remedied(**settings)
    assert logged(trainer, "learning_rate") == pytest.approx(rates)


@pytest.mark.parametrize("settings", [{"load_best_model_at_end": True}, {**BEST, "eval_steps": 2, "eval_delay": 50}])
def test_the_remedy_gives_a_best_model_and_the_same_steps(settings):
    faulty, trainer = remedied(**settings)
    assert len(logged(trainer, "eval_loss")) == 4 and trainer.state.best_metric == min(logged(trainer, "eval_loss"))
    assert trainer.state.best_model_checkpoint and logged(trainer, "loss") == logged(faulty, "loss")


def test_a_schedule_of_the_scripts_own_is_not_judged_by_the_arguments():
    model = kit.causal_lm()
    optimizer = torch.optim.AdamW(model.parameters())
    init = {"optimizers": (optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 1))}
    assert ineffective(trained(model=model, init=init, warmup_steps=400)) == []


def test_a_callback_may_ask_for_the_evaluations():
    ask = On(step_end=lambda control, **_: vars(control).update(should_evaluate=True, should_save=True))
    settings = {**BEST, "eval_steps": 100, "save_steps": 100, "init": {"eval_dataset": kit.dataset("Trainer", 4)}}
    assert ineffective(trained(callbacks=[ask], **settings)) == []


@pytest.mark.parametrize("has_prompts", [False, True])
def test_completion_only_loss_needs_completions(has_prompts):
    data = kit.dataset("SFTTrainer")
    data = (
        data.map(lambda row: {"prompt": "w5 ", "completion": row["text"]}, remove_columns="text")
        if has_prompts
        else data
    )
    trainer = trained("SFTTrainer", data=data, completion_only_loss=True)
    assert ineffective(trainer) == ["completion_only_loss"] * (not has_prompts)
    batch = next(iter(trainer.get_train_dataloader()))
    assert bool((batch["labels"][:, 0] == -100).all()) == has_prompts
