"""The proof of the saved model. Where it can be, its verdict is held against what a real load gives."""

import copy
import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers
from datasets import Dataset
from safetensors.torch import load_file, save_file

import kit
from kit.faults import On, lora, trained
from robust_trainer import Trainer, TrainingFault
from robust_trainer.checkpoints.inspect import inspect
from robust_trainer.upstream.versions import TRANSFORMERS_5

SAVING = {"save_strategy": "steps", "save_steps": 2}
IDS = torch.arange(4, 12)[None]
FAMILIES = {
    "llama": {},
    "qwen2": {"tie_word_embeddings": True},
    "gpt2": {},
    "gpt_neox": {},
    "mixtral": {"num_local_experts": 12, "num_experts_per_tok": 2},
    "qwen3_moe": {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 8},
}
UP = "model.layers.1.mlp.up_proj.weight"


def logits(model):
    return model.eval()(input_ids=IDS).logits


def verdicts(trainer):
    """A proof that steps aside is not one that holds."""
    skipped = [each for each in kit.incidents(trainer, "check_skipped") if "proof" in each.message]
    return kit.incidents(trainer, "saved_model_differs") + skipped


def saved(model=None, **settings):
    trainer = trained(model=model, **settings)
    trainer.save_model("final")
    return trainer


def writing(model, edit=None, **options):
    """Has the model saved with these options, and then the tensors of each file passed through `edit`."""
    original = model.save_pretrained

    def save_pretrained(folder, **kwargs):
        original(folder, **kwargs | options)
        for file in Path(folder).glob("*model*.safetensors") if edit else ():
            save_file(edit({name: each.clone() for name, each in load_file(file).items()}), file, {"format": "pt"})

    model.save_pretrained = save_pretrained
    return model


def with_unfrozen_norm():
    model = peft.get_peft_model(kit.causal_lm(), lora())
    model.base_model.model.model.norm.requires_grad_(True)
    return model


@pytest.mark.parametrize("shard", ["5GB", "6KB"])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_whole_model_is_proved(family, shard):
    trainer = saved(writing(kit.causal_lm(family, **FAMILIES[family]), max_shard_size=shard), **SAVING)
    assert verdicts(trainer) == [] and kit.alarms(trainer) == []
    # Weights that are mapped from a file lie off alignment, which can change a product's last bit. A copy's do not.
    loaded = copy.deepcopy(transformers.AutoModelForCausalLM.from_pretrained("final"))
    assert logits(loaded).equal(logits(trainer.model))
    assert Path("final/model.safetensors.index.json").exists() == (shard == "6KB")


