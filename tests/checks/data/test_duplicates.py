"""Copies among the rows, between training and evaluation, and in the batches of workers and ranks."""

import pyarrow as pa
import pytest
import torch
from datasets import Dataset, concatenate_datasets

import kit
from kit import ranks
from kit.faults import trained
from kit.heads import PREFERENCE_KINDS, bert, edited, labelled, pairs, preferring, t5
from robust_trainer.data.row_fingerprints import row_fingerprints
from robust_trainer.data.table import Block, Table

EVALUATING = {"eval_strategy": "steps", "eval_steps": 2}


def found(trainer, code):
    return [each for each in trainer.check() if each.code == code and each.severity != "info"]


def overlap(trainer):
    return [each.details["dataset_rows"] for each in found(trainer, "eval_overlap")]


def with_training_rows(training, others, rows=(3, 20)):
    """`others`, with these training rows after its second."""
    return concatenate_datasets([others.take(2), training.select(rows), others.skip(2)])


@pytest.mark.parametrize("packing", [False, True])
@pytest.mark.parametrize(("distinct", "warns"), [(1, True), (4, True), (10, False), (40, False)])
def test_rows_that_are_nearly_all_copies(packing, distinct, warns):
    data = kit.dataset("SFTTrainer", distinct).select([row % distinct for row in range(40)])
    alarms = found(kit.make("SFTTrainer", data=data, packing=packing, max_length=32), "duplicate_data")
    assert [each.details["distinct"] for each in alarms] == [distinct] * warns


def test_rows_differ_by_anything_that_the_model_gets():
    same_input = edited(labelled([[5 + row, kit.EOS] for row in range(40)]), range(40), input_ids=lambda _: [5, 6])
    assert not found(kit.make(model=t5(), data=same_input), "duplicate_data")
    same_prompt = edited(pairs(40), range(40), prompt=lambda _: "w5", chosen=lambda _: " w6")
    assert not found(preferring("DPOTrainer", same_prompt), "duplicate_data")
    assert found(preferring("DPOTrainer", pairs(2).select([0, 1] * 20)), "duplicate_data")


def test_one_prompt_for_an_environment_is_no_fault():
    data = Dataset.from_dict({"prompt": ["w5 w6"] * 40})
    trainer = kit.make("GRPOTrainer", data=data, init={"eval_dataset": data.take(8)}, **EVALUATING)
    assert not found(trainer, "duplicate_data") and not overlap(trainer)


@pytest.mark.parametrize(
    "cells",
    [
        ["a", "ab", "", None],
        [1, 2, -1, None],
        [[1.0, 2.0], [2.0, 1.0], [], [1.0]],
        [[[1], [2]], [[1, 2]], [[2], [1]], [[]]],
        [[{"role": "a", "content": text}] for text in "abcd"],
    ],
    ids=str,
)
def test_cells_of_any_type_have_equal_fingerprints_only_if_they_are_equal(cells):
    whole, _ = row_fingerprints(Block(0, {}, {"x": pa.array(cells)}), ["x"])
    part, _ = row_fingerprints(Block(0, {}, {"x": pa.array(cells * 2)[5:]}), ["x"])
    assert len(set(whole)) == 4 and part.tolist() == whole[1:].tolist()


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"packing": True},
        {"packing": True, "eval_packing": False},
        {"packing": True, "packing_strategy": "wrapped"},
    ],
    ids=str,
)
def test_training_rows_in_the_evaluation_set_of_sft(settings):
    data, others = kit.dataset("SFTTrainer"), kit.dataset("SFTTrainer", 8, seed=1)

    def make(evaluated):
        return kit.make("SFTTrainer", init={"eval_dataset": evaluated}, max_length=32, **EVALUATING | settings)

    assert overlap(make(with_training_rows(data, others))) == [[2, 3]]
    assert overlap(make(others)) == []


@pytest.mark.parametrize("kind", ["Trainer", "GRPOTrainer", "classifier", *PREFERENCE_KINDS])
def test_training_rows_in_the_evaluation_set_of_any_trainer(kind):
    def make(evaluated):
        init = {"eval_dataset": evaluated}
        if kind in PREFERENCE_KINDS:
            return preferring(kind, data, init=init, **EVALUATING)
        made = {"model": bert()} if kind == "classifier" else {"kind": kind}
        return kit.make(data=data, init=init, **made, **EVALUATING)

    if kind in PREFERENCE_KINDS:
        data, others = pairs(), pairs(8, seed=1)
    elif kind == "classifier":
        data, others = labelled([0, 1] * 16), labelled([0, 1] * 4, seed=1)
    else:
        data, others = kit.dataset(kind), kit.dataset(kind, 8, seed=1)
    assert overlap(make(with_training_rows(data, others))) in ([[2, 3]], [None] if kind == "KTOTrainer" else ())
    assert overlap(make(others)) == []


def test_padding_hides_no_overlap():
    data = kit.dataset("Trainer")
    padded = data.take(4).map(lambda row: {"input_ids": [0, *row["input_ids"]], "labels": [-100, *row["labels"]]})
    padded = padded.add_column("attention_mask", [[0] + [1] * 9] * 4)
    assert overlap(kit.make(init={"eval_dataset": padded}, **EVALUATING)) == [[0, 1, 2, 3]]


def test_a_little_overlap_or_a_set_that_is_named_after_training_is_no_warning():
    data = kit.dataset("Trainer")
    little = with_training_rows(data, kit.dataset("Trainer", 40, seed=1))
    assert overlap(kit.make(init={"eval_dataset": {"test": little, "train": data.take(8)}}, **EVALUATING)) == []
    assert overlap(kit.make(init={"eval_dataset": {"test": data.take(2)}}, **EVALUATING)) == [[0, 1]]


@pytest.mark.parametrize("kind", ["Trainer", "classifier", "DPOTrainer"])
def test_all_checks_read_a_dataset_in_one_pass(kind, monkeypatch):
    passes, blocks = [], Table.blocks
    monkeypatch.setattr(Table, "blocks", lambda self, *args: passes.append(id(self._data)) or blocks(self, *args))
    made = {"model": bert(), "data": labelled([0, 1] * 8)} if kind == "classifier" else {}
    (preferring(kind) if kind == "DPOTrainer" else kit.make(**made)).train()
    assert passes and len(passes) == len(set(passes))


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, is_divided):
        self.is_divided, self.rows = is_divided, kit.dataset("Trainer", 128).to_list()

    def __iter__(self):
        worker = torch.utils.data.get_worker_info()
        return iter(self.rows[worker.id :: worker.num_workers] if self.is_divided else self.rows)


@pytest.mark.parametrize(
    ("workers", "is_divided", "warns"), [(2, False, True), (3, False, True), (2, True, False), (1, False, False)]
)
def test_workers_that_each_read_the_whole_stream(workers, is_divided, warns):
    trainer = trained(data=Stream(is_divided), dataloader_num_workers=workers, max_steps=6)
    assert kit.alarms(trainer) == ["duplicate_data"] * warns


@pytest.mark.distributed
@ranks.on_two_ranks
def test_ranks_that_get_the_same_batches():
    def run(is_prepared):
        class Mine(kit.trainer_class("Trainer")):
            def get_train_dataloader(self):
                loader = torch.utils.data.DataLoader(self.train_dataset, 4, collate_fn=self.data_collator)
                return self.accelerator.prepare(loader) if is_prepared else loader

        return ranks.trained("ddp", cls=Mine, max_steps=6)

    assert [each.details["cause"] for each in kit.incidents(run(False), "duplicate_data")] == ["ranks"]
    assert kit.alarms(run(True)) == []
