"""What only a real device can show."""

import math
import warnings

import pytest
import torch
from datasets import Dataset
from torch.utils.data import SequentialSampler

import kit
from kit.faults import On, break_weights_at, finite, logged, poisoned, same_run, trained
from robust_trainer import TrainingFault
from robust_trainer.weights.scan import scan
from tests.step.test_oom_split import SGD, assert_close
from tests.step.test_step import assert_step_2_changed_nothing

pytestmark = pytest.mark.gpu
GPU = {"use_cpu": False}
SET_UPS = {
    "fp32": {"optim": "adamw_torch"},
    "bf16": {"bf16": True, "optim": "adamw_torch"},
    "fused": {"bf16": True, "optim": "adamw_torch_fused"},
    "fp16": {"fp16": True, "optim": "adamw_torch"},
    "fp16 fused": {"fp16": True, "optim": "adamw_torch_fused"},
}
every_set_up = pytest.mark.parametrize("settings", SET_UPS.values(), ids=SET_UPS)


@pytest.fixture(autouse=True)
def _deterministic(monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


def with_scale(trainer, scale):
    if trainer.accelerator.scaler is not None:
        trainer.accelerator.scaler.load_state_dict(trainer.accelerator.scaler.state_dict() | {"scale": scale})
    return trainer


def run(kind, cls, scale=256.0, **settings):
    trainer = with_scale(kit.make(kind, cls=cls, model=kit.causal_lm(attention_dropout=0.1), **GPU, **settings), scale)
    trainer.train()
    assert trainer.model.device.type == "cuda"
    return trainer


@every_set_up
@pytest.mark.parametrize("kind", kit.KINDS)
def test_healthy_and_healed_runs_are_bit_identical(kind, settings):
    stock, healthy, healed = (
        run(kind, cls, gradient_accumulation_steps=2, **settings)
        for cls in (kit.trainer_class(kind, stock=True), kit.trainer_class(kind), poisoned(kind, {2}, once=True))
    )
    same_run(stock, healthy)
    same_run(stock, healed)
    assert [each.code for each in healthy.incidents if each.code != "data_summary"] == []
    assert kit.alarms(healed) == ["step_retried"]


@every_set_up
def test_containment(settings):
    assert_step_2_changed_nothing(with_scale(kit.make(cls=poisoned("Trainer", {2}), **GPU, **settings), 256.0))


@pytest.mark.parametrize("name", ["fp16", "fp16 fused"])
def test_routine_overflows_are_no_fault(name):
    classes = (kit.trainer_class("Trainer", stock) for stock in (True, False))
    stock, ours = (run("Trainer", cls, scale=2.0**32, max_steps=30, **SET_UPS[name]) for cls in classes)
    assert sum(not math.isfinite(norm) for norm in logged(ours, "grad_norm")) > 10
    assert kit.same(kit.weights(stock), kit.weights(ours))
    assert kit.said(ours) == []


def test_torch_compile():
    classes = kit.trainer_class("Trainer", stock=True), poisoned("Trainer", {2}, once=True), poisoned("Trainer", {2})
    stock, healed, skipped = (run("Trainer", cls, torch_compile=True, bf16=True) for cls in classes)
    same_run(stock, healed)
    assert kit.alarms(skipped) == ["step_skipped"] and finite(skipped)


@pytest.mark.parametrize("kind", ["Trainer", "SFTTrainer"])
def test_ligers_loss_is_covered(kind):
    pytest.importorskip("liger_kernel")
    model = kit.causal_lm(hidden_size=64)
    trainer = trained(kind, cls=poisoned(kind, {2}), model=model, use_liger_kernel=True, **GPU)
    assert "liger" in repr(model.model.norm.forward).lower()
    assert logged(trainer, "frac_non_finite_loss") == logged(trainer, "frac_non_finite_grad") == [0, 1, 0, 0]
    assert finite(trainer)


def test_a_rollout_never_trips_the_device_assert():
    with pytest.raises(TrainingFault, match="non_finite_weights"):
        trained("GRPOTrainer", callbacks=[break_weights_at(2)], **GPU)
    assert torch.ones(1, device="cuda").item() == 1


def test_packing_is_probed_on_the_device():
    trainer = trained("SFTTrainer", packing=True, max_length=32, bf16=True, **GPU)
    assert [each.code for each in trainer.incidents] == ["data_summary"]


def syncs(action):
    """The host syncs that CUDA itself reports while `action` has its debug mode on."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            action()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return sum("called a synchronizing" in str(each.message) for each in caught)


@pytest.mark.parametrize("name", ["fused", "fp16"])
@pytest.mark.parametrize("kind", kit.KINDS)
def test_a_healthy_step_has_one_sync_in_place_of_the_filters_four(kind, name):
    switch = On(
        step_end=lambda state, **_: torch.cuda.set_sync_debug_mode("warn" if state.global_step == 9 else "default")
    )

    def count(stock):
        cls, init = kit.trainer_class(kind, stock), {"callbacks": [switch]}
        return syncs(
            lambda: run(
                kind, cls, init=init, max_steps=11, logging_steps=99, gradient_accumulation_steps=2, **SET_UPS[name]
            )
        )

    assert count(False) - count(True) == 1 - 4 + (kind in kit.RL_KINDS)  # RL also scans its weights before a rollout


@pytest.mark.parametrize("kind", ["Trainer", "SFTTrainer"])
def test_memory_really_runs_out_and_the_step_is_split(kind):
    """The logits of the second batch take 1 GiB, which is all that the process may have."""
    rows = torch.randint(4, 64, (32, 512), generator=torch.Generator().manual_seed(0)).tolist()
    rows[:16] = [row[:8] for row in rows[:16]]
    data = Dataset.from_dict({"input_ids": rows, "labels": rows})

    def train(stock):
        model = kit.causal_lm(vocab_size=32_768, max_position_embeddings=512)
        loss = {"loss_type": "nll"} if kind == "SFTTrainer" else {}  # a loss that holds all logits at once
        settings = {"max_steps": 2, "per_device_train_batch_size": 16, **SGD, **GPU, **loss}
        trainer = kit.make(kind, stock=stock, model=model, data=data, **settings)
        trainer._get_train_sampler = lambda *_: SequentialSampler(data)
        trainer.train()
        return trainer

    expected = train(stock=True)
    torch.cuda.empty_cache()
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 2**30) / total)
    try:
        with pytest.raises(torch.OutOfMemoryError):
            train(stock=True)
        ours = train(stock=False)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert kit.alarms(ours) == ["out_of_memory"]
    assert_close(ours, expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_the_fused_scan_sees_one_bad_value_with_one_sync(dtype):
    tensors = {str(index): torch.ones(100_003, dtype=dtype, device="cuda") for index in range(200)}
    assert syncs(lambda: (torch.cuda.set_sync_debug_mode("warn"), scan(tensors, {}))) == 1
    tensors["7"][-1], tensors["150"][5] = math.nan, -math.inf
    assert scan(tensors, {}) == {"7": (1, 0), "150": (0, 1)}
