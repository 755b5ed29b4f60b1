import math

import pytest
import torch
from datasets import Dataset
from torch import nn

import kit
import robust_trainer
from kit.faults import On, finite, history, logged, lora, poisoned, same_run, trained, with_scaler
from robust_trainer import TrainingFault


def assert_step_2_changed_nothing(trainer):
    states = history(trainer)
    result = trainer.train()
    assert kit.same(states[0], states[1])
    assert not kit.same(states[1][0], states[2][0])
    assert states[2][2]["last_epoch"] == states[1][2]["last_epoch"] + 1
    assert [(each.code, each.step) for each in kit.said(trainer) if each.severity != "info"] == [("step_skipped", 2)]
    assert result.metrics["skipped_steps"] == 1
    assert finite(trainer)


@pytest.mark.parametrize("kind", kit.KINDS)
def test_a_bad_step_changes_nothing(kind):
    assert_step_2_changed_nothing(kit.make(kind, cls=poisoned(kind, {2}), weight_decay=0.1))


@pytest.mark.parametrize("replay", [True, False])
@pytest.mark.parametrize(
    "settings",
    [
        {"gradient_accumulation_steps": 2},
        {"init": {"peft_config": lora()}},
        {"bf16": True},
        {"max_grad_norm": 0},
        {"optim": "adafactor"},
        {"optim": "adamw_torch_fused"},
        {"logging_nan_inf_filter": False},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_containment_in_every_set_up(settings, replay):
    cls = poisoned("SFTTrainer", {2}, micro_batch=0)
    assert_step_2_changed_nothing(kit.make("SFTTrainer", cls=cls, guard={"replay": replay}, **settings))


def test_a_subclass_that_never_calls_super_is_contained():
    class Own(robust_trainer.Trainer):
        def training_step(self, model, inputs, num_items_in_batch=None):
            loss = model(**inputs).loss * (math.nan if self.state.global_step == 1 else 1)
            self.accelerator.backward(loss)
            self.accelerator.clip_grad_norm_(model.parameters(), 5.0)
            return loss

    assert_step_2_changed_nothing(kit.make(cls=Own))


class Normed(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.head = nn.BatchNorm1d(3), nn.Linear(3, 1)
        self.register_buffer("mean", torch.zeros(3))
        self.register_buffer("constant", torch.ones(3))

    def forward(self, x, labels):
        self.mean = 0.9 * self.mean + 0.1 * x.mean(0)
        return {"loss": (self.head(self.norm(x)).squeeze(-1) - labels).pow(2).mean()}


class InOrder(robust_trainer.Trainer):
    def _get_train_sampler(self, *_):
        return torch.utils.data.SequentialSampler(self.train_dataset)


def test_running_statistics_are_contained():
    torch.manual_seed(0)
    x = torch.randn(16, 3)
    x[5, 1] = math.inf
    trainer = kit.make(
        cls=InOrder,
        model=Normed(),
        data=Dataset.from_dict({"x": x, "labels": x[:, 0]}),
        init={"processing_class": None},
    )
    assert_step_2_changed_nothing(trainer)
    assert trainer.model.norm.num_batches_tracked == 3
    assert kit.said(trainer)[-1].details["module"] == "norm"


def test_a_bad_loss_with_good_gradients_is_applied():
    trainer = trained(cls=poisoned("Trainer", {2}, spoil=lambda loss: loss + math.nan))
    assert kit.same(kit.weights(trainer), kit.weights(trained(stock=True)))
    assert [(each.code, each.severity, each.step) for each in kit.said(trainer)] == [("non_finite_loss", "info", 2)]
    assert logged(trainer, "frac_non_finite_loss") == [0, 1, 0, 0]
    assert logged(trainer, "frac_non_finite_grad") == [0] * 4


def test_log_applies_the_step_and_the_scan_says_so():
    trainer = kit.make(cls=poisoned("Trainer", {2}), guard={"on_non_finite": "log"})
    with pytest.raises(TrainingFault, match="non-finite gradients were applied"):
        trainer.train()
    assert logged(trainer, "frac_non_finite_grad") == [0, 1]
    assert not finite(trainer)


def test_ignoring_step_skipped_only_silences_it():
    trainer = trained(cls=poisoned("Trainer", {2}), guard={"severity": {"step_skipped": "ignore"}})
    assert finite(trainer) and kit.said(trainer) == []


def test_skip_limit_ends_a_run_that_only_skips():
    trainer = kit.make(cls=poisoned("Trainer", range(3, 100)), max_steps=30)
    with pytest.raises(TrainingFault) as raised:
        trainer.train()
    assert (raised.value.incident.code, raised.value.incident.step) == ("skip_limit", 12)
    assert logged(trainer, "skipped_steps")[-1] == 10


def test_a_good_step_ends_the_row():
    trainer = trained(cls=poisoned("Trainer", {1, 2, 4, 5}), max_steps=6, guard={"max_consecutive_skips": 3})
    assert set(kit.alarms(trainer)) == {"step_skipped"}


def test_a_short_run_with_every_step_skipped_is_an_error():
    with pytest.raises(TrainingFault, match="all 4 steps"):
        trained(cls=poisoned("Trainer", range(5)))


def test_steps_on_one_rollout_count_once():
    settings = {"num_iterations": 4, "max_steps": 12, "guard": {"max_consecutive_skips": 2}}
    assert (
        trained("GRPOTrainer", cls=poisoned("GRPOTrainer", range(5, 9)), **settings).result.metrics["skipped_steps"]
        == 4
    )
    with pytest.raises(TrainingFault, match=r"skip_limit\] step 9"):
        trained("GRPOTrainer", cls=poisoned("GRPOTrainer", range(5, 10)), **settings)


@pytest.mark.parametrize(
    "settings", [{"optim": "adamw_torch"}, {"optim": "adamw_torch_fused"}, {"max_grad_norm": 0}], ids=str
)
class TestScaler:
    def test_routine_overflows_are_no_fault(self, settings):
        def run(stock):
            trainer = with_scaler(kit.make(stock=stock, max_steps=24, **settings), init_scale=2.0**30)
            trainer.train()
            return trainer

        stock, ours = run(True), run(False)
        assert ours.accelerator.scaler.get_scale() < 2.0**19  # more overflows in a row than max_consecutive_skips
        assert kit.same(kit.weights(stock), kit.weights(ours))
        assert kit.said(ours) == []
        assert set(logged(ours, "frac_non_finite_grad")) == {0}

    def test_a_bad_loss_is_a_fault(self, settings):
        assert_step_2_changed_nothing(with_scaler(kit.make(cls=poisoned("Trainer", {2}), **settings), init_scale=256.0))

    def test_a_transient_fault_heals(self, settings):
        runs = []
        for steps in (set(), {2}):
            runs.append(with_scaler(kit.make(cls=poisoned("Trainer", steps, once=True), **settings), init_scale=256.0))
            runs[-1].train()
        same_run(*runs)

    def test_a_collapsed_scale_is_a_fault(self, settings):
        def bad_gradient(loss):
            loss.register_hook(lambda gradient: gradient * math.nan)
            return loss

        trainer = kit.make(cls=poisoned("Trainer", range(99), spoil=bad_gradient), max_steps=30, **settings)
        with pytest.raises(TrainingFault, match=r"skip_limit\] step 13"):
            with_scaler(trainer, init_scale=8.0).train()


def test_a_layerwise_optimizer_says_that_it_cannot_skip():
    from transformers.trainer_pt_utils import LayerWiseDummyOptimizer

    def layerwise(**settings):
        model = kit.causal_lm()
        optimizers = {weight: torch.optim.SGD([weight], lr=0.1) for weight in model.parameters()}
        for weight in optimizers:
            weight.register_post_accumulate_grad_hook(lambda w: (optimizers[w].step(), optimizers[w].zero_grad())[1])
        dummy = LayerWiseDummyOptimizer(optimizers)
        schedule = torch.optim.lr_scheduler.ConstantLR(dummy)
        return kit.make(model=model, init={"optimizers": (dummy, schedule)}, **settings)

    healthy = layerwise(max_steps=25)
    healthy.train()
    assert kit.alarms(healthy) == []
    assert "Withholding" in kit.incidents(healthy, "check_skipped")[0].message
    with pytest.raises(TrainingFault, match=r"non_finite_weights\] step 2"):
        layerwise(cls=poisoned("Trainer", {2})).train()


@pytest.mark.parametrize("scaler", [False, True])
def test_gradients_that_a_callback_damages_are_withheld(scaler):
    def edit(state, model, **_):
        model.lm_head.weight.grad.mul_(math.nan if state.global_step == 1 else 0.5)

    trainer = kit.make(init={"callbacks": [On(pre_optimizer_step=edit)]})
    assert_step_2_changed_nothing(with_scaler(trainer, init_scale=64.0) if scaler else trainer)
    assert logged(trainer, "frac_non_finite_grad") == [0, 1, 0, 0]


def test_a_callback_that_edits_gradients_sees_a_healed_step_once():
    halve = On(pre_optimizer_step=lambda model, **_: model.lm_head.weight.grad.mul_(0.5))
    same_run(
        trained(stock=True, callbacks=[halve]), trained(cls=poisoned("Trainer", {2}, once=True), callbacks=[halve])
    )


@pytest.mark.parametrize("once", [False, True])
def test_a_weight_of_the_loss_is_contained_too(once):
    model, temperature = kit.causal_lm(), nn.Parameter(torch.ones(()))

    class Tempered(poisoned("Trainer", {2}, once=once)):
        def compute_loss(self, *args, **kwargs):
            return super().compute_loss(*args, **kwargs) * temperature

    trained(
        cls=Tempered, model=model, init={"optimizers": (torch.optim.AdamW([*model.parameters(), temperature]), None)}
    )
    assert temperature.isfinite() and temperature != 1
