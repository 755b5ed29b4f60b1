"""Each remedy for the model's set-up is applied as its message words it. The fault must go, and nothing else change."""

import re

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import kit
from kit import heads
from kit.faults import logged, lora, same_run, trained
from robust_trainer import TrainingFault

IDS = torch.arange(4, 12)[None]


def same_outputs(left, right):
    return torch.allclose(left.eval()(input_ids=IDS).logits, right.eval()(input_ids=IDS).logits, atol=1e-5)


def message(trainer, code):
    return next(each.message for each in trainer.check() if each.code == code)


def trainable_values(model):
    return sum(weight.numel() for weight in model.parameters() if weight.requires_grad)


def bert():
    transformers.set_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    return transformers.BertForSequenceClassification(transformers.BertConfig(vocab_size=64, **sizes))


CLASSIFYING = {"target_modules": ["query"], "task_type": "SEQ_CLS"}


@pytest.mark.parametrize(
    ("base", "config", "unfrozen", "remedy"),
    [
        (bert, CLASSIFYING, ["bert.pooler.dense"], "'pooler.dense'"),
        (kit.causal_lm, {}, ["model.norm"], "['model.norm']"),
        (kit.causal_lm, {"modules_to_save": ["lm_head"]}, ["model.layers.1.mlp.up_proj"], "'layers.1.mlp.up_proj'"),
        (kit.causal_lm, {}, [f"model.layers.{at}.input_layernorm" for at in range(2)], "['input_layernorm']"),
    ],
)
def test_modules_to_save_trains_the_same_weights_and_saves_them(base, config, unfrozen, remedy):
    data = heads.labelled([row % 2 for row in range(16)]) if base is bert else None
    model = peft.get_peft_model(base(), lora(**config))
    for name in unfrozen:
        model.get_base_model().get_submodule(name).requires_grad_(True)
    faulty = trained(model=model, data=data)
    faulty.save_model("faulty")
    told = {re.search(r"modules_to_save=(\[.*\])", each.message)[1] for each in faulty.incidents if "sav" in each.code}
    (names,) = told
    assert remedy in names

    remedied = trained(model=peft.get_peft_model(base(), lora(**config | {"modules_to_save": eval(names)})), data=data)
    remedied.save_model("final")
    assert kit.alarms(remedied) == [] and trainable_values(remedied.model) == trainable_values(model)
    assert same_outputs(peft.PeftModel.from_pretrained(base(), "final"), model)


@pytest.mark.parametrize(
    "name",
    ["model.layers.0.self_attn.k_proj.bias", "model.layers.0.self_attn.q_proj.base_layer.bias", "lm_head.weight"],
)
def test_what_modules_to_save_cannot_name_is_left_to_the_extra_file(name):
    def base():
        return kit.causal_lm(attention_bias=True, tie_word_embeddings=True)

    model = peft.get_peft_model(base(), lora())
    model.get_base_model().get_parameter(name).requires_grad_(True)
    trainer = trained(model=model)
    assert "modules_to_save=" not in message(trainer, "weights_not_saved")
    trainer.save_model("final")
    loaded = peft.PeftModel.from_pretrained(base(), "final")
    loaded.load_state_dict(load_file("final/unsaved_weights.safetensors"), strict=False)
    assert same_outputs(loaded, model)


def test_a_save_to_an_empty_folder_leaves_the_earlier_adapter_behind():
    peft.get_peft_model(kit.causal_lm(), lora()).save_pretrained("used")
    trainer = trained(max_steps=1)
    trainer.save_model("used")
    assert "Save to an empty folder" in kit.incidents(trainer, "saved_model_differs")[0].message
    trainer.save_model("empty")
    assert kit.alarms(trainer) == ["saved_model_differs"]
    assert same_outputs(transformers.AutoModelForCausalLM.from_pretrained("empty"), trainer.model)


def test_untying_keeps_the_head_and_lets_the_adapter_be_merged():
    kit.causal_lm(tie_word_embeddings=True).save_pretrained("base")

    def base(code=""):
        model = transformers.AutoModelForCausalLM.from_pretrained("base")
        exec(code, {"model": model, "torch": torch})
        transformers.set_seed(0)
        return model

    def merged(code):
        peft.PeftModel.from_pretrained(base(code), "final").merge_and_unload().save_pretrained("merged")
        return transformers.AutoModelForCausalLM.from_pretrained("merged")

    config = {"target_modules": ["q_proj", "lm_head"]}
    faulty = trained(model=peft.get_peft_model(base(), lora(**config)))
    untie = message(faulty, "adapter_misconfigured").splitlines()[-1]
    remedied = trained(model=peft.get_peft_model(base(untie), lora(**config)))
    remedied.save_model("final")
    assert kit.alarms(remedied) == [] and logged(remedied, "loss") == logged(faulty, "loss")
    assert same_outputs(merged(untie), remedied.model)


@pytest.mark.stackless
def test_the_suggested_spelling_adapts_just_that_module():
    faulty = kit.make(model=peft.get_peft_model(kit.causal_lm(), lora(target_modules=["q_proj", "gate_prj"])))
    meant = re.search(r'Did you mean "(.*)"', message(faulty, "adapter_misconfigured"))[1]
    remedied = kit.make(model=peft.get_peft_model(kit.causal_lm(), lora(target_modules=["q_proj", meant])))
    added = set(remedied.model.targeted_module_names) - set(faulty.model.targeted_module_names)
    assert remedied.check() == [] and added == {f"model.layers.{at}.mlp.gate_proj" for at in range(2)}


@pytest.mark.parametrize(
    ("wrap", "code"),
    [
        (lambda model: model, "nothing_trainable"),
        (lambda model: peft.get_peft_model(model, lora()), "adapter_misconfigured"),
    ],
    ids=["frozen", "wrapped again"],
)
def test_an_adapter_that_is_loaded_as_trainable_goes_on_from_where_it_was(wrap, code):
    first = trained(model=peft.get_peft_model(kit.causal_lm(), lora()), max_steps=2)
    first.save_model("first")
    faulty = kit.make(model=wrap(peft.PeftModel.from_pretrained(kit.causal_lm(), "first")))
    assert "is_trainable=True" in message(faulty, code)
    model = peft.PeftModel.from_pretrained(kit.causal_lm(), "first", is_trainable=True)
    assert same_outputs(model, first.model) and trainable_values(model) == trainable_values(first.model)
    assert kit.alarms(trained(model=model)) == [] and not same_outputs(model, first.model)


@pytest.mark.stackless
def test_a_layer_that_is_unfrozen_is_the_only_one_to_move():
    model = kit.causal_lm().requires_grad_(False)
    assert "requires_grad_(True)" in message(kit.make(model=model), "nothing_trainable")
    model.lm_head.requires_grad_(True)
    trainer = trained(model=model)
    before = kit.causal_lm().state_dict()
    assert [name for name, weight in kit.weights(trainer).items() if not weight.equal(before[name])] == [
        "lm_head.weight"
    ]
    assert kit.alarms(trainer) == []


@pytest.mark.stackless
def test_an_optimizer_that_is_built_from_the_trainers_model():
    def run(is_own, **settings):
        model = kit.causal_lm()
        optimizer = torch.optim.AdamW((model if is_own else kit.causal_lm()).parameters())
        return trained(model=model, init={"optimizers": (optimizer, None)}, **settings)

    with pytest.raises(TrainingFault, match="Build it from the parameters of the model"):
        run(is_own=False)
    remedied = run(is_own=True)
    assert kit.alarms(remedied) == []
    same_run(remedied, run(is_own=True, stock=True))
