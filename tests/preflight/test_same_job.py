"""The rehearsal runs the job that `train()` runs. Only the hardware and its kernels are stood in for."""

import math
import sys
from contextlib import contextmanager
from types import MethodType, SimpleNamespace

import pytest
import torch
import transformers
from datasets import Dataset
from transformers.models.llama import modeling_llama

import kit
from kit.faults import logged, same_run
from robust_trainer.launch.check_only import vet
from robust_trainer.preflight import memory
from tests.preflight.test_rehearsal import rehearsed


def rehearse_and_train(make):
    """The details of a healthy rehearsal, after which the run is stock's."""
    trainer = make()
    found = rehearsed(trainer)
    assert list(found) == ["rehearsal"], found
    trainer.train()
    stock = make(stock=True)
    stock.train()
    same_run(trainer, stock)
    return found["rehearsal"].details, trainer


def on_two_devices(trainer):
    trainer.args._n_gpu = 2
    trainer._train_batch_size = trainer.args.train_batch_size
    return trainer


@pytest.fixture
def replicas(monkeypatch):
    """Stands for DataParallel on two GPUs. It lists the rows that a replica got, and whether autocast was on."""
    passes = []

    def forward(self, **batch):
        halves = [{key: each.chunk(2)[half] for key, each in batch.items()} for half in (0, 1)]
        passes.extend((len(half["input_ids"]), torch.is_autocast_enabled("cpu")) for half in halves)
        return {"loss": torch.stack([self.module(**half).loss for half in halves])}

    monkeypatch.setattr(torch.nn.DataParallel, "forward", forward)
    return passes


def test_under_data_parallel_each_replica_gets_its_own_rows(replicas):
    def make(**more):
        return on_two_devices(kit.make(data=kit.dataset("Trainer", 8), max_steps=1, **more))

    details, trainer = rehearse_and_train(make)
    assert replicas == [(4, False)] * 2 * (3 + 1 + 1)  # the rehearsal's passes, then a step of each run
    assert details["first_loss"] == pytest.approx(logged(trainer, "loss")[0], rel=1e-3)


def test_each_device_has_its_peak(replicas, monkeypatch):
    reset = []
    monkeypatch.setattr(torch.cpu, "reset_peak_memory_stats", reset.append, raising=False)
    monkeypatch.setattr(torch.cpu, "max_memory_allocated", lambda device: (device.index + 1) * 10**9, raising=False)
    found = rehearsed(on_two_devices(kit.make()))["rehearsal"]
    assert found.details["peak_bytes_by_device"] == {"cpu:0": 10**9, "cpu:1": 2 * 10**9}
    assert found.details["peak_bytes"] == 2 * 10**9 and len(reset) == 2
    assert "1.0 GB on cpu:0, 2.0 GB on cpu:1" in found.message


@pytest.mark.stackless
def test_the_optimizers_state_lies_beside_its_weights():
    weights = [torch.empty(30), torch.empty(10, device="meta")]
    assert memory.optimizer_shares(weights, 320) == {torch.device("cpu"): 240, torch.device("meta"): 80}


@pytest.fixture
def liger(monkeypatch):
    """Stands for Liger's GPU kernels, and patches what it patches. It lists the calls of the kernels."""
    calls = []
    rotate = modeling_llama.apply_rotary_pos_emb

    def rope(*args, **kwargs):
        calls.append("rope")
        return rotate(*args, **kwargs)

    def norm(self, hidden):
        calls.append("norm")
        return type(self).forward(self, hidden)

    def apply(model):
        modeling_llama.apply_rotary_pos_emb = rope
        model.model.norm.forward = MethodType(norm, model.model.norm)

    monkeypatch.setattr(modeling_llama, "apply_rotary_pos_emb", rotate)
    monkeypatch.setitem(sys.modules, "liger_kernel", SimpleNamespace())
    monkeypatch.setitem(
        sys.modules, "liger_kernel.transformers", SimpleNamespace(_apply_liger_kernel_to_instance=apply)
    )
    asking = sys.modules.get("transformers.integrations.liger", transformers.trainer)
    monkeypatch.setattr(asking, "is_liger_kernel_available", lambda: True)
    return calls


def test_ligers_kernels_run_and_are_as_before_afterwards(liger):
    trainer = kit.make(use_liger_kernel=True)

    def patches():
        return modeling_llama.apply_rotary_pos_emb, vars(trainer.model.model.norm).get("forward")

    before = patches()
    assert list(rehearsed(trainer)) == ["rehearsal"]
    assert liger[:9] == ["rope", "rope", "norm"] * 3
    assert patches() == before


def test_activations_are_offloaded():
    saved = []

    class Offloader(torch.autograd.graph.saved_tensors_hooks):
        """Stands for TRL's, which needs a GPU's streams."""

        def __init__(self):
            self.tracker = []
            super().__init__(lambda each: self.tracker.append(1) or saved.append(1) or each.detach(), lambda each: each)

    trainer = kit.make("SFTTrainer")
    kept = rehearsed(trainer)["rehearsal"].details["peak_bytes"]
    trainer.maybe_activation_offload_context = offloader = Offloader()
    assert rehearsed(trainer)["rehearsal"].details["peak_bytes"] < kept
    assert saved and offloader.tracker == []