@pytest.mark.parametrize("family", FAMILIES)
def test_one_altered_value_is_found_in_any_tensor(family):
    trainer = saved(kit.causal_lm(family, **FAMILIES[family]))
    names = sorted(load_file("final/model.safetensors"))

    def alter(tensors):
        tensors[name].view(-1)[-1] += 1e-3
        return tensors

    writing(trainer.model, alter)
    for name in names[:: len(names) // 8]:
        trainer.incidents.clear()
        trainer.save_model("final")
        (incident,) = verdicts(trainer)
        assert len(incident.details["altered"]) == 1, name


def test_experts_that_change_places_are_found():
    def swap(tensors):
        first, second = (f"model.layers.0.block_sparse_moe.experts.{each}.w1.weight" for each in (2, 10))
        return tensors | {first: tensors[second], second: tensors[first]}

    (incident,) = verdicts(saved(writing(kit.causal_lm("mixtral", **FAMILIES["mixtral"]), swap)))
    assert all("experts" in name for name in incident.details["altered"]) and incident.details["altered"]


EDITS = {
    "empty": (lambda _: {}, "is empty"),
    "missing": (lambda tensors: {name: each for name, each in tensors.items() if name != UP}, f"lack {UP}"),
    "misnamed": (lambda tensors: {f"_orig_mod.{name}": each for name, each in tensors.items()}, '"_orig_mod.lm_head'),
    "zeroed": (lambda tensors: tensors | {UP: tensors[UP] * 0}, f"other values or shapes for {UP}"),
    "a shard": (lambda tensors: tensors | {UP: tensors[UP][:0]}, f"other values or shapes for {UP}"),
    "integers": (lambda tensors: tensors | {UP: tensors[UP].to(torch.int8)}, f"other values or shapes for {UP}"),
}


@pytest.mark.parametrize(("edit", "evidence"), EDITS.values(), ids=EDITS)
def test_what_the_files_lose_is_named_and_kept(edit, evidence):
    trainer = saved(writing(kit.causal_lm(), edit))
    (incident,) = verdicts(trainer)
    assert evidence in incident.message and "load_state_dict(safetensors.torch.load_file(" in incident.message
    model, files = kit.causal_lm(), load_file("final/model.safetensors")
    model.load_state_dict({name: each for name, each in files.items() if name != UP}, strict=False)
    model.load_state_dict(load_file(incident.details["extra_file"]), strict=False)
    assert logits(model).equal(logits(trainer.model))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_a_cast_is_no_difference(dtype):
    cast = writing(kit.causal_lm(), lambda tensors: {name: each.to(dtype) for name, each in tensors.items()})
    assert verdicts(saved(cast)) == []


def test_a_cast_that_overflows_is_one():
    trainer = trained(model=writing(kit.causal_lm(), lambda tensors: {n: each.half() for n, each in tensors.items()}))
    trainer.model.get_parameter(UP).data[0, 0] = 1e6
    trainer.save_model()
    assert verdicts(trainer)[0].details["altered"] == [UP]


@pytest.mark.parametrize(
    ("damage", "evidence"),
    [
        (lambda file: file.write_bytes(file.read_bytes()[:-9]), "does not load"),
        (Path.unlink, "is missing"),
    ],
)
def test_a_shard_that_does_not_load_is_named(damage, evidence):
    class Careless(Trainer):
        def save_model(self, output_dir=None, _internal_call=False):
            super().save_model(output_dir, _internal_call)
            damage(min(Path(output_dir).glob("model-*.safetensors")))

    (incident,) = verdicts(saved(writing(kit.causal_lm(), max_shard_size="6KB"), cls=Careless))
    assert "model-00001" in incident.details["defect"] and evidence in incident.message


def test_an_earlier_adapter_in_the_folder_is_named():
    peft.get_peft_model(kit.causal_lm(), lora()).save_pretrained("final")
    assert "adapter_config.json" in verdicts(saved())[0].details["defect"]


def test_weights_beside_an_adapter_are_announced_and_kept():
    trainer = saved(with_unfrozen_norm())
    assert kit.alarms(trainer) == ["weights_not_saved", "saved_model_differs"]
    assert all("=['model.norm']" in each.message for each in trainer.incidents if each.severity == "warning")
    model = peft.PeftModel.from_pretrained(kit.causal_lm(), "final")
    assert not logits(model).equal(logits(trainer.model))
    assert not model.load_state_dict(load_file("final/unsaved_weights.safetensors"), strict=False).unexpected_keys
    assert logits(model).equal(logits(trainer.model))


def test_a_later_sound_save_removes_the_extra_file():
    saved(with_unfrozen_norm())
    trainer = saved(peft.get_peft_model(kit.causal_lm(), lora(modules_to_save=["model.norm"])))
    assert kit.alarms(trainer) == [] and not Path("final/unsaved_weights.safetensors").exists()


def test_no_severity_keeps_the_weights_from_being_kept():
    trainer = saved(with_unfrozen_norm(), guard={"severity": {"saved_model_differs": "ignore"}})
    assert verdicts(trainer) == [] and Path("final/unsaved_weights.safetensors").exists()
    with pytest.raises(TrainingFault, match="saved_model_differs"):
        saved(with_unfrozen_norm(), guard={"severity": {"saved_model_differs": "error"}})
    assert Path("final/unsaved_weights.safetensors").exists() and Path("final/adapter_config.json").exists()


def test_a_weight_that_was_frozen_after_it_had_learnt_is_still_needed():
    model = with_unfrozen_norm()
    freeze = On(step_end=lambda state, **_: model.base_model.model.model.norm.requires_grad_(state.global_step < 2))
    assert verdicts(saved(model, callbacks=[freeze]))[0].details["missing"] == ["base_model.model.model.norm.weight"]


@pytest.mark.parametrize("saves_statistics", [False, True])
def test_batch_norm_statistics_count_as_trained(saves_statistics):
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1], layer_type="basic", num_labels=2)
    kept = ["classifier.1", *["normalization"] * saves_statistics]
    adapter = peft.LoraConfig(r=2, target_modules=["convolution"], modules_to_save=kept)
    model = peft.get_peft_model(transformers.ResNetForImageClassification(config), adapter)
    data = [{"pixel_values": torch.randn(3, 16, 16), "labels": row % 2} for row in range(16)]
    trainer = saved(model, data=data, init={"processing_class": None})
    lost = [name for each in verdicts(trainer) for name in each.details["missing"]]
    assert bool(lost) != saves_statistics and all(".running_" in name for name in lost)


