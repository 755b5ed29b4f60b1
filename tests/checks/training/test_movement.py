import pytest
import torch
from peft import PeftModel, get_peft_model

import kit
from kit.faults import On, lora, trained
from robust_trainer import TrainingFault


def test_a_frozen_adapter_is_an_error_with_its_remedy():
    get_peft_model(kit.causal_lm(), lora()).save_pretrained("adapter")
    with pytest.raises(TrainingFault, match=r"(?s)nothing_trainable.*is_trainable=True"):
        trained(model=PeftModel.from_pretrained(kit.causal_lm(), "adapter"), **kit.checkpointing(True))
    assert kit.said(trained(model=PeftModel.from_pretrained(kit.causal_lm(), "adapter", is_trainable=True))) == []


def test_an_optimizer_of_another_model_is_an_error():
    model = kit.causal_lm()
    with pytest.raises(TrainingFault, match="another model"):
        trained(model=model, init={"optimizers": (torch.optim.AdamW(kit.causal_lm().parameters()), None)})
    assert (
        kit.said(trained(model=model, init={"optimizers": (torch.optim.AdamW(model.model.norm.parameters()), None)}))
        == []
    )


def test_a_callback_may_unfreeze_when_training_begins():
    model = kit.causal_lm().requires_grad_(False)
    init = {"optimizers": (torch.optim.AdamW(model.parameters()), None)}
    assert (
        kit.said(trained(model=model, init=init, callbacks=[On(train_begin=lambda **_: model.requires_grad_(True))]))
        == []
    )


@pytest.mark.parametrize(
    ("dtype", "settings", "step", "cause"),
    [
        (torch.float32, {"learning_rate": 0.0, "max_steps": 30}, 20, "learning rate is 0"),
        (torch.float32, {"learning_rate": 0.0}, 4, "learning rate is 0"),
        (torch.float32, {"warmup_steps": 1, "max_steps": 1}, 1, "warm-up"),
        (torch.bfloat16, {"learning_rate": 1e-6, "warmup_steps": 5, "max_steps": 30}, 25, "bf16"),
    ],
)
def test_weights_that_do_not_move_are_reported_once(dtype, settings, step, cause):
    (incident,) = kit.said(trained(model=kit.causal_lm().to(dtype), **settings))
    assert (incident.code, incident.step) == ("weights_unchanged", step)
    assert cause in incident.message
    assert incident.details["share"] < 0.05


def only_embeddings():
    model = kit.causal_lm(vocab_size=50_000).requires_grad_(False)
    model.get_input_embeddings().requires_grad_(True)
    return model


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        (kit.causal_lm, {"bf16": True, "learning_rate": 1e-6}),
        (lambda: get_peft_model(kit.causal_lm(), lora()), {"max_steps": 1}),
        (lambda: kit.causal_lm().bfloat16(), {"learning_rate": 1e-3}),
        (kit.causal_lm, {"warmup_steps": 4, "learning_rate": 1e-3}),
        (only_embeddings, {}),
    ],
    ids=["mixed precision", "lora", "bf16 at a real rate", "moving in warm-up", "unseen embedding rows"],
)
def test_weights_that_move_are_quiet(model, settings):
    assert kit.said(trained(model=model(), **settings)) == []


def test_embeddings_that_do_not_move_are_reported():
    assert kit.alarms(trained(model=only_embeddings(), learning_rate=0.0)) == ["weights_unchanged"]


@pytest.mark.parametrize("writes_back", [True, False])
def test_an_optimizer_with_master_copies_is_judged_by_whether_the_weights_move(writes_back):
    model = kit.causal_lm()

    class Masters(torch.optim.SGD):
        def step(self, closure=None):
            for master, weight in zip(self.param_groups[0]["params"], model.parameters(), strict=True):
                master.data -= 0.1 * weight.grad
                if writes_back:
                    weight.data.copy_(master)

    masters = Masters([weight.detach().clone().requires_grad_() for weight in model.parameters()])
    assert kit.alarms(trained(model=model, init={"optimizers": (masters, None)})) == ["weights_unchanged"] * (
        not writes_back
    )


def travelled(dtype, **settings):
    """A run from weights that bf16 holds exactly, and how far they went."""
    start = kit.causal_lm().bfloat16().float().state_dict()
    trainer = trained(
        model=kit.causal_lm().bfloat16().to(dtype), max_steps=24, lr_scheduler_type="constant", **settings
    )
    return trainer, torch.cat([(each.float() - start[name]).flatten() for name, each in kit.weights(trainer).items()])


@pytest.mark.parametrize(("rate", "severity"), [(1e-5, "warning"), (3e-5, "warning"), (3e-4, "info")])
def test_the_share_that_bf16_rounds_away_is_near_the_true_one(rate, severity):
    (coarse, theirs), (fine, whole) = (travelled(each, learning_rate=rate) for each in (torch.bfloat16, torch.float32))
    (incident,) = kit.incidents(coarse, "weights_unchanged")
    assert incident.severity == severity and incident.details["share"] > 0.05
    assert incident.details["lost_share"] == pytest.approx(1 - float(theirs @ whole / (whole @ whole)), abs=0.15)
    assert kit.incidents(fine, "weights_unchanged") == []


def test_adapters_in_float32_on_a_bf16_model_lose_nothing():
    model = get_peft_model(kit.causal_lm().bfloat16(), lora())
    assert kit.incidents(trained(model=model, learning_rate=1e-5, max_steps=24), "weights_unchanged") == []


def test_going_back_to_the_best_model_does_not_hide_that_the_weights_moved():
    best = {
        "load_best_model_at_end": True,
        "greater_is_better": True,
        "eval_strategy": "steps",
        "save_strategy": "steps",
    }
    settings = {"eval_steps": 1, "save_steps": 1, "init": {"eval_dataset": kit.dataset("Trainer")}, **best}
    trainer = trained(warmup_steps=1, **settings)
    assert trainer.state.best_global_step == 1 and kit.incidents(trainer, "weights_unchanged") == []
    assert kit.incidents(trained(learning_rate=0.0, output_dir="still", **settings), "weights_unchanged")
