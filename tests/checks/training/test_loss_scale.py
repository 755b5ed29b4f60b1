"""Each verdict is held against the truth: how the gradient changes when a batch is split into micro-batches."""

import pytest
import torch
import transformers
from datasets import Dataset
from torch.nn.functional import cross_entropy

import kit
from kit.faults import logged, trained
from robust_trainer import Trainer


def token_losses(logits, labels, reduction):
    return cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten(), reduction=reduction)


def count(labels):
    return labels[:, 1:].ne(-100).sum()


LOSSES = {
    "a mean": (lambda logits, labels, _: token_losses(logits, labels, "mean"), 4),
    "a sum over its own count": (lambda logits, labels, _: token_losses(logits, labels, "sum") / count(labels), 4),
    "a masked mean": (lambda logits, labels, _: token_losses(logits, labels, "none").sum() / count(labels), 4),
    "a mean and a penalty": (
        lambda logits, labels, _: token_losses(logits, labels, "mean") + logits.square().mean(),
        4,
    ),
    "a sum over the step's count": (lambda logits, labels, total: token_losses(logits, labels, "sum") / total, 1),
    "the same, by a number": (lambda logits, labels, total: token_losses(logits, labels, "sum") / int(total), 1),
    "the same, within": (lambda logits, labels, total: (token_losses(logits, labels, "none") / total).sum(), 1),
    "a weighted mean": (
        lambda logits, labels, total: token_losses(logits, labels, "mean") * (count(labels) / total),
        1,
    ),
    "a plain sum": (lambda logits, labels, _: token_losses(logits, labels, "sum"), 1),
    "a sum over a constant": (lambda logits, labels, _: token_losses(logits, labels, "sum") / 1000, 1),
}


def rows(ragged):
    ids = kit.dataset("Trainer", 64)["input_ids"]
    masked = [[-100] * (cut := at % 5 * ragged) + row[cut:] for at, row in enumerate(ids)]
    return Dataset.from_dict({"input_ids": ids, "labels": masked})


def by_override(loss):
    class Own(Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            return loss(model(input_ids=inputs["input_ids"]).logits, inputs["labels"], num_items_in_batch)

    return {"cls": Own}


def by_function(loss):
    def function(outputs, labels, num_items_in_batch=None):
        return loss(outputs.logits, labels, num_items_in_batch)

    return {"init": {"compute_loss_func": function}}


def by_model(loss):
    model = kit.causal_lm()
    model.loss_function = lambda logits, labels, num_items_in_batch=None, **_: loss(logits, labels, num_items_in_batch)
    return {"model": model}


def split(parts, ragged=True, **settings):
    sizes = {"per_device_train_batch_size": 16 // parts, "gradient_accumulation_steps": parts}
    return trained(data=rows(ragged), max_steps=2, **sizes, **settings)


def verdicts(trainer):
    assert kit.incidents(trainer, "check_skipped") == []
    return [(each.severity, each.details["factor"]) for each in kit.incidents(trainer, "loss_misscaled")]


@pytest.mark.parametrize("ragged", [False, True])
@pytest.mark.parametrize("place", [by_override, by_function, by_model])
@pytest.mark.parametrize(("loss", "factor"), LOSSES.values(), ids=LOSSES)
def test_the_verdict_is_the_true_factor(loss, factor, place, ragged):
    whole, parts = (split(each, ragged, **place(loss)) for each in (1, 4))
    assert logged(parts, "grad_norm")[0] / logged(whole, "grad_norm")[0] == pytest.approx(factor, rel=0.1)
    assert verdicts(parts) == [("warning", 4)] * (factor > 1) and verdicts(whole) == []


def test_the_remedy_in_the_message_works():
    (incident,) = kit.incidents(split(4, **(settings := by_override(LOSSES["a mean"][0]))), "loss_misscaled")
    trainer = kit.make(data=rows(True), gradient_accumulation_steps=4, **settings)
    exec(incident.message.rpartition("or set ")[2].rstrip("."), {"trainer": trainer})
    trainer.train()
    assert verdicts(trainer) == [("info", 1)]


def test_a_loss_that_divides_by_the_accumulation_steps_is_a_mean_of_means():
    assert verdicts(split(4, **by_override(lambda *given: LOSSES["a mean"][0](*given) / 4))) == [("info", 1)]


@pytest.mark.parametrize("kind", kit.KINDS)
@pytest.mark.parametrize("settings", [{}, {"bf16": True}, {"label_smoothing_factor": 0.1}])
def test_upstreams_own_losses_are_quiet_unless_they_are_doubled(kind, settings):
    trainer = trained(kind, gradient_accumulation_steps=2, **settings)
    is_doubled = kind not in kit.RL_KINDS and logged(trainer, "loss")[0] > 6  # a uniform guess has 4.2
    assert [each for each in verdicts(trainer) if each[0] != "info"] == [("warning", 2)] * is_doubled


def test_a_model_of_upstreams_is_named_only_where_its_loss_really_grows():
    def t5():
        transformers.set_seed(0)
        sizes = {"d_model": 16, "d_ff": 32, "d_kv": 8, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 0}
        return transformers.T5ForConditionalGeneration(transformers.T5Config(vocab_size=64, dropout_rate=0, **sizes))

    whole, parts = (split(each, ragged=False, model=t5()) for each in (1, 4))
    factor = round(logged(parts, "grad_norm")[0] / logged(whole, "grad_norm")[0])
    assert verdicts(parts) == [("warning", factor)] * (factor > 1)


class Gather(torch.autograd.Function):
    """Named as the function with which DataParallel joins its devices' outputs."""

    forward = staticmethod(lambda ctx, *losses: torch.stack(losses))
    backward = staticmethod(lambda ctx, gradient: tuple(gradient.unbind()))


def on_two_devices(self, **batch):
    """Stands for DataParallel's forward pass on two GPUs."""
    halves = [
        self.module(**{key: each.chunk(2)[half] if torch.is_tensor(each) else each for key, each in batch.items()})
        for half in (0, 1)
    ]
    loss = Gather.apply(*(each.loss for each in halves))
    return type(halves[0])(loss=loss, logits=torch.cat([each.logits for each in halves]))


@pytest.mark.parametrize("averages_tokens", [False, True])
@pytest.mark.parametrize("takes_count", [False, True])
def test_under_data_parallel_the_check_steps_aside(monkeypatch, takes_count, averages_tokens):
    monkeypatch.setattr(torch.nn.DataParallel, "forward", on_two_devices)
    settings = {"gradient_accumulation_steps": 4, "average_tokens_across_devices": averages_tokens}
    trainer = kit.make(data=rows(True), max_steps=2, per_device_train_batch_size=2, **settings)
    trainer.model_accepts_loss_kwargs = takes_count
    trainer.args._n_gpu = 2
    trainer._train_batch_size = 4
    trainer.train()
    assert logged(trainer, "loss")[0] == pytest.approx(4.2, rel=0.1)  # a uniform guess, so the scale is right
    assert kit.alarms(trainer) == []
    assert any("DataParallel" in each.message for each in kit.incidents(trainer, "check_skipped"))


def test_the_loss_is_never_computed_again():
    calls = []
    split(4, **by_override(lambda *given: calls.append(torch.rand(())) or LOSSES["a mean"][0](*given)))
    assert len(calls) == 8