def test_mixed_precision_is_the_runs_and_leaves_no_trace():
    def make(**more):
        return kit.make(data=kit.dataset("Trainer", 4), bf16=True, max_steps=2, **more)

    details, trainer = rehearse_and_train(make)
    assert details["first_loss"] == pytest.approx(logged(trainer, "loss")[0], abs=1e-3)


def test_a_scripts_own_step_is_left_out_and_named():
    class Editing(kit.trainer_class("Trainer")):
        def training_step(self, model, *args, **kwargs):
            model.lm_head.weight.data.mul_(0.5)
            return super().training_step(model, *args, **kwargs)

    trainer = kit.make(cls=Editing)
    before = kit.weights(trainer)
    found = rehearsed(trainer)
    assert "training_step" in found["check_skipped"].message and "rehearsal" in found
    assert kit.same(before, kit.weights(trainer))


def classifier(**more):
    """It has no padding token until `train()` gives it the tokenizer's."""
    config = kit.causal_lm(pad_token_id=None, num_labels=3).config
    rows = kit.dataset("Trainer").to_dict() | {"labels": [number % 3 for number in range(32)]}
    model = transformers.AutoModelForSequenceClassification.from_config(config)
    return kit.make(model=model, data=Dataset.from_dict(rows), **more)


def preferences(**more):
    columns = {name: kit.sentences(16, seed) for seed, name in enumerate(("prompt", "chosen", "rejected"))}
    return kit.make("DPOTrainer", data=Dataset.from_dict(columns), init={"ref_model": kit.causal_lm()}, **more)


@pytest.mark.parametrize(("make", "choices"), [(kit.make, 64), (classifier, 3), (preferences, 2)])
def test_the_first_loss_stands_beside_chance(make, choices, capsys):
    trainer = make(gradient_accumulation_steps=4)
    said = kit.said(trainer.check(rehearse=True))
    found = {each.code: each for each in said if "rehearsal" in each.details.get("check", "rehearsal")}
    assert list(found) == ["rehearsal"], found
    details = found["rehearsal"].details
    assert details["chance_loss"] == math.log(choices)
    assert 0.85 < details["first_loss"] / math.log(choices) < 1.1  # transformers 4 divides 8 tokens' loss by 9
    assert f"(ln {choices})" in found["rehearsal"].message
    vet(trainer)
    loss, chance = capsys.readouterr().out.split("First loss\n")[1].split(", where a uniform guess has ")
    assert float(loss) == pytest.approx(math.log(choices), rel=0.1) and f"(ln {choices})" in chance


def test_without_a_rehearsal_the_scripts_loss_is_not_called(capsys):
    calls = []
    vet(kit.make(init={"compute_loss_func": lambda *_, **__: calls.append(1)}))
    assert calls == [] and "Not computed, because it would run the script's own code" in capsys.readouterr().out


@contextmanager
def deterministic():
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def split_over_two_gpus():
    kit.causal_lm(hidden_size=256, attention_dropout=0.1).save_pretrained("base")
    first = dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "model.layers.0"], 0)
    second = dict.fromkeys(["model.layers.1", "model.norm", "lm_head"], 1)
    return transformers.AutoModelForCausalLM.from_pretrained("base", device_map=first | second)


@pytest.mark.gpu
@pytest.mark.parametrize("set_up", ["liger", "offloading", "fp16", "data parallel", "device_map"])
def test_on_gpus_the_peak_is_the_runs(set_up, monkeypatch):
    if set_up in ("data parallel", "device_map") and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    if set_up == "liger":
        pytest.importorskip("liger_kernel")
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    settings = {
        "liger": {"use_liger_kernel": True},
        "offloading": {"activation_offloading": True},
        "fp16": {"fp16": True},
    }
    rows = Dataset.from_dict({"input_ids": [list(range(4, 64)) * 4] * 64, "labels": [list(range(4, 64)) * 4] * 64})

    def make(**more):
        model = split_over_two_gpus() if set_up == "device_map" else kit.causal_lm(hidden_size=256)
        kind = "SFTTrainer" if set_up == "offloading" else "Trainer"
        more |= {"use_cpu": False, "per_device_train_batch_size": 32, "gradient_accumulation_steps": 2}
        return kit.make(kind, model=model, data=rows, **settings.get(set_up, {}), **more)

    with deterministic():
        details, _ = rehearse_and_train(make)
        trainer = make()
        peaks = rehearsed(trainer)["rehearsal"].details["peak_bytes_by_device"]
        for device in peaks:
            torch.cuda.reset_peak_memory_stats(device)
        trainer.train()
    assert len(details["peak_bytes_by_device"]) == (2 if set_up == "device_map" else trainer.args.n_gpu)
    assert peaks == pytest.approx({device: torch.cuda.max_memory_allocated(device) for device in peaks}, rel=0.2)
