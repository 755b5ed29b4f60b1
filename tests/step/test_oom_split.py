"""Memory that runs out, on a stand-in for a small GPU."""

import math

import pytest
import torch
from datasets import Dataset

import kit
from kit.faults import finite, lora, poisoned, trained, upstream_logs
from kit.heads import bert, labelled, preferring, t5
from kit.mishaps import RARELY, saved_steps, small_device
from robust_trainer.step import pieces

SGD = {"optim": "sgd", "learning_rate": 0.1}


def limited(kind, tokens, phase="forward", model=None, **settings):
    """A trainer whose device holds all that the first step needs, and then only `tokens`."""
    model = model or kit.causal_lm()
    trainer = kit.make(kind, model=model, **SGD | settings)
    is_later = lambda: trainer.state.global_step > 0 and (torch.is_grad_enabled() or phase == "backward")  # noqa: E731
    small_device(model, tokens, phase, is_later)
    return trainer


def assert_close(ours, theirs, exempt=()):
    torch.testing.assert_close(kit.weights(ours), kit.weights(theirs), atol=2e-6, rtol=1e-4)
    for left, right in zip(upstream_logs(ours), upstream_logs(theirs), strict=True):
        assert left.keys() == right.keys()
        differing = {
            key: (left[key], right[key])
            for key in left.keys() - {*exempt}
            if left[key] != pytest.approx(right[key], rel=1e-3, abs=1e-4, nan_ok=True)
        }
        assert not differing


def assert_split_to_the_same(kind, tokens, phase="forward", model=kit.causal_lm, also=(), **settings):
    ours = limited(kind, tokens, phase, model(), **settings)
    ours.train()
    assert set(kit.alarms(ours)) == {"out_of_memory", *also}
    assert_close(ours, trained(kind, stock=True, model=model(), **SGD | settings))
    return ours


@pytest.mark.parametrize("accumulation", [1, 3])
@pytest.mark.parametrize("phase", ["forward", "backward"])
@pytest.mark.parametrize("kind", kit.KINDS)
def test_the_update_the_loss_and_the_metrics_are_the_same(kind, phase, accumulation):
    assert_split_to_the_same(kind, 24, phase, gradient_accumulation_steps=accumulation)


@pytest.mark.parametrize("loss_type", ["grpo", "bnpo", "dr_grpo", "dapo"])
def test_grpos_loss_types(loss_type):
    assert_split_to_the_same("GRPOTrainer", 24, loss_type=loss_type, num_iterations=2, max_completion_length=10)


@pytest.mark.parametrize(
    "settings",
    [{"label_smoothing_factor": 0.1}, {"loss_type": "dft"}, kit.checkpointing(True), {"init": {"peft_config": lora()}}],
    ids=["smoothing", "dft", "recomputed", "lora"],
)
def test_the_variants_of_sft(settings):
    # transformers 4 misscales smoothing, which is not mended in a model that has the small device's hook.
    unsplit = trained("SFTTrainer", gradient_accumulation_steps=2, guard={"mend": False}, **settings)
    assert_split_to_the_same("SFTTrainer", 24, also=kit.alarms(unsplit), gradient_accumulation_steps=2, **settings)


@pytest.mark.parametrize("rows", [1, 2, 3])
def test_a_packed_row_is_split_at_its_documents(rows):
    ours = assert_split_to_the_same("SFTTrainer", 26, packing=True, max_length=32, per_device_train_batch_size=rows)
    assert kit.incidents(ours, "out_of_memory")[0].details["pieces"] >= 2


@pytest.mark.parametrize("rows", [1, 3, 4])
def test_each_piece_has_the_bounds_of_its_own_documents(rows):
    def bounds_of(numbers):
        return [*(numbers.flatten() == 0).nonzero().flatten().tolist(), numbers.numel()]

    numbers = torch.tensor([[0, 1, 2, 0, 1, 2, 3]] * rows)
    batch = {"input_ids": numbers + 4, "labels": numbers.masked_fill(numbers == 0, -100), "position_ids": numbers}
    batch["cu_seq_lens_q"] = torch.tensor(bounds_of(numbers))
    for limit in (5, 8, 15):
        parts = pieces.smaller_than(batch, limit, at_documents=True)
        assert all(pieces.size(each) < limit for each in parts)
        assert all(each["cu_seq_lens_q"].tolist() == bounds_of(each["position_ids"]) for each in parts)
        assert torch.equal(pieces.joined([each["input_ids"] for each in parts], parts, batch), batch["input_ids"])


@pytest.mark.parametrize("head", ["classifier", "seq2seq"])
def test_other_models_with_upstreams_loss(head):
    if head == "classifier":
        model = lambda: bert(hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)  # noqa: E731
        assert_split_to_the_same("Trainer", 20, model=model, data=labelled([0, 1, 1, 0] * 8))
    else:
        assert_split_to_the_same("Trainer", 20, model=lambda: without_dropout(t5()))


