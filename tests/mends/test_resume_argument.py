"""`args.resume_from_checkpoint` that the script does not pass to `train()`."""

import peft
import pytest
import transformers

import kit
from kit.faults import On, lora, same_run, stop_at, trained

SAVING = {"save_strategy": "steps", "save_steps": 2}
CHECKPOINT = "out/checkpoint-2"


def interrupted(**settings):
    return trained(callbacks=[stop_at(2)], **SAVING, **settings)


def starts(trainer, **keywords):
    """The step at which a call of `train()` begins."""
    seen = []
    trainer.add_callback(On(train_begin=lambda state, **_: seen.append(state.global_step)))
    trainer.train(**keywords)
    return seen[0]


def said(source):
    found = [each for each in getattr(source, "incidents", source) if each.code == "setting_ineffective"]
    return ["mended" if each.is_mended else each.severity for each in found]


@pytest.mark.parametrize("value", [CHECKPOINT, True, "true", "out"])
def test_the_run_goes_on_from_it(value):
    interrupted()
    ours = kit.make(resume_from_checkpoint=value)
    assert said(ours.check()) == ["mended"]
    assert starts(ours) == 2 and said(ours) == ["mended"] and kit.alarms(ours) == []
    assert ours.args.resume_from_checkpoint == value
    same_run(ours, trained(stock=True, resume=CHECKPOINT))


def test_without_the_mend_it_is_a_warning_whose_remedy_works():
    interrupted()
    ours = kit.make(resume_from_checkpoint="true", guard={"mend": False})
    assert starts(ours) == 0 and said(ours) == ["warning"]
    assert "trainer.train(resume_from_checkpoint=True)" in kit.incidents(ours, "setting_ineffective")[0].message
    remedied = kit.make(resume_from_checkpoint="true", guard={"mend": False})
    assert starts(remedied, resume_from_checkpoint=True) == 2 and said(remedied) == []
    assert kit.same(kit.weights(ours), kit.weights(remedied))


@pytest.mark.stackless
def test_a_script_that_says_false_starts_anew():
    interrupted()
    ours = kit.make(resume_from_checkpoint=CHECKPOINT)
    assert starts(ours, resume_from_checkpoint=False) == 0 and said(ours) == []


@pytest.mark.stackless
def test_only_the_first_run_with_these_arguments_is_resumed():
    interrupted()
    ours = kit.make(resume_from_checkpoint=CHECKPOINT)
    assert [starts(ours), starts(ours)] == [2, 0] and said(ours) == ["mended"]
    assert starts(kit.make(init={"args": ours.args})) == 0


@pytest.mark.stackless
def test_a_trial_of_a_search_starts_anew():
    interrupted()
    ours = kit.make(resume_from_checkpoint=CHECKPOINT)
    assert starts(ours, trial={}) == 0 and said(ours) == []


def adapter():
    return peft.get_peft_model(kit.causal_lm(), lora())


@pytest.mark.parametrize(
    ("first", "second", "start"),
    [
        (kit.causal_lm, lambda: transformers.AutoModelForCausalLM.from_pretrained(CHECKPOINT), 0),
        (adapter, lambda: peft.PeftModel.from_pretrained(kit.causal_lm(), CHECKPOINT, is_trainable=True), 0),
        (kit.causal_lm, adapter, 0),
        (kit.causal_lm, lambda: kit.causal_lm(num_hidden_layers=1), 0),
        (adapter, adapter, 2),
    ],
    ids=["loaded", "adapter loaded", "an adapter on it", "another model", "adapter not loaded"],
)
def test_a_script_that_takes_only_the_weights_starts_anew(first, second, start):
    interrupted(model=first())
    ours = kit.make(model=second(), resume_from_checkpoint=CHECKPOINT)
    assert starts(ours) == start and said(ours) == ["mended" if start else "warning"]


@pytest.mark.stackless
@pytest.mark.parametrize("settings", [{"resume_from_checkpoint": "out/checkpoint-7"}, {"max_steps": 2}], ids=str)
def test_a_checkpoint_that_is_not_there_or_leaves_no_step_is_a_warning(settings):
    interrupted()
    ours = kit.make(**{"resume_from_checkpoint": CHECKPOINT} | settings)
    assert starts(ours) == 0 and said(ours) == ["warning"]


@pytest.mark.stackless
@pytest.mark.parametrize("value", ["out/latest", True])
def test_the_first_start_of_a_job_that_is_queued_again_is_only_noted(value):
    assert said(trained(resume_from_checkpoint=value)) == ["info"]
