import copy
import gc
import inspect
import pickle
import random
import shutil
import subprocess
import sys
import weakref

import numpy as np
import pytest
import torch
import transformers
import trl

import kit
import robust_trainer
from kit.faults import finite, logged, lora, poisoned, same_run, trained
from robust_trainer import GuardConfig, GuardMixin, TrainingFault
from robust_trainer.upstream.versions import TRANSFORMERS_5


def generators():
    return random.random(), np.random.random(), torch.rand(1).item()


@pytest.mark.parametrize("kind", kit.KINDS)
def test_a_healthy_run_is_bit_identical_and_quiet(kind, caplog):
    def run(stock):
        trainer = trained(
            kind,
            stock=stock,
            model=kit.causal_lm(attention_dropout=0.1),
            init={"eval_dataset": kit.dataset(kind, 8, seed=1)},
            gradient_accumulation_steps=2,
            logging_steps=2,
            eval_strategy="steps",
            eval_steps=2,
            save_strategy="steps",
            save_steps=2,
            save_total_limit=1,
        )
        return trainer, generators()

    stock, after_stock = run(True)
    shutil.rmtree(stock.args.output_dir)
    ours, after_ours = run(False)
    same_run(stock, ours)
    assert after_stock == after_ours
    assert stock.args.to_dict() | {"logging_dir": 0} == ours.args.to_dict() | {"logging_dir": 0}  # it holds the time
    assert stock.result.training_loss == ours.result.training_loss
    assert [each.code for each in ours.incidents] == ["data_summary"] * (kind not in kit.RL_KINDS)
    assert not [record for record in caplog.records if record.name == "robust_trainer"]
    assert not [name for name, value in vars(ours).items() if hasattr(value, "__wrapped__")]


@pytest.mark.parametrize(
    "settings",
    [{"packing": True, "max_length": 32}, {"bf16": True}, {"max_grad_norm": 0}, kit.checkpointing(True)],
    ids=str,
)
def test_lora_runs_are_bit_identical(settings):
    stock, ours = (trained("SFTTrainer", stock=s, init={"peft_config": lora()}, **settings) for s in (True, False))
    same_run(stock, ours)
    assert kit.alarms(ours) == []


@pytest.mark.parametrize("kind", kit.KINDS)
def test_the_same_fault_destroys_stock_and_not_us(kind):
    stock = trained(kind, cls=poisoned(kind, {4}, stock=True))
    assert not finite(stock)
    assert all(np.isfinite(logged(stock, "loss")))
    assert finite(trained(kind, cls=poisoned(kind, {4})))


def test_switched_off_the_trainer_is_stock():
    stock = trained(cls=poisoned("Trainer", {4}, stock=True))
    ours = trained(cls=poisoned("Trainer", {4}), guard={"enabled": False})
    assert not finite(ours)
    assert [set(entry) for entry in ours.state.log_history] == [set(entry) for entry in stock.state.log_history]
    assert ours.incidents == ours.check() == []


@pytest.mark.parametrize("kind", kit.KINDS)
def test_signatures_are_upstreams_plus_guard(kind):
    ours, theirs = kit.trainer_class(kind), kit.trainer_class(kind, stock=True)
    parameters = dict(inspect.signature(ours).parameters)
    assert parameters.pop("guard").kind is inspect.Parameter.KEYWORD_ONLY
    assert parameters == dict(inspect.signature(theirs).parameters)
    assert inspect.signature(ours.train) == inspect.signature(theirs.train)
    assert issubclass(ours, theirs) and issubclass(ours, robust_trainer.Trainer)
    assert ours.__name__ == kind
    assert pickle.loads(pickle.dumps(ours)) is ours


def test_other_names_are_upstreams_own():
    from robust_trainer import AutoTokenizer, SFTConfig, TrainerCallback, TrlParser

    assert (SFTConfig, TrlParser) == (trl.SFTConfig, trl.TrlParser)
    assert (AutoTokenizer, TrainerCallback) == (transformers.AutoTokenizer, transformers.TrainerCallback)
    assert "SFTConfig" in dir(robust_trainer)
    with pytest.raises(ImportError, match="NoSuchName"):
        from robust_trainer import NoSuchName  # noqa: F401


def test_every_top_level_trainer_is_guarded():
    names = [name for name in dir(trl) if name.endswith("Trainer")]
    assert len(names) > 5
    assert all(issubclass(getattr(robust_trainer, name), GuardMixin) for name in [*names, "Seq2SeqTrainer"])


def test_a_class_that_was_rebound_upstream_is_picked_up(monkeypatch):
    class Faster(trl.SFTTrainer):
        pass

    monkeypatch.setattr(trl, "SFTTrainer", Faster)
    assert issubclass(robust_trainer.SFTTrainer, Faster)


@pytest.mark.stackless
def test_importing_loads_no_torch():
    code = "import sys; from robust_trainer import GuardConfig, Incident; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_training_leaves_upstream_unpatched():
    owners = [transformers.Trainer, trl.SFTTrainer, transformers.trainer, trl.trainer.sft_trainer]
    before = [dict(vars(owner)) for owner in owners]
    trained("SFTTrainer", packing=True, max_length=32, save_strategy="steps", save_steps=1, save_total_limit=1)
    assert all(
        vars(owner)[name] is value for owner, old in zip(owners, before, strict=True) for name, value in old.items()
    )


