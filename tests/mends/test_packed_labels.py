"""A `labels` column under packing, which older releases of TRL discard."""

import pytest
from datasets import Dataset

import kit
from kit.faults import same_run, trained

ROWS = kit.dataset("Trainer", 16)["input_ids"]
MASKED = {"input_ids": ROWS, "labels": [[-100] * 4 + row[4:] for row in ROWS]}
BY_MASK = {"input_ids": ROWS, "completion_mask": [[0] * 4 + [1] * len(row[4:]) for row in ROWS]}


def packed(columns, strategy="bfd", **settings):
    packing = {"packing": True, "packing_strategy": strategy, "max_length": 32, "max_steps": 2}
    return trained("SFTTrainer", data=Dataset.from_dict(columns), **packing, **settings)


@pytest.mark.parametrize("strategy", ["bfd", "wrapped"])
def test_masked_tokens_stay_masked(strategy):
    ours = packed(MASKED, strategy)
    same_run(ours, packed(BY_MASK, strategy, stock=True, completion_only_loss=True))
    stock_drops_them = not kit.same(kit.weights(ours), kit.weights(packed(MASKED, strategy, stock=True)))
    assert [each.is_mended for each in kit.said(ours)] == [True] * stock_drops_them


def test_labels_that_say_nothing_new_leave_the_run_as_it_is():
    ours = packed(MASKED | BY_MASK, completion_only_loss=True)
    same_run(ours, packed(MASKED | BY_MASK, stock=True, completion_only_loss=True))
    assert kit.said(ours) == []
