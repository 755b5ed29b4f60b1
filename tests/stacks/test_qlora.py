"""Adapters on a model that bitsandbytes has quantized."""

from pathlib import Path

import pytest
import torch
import transformers
from peft import PeftModel, get_peft_model, prepare_model_for_kbit_training
from safetensors.torch import load_file, save_file

import kit
from kit import planted
from kit.faults import break_weights_at, finite, lora, poisoned, same_run, trained
from robust_trainer.checkpoints.saved_tensors import flaw
from robust_trainer.guard.context import Context, Memory

SAVING = {"save_strategy": "steps", "save_steps": 2}
FORMATS = {
    "nf4": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
    "nf4 stored as bf16": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_quant_storage": "bfloat16"},
    "int8": {"load_in_8bit": True},
}
pytestmark = pytest.mark.filterwarnings("ignore:MatMul8bitLt")


def quantized(name):
    kit.causal_lm(hidden_size=64, intermediate_size=128).save_pretrained("base")
    config = transformers.BitsAndBytesConfig(**FORMATS[name])
    return transformers.AutoModelForCausalLM.from_pretrained("base", quantization_config=config, device_map="cpu")


@pytest.fixture(params=FORMATS)
def run(request):
    def run(**settings):
        return trained("SFTTrainer", model=quantized(request.param), init={"peft_config": lora()}, **settings)

    return run


def adapters(trainer):
    return {name: each.detach().clone() for name, each in trainer.model.named_parameters() if each.requires_grad}


def test_a_healthy_run_is_quiet_and_equal_to_stock(run):
    stock, ours = run(stock=True, output_dir="stock", **SAVING), run(**SAVING)
    ours.save_model("final")
    assert kit.same(adapters(stock), adapters(ours)) and kit.said(ours) == []
    assert kit.same(stock.optimizer.state_dict(), ours.optimizer.state_dict())


def test_a_step_is_skipped(run):
    skipped = run(cls=poisoned("SFTTrainer", {2}), max_steps=2)
    assert kit.alarms(skipped) == ["step_skipped"]
    assert kit.same(adapters(skipped), adapters(run(stock=True, max_steps=1)))


def test_a_step_is_healed(run):
    healed = run(cls=poisoned("SFTTrainer", {2}, once=True))
    assert kit.alarms(healed) == ["step_retried"] and kit.same(adapters(healed), adapters(run(stock=True)))


def test_learning_goes_on_after_a_rollback(run):
    trainer = run(guard={"max_rollbacks": 1}, callbacks=[break_weights_at(4)], max_steps=8, **SAVING)
    assert "rolled_back" in kit.alarms(trainer) and all(each.isfinite().all() for each in adapters(trainer).values())
    held = {id(each) for group in trainer.optimizer.param_groups for each in group["params"]}
    assert held == {id(each) for each in trainer.model.parameters() if each.requires_grad}
    earlier, later = (load_file(f"out/checkpoint-{step}/adapter_model.safetensors") for step in (6, 8))
    assert not any(torch.equal(earlier[name], later[name]) for name in earlier)


def test_a_resume_is_quiet_and_equal_to_stocks(run):
    run(**SAVING)
    stock, ours = (
        run(stock=stock, resume="out/checkpoint-2", output_dir=str(stock), **SAVING) for stock in (True, False)
    )
    assert kit.same(adapters(stock), adapters(ours)) and kit.said(ours) == []


def test_the_proof_finds_an_altered_adapter(run, monkeypatch):
    trainer, save = run(), PeftModel.save_pretrained

    def lossy(model, folder, **settings):
        save(model, folder, **settings)
        saved = load_file(file := f"{folder}/adapter_model.safetensors")
        save_file({name: each * ("lora_B" not in name) for name, each in saved.items()}, file)

    monkeypatch.setattr(PeftModel, "save_pretrained", lossy)
    trainer.save_model("final")
    assert kit.alarms(trainer) == ["saved_model_differs"]


@pytest.mark.parametrize("name", ["nf4", "int8"])
def test_a_model_that_the_script_prepares_under_the_plain_trainer(name):
    def run(stock):
        model = get_peft_model(prepare_model_for_kbit_training(quantized(name)), lora())
        return trained(stock=stock, model=model, output_dir=str(stock), **SAVING)

    stock, ours = run(True), run(False)
    same_run(stock, ours)
    assert kit.said(ours) == [] and finite(ours)


@pytest.mark.parametrize("name", ["nf4", "int8"])
def test_the_probes_hold_on_a_pretrained_model(name):
    def run(fault=None, **settings):
        model = planted.model(quantization_config=transformers.BitsAndBytesConfig(**FORMATS[name]), device_map="cpu")
        transformers.set_seed(0)
        model = get_peft_model(model, lora(lora_dropout=0.1))
        return trained(model=model, **planted.settings(fault), **settings)

    stock = run(stock=True)
    ours = run()
    assert kit.same(adapters(stock), adapters(ours)) and kit.said(ours) == []
    assert [planted.outcome(run(fault), fault) for fault in planted.CODES] == ["named", "named"]


def test_packed_bits_that_read_as_nan_are_no_fault_where_the_weight_has_lost_its_quant_state():
    """FSDP replaces each weight by a plain parameter. Only the layer still knows that it is quantized."""
    model = get_peft_model(quantized("nf4 stored as bf16"), lora())
    layer = model.get_base_model().model.layers[0].mlp.up_proj
    layer.weight = torch.nn.Parameter(layer.weight.data.clone(), requires_grad=False)
    layer.weight.data.view(torch.int16)[0] = -1
    assert layer.weight.isnan().any()
    save_file({name: each for name, each in model.state_dict().items() if "up_proj" in name}, "model.safetensors")

    trainer = kit.make(model=model)
    assert kit.said(trainer.check()) == []
    assert flaw(Context(trainer, trainer.guard, [], Memory()), [Path("model.safetensors")]) is None