@pytest.mark.parametrize("task_type", [None, "SEQ_CLS"])
def test_a_new_head_that_stays_frozen_is_lost_too(task_type):
    kit.causal_lm().save_pretrained("base")
    model = transformers.AutoModelForSequenceClassification.from_pretrained("base", num_labels=2)
    data = Dataset.from_list([row | {"labels": row["labels"][0] % 2} for row in kit.dataset("Trainer")])
    trainer = kit.make(model=peft.get_peft_model(model, lora(task_type=task_type)), data=data)
    announced = [each for each in trainer.check() if each.code == "weights_not_saved"]
    trainer.train()
    trainer.save_model()
    assert [each.details["weights"] for each in announced] == [["base_model.model.score.weight"]] * (not task_type)
    assert kit.alarms(trainer) == ["weights_not_saved", "saved_model_differs"] * (not task_type)


def test_a_checkpoint_that_fails_is_not_good_and_rotates_no_good_one_away():
    steps = iter(range(2, 100, 2))
    model = writing(kit.causal_lm(), lambda tensors: tensors | {UP: tensors[UP] + (next(steps) > 2)})
    trainer = trained(model=model, max_steps=8, save_total_limit=1, **SAVING)
    assert [each.step for each in verdicts(trainer)] == [4, 6, 8]
    objections = {path.name: inspect(path).objection for path in Path("out").glob("checkpoint-*")}
    assert objections == {"checkpoint-2": "", "checkpoint-8": "it does not hold the weights that were trained"}
    assert not list(Path("out").rglob("unsaved_weights*"))


def save_norm(model, folder):
    torch.save(model.base_model.model.model.norm.state_dict(), Path(folder, "norm.pt"))


class InSaveModel(Trainer):
    def save_model(self, output_dir=None, _internal_call=False):
        super().save_model(output_dir, _internal_call)
        save_norm(self.model, output_dir)


class InSave(Trainer):
    def _save(self, output_dir=None, state_dict=None):
        super()._save(output_dir, state_dict)
        save_norm(self.model, output_dir)


class Saver:
    def save_model(self, output_dir=None, _internal_call=False):
        super().save_model(output_dir, _internal_call)
        save_norm(self.model, output_dir)


class ByMixin(Saver, Trainer): ...


class Merged(Trainer):
    def _save(self, output_dir=None, state_dict=None):
        self.model.base_model.model.save_pretrained(output_dir)


@pytest.mark.parametrize("cls", [InSaveModel, InSave, ByMixin, Merged])
def test_a_subclass_that_saves_the_weights_itself_is_left_alone(cls):
    trainer = saved(with_unfrozen_norm(), cls=cls, **SAVING)
    assert kit.alarms(trainer) == [] and not Path("final/unsaved_weights.safetensors").exists()
    assert {each.code for each in verdicts(trainer)} == {"check_skipped"}
    assert inspect(Path("out/checkpoint-4")).objection == ""


