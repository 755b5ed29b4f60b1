"""The rehearsal saves the model, loads it, and compares the outputs."""

import shutil
import tempfile
from pathlib import Path
from types import SimpleNamespace

import peft
import pytest
import torch
import transformers

import kit
from kit.faults import lora
from robust_trainer.preflight import memory
from robust_trainer.upstream.versions import TRANSFORMERS_5
from tests.mends.test_changed_base import initialised
from tests.preflight.test_rehearsal import files, rehearsed
from tests.stacks.test_qlora import quantized

pytestmark = pytest.mark.filterwarnings("ignore:MatMul8bitLt")


def load(folder="base", **settings):
    if not Path(folder).exists():
        kit.causal_lm(initializer_range=0.2).save_pretrained(folder)
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **settings)


def adapted(base=None, **settings):
    return peft.get_peft_model(base or load(), lora(**settings))


def resized():
    model = load()
    model.resize_token_embeddings(72, mean_resizing=False)
    return adapted(model)


def with_added_adapter():
    model = load()
    model.add_adapter(lora())
    return model


class Wrapper(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = load()

    def forward(self, input_ids, labels, attention_mask=None):
        return self.inner(input_ids=input_ids, labels=labels, attention_mask=attention_mask)


HEALTHY = {
    "bf16": lambda: load(dtype=torch.bfloat16),
    "cast after loading": lambda: adapted(load().to(torch.bfloat16)),
    "experts": lambda: kit.causal_lm("mixtral", num_local_experts=4),
    "a trained head": lambda: adapted(modules_to_save=["lm_head"]),
    "more tokens": resized,
    "add_adapter": with_added_adapter,
    "pissa": lambda: adapted(init_lora_weights="pissa"),
    "a soft prompt": lambda: peft.get_peft_model(
        load(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    ),
    "a module of the script's": Wrapper,
    "nf4": lambda: adapted(peft.prepare_model_for_kbit_training(quantized("nf4"))),
    "int8": lambda: adapted(quantized("int8")),
}


@pytest.mark.parametrize("name", HEALTHY)
def test_a_sound_save_passes_and_nothing_stays(name, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", tempfile.mkdtemp(dir=tmp_path))
    trainer = kit.make(model=HEALTHY[name]())
    before = kit.weights(trainer), files().keys()
    found = [each for each in rehearsed(trainer).values() if each.code != "rehearsal"]
    mended = ["weights_not_saved"] * (name == "pissa")
    assert [each.code if each.is_mended else str(each) for each in found] == mended
    assert kit.same(before, (kit.weights(trainer), files().keys()))


def changed_buffer(model):
    model.model.rotary_emb.inv_freq *= 8
    return model


def changed_base(model):
    model.model.layers[0].mlp.down_proj.weight.data *= 1.5
    return model


def rescaled_adapter():
    """A new adapter is zero, so its scale shows only once it has moved."""
    model = adapted()
    for layer in model.modules():
        if isinstance(layer, peft.tuners.lora.LoraLayer):
            layer.scale_layer(4)
    return model


def trained_outside_adapter():
    model = adapted()
    model.base_model.model.model.norm.weight.requires_grad_(True)
    return model


FAULTY = {
    "a buffer": (lambda: changed_buffer(load()), "inv_freq"),
    "a buffer in bf16": (lambda: changed_buffer(load(dtype=torch.bfloat16)), "inv_freq"),
    "a setting that came too late": (lambda: late_setting(load()), "other outputs"),
    "a setting under an adapter": (lambda: adapted(load(hidden_act="relu")), "differs in hidden_act"),
    "the base": (lambda: adapted(changed_base(load())), "down_proj"),
    "a quantized base": (lambda: adapted(changed_norm(quantized("nf4"))), "model.norm"),
    "the adapter's scale": (rescaled_adapter, "other outputs"),
    "a weight that will be trained": (trained_outside_adapter, "model.norm"),
}


def late_setting(model):
    model.config.hidden_act = "relu"
    return model


def changed_norm(model):
    model.model.norm.weight.data *= 1.05
    return model


@pytest.mark.parametrize("name", FAULTY)
def test_what_a_save_loses_is_named(name):
    build, words = FAULTY[name]
    found = rehearsed(kit.make(model=build(), guard={"mend": False}))["saved_model_differs"]
    assert found.severity == "warning" and words in found.message


@pytest.mark.parametrize("init", ["pissa_niter_0", "corda", "loftq", True])
def test_a_changed_base_that_the_mend_keeps_is_no_warning(init):
    if init == "loftq" and not TRANSFORMERS_5:
        pytest.skip("that peft needs a GPU")
    model = adapted(changed_base(load())) if init is True else initialised(init, load())
    found = rehearsed(kit.make(model=model))
    assert list(found) == ["weights_not_saved", "rehearsal"] and found["weights_not_saved"].is_mended
    changed_buffer(model.get_base_model())  # which no save keeps
    assert rehearsed(kit.make(model=model))["saved_model_differs"].severity == "warning"


def test_the_remedies_work():
    changed_base(load(hidden_act="relu")).save_pretrained("changed")
    assert list(rehearsed(kit.make(model=adapted(load("changed"))))) == ["rehearsal"]
    assert list(rehearsed(kit.make(model=load(hidden_act="relu")))) == ["rehearsal"]


def test_a_scripts_own_save_runs_but_reaches_neither_the_weights_nor_output_dir_nor_the_hub():
    saves = []

    class Merging(kit.trainer_class("Trainer")):
        def save_model(self, output_dir=None, _internal_call=False):
            saves.append(output_dir)
            self.model.merge_and_unload().save_pretrained(self.args.output_dir)
            self.push_to_hub()

        def push_to_hub(self, **_):
            saves.append("pushed")

    trainer = kit.make(cls=Merging, model=adapted())
    before = kit.weights(trainer), files()
    assert list(rehearsed(trainer)) == ["rehearsal"] and len(saves) == 1
    assert kit.same(before, (kit.weights(trainer), files())) and trainer.args.output_dir == "out"


def test_a_save_that_raises_is_found():
    model = load()
    model.generation_config.temperature = 0.5  # without do_sample, which save_pretrained refuses
    assert rehearsed(kit.make(model=model))["rehearsal_failed"].details["part"] == "the save of the model"


@pytest.mark.stackless
@pytest.mark.parametrize("lacking", ["memory", "disk", "files", "a base"])
def test_it_says_where_it_cannot_load(lacking, monkeypatch):
    model = adapted(kit.causal_lm() if lacking == "a base" else changed_buffer(load()))
    if lacking == "memory":
        monkeypatch.setattr(memory.psutil, "virtual_memory", lambda: SimpleNamespace(available=1000))
    if lacking == "disk":
        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=100))
    if lacking == "files":
        Path("base/model.safetensors").unlink()
    found = rehearsed(kit.make(model=model, guard={"severity": {"weights_not_saved": "ignore"}}))
    assert list(found) == ["rehearsal", "check_skipped"] and "loading the saved model" in found["check_skipped"].message
