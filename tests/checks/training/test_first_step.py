"""Which token each position is taught, and what it can see."""

import peft
import pytest
import torch
import transformers
from torch.nn.functional import cross_entropy

import kit
from kit import architectures
from kit.faults import lora, trained
from robust_trainer import Trainer
from robust_trainer.upstream.trl import fused_head


def relabelled(data, by):
    """The labels moved left by so many places."""
    margin = [-100] * abs(by)
    return data.map(lambda row: {"labels": row["labels"][by:] + margin if by >= 0 else margin + row["labels"][:by]})


def shifted_loss(logits, labels, by):
    return cross_entropy(logits[:, : logits.shape[1] - by].flatten(0, 1), labels[:, by:].flatten())


def own_loss(by):
    class Own(Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            return shifted_loss(model(**inputs).logits, inputs["labels"], by)

    return {"cls": Own}


def loss_function(by):
    return {"init": {"compute_loss_func": lambda outputs, labels, **_: shifted_loss(outputs.logits, labels, by)}}


def run(task="causal", family="llama", *, kind="Trainer", model=None, data=None, init=None, **settings):
    model = model or architectures.toy(task, family)
    data = data or architectures.rows(task, 16)
    return trained(kind, model=model, data=data, max_steps=2, init=init, **settings)


def offsets(trainer):
    assert set(kit.alarms(trainer)) <= {"labels_shifted", "eos_not_supervised"}
    return [each.details["offset"] for each in kit.incidents(trainer, "labels_shifted")]


@pytest.mark.parametrize("by", [-1, 0, 1])
@pytest.mark.parametrize(
    "settings", [{}, {"bf16": True}, {"label_smoothing_factor": 0.1}, {"kind": "SFTTrainer"}], ids=str
)
def test_labels_that_are_shifted_in_the_data(by, settings):
    trainer = run(data=relabelled(architectures.rows("causal", 16), by), **settings)
    assert offsets(trainer) == [1 + by] * bool(by)
    assert all("line up with input_ids" in each.message for each in kit.incidents(trainer, "labels_shifted"))


@pytest.mark.parametrize("by", [-1, 0, 1])
def test_check_finds_them_without_a_step(by):
    found = kit.make(data=relabelled(kit.dataset("Trainer"), by)).check()
    assert [each.details["offset"] for each in found if each.code == "labels_shifted"] == [1 + by] * bool(by)


@pytest.mark.parametrize("by", [0, 1, 2])
@pytest.mark.parametrize("place", [own_loss, loss_function])
@pytest.mark.parametrize(
    ("task", "family", "right"), [("causal", "gpt2", 1), ("seq2seq", "t5", 0), ("masked", "bert", 0)]
)
def test_a_shift_in_a_loss_of_the_scripts(task, family, right, place, by):
    data = architectures.rows(task, 16)
    if task == "seq2seq":  # the model gets no labels to make them from
        data = data.map(lambda row: {"decoder_input_ids": [kit.BOS, *row["labels"][:-1]]})
    trainer = run(task, family, data=data, **place(by))
    assert len(offsets(trainer)) == (by != right)


def test_a_loss_that_feeds_the_model_all_but_the_last_token_is_quiet():
    class Own(Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            ids = inputs["input_ids"]
            return cross_entropy(model(ids[:, :-1]).logits.flatten(0, 1), ids[:, 1:].flatten())

    assert kit.said(trained(cls=Own)) == []


def test_extra_heads_that_share_the_output_layer_are_quiet():
    class Own(Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            hidden = model.model(inputs["input_ids"]).last_hidden_state
            return sum(shifted_loss(model.lm_head(hidden * by), inputs["labels"], by) for by in (2, 3))

    assert kit.alarms(trained(cls=Own)) == []


def test_a_decoder_whose_loss_does_not_shift_is_named_and_its_remedy_works():
    (incident,) = kit.incidents(run("causal", "bart"), "labels_shifted")
    assert "BartForCausalLM does not shift" in incident.message

    def collate(rows):
        scope = {"torch": torch, "input_ids": torch.tensor([row["input_ids"][: architectures.LENGTH] for row in rows])}
        exec(incident.message.partition("collator: ")[2].rstrip("."), scope)
        return {name: scope[name] for name in ("input_ids", "labels")}

    assert kit.alarms(run("causal", "bart", init={"data_collator": collate})) == []


def test_decoder_inputs_that_are_the_labels():
    data = architectures.rows("seq2seq", 16).map(lambda row: {"decoder_input_ids": row["labels"]})
    (incident,) = kit.incidents(run("seq2seq", "t5", data=data), "labels_shifted")
    assert incident.details["offset"] == 0 and "Leave decoder_input_ids out" in incident.message


def test_a_masked_language_model_without_masks():
    (incident,) = kit.incidents(run("masked", "bert", data=architectures.rows("causal", 16)), "labels_shifted")
    assert "mlm=True" in incident.message


def test_repeated_tokens_are_no_shift():
    row = [7] * 30 + [kit.EOS]
    assert kit.incidents(run(data=[{"input_ids": row, "labels": row}] * 16), "labels_shifted") == []


def leaks(trainer):
    assert not [each for each in kit.incidents(trainer, "check_skipped") if "first step" in each.message]
    return kit.incidents(trainer, "attention_leak")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("family", ["llama", "mixtral", "qwen3_moe", "mamba"])
def test_causal_models_see_no_later_token(family, dtype):
    assert leaks(run(model=architectures.toy("causal", family).to(dtype))) == []


@pytest.mark.parametrize("settings", [{}, own_loss(1), loss_function(1), {"bf16": True}])
def test_an_encoder_with_a_causal_head_sees_them_until_it_is_made_a_decoder(settings):
    (incident,) = leaks(run("causal", "roberta", **settings))
    assert "is_decoder=True" in incident.message
    assert kit.alarms(run(model=architectures.toy("causal", "roberta", is_decoder=True), **settings)) == []


def test_check_finds_the_leak_under_an_adapter_and_changes_nothing():
    def make(**more):
        model = peft.get_peft_model(
            architectures.toy("causal", "bert"), lora(target_modules=["query"], lora_dropout=0.3)
        )
        return kit.make(model=model, data=architectures.rows("causal", 16), **more)

    guarded, stock = make(), make(stock=True)
    assert "attention_leak" in [each.code for each in guarded.check()]
    for trainer in (guarded, stock):
        transformers.set_seed(0)
        trainer.train()
    assert kit.same(kit.weights(guarded), kit.weights(stock)) and len(leaks(guarded)) == 1


@pytest.mark.parametrize(("prefix", "is_taught", "count"), [(5, False, 0), (9, True, 1), (0, True, 0)])
def test_a_prefix_may_attend_both_ways_unless_it_is_taught(prefix, is_taught, count):
    def collate(rows):
        ids = torch.tensor([row["input_ids"] for row in rows])
        sees = torch.ones(ids.shape[1], ids.shape[1]).tril().bool()
        sees[:, :prefix] = True
        labels = ids.clone()
        labels[:, : 0 if is_taught else prefix] = -100
        return {"input_ids": ids, "labels": labels, "attention_mask": sees.expand(len(ids), 1, -1, -1)}

    found = leaks(trained(init={"data_collator": collate}))
    assert len(found) == count and all("attention_mask is used as it is" in each.message for each in found)


def test_the_decoder_of_a_seq2seq_model_is_tried_too():
    model = architectures.toy("seq2seq", "bart")
    for layer in model.model.decoder.layers:
        layer.self_attn.is_causal = False
    assert len(leaks(run("seq2seq", model=model))) == 1 and leaks(run("seq2seq", "bart")) == []


def test_a_compiled_model_is_judged_by_its_labels_and_not_compiled_again():
    def graphs_of(stock):
        graphs = []
        torch.compiler.reset()
        model = kit.causal_lm(num_hidden_layers=1)
        model.model.layers[0].mlp.compile(backend=lambda graph, _: graphs.append(graph) or graph.forward)
        return trained(model=model, data=data, stock=stock), graphs

    data = relabelled(kit.dataset("Trainer"), 1)
    guarded, ours = graphs_of(stock=False)
    assert len(ours) == len(graphs_of(stock=True)[1]) > 0 and offsets(guarded) == [2]


def test_no_hook_stays_on_the_model_after_an_exception():
    trainer = kit.make(init={"compute_loss_func": lambda *_, **__: 1 / 0})
    with pytest.raises(ZeroDivisionError):
        trainer.train()
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in trainer.model.modules())


def test_a_fused_head_that_leaves_out_a_part_of_the_model_and_its_remedy():
    """The head of RoBERTa has a layer before its last, which the fused one passes over."""

    def make(**init):
        model = architectures.toy("causal", "roberta", is_decoder=True, initializer_range=0.2)
        return kit.make("SFTTrainer", model=model, max_steps=1, init=init)

    trainer = make()
    if not fused_head.is_installed(trainer):
        pytest.skip("this trl has no fused head")
    trainer.train()
    (incident,) = kit.incidents(trainer, "loss_mismatch")
    mended = make()
    mended.compute_loss_func = eval(
        incident.message.partition("compute_loss_func=")[2].rstrip("."), {"model": mended.model}
    )
    mended.train()
    assert kit.alarms(mended) == []