@pytest.mark.parametrize("wrap", [lambda model: model, lambda model: peft.get_peft_model(model, lora())])
def test_a_subclass_may_save_into_a_subfolder_beside_an_earlier_model(wrap):
    class Elsewhere(Trainer):
        def save_model(self, output_dir=None, _internal_call=False):
            self.model.save_pretrained(Path(output_dir, "mine"))

    for _ in range(2):
        trainer = saved(wrap(kit.causal_lm()), cls=Elsewhere)
        assert [each.code for each in verdicts(trainer)] == ["check_skipped"]
        wrap(kit.causal_lm()).save_pretrained("final")


def test_a_subclass_that_saves_something_else_is_not_excused():
    class Notes(Trainer):
        def save_model(self, output_dir=None, _internal_call=False):
            super().save_model(output_dir, _internal_call)
            Path(output_dir, "notes.json").write_text(json.dumps(["a note"] * 1000))

    assert kit.alarms(saved(with_unfrozen_norm(), cls=Notes)) == ["saved_model_differs"]


def test_a_callback_may_complete_a_checkpoint_or_move_it():
    complete = On(save=lambda state, model, **_: save_norm(model, f"out/checkpoint-{state.global_step}"))
    assert kit.alarms(trained(model=with_unfrozen_norm(), callbacks=[complete], **SAVING)) == []
    move = On(save=lambda state, **_: shutil.move(f"out/checkpoint-{state.global_step}", f"away-{state.global_step}"))
    assert verdicts(trained(callbacks=[move], **SAVING)) == []


def test_weights_may_be_swapped_for_the_save():
    class Averaged(Trainer):
        def _save(self, output_dir=None, state_dict=None):
            self.model.get_parameter(UP).data *= 2
            super()._save(output_dir, state_dict)
            self.model.get_parameter(UP).data /= 2

    assert verdicts(saved(cls=Averaged, **SAVING)) == []


@pytest.mark.parametrize("frozen", [True, False])
def test_a_script_may_leave_out_what_is_frozen(frozen):
    model = writing(kit.causal_lm(), EDITS["missing"][0])
    model.get_parameter(UP).requires_grad_(not frozen)
    assert len(verdicts(saved(model))) == (not frozen)


class Scaled(torch.nn.Module):
    def __init__(self, learnt):
        super().__init__()
        self.inner, self.scale = kit.causal_lm(), torch.nn.Parameter(torch.ones(()), requires_grad=learnt)

    def forward(self, input_ids, labels, attention_mask=None):
        return {"loss": self.inner(input_ids=input_ids, labels=labels).loss * self.scale}


@pytest.mark.parametrize("learnt", [True, False])
def test_a_module_of_the_scripts_own(learnt):
    class InnerOnly(Trainer):
        def _save(self, output_dir=None, state_dict=None):
            self.model.inner.save_pretrained(output_dir)

    assert verdicts(saved(Scaled(learnt))) == []
    assert [each.details["missing"] for each in verdicts(saved(Scaled(learnt), cls=InnerOnly))] == [["scale"]] * learnt


def wider_layer(model):
    mlp = model.model.layers[0].mlp
    mlp.gate_proj, mlp.up_proj = (torch.nn.Linear(16, 40, bias=False) for _ in range(2))
    mlp.down_proj = torch.nn.Linear(40, 16, bias=False)


ARCHITECTURES = {
    "a deeper head": lambda model: setattr(model, "lm_head", torch.nn.Sequential(model.lm_head)),
    "a wider layer": wider_layer,
    "a layer more": lambda model: model.model.layers.append(copy.deepcopy(model.model.layers[0])),
    "a layer less": lambda model: model.model.layers.pop(1),
}


@pytest.mark.parametrize("edit", ARCHITECTURES.values(), ids=ARCHITECTURES)
def test_a_model_that_its_configuration_does_not_describe(edit):
    edit(model := kit.causal_lm(use_cache=False))
    trainer = trained(model=model, **SAVING)
    assert [each.severity for each in kit.incidents(trainer, "weights_not_saved")] == ["info"]
    assert kit.alarms(trainer) == []
    trainer.save_model("final")
    assert verdicts(trainer)[0].details["misfits"]
    _, info = transformers.AutoModelForCausalLM.from_pretrained(
        "final", output_loading_info=True, ignore_mismatched_sizes=True
    )
    assert info["missing_keys"] or info["mismatched_keys"] or info["unexpected_keys"]


