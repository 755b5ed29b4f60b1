"""A reference that is not the starting policy, and completions that are copies because of their sampling."""

import peft
import pytest
import torch
import transformers
from datasets import Dataset

import kit
from kit.faults import lora, trained
from kit.pretrained import count, counter, words

PROMPTS = Dataset.from_dict({"prompt": [words(count(3 * row, 6)) for row in range(16)]})
PAIRS = PROMPTS.add_column("chosen", [" w5 w6"] * 16).add_column("rejected", [" w9 w4"] * 16)


def make(kind, model, **settings):
    data = PAIRS if kind in ("DPOTrainer", "KTOTrainer") else PROMPTS
    return kit.make(kind, model=model, data=data, **{"beta": 0.1, "max_steps": 1} | settings)


def mismatches(trainer):
    trainer.train()
    return kit.incidents(trainer, "reference_mismatch")


def with_trained_adapter(**settings):
    model = peft.get_peft_model(counter(), lora(target_modules=["down_proj"], **settings))
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=1.0)
    return model


def without_copy_of_adapter(trainer):
    if "ref" in trainer.model.peft_config:  # as the oldest trl has it
        trainer.model.delete_adapter("ref")
    return trainer


def changed():
    model = counter()
    model.lm_head.weight.data *= 0.5
    return model


@pytest.mark.parametrize("kind", ["GRPOTrainer", "DPOTrainer"])
def test_the_base_without_the_trained_adapter_and_the_merge_that_mends_it(kind):
    trainer = without_copy_of_adapter(make(kind, with_trained_adapter(lora_dropout=0.1)))
    assert "reference_mismatch" in [each.code for each in trainer.check()]
    (incident,) = mismatches(trainer)
    assert incident.severity == "warning" and "merge_and_unload()" in incident.message
    assert mismatches(make(kind, peft.get_peft_model(with_trained_adapter().merge_and_unload(), lora()))) == []


def test_switching_adapters_leaves_the_run_as_it_was():
    runs = []
    for stock in (True, False):
        runs.append(make("GRPOTrainer", with_trained_adapter(lora_dropout=0.1), stock=stock))
        runs[-1].train()
    assert kit.same(*map(kit.weights, runs))
    assert bool(kit.incidents(runs[1], "reference_mismatch")) == ("ref" not in runs[1].model.peft_config)


def test_a_reference_that_was_loaded_without_the_scripts_changes_and_a_save_that_mends_it():
    (incident,) = mismatches(make("RLOOTrainer", changed()))
    assert incident.severity == "warning" and "save_pretrained" in incident.message
    changed().save_pretrained("saved")
    assert mismatches(make("RLOOTrainer", transformers.AutoModelForCausalLM.from_pretrained("saved"))) == []


@pytest.mark.parametrize("kind", ["DPOTrainer", "KTOTrainer"])
def test_a_reference_from_another_checkpoint_is_a_note(kind):
    trainer = make(kind, changed(), init={"ref_model": counter("other")})
    assert [each.severity for each in trainer.check() if each.code == "reference_mismatch"] == ["info"]


@pytest.mark.parametrize("loading", [{"attention_dropout": 0.5}, {"dtype": torch.bfloat16}])
def test_dropout_and_rounding_are_no_other_reference(loading):
    assert mismatches(make("GRPOTrainer", counter(**loading))) == []


def test_a_run_that_goes_on_has_left_its_reference_on_purpose():
    first = make("GRPOTrainer", counter(), learning_rate=0.1, temperature=3.0, save_strategy="steps", save_steps=1)
    assert mismatches(first) == [] and not kit.same(first.model.state_dict(), first.ref_model.state_dict())
    assert mismatches(first) == []
    resumed = make("GRPOTrainer", counter(), max_steps=2)
    resumed.train(resume_from_checkpoint="out/checkpoint-1")
    assert kit.incidents(resumed, "reference_mismatch") == []


@pytest.mark.parametrize(("model", "steps"), [(changed, [1]), (counter, [])])
def test_a_model_that_cannot_be_probed_is_judged_by_its_first_kl(model, steps):
    trainer = make("GRPOTrainer", model())
    trainer.model.register_forward_hook(lambda *_: None)
    assert [each.step for each in mismatches(trainer)] == steps


def copies(kind="GRPOTrainer", **settings):
    trainer = trained(kind, **{"max_steps": 2} | settings)
    return kit.incidents(trainer, "completions_identical")


@pytest.mark.parametrize(
    ("kind", "settings", "named"),
    [
        ("GRPOTrainer", {"temperature": 1e-4}, "temperature=0.0001"),
        ("GRPOTrainer", {"generation_kwargs": {"do_sample": False}}, "do_sample=False"),
        ("GRPOTrainer", {"top_p": 1e-3}, "top_p=0.001"),
        ("RLOOTrainer", {"top_k": 1}, "top_k=1"),
    ],
)
def test_sampling_that_makes_copies(kind, settings, named):
    (incident,) = copies(kind, **settings)
    assert named in incident.message and incident.details["copies"] == 4


def test_check_names_greedy_sampling_and_the_remedy_gives_rewards_that_differ():
    assert "completions_identical" in [each.code for each in kit.make("GRPOTrainer", top_k=1).check()]
    trainer = trained("GRPOTrainer", temperature=1.0, max_steps=2)
    assert kit.incidents(trainer, "completions_identical") == [] == kit.said(trainer.check())
    assert trainer.state.log_history[0]["reward_std"] > 0


def test_copies_from_a_policy_that_is_sure_are_not_blamed_on_the_sampling():
    model = counter()
    model.lm_head.weight.data *= 5
    trainer = trained("GRPOTrainer", model=model, data=PROMPTS, temperature=0.7, max_steps=2)
    assert trainer.state.log_history[0]["frac_reward_zero_std"] == 1
    assert kit.incidents(trainer, "completions_identical") == []
