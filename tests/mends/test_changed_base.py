"""A base that was changed under an adapter. The model is loaded just as the message says, and its outputs compared."""

from pathlib import Path

import peft
import pytest
import safetensors.torch
import torch
import transformers
from peft.tuners.lora.corda import preprocess_corda

import kit
from kit.faults import lora, same_run, trained
from robust_trainer.upstream.versions import TRANSFORMERS_5
from robust_trainer.weights import changed_base
from robust_trainer.weights.tensor_files import write_tensors

IDS = torch.arange(4, 12)[None]
EXTRA = Path("final/unsaved_weights.safetensors")


def published(family="llama", dtype=torch.float32, **settings):
    if not Path("base").exists():
        kit.causal_lm(family, **settings).save_pretrained("base")
    return transformers.AutoModelForCausalLM.from_pretrained("base", dtype=dtype)


def saved(model, **settings):
    trainer = trained(model=model, max_steps=2, **settings)
    trainer.save_model("final")
    return trainer


def gives_back(loaded, trainer):
    ours, theirs = (model.eval()(input_ids=IDS).logits for model in (trainer.model, loaded))
    return torch.allclose(ours, theirs, atol=1e-6, rtol=0)


def as_told(trainer, base):
    (note,) = kit.incidents(trainer, "saved_model_differs")
    assert note.is_mended and kit.alarms(trainer) == []
    names = {"peft": peft, "safetensors": safetensors, "base": base}
    exec(note.message.partition("and run:\n")[2], names)
    return names["model"]


def initialised(init, base):
    torch.manual_seed(1)  # a load has another
    config = lora(init_lora_weights=init, **{"loftq_config": peft.LoftQConfig()} if init == "loftq" else {})
    if init == "corda":
        ids = torch.arange(4, 64)[None]
        preprocess_corda(base, config, run_model=lambda: base(input_ids=ids))
    return peft.get_peft_model(base, config)


@pytest.mark.parametrize(
    ("init", "base"),
    [
        ("pissa", published),
        ("pissa_niter_0", kit.causal_lm),
        ("olora", published),
        ("corda", published),
        pytest.param("loftq", published, marks=pytest.mark.skipif(not TRANSFORMERS_5, reason="that peft needs a GPU")),
    ],
)
def test_an_initialisation_that_rewrites_the_base(init, base):
    trainer = saved(initialised(init, base()), save_strategy="steps", save_steps=1)
    assert [each.is_mended for each in kit.incidents(trainer, "weights_not_saved")] == [True]
    assert gives_back(as_told(trainer, base()), trainer)
    assert len(safetensors.torch.load_file(EXTRA)) == 4 and not list(Path("out").rglob(EXTRA.name))


def merge_an_adapter(base):
    return peft.get_peft_model(base, lora(init_lora_weights=False, target_modules=["k_proj"])).merge_and_unload()


def set_one_row(base):
    base.get_input_embeddings().weight.data[5] = 0.01
    return base


@pytest.mark.parametrize(
    ("edit", "settings", "kept"),
    [
        (merge_an_adapter, {}, 2),
        (set_one_row, {"tie_word_embeddings": True}, 1),
        (set_one_row, {"family": "mixtral", "num_local_experts": 2}, 1),
    ],
)
def test_a_base_that_the_script_has_changed(edit, settings, kept):
    model = peft.get_peft_model(edit(published(**settings)), lora())
    assert [each.code for each in kit.make(model=model).check() if each.is_mended] == ["weights_not_saved"]
    trainer = saved(model)
    assert not gives_back(peft.PeftModel.from_pretrained(published(), "final"), trainer)
    assert gives_back(as_told(trainer, published()), trainer) and len(safetensors.torch.load_file(EXTRA)) == kept


def test_a_changed_base_under_a_learnt_prompt():
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    trainer = saved(peft.get_peft_model(set_one_row(published()), config))
    assert gives_back(as_told(trainer, published()), trainer)


def test_without_the_mend_it_is_a_warning_whose_remedy_works():
    def model():
        return initialised("pissa_niter_0", kit.causal_lm())

    trainer = saved(model(), guard={"mend": False})
    assert kit.alarms(trainer) == ["weights_not_saved", "saved_model_differs"] and not EXTRA.exists()
    assert not gives_back(peft.PeftModel.from_pretrained(kit.causal_lm(), "final"), trainer)
    remedied = saved(model())
    assert gives_back(as_told(remedied, kit.causal_lm()), remedied)
    same_run(remedied, trained(stock=True, model=model(), max_steps=2))


def test_a_base_that_is_saved_before_training_needs_no_mend():
    """That is the remedy where the engine does not gather the base."""
    model = initialised("pissa_niter_0", published())
    model.peft_config["default"].init_lora_weights = True
    model.save_pretrained("start")
    model.unload().save_pretrained("changed")
    load = transformers.AutoModelForCausalLM.from_pretrained
    remedied = saved(peft.PeftModel.from_pretrained(load("changed"), "start", is_trainable=True))
    assert kit.said(remedied) == [] and not EXTRA.exists()
    stock = trained(stock=True, model=initialised("pissa_niter_0", published()), max_steps=2)
    assert gives_back(peft.PeftModel.from_pretrained(load("changed"), "final"), stock)


@pytest.mark.parametrize("init", ["pissa", "olora"])
def test_large_layers_that_the_loader_rewrites_alike_are_not_kept(init, monkeypatch):
    monkeypatch.setattr(changed_base, "_MOST_REPEATABLE", 100)
    trainer = saved(initialised(init, published()))
    (note,) = kit.said(trainer)
    assert note.severity == "info" and "PeftModel.from_pretrained" in note.message and not EXTRA.exists()
    assert gives_back(peft.PeftModel.from_pretrained(published(), "final"), trainer)


def merge_and_unmerge(model):
    model.merge_adapter()
    model.unmerge_adapter()


@pytest.mark.parametrize(
    ("dtype", "before_save"),
    [
        (torch.float32, merge_and_unmerge),
        (torch.bfloat16, merge_and_unmerge),
        (torch.bfloat16, lambda model: model.float()),
        (torch.float32, lambda model: model.merge_adapter()),
    ],
    ids=["unmerged", "unmerged in bf16", "cast down and up", "merged"],
)
def test_a_base_that_is_the_published_one_is_quiet(dtype, before_save):
    model = peft.get_peft_model(published(dtype=dtype), lora(modules_to_save=["lm_head"]))
    trainer = trained(model=model, max_steps=2, learning_rate=1e-3)
    before_save(model)
    trainer.save_model("final")
    assert kit.incidents(trainer, "saved_model_differs") == [] and not EXTRA.exists()


@pytest.mark.stackless
def test_the_extra_file_is_one_that_safetensors_reads():
    tensors = {"a": torch.randn(3).bfloat16(), "b": torch.randn(2, 3).T, "c": torch.tensor(2.0).double()}
    write_tensors(tensors, Path("file"))
    assert kit.same(safetensors.torch.load_file("file"), tensors)
