import json
import math
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import transformers
from peft import PromptEncoderConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers.trainer_utils import get_last_checkpoint

import kit
from kit.faults import logged, lora, poisoned, stop_at, trained
from robust_trainer import TrainingFault
from robust_trainer.upstream.versions import RESUMES_WITH_OWN_BATCH_SIZE, TRANSFORMERS_5

SAVING = {"save_strategy": "steps", "save_steps": 2, "max_steps": 6}
OUT = Path("out")
NEWEST = OUT / "checkpoint-4"


def interrupted(*args, **settings):
    return trained(*args, callbacks=[stop_at(4)], **SAVING | settings)


def pretrained(family, **settings):
    def load():
        kit.causal_lm(family, **settings).save_pretrained("base")
        return transformers.AutoModelForCausalLM.from_pretrained("base")

    return load


def in_shards():
    model = kit.causal_lm()
    save = model.save_pretrained
    model.save_pretrained = lambda *args, **kwargs: save(*args, max_shard_size="8KB", **kwargs)
    return model


MIXTRAL = pretrained("mixtral", num_local_experts=4)
MODELS = {
    "full": ("Trainer", kit.causal_lm, {}),
    "lora": ("SFTTrainer", kit.causal_lm, {"init": {"peft_config": lora()}}),
    "tied": ("Trainer", lambda: kit.causal_lm(tie_word_embeddings=True), {}),
    "sharded": ("Trainer", in_shards, {}),
    "mixtral": ("Trainer", MIXTRAL, {}),
    "qwen3-moe": (
        "SFTTrainer",
        pretrained(
            "qwen3_moe", num_experts=4, num_experts_per_tok=2, moe_intermediate_size=8, tie_word_embeddings=True
        ),
        {},
    ),
    "grpo": ("GRPOTrainer", kit.causal_lm, {}),
}


@pytest.mark.parametrize(("kind", "model", "settings"), MODELS.values(), ids=MODELS)
def test_a_resumed_run_ends_like_an_uninterrupted_one(kind, model, settings):
    whole = trained(kind, stock=True, model=model(), output_dir="whole", **SAVING, **settings)
    interrupted(kind, model=model(), **settings)
    resumed = trained(kind, model=model(), resume=True, **SAVING, **settings)
    assert kit.same(kit.weights(whole), kit.weights(resumed))
    assert [each.code for each in resumed.incidents if each.code != "data_summary"] == []


@pytest.mark.skipif(not TRANSFORMERS_5, reason="experts are saved under their own names")
def test_stock_resets_the_experts():
    whole = trained(stock=True, model=MIXTRAL(), output_dir="whole", **SAVING)
    interrupted(stock=True, model=MIXTRAL())
    assert not kit.same(kit.weights(whole), kit.weights(trained(stock=True, model=MIXTRAL(), resume=True, **SAVING)))


@pytest.mark.parametrize("name", ["lora", "sharded", "mixtral"])
def test_the_best_model_really_arrives(name):
    kind, model, settings = MODELS[name]
    init = settings.get("init", {}) | {"eval_dataset": kit.dataset(kind, 8)}
    # On the training data the loss falls, so the first checkpoint has the "greatest".
    best = {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True, "greater_is_better": True}
    trainer = trained(kind, model=model(), init=init, **SAVING, **best)
    step = trainer.state.best_global_step
    assert step < 6
    expected = trained(kind, stock=True, model=model(), callbacks=[stop_at(step)], max_steps=6, **settings)
    assert kit.same(kit.weights(trainer), kit.weights(expected))


def test_weights_without_a_place_are_an_error():
    interrupted(model=kit.causal_lm(num_hidden_layers=3))
    with pytest.raises(TrainingFault, match=r"resume_incomplete.*model\.layers\.2"):
        trained(resume=True, **SAVING)


def test_experts_without_a_place_are_an_error():
    interrupted(model=MIXTRAL())
    with pytest.raises(TrainingFault if TRANSFORMERS_5 else RuntimeError, match=r"resume_incomplete|size mismatch"):
        trained(model=kit.causal_lm("mixtral", num_local_experts=4, intermediate_size=16), resume=True, **SAVING)