def test_edits_that_the_configuration_follows_are_quiet():
    model = kit.causal_lm(use_cache=False)
    model.resize_token_embeddings(70)
    model.model.layers.pop(1)
    model.config.num_hidden_layers = 1
    assert saved(model).incidents == saved().incidents


def test_a_head_that_was_untied_by_hand():
    model = kit.causal_lm(tie_word_embeddings=True)
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.detach().clone())
    trainer = saved(model)
    comes_back = logits(transformers.AutoModelForCausalLM.from_pretrained("final")).equal(logits(model))
    assert comes_back == TRANSFORMERS_5 == (verdicts(trainer) == [])


def test_a_head_that_was_tied_by_hand():
    model = kit.causal_lm(tie_word_embeddings=False)
    model.lm_head.weight = model.model.embed_tokens.weight
    trainer = saved(model)
    comes_back = logits(transformers.AutoModelForCausalLM.from_pretrained("final")).equal(logits(model))
    assert comes_back == (verdicts(trainer) == [])


def test_an_adapter_that_was_wrapped_twice_is_kept_under_names_that_load():
    trainer = saved(peft.get_peft_model(peft.get_peft_model(kit.causal_lm(), lora()), lora()))
    assert kit.alarms(trainer) == ["adapter_misconfigured", "saved_model_differs"]
    model = peft.get_peft_model(kit.causal_lm(), lora())
    model.load_state_dict(load_file("final/unsaved_weights.safetensors"), strict=False)
    assert logits(model).equal(logits(trainer.model))


@pytest.mark.skipif(not TRANSFORMERS_5, reason="stock cannot unwrap this model there")
def test_an_adapter_on_a_compiled_model_is_saved_under_names_that_do_not_load():
    model = peft.get_peft_model(torch.compile(kit.causal_lm(), backend="eager"), lora())
    (incident,) = verdicts(saved(model, remove_unused_columns=False))
    assert "_orig_mod" in incident.details["unexpected"][0]

    def mend(tensors):
        return {name.replace("_orig_mod.", ""): each for name, each in tensors.items()}

    assert verdicts(saved(writing(model, mend), remove_unused_columns=False)) == []
    assert verdicts(saved(peft.get_peft_model(kit.causal_lm(), lora()))) == []


def test_a_model_that_the_script_compiled_is_too():
    trainer = saved(torch.compile(kit.causal_lm(), backend="eager"), remove_unused_columns=False)
    assert verdicts(trainer)[0].details["unexpected"][0].startswith("_orig_mod.")


def test_several_adapters_and_transformers_own_way_with_them():
    several = peft.get_peft_model(kit.causal_lm(), lora(), adapter_name="first")
    several.add_adapter("second", lora())
    own = kit.causal_lm()
    own.add_adapter(lora())
    for model in (several, own):
        assert verdicts(saved(model, **SAVING)) == []
    assert verdicts(saved(writing(own, lambda tensors: dict(list(tensors.items())[1:]))))[0].details["missing"]


