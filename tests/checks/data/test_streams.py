import pytest
import torch
from datasets import Dataset

import kit
from robust_trainer import TrainingFault

GOOD = {"input_ids": [5, 6, 7, kit.EOS], "labels": [5, 6, 7, kit.EOS]}


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, rows):
        self.rows, self.reads = rows, 0

    def __iter__(self):
        for row in self.rows:
            self.reads += 1
            yield row


def rows(bad, at=42, **columns):
    return [GOOD | columns | (bad if number == at else {}) for number in range(64)]


def test_a_stream_is_read_as_stock_reads_it():
    def run(stock):
        trainer = kit.make(stock=stock, data=Stream(kit.dataset("Trainer", 64).to_list()))
        if not stock:
            assert "stream" in " ".join(each.message for each in trainer.check()) and trainer.train_dataset.reads == 0
        trainer.train()
        return trainer

    stock, guarded = run(True), run(False)
    assert stock.train_dataset.reads == guarded.train_dataset.reads
    assert kit.same(kit.weights(stock), kit.weights(guarded)) and kit.alarms(guarded) == []


@pytest.mark.parametrize("workers", [0, 1])
def test_a_bad_row_is_named_as_it_passes(workers):
    trainer = kit.make(data=Stream(rows({"labels": [5, 6, 64, 2]})), max_steps=16, dataloader_num_workers=workers)
    with pytest.raises(TrainingFault, match=r"row 42 of the training stream.* labels holds 64"):
        trainer.train()
    assert 4 < trainer.state.global_step <= 10


def test_a_row_that_crashes_the_collator_is_named_in_the_traceback():
    with pytest.raises(ValueError, match="row 2 of the training stream is malformed: labels has 3 values"):
        kit.make(data=Stream(rows({"labels": [5, 6, 7]}, at=2))).train()


def test_streamed_packed_rows_are_validated():
    data = Dataset.from_list(rows({"seq_lengths": [4, 0]}, seq_lengths=[2, 2])).to_iterable_dataset()
    trainer = kit.make("SFTTrainer", data=data, padding_free=True, max_length=None, max_steps=16)
    with pytest.raises(TrainingFault, match="row 42 of the training stream is malformed: seq_lengths"):
        trainer.train()


def test_an_evaluation_stream_is_validated():
    init = {"eval_dataset": Stream(rows({"position_ids": [0, 3, 2, 3]}, position_ids=[0, 1, 2, 3]))}
    trainer = kit.make(init=init, eval_strategy="steps", eval_steps=2)
    trainer.train()
    assert "row 42 of the evaluation stream" in kit.incidents(trainer, "malformed_row")[0].message
    assert "_get_collator_with_removed_columns" not in vars(trainer)


def test_a_packed_stream_says_what_is_not_provable():
    def run(stock):
        data = kit.dataset("SFTTrainer", 64).to_iterable_dataset()
        trainer = kit.make("SFTTrainer", stock=stock, data=data, packing=True, max_length=32)
        trainer.train()
        return trainer

    stock, guarded = run(True), run(False)
    assert kit.same(kit.weights(stock), kit.weights(guarded)) and kit.alarms(guarded) == []
    assert "conservation under packing" in " ".join(each.message for each in kit.incidents(guarded, "check_skipped"))


def test_a_stream_without_labels_warns():
    trainer = kit.make(data=Stream(rows({}, labels=[-100] * 4)))
    trainer.train()
    assert [each.severity for each in kit.incidents(trainer, "no_supervised_tokens")] == ["warning"]