@pytest.mark.skipif(not TRANSFORMERS_5, reason="experts are saved under their own names")
def test_experts_that_cannot_be_fused_are_an_error():
    interrupted(stock=True, model=MIXTRAL())
    saved = load_file(NEWEST / "model.safetensors")
    save_file({name: each for name, each in saved.items() if "experts.1.w1" not in name}, NEWEST / "model.safetensors")
    with pytest.raises(TrainingFault, match=r"resume_incomplete.*layers\.0\..*experts"):
        trained(model=MIXTRAL(), resume=True, **SAVING)


def cut(name):
    def damage():
        data = (NEWEST / name).read_bytes()
        (NEWEST / name).write_bytes(data[: len(data) // 2])

    return damage


def nan_weights():
    tensors = load_file(NEWEST / "model.safetensors")
    save_file(tensors | {"model.norm.weight": tensors["model.norm.weight"] * math.nan}, NEWEST / "model.safetensors")


def nan_optimizer():
    state = torch.load(NEWEST / "optimizer.pt")
    state["state"][0]["exp_avg"].fill_(math.nan)
    torch.save(state, NEWEST / "optimizer.pt")


DAMAGE = {
    "no state": lambda: (NEWEST / "trainer_state.json").unlink(),
    "no weights": lambda: (NEWEST / "model.safetensors").unlink(),
    "empty rng": lambda: (NEWEST / "rng_state.pth").write_bytes(b""),
    "nan weights": nan_weights,
    "nan optimizer": nan_optimizer,
    **{f"cut {name}": cut(name) for name in ("trainer_state.json", "model.safetensors", "optimizer.pt")},
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_checkpoint_is_passed_over(damage):
    whole = trained(stock=True, output_dir="whole", **SAVING)
    interrupted(stock=True)
    damage()
    before = {file: file.read_bytes() for file in NEWEST.iterdir()}
    for resume in (True, get_last_checkpoint("out")):
        resumed = trained(resume=resume, max_steps=6)
        (incident,) = kit.said(resumed)
        assert (incident.code, incident.severity) == ("checkpoint_unusable", "warning")
        assert "checkpoint-4" in incident.message and incident.details["checkpoint"] == "out/checkpoint-2"
        assert kit.same(kit.weights(whole), kit.weights(resumed))
    assert {file: file.read_bytes() for file in NEWEST.iterdir()} == before


def test_a_missing_shard_is_a_defect():
    interrupted(model=in_shards())
    next(NEWEST.glob("model-00002-*")).unlink()
    assert "model-00002" in kit.said(trained(resume=True, **SAVING))[0].message


@pytest.mark.parametrize("named", ["out/checkpoint-4", "out/checkpoint-44"])
def test_an_unusable_checkpoint_named_explicitly_is_refused_with_an_offer(named):
    trained(**SAVING)
    nan_weights()
    with pytest.raises(TrainingFault, match="resume_from_checkpoint='out/checkpoint-6'"):
        trained(resume=named, **SAVING)


def test_with_only_an_unusable_one_left_it_is_a_value_error_as_in_stock():
    NEWEST.mkdir(parents=True)
    with pytest.raises(ValueError, match="No usable checkpoint"):
        trained(resume=True)


def test_an_unknown_layout_is_not_called_unusable():
    class Own(kit.trainer_class("Trainer")):
        def _save(self, output_dir, state_dict=None):
            Path(output_dir).mkdir(parents=True, exist_ok=True)
            torch.save(self.model.state_dict(), f"{output_dir}/own.ckpt")

        def _load_from_checkpoint(self, checkpoint, model=None):
            self.model.load_state_dict(torch.load(f"{checkpoint}/own.ckpt"))

    interrupted(cls=Own)
    assert [each.code for each in kit.said(trained(cls=Own, resume=True, **SAVING))] == ["check_skipped"] * 2


@pytest.mark.parametrize("by_stock", [True, False])
@pytest.mark.parametrize(
    ("changed", "affected"),
    [
        ({"learning_rate": 0.5}, "learning_rate"),
        ({"per_device_train_batch_size": 2}, "per_device_train_batch_size"),
        ({"gradient_accumulation_steps": 2}, "gradient_accumulation_steps"),
    ],
)
def test_a_changed_setting_is_reported(by_stock, changed, affected):
    interrupted(stock=by_stock)
    (incident,) = kit.said(trained(resume=True, **SAVING, **changed))
    assert (incident.code, incident.severity, incident.details["affected"]) == (
        "resume_incomplete",
        "warning",
        [affected],
    )


def test_changes_that_keep_the_run_are_quiet():
    interrupted()
    same_rows = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    assert bool(kit.said(trained(resume=True, max_steps=6, **same_rows))) != RESUMES_WITH_OWN_BATCH_SIZE
    assert kit.said(trained(resume=True, max_steps=6, gradient_accumulation_steps=2, ignore_data_skip=True)) == []
    assert kit.said(trained(resume=True, max_steps=9)) == []


@pytest.mark.parametrize("name", ["optimizer", "scheduler"])
def test_missing_training_state_is_reported(name):
    interrupted()
    (NEWEST / f"{name}.pt").unlink()
    assert [each.details["affected"] for each in kit.said(trained(resume=True, **SAVING))] == [[name]]


@pytest.mark.parametrize(
    "settings", [{}, {"max_steps": 8}, {"max_steps": -1, "num_train_epochs": 1, "save_strategy": "epoch"}], ids=str
)
def test_a_finished_job_that_is_requeued_takes_no_step(settings):
    first = trained(**SAVING | settings)
    files = {file: file.stat().st_mtime_ns for file in OUT.glob("checkpoint-*/*")}
    again = trained(resume=True, **SAVING | settings)
    assert [(each.code, each.severity) for each in kit.said(again)] == [("already_finished", "info")]
    assert again.state.global_step == first.state.global_step
    assert kit.same(kit.weights(first), kit.weights(again))
    assert {file: file.stat().st_mtime_ns for file in OUT.glob("checkpoint-*/*")} == files


def test_the_guards_state_survives():
    settings = {"cls": poisoned("Trainer", {3, 4, 5}), "guard": {"max_consecutive_skips": 3}}
    interrupted(**settings)
    state = json.loads((NEWEST / "robust_trainer_state.json").read_text())
    assert (state["format_version"], state["skipped_steps"], state["consecutive_skips"]) == (1, 2, 2)
    trainer = kit.make(**SAVING, **settings)
    with pytest.raises(TrainingFault, match=r"skip_limit\] step 5"):
        trainer.train(resume_from_checkpoint=True)
    assert logged(trainer, "skipped_steps")[-1] == 3
    assert len(set(logged(trainer, "loss")[1:])) == 1
    assert {json.loads(line)["run"] for line in (OUT / "incidents.jsonl").read_text().splitlines()} == {state["run"]}


@pytest.mark.parametrize(
    "text",
    [
        "{",
        "[]",
        '{"format_version": 99}',
        '{"format_version": 1, "skipped_steps": "x"}',
        '{"format_version": 1, "detector": {"a": 1}}',
    ],
)
def test_a_state_file_that_cannot_be_used_does_not_stop_a_resume(text):
    interrupted()
    (NEWEST / "robust_trainer_state.json").write_text(text)
    resumed = trained(resume=True, **SAVING)
    assert ([each.code for each in kit.said(resumed)], resumed.state.global_step) == (["check_skipped"], 6)


def test_checkpoints_are_stocks_plus_one_file():
    whole = trained(stock=True, output_dir="whole", **SAVING)
    interrupted()
    assert {file.name for file in NEWEST.iterdir()} - {file.name for file in Path("whole/checkpoint-4").iterdir()} == {
        "robust_trainer_state.json"
    }
    assert not any(b"robust_trainer" in file.read_bytes() for file in NEWEST.iterdir())
    shutil.copytree(NEWEST, "elsewhere")
    assert kit.same(kit.weights(whole), kit.weights(trained(stock=True, resume="elsewhere", **SAVING)))


@pytest.mark.parametrize("declared", [True, False])
def test_a_trained_weight_that_an_adapter_leaves_out_is_reported(declared):
    def model():
        adapted = get_peft_model(kit.causal_lm(), replace(lora(), modules_to_save=["lm_head"] * declared or None))
        adapted.get_output_embeddings().weight.requires_grad_(True)
        return adapted

    interrupted(model=model())
    expected = {"resume_incomplete", "weights_not_saved", "saved_model_differs"}
    assert set(kit.alarms(trained(model=model(), resume=True, **SAVING))) == (set() if declared else expected)


def test_a_prompt_encoder_cannot_be_resumed_and_says_why():
    def model():
        return get_peft_model(
            kit.causal_lm(), PromptEncoderConfig(task_type="CAUSAL_LM", num_virtual_tokens=3, encoder_hidden_size=8)
        )

    interrupted(model=model())
    with pytest.raises(TrainingFault, match="not the encoder"):
        trained(model=model(), resume=True, **SAVING)
