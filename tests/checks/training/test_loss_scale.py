"""Each verdict is held against the truth: how the gradient changes when a batch is split into micro-batches."""

import pytest
import torch
from datasets import Dataset
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, mse_loss, one_hot

import kit
from kit import architectures
from kit.faults import logged, trained
from robust_trainer import Trainer
from robust_trainer.upstream.versions import TRANSFORMERS_5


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
def test_upstreams_own_losses_are_quiet_and_of_the_right_size(kind, settings):
    trainer = trained(kind, gradient_accumulation_steps=2, **settings)
    assert [each for each in verdicts(trainer) if each[0] != "info"] == []
    # transformers 4 also counts each row's first token, which nothing predicts.
    uniform_guess = 4.2 if TRANSFORMERS_5 else 4.2 * 8 / 9
    assert kind in kit.RL_KINDS or logged(trainer, "loss")[0] == pytest.approx(uniform_guess, rel=0.1)


def test_a_loss_that_is_divided_twice_is_too_small():
    twice = by_override(lambda logits, labels, total: token_losses(logits, labels, "sum") / total / 4)
    assert verdicts(split(4, **twice)) == [("warning", 0.25)]


def distilled(logits, labels, total):
    teacher = kit.causal_lm(seed=1, initializer_range=1.0)(labels.clamp(min=0)).logits.detach()
    return torch.nn.functional.kl_div(logits.log_softmax(-1), teacher.softmax(-1), reduction="sum") / total


def two_ahead(logits, labels, total):
    return (token_losses(logits, labels, "sum") + token_losses(logits[:, :-1], labels[:, 1:], "sum")) / total


OTHER_AIMS = {
    "distillation": distilled,
    "half distillation": lambda *given: (distilled(*given) + token_losses(*given[:2], "sum") / given[2]) / 2,
    "two tokens ahead": two_ahead,
    "one term of four": lambda logits, labels, total: token_losses(logits, labels, "sum") / total / 4 + 1,
    "unlearning": lambda logits, labels, total: -token_losses(logits, labels, "sum") / total,
}


@pytest.mark.parametrize("parts", [2, 4])
@pytest.mark.parametrize("loss", OTHER_AIMS.values(), ids=OTHER_AIMS)
def test_a_loss_with_another_aim_is_quiet(loss, parts):
    assert kit.alarms(split(parts, **by_override(loss))) == []


@pytest.mark.parametrize("settings", [{"bf16": True}, {"model": lambda: kit.causal_lm().bfloat16()}])
def test_the_scale_is_read_in_bf16(settings):
    settings = {name: value() if callable(value) else value for name, value in settings.items()}
    assert verdicts(split(4, **by_override(LOSSES["a mean"][0]), **settings)) == [("warning", 4)]


def focal(logits, labels):
    losses = cross_entropy(logits, labels, reduction="none")
    return ((1 - (-losses).exp()) ** 4 * losses).mean()


CLASS_LOSSES = {
    "class weights": lambda logits, labels: cross_entropy(logits, labels, weight=torch.tensor([1.0, 5.0])),
    "smoothing": lambda logits, labels: cross_entropy(logits, labels, label_smoothing=0.1),
    "binary": lambda logits, labels: binary_cross_entropy_with_logits(logits, one_hot(labels, 2).float()),
    "squared": lambda logits, labels: mse_loss(logits, one_hot(labels, 2).float()),
}


def classifier(loss, labels_are_numbers=False):
    data = architectures.rows("classification", 32)
    if labels_are_numbers:
        data = data.map(lambda row: {"labels": [1.0 - row["labels"], float(row["labels"])]})

    def function(outputs, labels, num_items_in_batch=None):
        return loss(outputs.logits, labels.argmax(-1) if labels_are_numbers else labels)

    model = architectures.toy("classification", "bert")
    return kit.make(
        model=model, data=data, max_steps=1, gradient_accumulation_steps=4, init={"compute_loss_func": function}
    )


@pytest.mark.parametrize("name", CLASS_LOSSES)
def test_a_classifiers_own_mean_is_named(name):
    trainer = classifier(CLASS_LOSSES[name], labels_are_numbers=name in ("binary", "squared"))
    trainer.train()
    assert verdicts(trainer) == [("warning", 4)]


@pytest.mark.parametrize(("loss", "factors"), [(focal, [4]), (lambda *given: focal(*given) * len(given[1]), [])])
def test_a_rehearsal_tells_a_mean_of_any_form_from_a_sum(loss, factors):
    found = classifier(loss).check(rehearse=True)
    assert [each.details["factor"] for each in found if each.code == "loss_misscaled"] == factors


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
def test_under_data_parallel_a_sound_loss_is_quiet(monkeypatch, takes_count, averages_tokens):
    monkeypatch.setattr(torch.nn.DataParallel, "forward", on_two_devices)
    settings = {"gradient_accumulation_steps": 4, "average_tokens_across_devices": averages_tokens}
    trainer = kit.make(data=rows(True), max_steps=2, per_device_train_batch_size=2, **settings)
    trainer.model_accepts_loss_kwargs = takes_count
    trainer.args._n_gpu = 2
    trainer._train_batch_size = 4
    trainer.train()
    assert logged(trainer, "loss")[0] == pytest.approx(4.2, rel=0.1)  # a uniform guess, so the scale is right
    assert kit.alarms(trainer) == []
    assert not any(each.is_mended for each in trainer.incidents)


@pytest.mark.parametrize("place", [by_override, by_function, by_model])
def test_the_loss_is_never_computed_again(place):
    calls = []
    split(4, **place(lambda *given: calls.append(torch.rand(())) or LOSSES["a mean"][0](*given)))
    assert len(calls) == 8
