import math
import random

import numpy as np
import pytest
import torch
from datasets import Dataset

import kit
import robust_trainer
from kit.faults import MARK, finite, logged, lora, overflow_on_mark, poisoned, same_run, trained
from robust_trainer.upstream.versions import TRANSFORMERS_5
from tests.step.test_step import Normed


@pytest.mark.parametrize("kind", kit.KINDS)
@pytest.mark.parametrize(
    "settings", [{}, {"gradient_accumulation_steps": 3, "logging_steps": 2}, {"max_grad_norm": 0}], ids=str
)
def test_a_transient_fault_leaves_no_trace(kind, settings):
    calls = []

    def reward(completions, **_):
        calls.append(completions)
        return kit.varied_reward(completions)

    def run(cls):
        init = {"reward_funcs": reward} if kind in kit.RL_KINDS else {}
        return trained(kind, cls=cls, model=kit.causal_lm(attention_dropout=0.2), init=init, **settings)

    stock, healed = run(kit.trainer_class(kind, stock=True)), run(poisoned(kind, {1, 2}, once=True, micro_batch=0))
    same_run(stock, healed)
    assert calls[: len(calls) // 2] == calls[len(calls) // 2 :]
    assert kit.alarms(healed) == ["step_retried"] * 2
    assert healed.result.metrics["skipped_steps"] == 0
    assert logged(healed, "frac_non_finite_grad")[0] == 1


@pytest.mark.parametrize(
    "settings",
    [
        {"gradient_accumulation_steps": 2, "steps_per_generation": 1},
        {"steps_per_generation": 2, "num_iterations": 2},
        *([{"gradient_accumulation_steps": 2, "use_adaptive_entropy": True, "entropy_target": 9.0}] * TRANSFORMERS_5),
    ],
    ids=str,
)
def test_grpo_heals_whatever_its_rollouts_span(settings):
    stock = trained("GRPOTrainer", stock=True, max_steps=6, **settings)
    same_run(stock, trained("GRPOTrainer", cls=poisoned("GRPOTrainer", {2, 3}, once=True), max_steps=6, **settings))


def test_every_generator_and_the_running_statistics_are_rewound():
    class Noisy(Normed):
        def forward(self, x, labels):
            return super().forward(x + random.random() + np.random.random() + torch.rand(()), labels)

    def run(steps):
        torch.manual_seed(0)
        data = Dataset.from_dict({"x": torch.randn(16, 3), "labels": torch.randn(16)})
        return trained(
            cls=poisoned("Trainer", steps, once=True), model=Noisy(), data=data, init={"processing_class": None}
        )

    same_run(run(set()), run({1, 3}))


@pytest.mark.parametrize("draws", [{2: 1, 3: 1, 4: 1}, {3: 2}, {1: 1, 3: 1}])
def test_numpy_is_rewound_whenever_its_first_draw_comes(draws):
    def run(steps):
        class Noisy(poisoned("Trainer", steps, once=True)):
            def compute_loss(self, *args, **kwargs):
                noise = np.random.normal(size=draws.get(self.state.global_step + 1, 0)).sum()
                return super().compute_loss(*args, **kwargs) * (3 + noise)

        return trained(cls=Noisy)

    same_run(run(set()), run({2, 3}))


def test_a_loss_that_pops_its_labels_is_replayed():
    same_run(
        *(trained(cls=poisoned("Trainer", steps, once=True), label_smoothing_factor=0.1) for steps in (set(), {2}))
    )


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"packing": True, "max_length": 64},
        {"init": {"peft_config": lora()}},
        kit.checkpointing(True),
        {"gradient_accumulation_steps": 2},
    ],
    ids=lambda settings: next(iter(settings), "plain"),
)
def test_an_overflow_on_one_token_names_module_and_text(settings):
    texts = kit.sentences(32)
    texts[7] = f"w10 w11 w{MARK} w12"
    model = overflow_on_mark(kit.causal_lm())
    trainer = trained(
        "SFTTrainer", model=model, data=Dataset.from_dict({"text": texts}), max_steps=-1, num_train_epochs=1, **settings
    )
    (incident,) = kit.incidents(trainer, "step_skipped")
    assert incident.details["module"].endswith("model.layers.1.mlp")
    assert len(incident.details["rows"]) == 1
    assert incident.details["samples"] == [f"{texts[7]} </s>"]
    assert texts[7] in incident.message
    assert finite(trainer)


def test_a_backward_only_fault_names_its_module_and_row():
    model = kit.causal_lm()
    mlp = model.model.layers[0].mlp
    forward = mlp.forward
    root_of_zero_in_row_2 = lambda x: (x * x * torch.tensor([1.0, 1, 0, 1]).view(4, 1, 1)).sqrt()  # noqa: E731
    mlp.forward = lambda x: forward(x) + (root_of_zero_in_row_2(x) if trainer.state.global_step == 1 else 0)
    trainer = kit.make(model=model)
    trainer.train()
    (incident,) = kit.incidents(trainer, "step_skipped")
    assert kit.alarms(trainer) == ["step_skipped"]
    assert {key: incident.details[key] for key in ("kind", "module", "rows")} == {
        "kind": "gradient",
        "module": "model.layers.0.mlp",
        "rows": [2],
    }
    assert logged(trainer, "frac_non_finite_loss") == [0] * 4


