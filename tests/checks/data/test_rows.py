import pytest
import torch
import transformers
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig

import kit
import robust_trainer
from robust_trainer import TrainingFault

GOOD = {"input_ids": [5, 6, 7, 8, kit.EOS], "labels": [5, 6, 7, 8, kit.EOS]}
PACKED = {"padding_free": True, "max_length": None}


def rows(bad=None, at=5, **columns):
    return [GOOD | columns | (bad if bad and number == at else {}) for number in range(8)]


def data(*args, **kwargs):
    return Dataset.from_list(rows(*args, **kwargs))


def malformed(trainer):
    return [
        (each.severity, each.details.get("row"), each.details["column"])
        for each in trainer.check()
        if each.code == "malformed_row"
    ]


def skipped(trainer):
    return " ".join(each.message for each in trainer.check() if each.code == "check_skipped")


@pytest.mark.parametrize("kind", ["Trainer", "SFTTrainer"])
@pytest.mark.parametrize(
    "bad",
    [
        {"input_ids": [5, 64, 7, 8, 2]},
        {"input_ids": [5, -100, 7, 8, 2]},
        {"input_ids": [5, None, 7, 8, 2]},
        {"labels": [5, 6, 64, 8, 2]},
        {"labels": [5, 6, -1, 8, 2]},
        {"labels": [5, 6, 7, 8]},
    ],
    ids=str,
)
def test_a_malformed_row_stops_the_run_before_its_first_step(kind, bad):
    trainer = kit.make(kind, data=data(bad))
    before, (column,) = kit.weights(trainer), bad
    with pytest.raises(TrainingFault, match=f"row 5 of the training set is malformed: {column} ") as raised:
        trainer.train()
    assert isinstance(raised.value, ValueError) and raised.value.incident.step == 0
    assert (raised.value.incident.details["row"], raised.value.incident.details["column"]) == (5, column)
    assert kit.same(before, kit.weights(trainer))


@pytest.mark.parametrize("sizes", [[2, 2], [3, 3], [5, 0], [6, -1], []])
def test_seq_lengths_must_be_positive_and_cover_the_row(sizes):
    trainer = kit.make("SFTTrainer", data=data({"seq_lengths": sizes}, seq_lengths=[2, 3]), **PACKED)
    assert malformed(trainer) == [("error", 5, "seq_lengths")]


def test_truncating_packed_rows_points_at_max_length():
    trainer = kit.make("SFTTrainer", data=data(seq_lengths=[2, 3]), max_length=4)
    (incident,) = (each for each in trainer.check() if each.code == "malformed_row")
    assert "max_length" in incident.message and incident.details["rows"] == 8


@pytest.mark.parametrize(
    ("positions", "extra", "severity"),
    [
        ([0, 1, 2, 3], {}, "error"),
        ([0, 1, -1, 0, 1], {}, "error"),
        ([0, 1, 4, 3, 4], {}, "warning"),
        ([0, 1, 2, 0, 1], {"seq_lengths": [2, 3]}, "error"),
        ([0, 1, 2, 0, 1], {}, None),
        ([0, 1, 50, 51, 52], {}, None),
        ([-1, -1, 0, 1, 2], {"attention_mask": [0, 0, 1, 1, 1]}, None),
        ([1, 1, 0, 1, 2], {"attention_mask": [0, 0, 1, 1, 1]}, None),
    ],
)
def test_position_ids(positions, extra, severity):
    dataset = data({"position_ids": positions}, position_ids=[0, 1, 0, 1, 2], **extra)
    assert malformed(kit.make(data=dataset)) == ([(severity, 5, "position_ids")] if severity else [])


def test_rows_are_numbered_as_the_user_sees_them():
    dataset = data({"labels": [5, 6, 99, 8, 2]})
    assert malformed(kit.make(data=dataset.select([7, 5, 0]).with_format("torch"))) == [("error", 1, "labels")]
    assert malformed(kit.make(data=dataset.select([7, 4, 0]))) == []


def test_a_list_of_tensors_is_validated():
    tensors = [{name: torch.tensor(cell) for name, cell in row.items()} for row in rows({"labels": [99] * 5})]
    assert malformed(kit.make(data=tensors)) == [("error", 5, "labels")]


def test_the_range_is_read_through_adapters_and_follows_a_resize():
    dataset = data({"input_ids": [5, 70, 7, 8, 2]})
    adapted = get_peft_model(
        kit.causal_lm(), LoraConfig(target_modules=["q_proj", "embed_tokens"], task_type="CAUSAL_LM")
    )
    assert malformed(kit.make(model=adapted, data=dataset)) == [("error", 5, "input_ids")]
    resized = kit.causal_lm()
    resized.resize_token_embeddings(71, mean_resizing=False)
    assert malformed(kit.make(model=resized, data=dataset)) == []


def test_the_range_survives_zero3_emptying_the_weights():
    trainer = kit.make(data=data({"input_ids": [5, 64, 7, 8, 2]}))
    for parameter in trainer.model.parameters():
        parameter.data = torch.empty(0)
    assert [each.details["row"] for each in trainer.check() if each.code == "malformed_row"] == [5]


