import math
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import kit
from kit.faults import On, break_weights_at, lora, trained
from robust_trainer import TrainingFault
from robust_trainer.weights.scan import scan

SAVING = {"save_strategy": "steps", "save_steps": 2, "save_total_limit": 2, "max_steps": 10}


def saved():
    files = Path("out").rglob("model.safetensors")
    return {file.parent.name: all(each.isfinite().all() for each in load_file(file).values()) for file in files}


def test_stock_rotates_its_good_checkpoints_away():
    trained(stock=True, callbacks=[break_weights_at(6)], **SAVING)
    assert saved() == {"checkpoint-8": False, "checkpoint-10": False}


@pytest.mark.parametrize("step", [5, 6], ids=["found by a skip", "found before a save"])
def test_bad_weights_are_named_and_never_saved(step):
    trainer = kit.make(**SAVING)
    trainer.add_callback(break_weights_at(step))
    with pytest.raises(TrainingFault) as raised:
        trainer.train()
    incident = raised.value.incident
    assert (incident.code, incident.step) == ("non_finite_weights", 6)
    assert incident.details["tensors"] == ["lm_head.weight"]
    assert incident.details["last_good_checkpoint"] == "out/checkpoint-4"
    with pytest.raises(TrainingFault, match="checkpoint-4"):
        trainer.save_model()
    assert saved() == {"checkpoint-2": True, "checkpoint-4": True}


def test_lowered_to_a_warning_they_are_still_not_saved():
    saves = []
    callbacks = [break_weights_at(6), On(save=lambda state, **_: saves.append(state.global_step))]
    trainer = trained(callbacks=callbacks, guard={"severity": {"non_finite_weights": "warning"}}, **SAVING)
    trainer.save_model()
    assert saved() == {"checkpoint-2": True, "checkpoint-4": True}
    assert saves == [2, 4]


def test_they_are_not_pushed():
    trainer = kit.make()
    trainer.hub_model_id = "nobody/nothing"
    trainer.model.lm_head.weight.data[0, 0] = math.nan
    with pytest.raises(TrainingFault, match="lm_head"):
        trainer.push_to_hub()


def test_the_end_of_the_run_is_scanned():
    with pytest.raises(TrainingFault, match=r"non_finite_weights\] step 4"):
        trained(callbacks=[break_weights_at(4, math.inf)])


def test_fp16_weights_under_adam_are_caught_after_the_first_update():
    with pytest.raises(TrainingFault, match=r"(?s)step 1: .*fp16 weights under Adam"):
        trained(model=kit.causal_lm().half(), optim="adamw_torch")


@pytest.mark.parametrize("kind", kit.RL_KINDS)
def test_a_rollout_never_sees_bad_weights(kind):
    with pytest.raises(RuntimeError, match="probability tensor"):
        trained(kind, stock=True, callbacks=[break_weights_at(2)])
    with pytest.raises(TrainingFault, match=r"non_finite_weights\] step 2"):
        trained(kind, callbacks=[break_weights_at(2)])


def with_extra(values, trainable):
    model = kit.causal_lm()
    model.extra = torch.nn.Parameter(torch.tensor(values), requires_grad=trainable)
    return model


def test_at_the_start_nan_is_an_error_only_where_it_is_trainable():
    with pytest.raises(TrainingFault, match=r"step 0: .*extra"):
        trained(model=with_extra([math.nan], True))
    assert kit.alarms(trained(model=with_extra([math.nan], False), **SAVING)) == ["non_finite_weights"]


def test_infinities_by_design_are_quiet_and_new_ones_are_not():
    trainer = trained(model=with_extra([0, -math.inf], True), **SAVING)
    trainer.save_model()
    assert kit.said(trainer) == []
    assert kit.alarms(trained(model=with_extra([0, -math.inf], True), resume=True, **SAVING)) == []
    with pytest.raises(TrainingFault, match="extra"):
        trained(
            model=with_extra([0, -math.inf], True), callbacks=[break_weights_at(2, math.inf, lambda model: model.extra)]
        )


def test_a_frozen_base_is_scanned_under_lora():
    pick = lambda model: model.get_input_embeddings().weight  # noqa: E731
    with pytest.raises(TrainingFault, match=r"(?s)embed_tokens.*no optimizer touches"):
        trained("SFTTrainer", init={"peft_config": lora()}, callbacks=[break_weights_at(2, pick=pick)])


def test_the_scan_copes_with_every_kind_of_tensor():
    packed = torch.full((4,), math.nan, dtype=torch.bfloat16)
    packed.quant_state = object()
    tensors = {
        "meta": torch.empty(3, device="meta"),
        "int8": torch.ones(3, dtype=torch.int8),
        "float8": torch.ones(3).to(torch.float8_e4m3fn),
        "empty": torch.empty(0),
        "sparse": torch.eye(2).to_sparse(),
        "packed": packed,
        "large": torch.full((9,), 6e4, dtype=torch.float16),
        "huge": torch.full((9,), torch.finfo(torch.float32).min),
        "scalar": torch.tensor(math.inf, dtype=torch.float64),
        "bad": torch.tensor([math.nan, math.nan, -math.inf, 1], dtype=torch.bfloat16),
    }
    assert scan(tensors, {}) == {"scalar": (0, 1), "bad": (2, 1)}


def test_a_device_that_cannot_scan_says_so_and_trains_on(monkeypatch):
    def unsupported(*_):
        raise NotImplementedError("no such kernel on this device")

    monkeypatch.setattr(torch.Tensor, "count_nonzero", unsupported)
    trainer = trained(model=with_extra([-math.inf], False), **SAVING)
    assert [each.details["check"] for each in kit.said(trainer)] == ["The weight scan"]
    assert len(saved()) == 2
    assert [each.details["check"] for each in kit.said(trainer.check())] == ["The weight scan"]
