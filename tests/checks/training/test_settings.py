"""Arguments that cannot do what they say."""

import pytest
import torch

import kit
from kit.faults import On, trained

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


def test_a_schedule_of_the_scripts_own_is_not_judged_by_the_arguments():
    model = kit.causal_lm()
    optimizer = torch.optim.AdamW(model.parameters())
    init = {"optimizers": (optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 1))}
    assert ineffective(trained(model=model, init=init, warmup_steps=400)) == []


def test_a_callback_may_ask_for_the_evaluations():
    ask = On(step_end=lambda control, **_: vars(control).update(should_evaluate=True, should_save=True))
    settings = {**BEST, "eval_steps": 100, "save_steps": 100, "init": {"eval_dataset": kit.dataset("Trainer", 4)}}
    assert ineffective(trained(callbacks=[ask], **settings)) == []


@pytest.mark.parametrize("passed_on", [False, True])
def test_a_checkpoint_that_is_named_only_in_the_arguments(passed_on):
    trained(save_strategy="steps", save_steps=2)
    trainer = trained(resume_from_checkpoint="out/checkpoint-2", resume="out/checkpoint-2" if passed_on else None)
    assert ineffective(trainer) == ["resume_from_checkpoint"] * (not passed_on)


def test_a_first_start_of_a_job_that_looks_for_its_checkpoint_itself():
    assert ineffective(trained(resume_from_checkpoint="out/latest")) == []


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