def test_the_mixin_guards_any_subclass_and_refuses_the_wrong_order():
    theirs = poisoned("Trainer", {2}, stock=True)

    class Mine(GuardMixin, theirs):
        pass

    assert "guard" in inspect.signature(Mine).parameters
    assert kit.alarms(trained(cls=Mine)) == ["step_skipped"]
    with pytest.raises(TypeError, match=r"class Wrong\(GuardMixin"):

        class Wrong(theirs, GuardMixin):
            pass


def test_a_class_that_is_swapped_after_construction_stays_guarded():
    trainer = kit.make(cls=poisoned("Trainer", {2}))
    trainer.__class__ = type("RayTrainer", (type(trainer),), {})
    trainer.train()
    assert kit.alarms(trainer) == ["step_skipped"]


def test_a_trainer_with_its_own_loop_warns():
    class Own(transformers.Trainer):
        def train(self):
            return "done"

    trainer = kit.make(cls=type("Mine", (GuardMixin, Own), {}))
    assert trainer.train() == "done"
    assert [(each.severity, "unguarded" in each.message) for each in kit.said(trainer)] == [("warning", True)]


def test_the_guard_can_be_assigned():
    trainer = kit.make(cls=poisoned("Trainer", {2}))
    with pytest.raises(TypeError, match="GuardConfig"):
        trainer.guard = {"replay": False}
    trainer.guard = GuardConfig(on_non_finite="raise")
    with pytest.raises(TrainingFault) as raised:
        trainer.train()
    assert (raised.value.incident.code, raised.value.incident.step) == ("step_skipped", 2)
    assert pickle.loads(pickle.dumps(raised.value)).incident == raised.value.incident
    assert finite(trainer)


def test_check_reports_without_raising_recording_or_moving_a_generator():
    trainer = kit.make(data=kit.dataset("Trainer", 3), dataloader_drop_last=True)
    trainer.model.requires_grad_(False)
    transformers.set_seed(1)
    expected = generators()
    transformers.set_seed(1)
    assert {each.code for each in kit.said(trainer.check()) if each.severity == "error"} == {
        "no_training_steps",
        "nothing_trainable",
    }
    assert generators() == expected
    assert kit.said(trainer) == []
    assert kit.said(kit.make().check()) == []


@pytest.mark.skipif(TRANSFORMERS_5, reason="trl no longer exports PPOTrainer")
def test_ppo_trains_and_warns_that_it_is_unguarded():
    config = kit.causal_lm().config
    config.num_labels = 1
    scorers = {
        name: transformers.AutoModelForSequenceClassification.from_config(config)
        for name in ("reward_model", "value_model")
    }
    args = trl.PPOConfig(
        "out",
        total_episodes=4,
        per_device_train_batch_size=4,
        response_length=3,
        num_sample_generations=0,
        bf16=False,
        use_cpu=True,
        report_to="none",
    )
    data = kit.dataset("Trainer").remove_columns("labels")
    trainer = robust_trainer.PPOTrainer(
        args, kit.tokenizer(), kit.causal_lm(), kit.causal_lm(), train_dataset=data, eval_dataset=data, **scorers
    )
    trainer.train()
    assert trainer.state.global_step == 1
    assert [(each.severity, "unguarded" in each.message) for each in kit.said(trainer)] == [("warning", True)]


def test_a_fault_passes_through_the_search_for_a_batch_size():
    with pytest.raises(TrainingFault):
        trained(cls=poisoned("Trainer", {2}), guard={"on_non_finite": "raise"}, auto_find_batch_size=True)


def test_a_healthy_run_calls_each_override_as_often_as_stock():
    def calls(stock):
        seen = []

        def noting(name):
            return lambda self, *args, **kwargs: (seen.append(name), getattr(base, name)(self, *args, **kwargs))[1]

        base = kit.trainer_class("Trainer", stock)
        names = (
            "training_step",
            "log",
            "get_batch_samples",
            "_maybe_log_save_evaluate",
            "_save_checkpoint",
            "save_model",
            "get_train_dataloader",
        )
        trained(
            cls=type("Noting", (base,), {name: noting(name) for name in names}), save_strategy="steps", save_steps=2
        )
        return seen

    assert calls(False) == calls(True)


@pytest.mark.parametrize("kind", kit.KINDS)
def test_a_deleted_trainer_is_freed_without_a_garbage_collection(kind):
    trainer = trained(kind, init={"eval_dataset": kit.dataset(kind, 8)}, eval_strategy="epoch", save_strategy="steps")
    alive = weakref.ref(trainer)
    gc.disable()
    try:
        del trainer
        assert alive() is None
    finally:
        gc.enable()


def test_a_copied_trainer_checks_its_own_data():
    trainer = copy.copy(kit.make())
    trainer.train_dataset = [{"input_ids": [5, 999], "labels": [5, 6]}]
    with pytest.raises(TrainingFault, match="malformed_row"):
        trainer.train()