def test_an_evaluation_set_raises_only_if_it_runs():
    init = {"eval_dataset": {"good": data(), "bad": data({"labels": [99] * 5})}}
    with pytest.raises(TrainingFault, match="row 5 of the evaluation set 'bad'"):
        kit.make(init=init, eval_strategy="steps", eval_steps=2).train()
    unused = kit.make(init=init)
    unused.train()
    assert kit.alarms(unused) == [] and len(kit.incidents(unused, "malformed_row")) == 1


def repair(row):
    return {name: [min(value, 63) for value in cell] for name, cell in row.items()}


class Rows(torch.utils.data.Dataset):
    def __init__(self, rows):
        self.rows, self.reads = rows, 0

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        self.reads += 1
        return repair(self.rows[index])


@pytest.mark.parametrize("how", ["collator", "transform", "torch dataset"])
def test_rows_that_are_rewritten_on_their_way_are_not_judged(how):
    dataset, init = data({"input_ids": [5, 99, 7, 8, 2]}), {}
    if how == "collator":
        init["data_collator"] = lambda rows: transformers.default_data_collator([repair(row) for row in rows])
    elif how == "transform":
        dataset = dataset.with_transform(lambda batch: {k: torch.tensor(v).clamp(max=63) for k, v in batch.items()})
    else:
        dataset = Rows(dataset.to_list())
    trainer = kit.make(data=dataset, init=init)
    trainer.train()
    assert kit.alarms(trainer) == []
    assert "Row validation of the training set did not run" in skipped(trainer)


def test_labels_that_the_collator_replaces_are_not_judged():
    collator = transformers.DataCollatorForLanguageModeling(kit.tokenizer(), mlm=False)
    assert malformed(kit.make(data=data(labels=[99] * 5), init={"data_collator": collator})) == []


def test_a_column_that_sft_never_reads_may_be_stale():
    trainer = kit.make("SFTTrainer", data=data(attention_mask=[1] * 9, position_ids=list(range(9))))
    trainer.train()
    assert kit.alarms(trainer) == []


def test_a_loss_of_ones_own_may_use_other_labels():
    class Own(robust_trainer.Trainer):
        def compute_loss(self, model, inputs, **kwargs):
            labels = inputs.pop("labels").flatten()
            return torch.nn.functional.cross_entropy(model(**inputs).logits.flatten(0, 1), labels, ignore_index=-1)

    trainer = kit.make(cls=Own, data=data(labels=[6, 7, 8, 2, -1]))
    trainer.train()
    assert kit.alarms(trainer) == []
    assert malformed(kit.make(cls=Own, data=data({"input_ids": [99] * 5})))[0] == ("warning", 5, "input_ids")


BERT = {"vocab_size": 64, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
T5 = {"vocab_size": 64, "d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "decoder_start_token_id": 0}


@pytest.mark.parametrize(
    ("auto", "family", "config", "labels"),
    [
        ("SequenceClassification", "bert", BERT | {"num_labels": 100}, 99),
        ("SequenceClassification", "llama", BERT | {"num_labels": 100, "pad_token_id": 0}, 99),
        ("TokenClassification", "bert", BERT | {"num_labels": 100}, [99, 1, 1, 0, 0]),
        ("MaskedLM", "bert", BERT, [-100, 7, 8, 2, -100]),
        ("Seq2SeqLM", "t5", T5, [6, kit.EOS]),
    ],
)
def test_other_objectives_are_quiet_but_their_token_ids_are_checked(auto, family, config, labels):
    model = getattr(transformers, f"AutoModelFor{auto}").from_config(AutoConfig.for_model(family, **config))
    dataset = data({"labels": 0} if labels == 99 else {}, input_ids=[1, 1, 7, 8, 9], labels=labels)
    trainer = kit.make(model=model, data=dataset, max_steps=2)
    trainer.train()
    assert kit.alarms(trainer) == []
    trainer.train_dataset = data({"input_ids": [64] * 5}, labels=labels)
    assert malformed(trainer) == [("error", 5, "input_ids")]


def test_image_tokens_are_not_malformed():
    vision = {"model_type": "clip_vision_model", "image_size": 4, "patch_size": 2} | BERT
    config = transformers.LlavaConfig(
        vision_config=vision, text_config={"model_type": "llama"} | BERT, image_token_id=64
    )
    model = transformers.LlavaForConditionalGeneration(config)
    assert malformed(kit.make(model=model, data=data(input_ids=[64, 64, 7, 8, 2]))) == []


def test_an_ignored_check_does_not_read_the_rows(monkeypatch):
    monkeypatch.setattr("robust_trainer.data.flaws.RowRules.flaws", lambda *_: pytest.fail("it ran"))
    trainer = kit.make(guard={"severity": {"malformed_row": "ignore"}})
    assert trainer.train().global_step == 4