def test_a_bad_weight_gradient_names_its_module():
    trainer = kit.make()
    trainer.model.model.norm.weight.register_hook(
        lambda grad: grad * (math.nan if trainer.state.global_step == 1 else 1)
    )
    trainer.train()
    assert kit.said(trainer)[0].details["module"] == "model.norm"


def test_a_mask_of_infinities_is_no_culprit():
    class Mask(torch.nn.Module):
        def forward(self):
            return torch.full((4, 9, 9), -math.inf).triu(1), torch.full((4, 9, 9), math.inf).triu(1)

    model = kit.causal_lm()
    model.mask = Mask()
    model.register_forward_pre_hook(lambda module, _: module.mask() and None)
    ids = kit.dataset("Trainer", 16)["input_ids"][:]
    ids[3][2] = MARK
    trainer = trained(model=overflow_on_mark(model), data=Dataset.from_dict({"input_ids": ids, "labels": ids}))
    assert kit.incidents(trainer, "step_skipped")[0].details["module"] == "model.layers.1.mlp"


def test_a_grpo_ratio_overflow_names_its_row():
    class Stale(robust_trainer.GRPOTrainer):
        def _generate_and_score_completions(self, inputs):
            batch = super()._generate_and_score_completions(inputs)
            if self.state.global_step == 2:
                batch["old_per_token_logps"][1, 0], batch["advantages"][1] = -200.0, 1.0
                self.text = self.processing_class.decode(batch["completion_ids"][1][batch["completion_mask"][1] > 0])
            return batch

    trainer = trained("GRPOTrainer", cls=Stale, num_iterations=2, max_steps=6)
    skipped = kit.incidents(trainer, "step_skipped")
    assert [each.step for each in skipped] == [3, 4]
    assert set(logged(trainer, "frac_non_finite_loss")) == {0}
    (sample,) = skipped[0].details["samples"]
    assert sample.endswith(trainer.text)
    assert finite(trainer)


def test_without_replay_a_transient_fault_is_skipped():
    trainer = trained(cls=poisoned("Trainer", {2}, once=True), guard={"replay": False})
    assert kit.alarms(trainer) == ["step_skipped"]
    assert trainer.calls == {2: 0}


def test_a_replay_that_fails_falls_back_to_the_skip():
    class Fragile(poisoned("SFTTrainer", {2})):
        def compute_loss(self, *args, **kwargs):
            loss = super().compute_loss(*args, **kwargs)
            if self.state.global_step == 1 and self.calls[2]:
                raise torch.OutOfMemoryError("no room")
            return loss

    trainer = trained("SFTTrainer", cls=Fragile)
    plain = trained("SFTTrainer", cls=poisoned("SFTTrainer", {2}), guard={"replay": False})
    assert kit.same(kit.weights(trainer), kit.weights(plain))
    assert logged(trainer, "num_tokens") == logged(plain, "num_tokens")
    assert "no room" in kit.incidents(trainer, "check_skipped")[0].message
    assert not any(module._forward_hooks for module in trainer.model.modules())


def test_a_batch_that_was_edited_in_place_is_not_replayed():
    class Editing(poisoned("Trainer", {2}, once=True)):
        def compute_loss(self, model, inputs, *args, **kwargs):
            inputs["input_ids"].add_(1).remainder_(64)
            return super().compute_loss(model, inputs, *args, **kwargs)

    trainer = trained(cls=Editing)
    assert [each.code for each in kit.said(trainer)] == ["check_skipped", "step_skipped"]


def test_a_compiled_model_heals_and_names_its_culprit():
    ids = kit.dataset("Trainer", 16)["input_ids"][:]
    ids[3][2] = MARK
    data = Dataset.from_dict({"input_ids": ids, "labels": ids})
    compiled = {"torch_compile": True, "torch_compile_backend": "eager"}
    assert kit.alarms(trained(cls=poisoned("Trainer", {2}, once=True), **compiled)) == ["step_retried"]
    torch.compiler.reset()
    trainer = trained(model=overflow_on_mark(kit.causal_lm()), data=data, **compiled)
    assert kit.incidents(trainer, "step_skipped")[0].details["module"] == "model.layers.1.mlp"


def test_a_loss_that_is_bad_by_itself_blames_no_layer():
    (incident,) = kit.said(trained(cls=poisoned("Trainer", {2})))
    assert incident.details["kind"] == "loss"
    assert "First non-finite value: the loss itself" in incident.message
