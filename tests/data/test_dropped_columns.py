"""A column that is dropped for its name is named, and no row is blamed for it."""

import pytest
import transformers

import kit
from kit.faults import trained
from robust_trainer import Trainer


def classifier():
    sizes = {"vocab_size": 64, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    return transformers.BertForSequenceClassification(transformers.BertConfig(intermediate_size=16, **sizes))


def rows(name="target"):
    return kit.dataset("Trainer").remove_columns("labels").add_column(name, [0, 1] * 16)


def crash_of(error, **settings):
    trainer = kit.make(model=classifier(), **settings)
    with pytest.raises(error):
        trainer.train()
    (crash,) = kit.incidents(trainer, "run_crashed")
    assert "dataset_rows" not in crash.details
    return crash.message


@pytest.mark.parametrize("data", [rows, lambda: list(rows())], ids=["a dataset", "a list"])
def test_labels_under_another_name_are_found_before_training(data):
    trainer = kit.make(model=classifier(), data=data())
    (found,) = kit.said(trainer.check())
    assert (found.code, found.severity) == ("no_supervised_tokens", "error")
    assert "drops 'target'" in found.message and "dataset.rename_column(name, 'labels')" in found.message
    with pytest.raises(ValueError, match="drops 'target'"):
        trainer.train()


@pytest.mark.parametrize("name", ["label", "labels"])
def test_the_renamed_column_trains_in_silence(name):
    assert kit.alarms(trained(model=classifier(), data=rows().rename_column("target", name))) == []


def test_a_language_model_is_told_of_the_collator_that_makes_labels():
    (found,) = kit.said(kit.make(data=rows()).check())
    assert "DataCollatorForLanguageModeling(tokenizer, mlm=False)" in found.message
    collator = transformers.DataCollatorForLanguageModeling(kit.tokenizer(), mlm=False)
    assert kit.alarms(trained(data=rows(), init={"data_collator": collator})) == []


def test_behind_a_collator_of_the_users_the_crash_names_the_column():
    collate = {"data_collator": lambda batch: transformers.default_data_collator(batch)}
    assert "The batch has no labels. The trainer drops 'target'" in crash_of(ValueError, data=rows(), init=collate)


def test_so_it_does_when_the_users_loss_asks_for_a_dropped_column():
    class Weighted(Trainer):
        def compute_loss(self, model, inputs, **_):
            return inputs.pop("weight").mean() * model(**inputs).loss

    data = rows("labels").add_column("weight", [1.0] * 32)
    assert "dropped the column 'weight'" in (message := crash_of(KeyError, cls=Weighted, data=data))
    assert "remove_unused_columns=False" in message
    assert kit.alarms(trained(cls=Weighted, model=classifier(), data=data, remove_unused_columns=False)) == []