LAYERS = {"target_modules": ["q_proj", "v_proj"]}
PROMPT = {"num_virtual_tokens": 2}
METHODS = {
    "ADALORA": LAYERS | {"total_step": 4},
    "ADAMSS": LAYERS | {"r": 4, "num_subspaces": 2},
    "ADAPTION_PROMPT": {"adapter_len": 2, "adapter_layers": 1},
    "BONE": LAYERS | {"r": 4},
    "C3A": LAYERS | {"block_size": 4},
    "CPT": {"cpt_token_ids": [4, 5], "cpt_mask": [1, 1], "cpt_tokens_type_mask": [1, 1]},
    "FOURIERFT": LAYERS | {"n_frequency": 8},
    "GRALORA": LAYERS | {"r": 4},
    "LN_TUNING": {"target_modules": ["input_layernorm"]},
    "MISS": LAYERS | {"r": 4},
    "MULTITASK_PROMPT_TUNING": PROMPT,
    "OFT": LAYERS | {"oft_block_size": 4},
    "P_TUNING": PROMPT | {"encoder_hidden_size": 8},
    "PREFIX_TUNING": PROMPT,
    "CARTRIDGE": PROMPT,
    "PROMPT_TUNING": PROMPT,
    "PSOFT": LAYERS | {"r": 4},
    "RANDLORA": LAYERS | {"r": 4},
    "ROAD": LAYERS | {"group_size": 4},
    "SHIRA": LAYERS | {"r": 2},
    "TRAINABLE_TOKENS": {"token_indices": [5, 6]},
    "VBLORA": LAYERS | {"vector_length": 8, "num_vectors": 4},
    "WAVEFT": LAYERS | {"n_frequency": 8},
    "SHADOW": {},
}
VARIANTS = {
    "DoRA": ("LORA", {"use_dora": True}),
    "LoRA with biases": ("LORA", {"bias": "all"}),
    "LoRA with a saved head": ("LORA", {"modules_to_save": ["lm_head"]}),
    "LoRA with token rows": ("LORA", {"trainable_token_indices": [5]}),
    "LoRA on the embeddings": ("LORA", {"target_modules": ["embed_tokens", "lm_head"]}),
    "VeRA without its projection": ("VERA", {"save_projection": False}),
    "VB-LoRA's top weights": ("VBLORA", {"save_only_topk_weights": True}),
}
# X-LoRA mixes adapters that it loads from files, and has its own test.
ADAPTERS = {each.value: (each.value, {}) for each in peft.PeftType if each != "XLORA"} | VARIANTS


def adapted(method, more):
    config = peft.PEFT_TYPE_TO_CONFIG_MAPPING[method](task_type="CAUSAL_LM", **METHODS.get(method, LAYERS) | more)
    return peft.get_peft_model(kit.causal_lm(attention_bias=True, use_cache=False), config)


@pytest.mark.parametrize(("method", "more"), ADAPTERS.values(), ids=ADAPTERS)
def test_every_peft_method(method, more):
    trainer = kit.make(model=adapted(method, more))
    assert [each for each in trainer.check() if "saved" in f"{each.code} {each.details.get('check')}"] == []
    with torch.no_grad():  # some methods need inputs of their own, so they are moved by hand
        for weight in filter(lambda each: each.requires_grad, trainer.model.parameters()):
            weight += torch.randn_like(weight) / 10
    trainer.save_model("final")
    assert verdicts(trainer) == []

    def alter(tensors):
        return {name: each + 1 if each.is_floating_point() else each for name, each in tensors.items()}

    for edit, field in (
        (alter, "altered"),
        (lambda tensors: {f"x.{n}": each for n, each in tensors.items()}, "missing"),
    ):
        vars(trainer.model).pop("save_pretrained", None)
        writing(trainer.model, edit)
        trainer.save_model("final")
        assert verdicts(trainer)[-1].details[field]


def test_the_biases_of_adapted_layers_are_proved_only_where_peft_saves_them():
    trainer = saved(adapted("LORA", {"bias": "lora_only"}))
    loaded = peft.PeftModel.from_pretrained(kit.causal_lm(attention_bias=True), "final")
    assert logits(loaded).equal(logits(trainer.model)) == (kit.alarms(trainer) == [])


def test_x_lora():
    for name in "ab":
        peft.get_peft_model(kit.causal_lm(), lora(init_lora_weights=False)).save_pretrained(name)
    config = peft.XLoraConfig(task_type="CAUSAL_LM", hidden_size=16, xlora_depth=1, adapters={"0": "a", "1": "b"})
    trainer = saved(peft.get_peft_model(kit.causal_lm(use_cache=False), config))
    assert verdicts(trainer) == [] and "weights_not_saved" not in kit.alarms(trainer)
