"""The mends of the loss's scale and of the shift under label smoothing, each against a run that is right."""

import peft
import pytest
import torch
import transformers

import kit
from kit import architectures
from kit.faults import logged, lora, trained
from robust_trainer import Trainer

SGD = {"optim": "sgd", "learning_rate": 0.05, "max_grad_norm": 0, "max_steps": 2}


def run(parts, task="classification", family="llama", model=None, **settings):
    sizes = {"per_device_train_batch_size": 8 // parts, "gradient_accumulation_steps": parts}
    model = model or architectures.toy(task, family)
    return trained(model=model, data=architectures.rows(task, 16), **SGD | sizes | settings)


def assert_close(left, right):
    torch.testing.assert_close(kit.weights(left), kit.weights(right), atol=1e-5, rtol=1e-4)
    assert logged(left, "loss") == pytest.approx(logged(right, "loss"), rel=1e-3)


def mends(incidents):
    return [(each.code, each.severity) for each in incidents if each.is_mended]


@pytest.mark.parametrize(
    ("task", "family"),
    [
        ("classification", "llama"),
        ("classification", "bert"),
        ("masked", "bert"),
        ("seq2seq", "t5"),
        ("causal", "gpt2"),
    ],
)
def test_accumulation_trains_as_one_batch_does_and_is_stocks_where_that_does(task, family):
    whole, stock, guarded = run(1, task, family, stock=True), run(4, task, family, stock=True), run(4, task, family)
    assert_close(guarded, whole)
    is_stock_wrong = logged(stock, "loss")[0] > 2 * logged(whole, "loss")[0]
    assert mends(guarded.incidents) == [("loss_misscaled", "info")] * is_stock_wrong
    assert is_stock_wrong or kit.same(kit.weights(guarded), kit.weights(stock))
    assert kit.alarms(guarded) == []


def test_the_mend_is_printed_once_and_holds_under_lora_and_strict(caplog):
    model = peft.get_peft_model(architectures.toy("classification", "llama"), lora(task_type="SEQ_CLS"))
    trainer = run(4, model=model, guard={"strict": True})
    assert logged(trainer, "loss")[0] < 1 and caplog.text.count("Mended") == 1


def test_without_the_mend_the_run_is_stocks_and_the_remedy_works():
    warned = run(4, guard={"mend": False})
    assert kit.same(kit.weights(warned), kit.weights(run(4, stock=True)))
    (incident,) = kit.incidents(warned, "loss_misscaled")
    assert incident.severity == "warning" and incident.details["factor"] == 4

    sizes = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4}
    data = architectures.rows("classification", 16)
    trainer = kit.make(
        model=architectures.toy("classification", "llama"), data=data, guard={"mend": False}, **SGD | sizes
    )
    exec(incident.message.partition("Set ")[2].partition(" before")[0], {"trainer": trainer})
    trainer.train()
    assert_close(trainer, run(1, stock=True))
    assert kit.alarms(trainer) == []


def test_ignoring_the_code_keeps_the_mend():
    assert_close(run(4, guard={"severity": {"loss_misscaled": "ignore"}}), run(1, stock=True))


def test_a_second_run_finds_the_fault_anew():
    trainer = run(4)
    trainer.train()
    assert len(mends(trainer.incidents)) == 2 and logged(trainer, "loss")[0] < 1


def test_a_resumed_run_is_the_unbroken_one():
    whole = run(4, save_strategy="steps", save_steps=1)
    assert kit.same(kit.weights(run(4, resume="out/checkpoint-1")), kit.weights(whole))


def test_check_foretells_the_mend():
    data = architectures.rows("classification", 16)
    trainer = kit.make(model=architectures.toy("classification", "llama"), data=data, gradient_accumulation_steps=4)
    assert mends(trainer.check()) == [("loss_misscaled", "info")] and trainer.model_accepts_loss_kwargs


def test_a_users_own_loss_is_named_and_not_mended():
    def subclass(base):
        class Own(base):
            def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
                return model(**inputs).loss

        return Own

    guarded = run(4, cls=subclass(Trainer))
    assert kit.same(kit.weights(guarded), kit.weights(run(4, cls=subclass(transformers.Trainer))))
    assert kit.alarms(guarded) == ["loss_misscaled"]


def test_a_sum_that_ignores_the_count_is_left_alone():
    """The CTC loss of wav2vec 2.0 is a sum by default, which adds up rightly."""

    def trainer(stock):
        torch.manual_seed(0)
        sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
        convolutions = {"conv_dim": [8], "conv_stride": [4], "conv_kernel": [4], "num_conv_pos_embedding_groups": 2}
        model = transformers.Wav2Vec2ForCTC(transformers.Wav2Vec2Config(mask_time_prob=0, **sizes, **convolutions))
        data = [{"input_values": torch.randn(80), "labels": torch.tensor([5, 6])} for _ in range(16)]
        return trained(
            model=model, data=data, stock=stock, gradient_accumulation_steps=2, init={"processing_class": None}
        )

    guarded = trainer(stock=False)
    assert kit.same(kit.weights(guarded), kit.weights(trainer(stock=True))) and not mends(guarded.incidents)


class House(transformers.LlamaForCausalLM):
    """Upstream does not list its name."""


def smoothed(cls, data=None, **settings):
    config = kit.causal_lm().config
    transformers.set_seed(0)
    # Upstream counts a first label for one class and not for the other.
    data = data or kit.dataset("Trainer").map(lambda row: {"labels": [-100, *row["labels"][1:]]})
    init = {"eval_dataset": data}
    return trained(model=cls(config), data=data, init=init, label_smoothing_factor=0.1, **settings)


def test_smoothing_shifts_as_it_does_for_a_listed_class():
    listed, guarded = smoothed(transformers.LlamaForCausalLM, stock=True), smoothed(House)
    assert kit.same(kit.weights(guarded), kit.weights(listed))
    assert guarded.evaluate()["eval_loss"] == listed.evaluate()["eval_loss"]
    assert mends(guarded.incidents) == mends(guarded.check()) == [("labels_shifted", "info")]
    assert kit.alarms(guarded) == [] and isinstance(guarded.label_smoother, type(listed.label_smoother))


def test_unmended_smoothing_is_stocks_and_warns_once():
    warned = smoothed(House, guard={"mend": False})
    assert kit.same(kit.weights(warned), kit.weights(smoothed(House, stock=True)))
    assert kit.alarms(warned) == ["labels_shifted"]


def test_labels_that_the_script_has_shifted_for_smoothing_are_left_alone():
    data = kit.dataset("Trainer").map(lambda row: {"labels": [*row["labels"][1:], -100]})
    guarded = smoothed(House, data)
    assert kit.same(kit.weights(guarded), kit.weights(smoothed(House, data, stock=True)))
    assert kit.alarms(guarded) == [] and not mends(guarded.incidents)