def without_dropout(model):
    for module in model.modules():
        for name in ("p", "dropout"):
            if isinstance(getattr(module, name, None), float):
                setattr(module, name, 0.0)
    return model


def test_rows_without_a_label_weigh_nothing():
    rows = kit.dataset("Trainer").to_dict()
    rows["labels"] = [[-100] * (at % 8) + row[at % 8 :] for at, row in enumerate(rows["labels"])]
    rows["labels"][::11] = [[-100] * 9] * 3
    ours = limited("Trainer", 10, data=Dataset.from_dict(rows), max_steps=8)
    ours.train()
    assert_close(ours, trained(stock=True, data=Dataset.from_dict(rows), max_steps=8, **SGD))


def test_the_size_that_failed_does_not_fail_again():
    trainer = limited("Trainer", 20, max_steps=8)
    trainer.train()
    assert trainer.model.refusals == [36] and len(kit.incidents(trainer, "out_of_memory")) == 1


def test_a_batch_that_fits_is_left_whole():
    trainer = limited("Trainer", 36)
    trainer.train()
    assert not kit.alarms(trainer) and kit.same(kit.weights(trainer), kit.weights(trained(stock=True, **SGD)))


def test_a_split_step_that_is_not_finite_is_withheld():
    trainer = limited("Trainer", 20)
    spoil = lambda _, __, output: output * (math.nan if trainer.state.global_step == 2 else 1)  # noqa: E731
    trainer.model.model.layers[0].mlp.register_forward_hook(spoil)
    trainer.train()
    assert kit.alarms(trainer) == ["out_of_memory", "step_skipped"] and finite(trainer)


@pytest.mark.parametrize("kind", ["Trainer", "SFTTrainer"])
def test_an_evaluation_gives_the_same_loss_and_predictions(kind):
    def evaluated(model, stock):
        init = {"compute_metrics": lambda seen: {"sum": float(seen.predictions.clip(-9).sum())}}
        trainer = kit.make(kind, stock=stock, model=model, init=init, per_device_eval_batch_size=8)
        data = trainer.train_dataset
        return trainer, {key: each for key, each in trainer.evaluate(data).items() if "time" not in key}

    ours, metrics = evaluated(small_device(kit.causal_lm(), 30), False)
    for key, value in evaluated(kit.causal_lm(), True)[1].items():
        assert "second" in key or metrics[key] == pytest.approx(value, rel=1e-4), key
    assert kit.incidents(ours, "out_of_memory")[0].details["phase"] == "evaluation"


def refusal(trainer):
    with pytest.raises(torch.OutOfMemoryError):
        trainer.train()
    assert not kit.incidents(trainer, "out_of_memory")
    return kit.incidents(trainer, "run_crashed")[0]


def test_a_single_row_that_does_not_fit_is_named_and_the_run_rescued():
    rows = kit.dataset("Trainer", 48).to_dict()["input_ids"]
    rows[17] = rows[17] * 12
    trainer = kit.make("SFTTrainer", data=Dataset.from_dict({"input_ids": rows}), **RARELY)
    small_device(trainer.model, 100)
    incident = refusal(trainer)
    assert "single row" in incident.message and "108" in incident.message and incident.details["dataset_rows"] == [17]
    assert saved_steps() == [incident.step - 1]


def test_the_first_step_is_not_split():
    assert "first step" in refusal(kit.make(model=small_device(kit.causal_lm(), 20))).message


def with_batch_norm():
    model = kit.causal_lm()
    model.model.layers[0].mlp.act_fn = torch.nn.BatchNorm1d(9)
    return model


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        (lambda: {"guard": {"split_on_oom": False}}, "split_on_oom"),
        (lambda: {"cls": poisoned("Trainer", ())}, "add up"),
        (lambda: {"init": {"compute_loss_func": lambda out, *_, **__: out.logits.mean()}}, "add up"),
        (lambda: {"model": with_batch_norm()}, "BatchNorm"),
        (lambda: {"model": kit.causal_lm("mixtral", output_router_logits=True)}, "experts"),
    ],
    ids=["off", "own compute_loss", "own function", "BatchNorm", "experts"],
)
def test_what_may_not_add_up_is_rescued_and_not_split(settings, reason):
    incident = refusal(limited("Trainer", 20, **RARELY, **settings()))
    assert reason in incident.message and incident.details["lengths"] == [9] * 4 and saved_steps() == [1]


def test_a_preference_loss_is_not_split():
    trainer = preferring("DPOTrainer", **RARELY)
    small_device(trainer.model, 20, when=lambda: trainer.state.global_step > 0)
    assert refusal(trainer).details["checkpoint"] and saved_steps() == [1]


def test_auto_find_batch_size_does_its_job():
    ours, theirs = (
        trained(stock=stock, model=small_device(kit.causal_lm(), 20), auto_find_batch_size=True)
        for stock in (False, True)
    )
    assert kit.same(kit.weights(ours), kit.weights(theirs)) and not kit.alarms(ours)
