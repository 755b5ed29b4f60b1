"""What cannot work on a device steps aside, and the run says so. The CPU stands in for the devices that we lack."""

import random
from types import SimpleNamespace

import pytest
import torch

import kit
from kit.faults import poisoned, same_run, trained
from kit.mishaps import forked
from robust_trainer import TrainingFault
from robust_trainer.hardware import computations
from robust_trainer.hardware.selfcheck import quick_check
from robust_trainer.preflight import rehearsal
from robust_trainer.runtime import randomness
from robust_trainer.upstream import engines
from robust_trainer.upstream.torch import tensors
from tests.hardware import faults
from tests.hardware.faults import Planted

SAVING = {"save_strategy": "steps", "save_steps": 2}


def skipped(incidents):
    return {each.details["check"]: each.details["reason"] for each in incidents if each.code == "check_skipped"}


def refuse(*_):
    raise NotImplementedError


@pytest.mark.parametrize("name", ["xla", "hpu", "meta"])
def test_a_device_without_a_module_is_left_out_of_the_random_state(name):
    before = random.getstate(), torch.get_rng_state()
    with randomness.undisturbed(torch.device(name)):
        random.random()
        torch.rand(1)
    assert kit.same((random.getstate(), torch.get_rng_state()), before)
    assert not randomness.can_restore_generator(torch.device(name))


@pytest.mark.parametrize("functions", [{}, {"get_rng_state": refuse}, {"get_rng_state": lambda _: torch.zeros(1)}])
def test_a_module_that_cannot_restore_its_generator_is_left_out(monkeypatch, functions):
    monkeypatch.setattr(torch, "hpu", SimpleNamespace(**functions), raising=False)
    monkeypatch.setattr(torch, "get_device_module", lambda device: getattr(torch, device.type))
    assert randomness.Generators([torch.device("hpu")]).state().devices == []


def test_a_module_that_can_has_its_generator_restored(monkeypatch):
    states = {torch.device("hpu"): "before"}
    module = SimpleNamespace(
        get_rng_state=states.get, set_rng_state=lambda state, device: states.update({device: state})
    )
    monkeypatch.setattr(torch, "get_device_module", lambda _: module)
    with randomness.undisturbed(torch.device("hpu")):
        states[torch.device("hpu")] = "moved"
    assert list(states.values()) == ["before"]


def test_without_the_generator_a_bad_step_is_skipped_but_not_replayed_and_there_is_no_rehearsal(monkeypatch):
    for module in (engines, rehearsal):
        monkeypatch.setattr(module, "can_restore_generator", lambda _: False)
    trainer = kit.make(cls=poisoned("Trainer", [2], once=True))
    assert "random generator" in skipped(trainer.check(rehearse=True))["The rehearsal"]
    trainer.train()
    assert "random generator" in skipped(trainer.incidents)[engines.REPLAY]
    assert kit.alarms(trainer) == ["step_skipped"]


def test_a_device_without_fused_reductions_trains_as_stock_and_says_that_it_has_no_scan():
    with Planted(torch.ops.aten._foreach_norm.Scalar, refuse, when=lambda tensors: tensors[0].requires_grad):
        guarded = trained(**SAVING)
    same_run(guarded, trained(stock=True, output_dir="stock", **SAVING))
    assert "The weight scan" in skipped(guarded.incidents)
    assert kit.alarms(guarded) == []


def test_the_self_check_runs_on_a_device_without_autocast(monkeypatch):
    monkeypatch.setattr(torch.amp, "is_autocast_available", lambda _: False)
    monkeypatch.setattr(torch, "autocast", refuse)
    assert quick_check(torch.device("cpu")) == []
    with Planted(faults.PRODUCT, faults.zero):
        assert [each.code for each in faults.findings_on(torch.device("cpu"))] == ["device_mismatch"]


@pytest.mark.parametrize(("setting", "precision"), [("highest", "ieee"), ("high", "tf32")])
def test_the_precision_of_products_is_read_from_every_release_of_torch(monkeypatch, setting, precision):
    monkeypatch.delenv("NVIDIA_TF32_OVERRIDE", raising=False)

    def job():  # in a process of its own, because the setting cannot be taken back
        torch.set_float32_matmul_precision(setting)
        assert computations.matmul_precision(torch.device("cuda")) == precision
        assert computations.tolerance("matmul", torch.device("cuda"), torch.float16, 64) < 0.01

    assert forked(job) == 0


def test_tensors_without_an_address_are_not_taken_for_one(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "data_ptr", lambda _: 0)
    tied, other = torch.ones(2), torch.ones(2)
    assert tensors.aliases({"a": tied, "b": tied, "c": other}) == {"a": ["a", "b"], "b": ["a", "b"], "c": ["c"]}


class TestXla:
    @pytest.fixture(autouse=True)
    def _xla_is_installed(self, monkeypatch):
        monkeypatch.setattr(engines, "is_torch_xla_available", lambda: True)

    @pytest.mark.parametrize("kind", ["Trainer", "SFTTrainer"])
    def test_the_run_is_stocks_and_says_that_it_is_unguarded(self, kind):
        settings = SAVING | {"eval_strategy": "epoch", "init": {"eval_dataset": kit.dataset(kind, 8, seed=1)}}
        guarded = trained(kind, model=kit.causal_lm(attention_dropout=0.1), **settings)
        guarded.save_model()
        stock = trained(kind, model=kit.causal_lm(attention_dropout=0.1), stock=True, output_dir="stock", **settings)
        same_run(guarded, stock)
        assert guarded.result.metrics.keys() == stock.result.metrics.keys()
        assert kit.alarms(guarded) == ["check_skipped"]
        assert "XLA" in skipped(guarded.incidents)["guard"]

    def test_the_data_is_still_checked(self):
        masked = kit.dataset("Trainer").map(lambda row: {"labels": [-100] * len(row["labels"])})
        with pytest.raises(TrainingFault, match="no_supervised_tokens"):
            trained(data=masked)


def test_ranks_that_cannot_reach_each_other_do_not_act_alone(monkeypatch):
    trainer = kit.make(cls=poisoned("Trainer", [2]), average_tokens_across_devices=False)
    monkeypatch.setattr(type(trainer.args), "world_size", 2)
    trainer.train()
    assert kit.alarms(trainer) == ["check_skipped"]
    assert "torch.distributed" in skipped(trainer.incidents)["guard"]
