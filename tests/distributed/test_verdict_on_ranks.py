"""The first rank alone scores the rows and generates the replies, or steps aside."""

from pathlib import Path

import pytest
import torch

import kit
from kit.ranks import on_two_ranks, rank, shards, trained
from robust_trainer.runtime.replies_file import REPLIES_FILE, Replies

pytestmark = [pytest.mark.distributed, pytest.mark.skipif(torch.cuda.is_available(), reason="runs on CPU ranks")]


@pytest.mark.parametrize(("engine", "holds"), [("ddp", True), ("zero2", True), ("fsdp2", False), ("zero3", False)])
@on_two_ranks
def test_the_scores_and_the_replies_need_no_other_rank_and_change_no_weight(engine, holds):
    trainer = trained(engine, model=kit.causal_lm(attention_dropout=0.1), max_steps=10)
    stock = trained(engine, model=kit.causal_lm(attention_dropout=0.1), max_steps=10, stock=True, output_dir="stock")
    assert kit.same(shards(trainer), shards(stock)) and kit.alarms(trainer) == []
    skipped = " ".join(each.message for each in kit.incidents(trainer, "check_skipped"))
    assert ("replies" in skipped, "scor" in skipped) == (not holds, not holds)
    assert bool(kit.incidents(trainer, "scores")) == holds
    if not holds:
        assert not Path("out", REPLIES_FILE).exists()
    elif rank() == 0:
        samples = Replies.read(Path("out")).samples
        assert samples and all(each.before and each.after for each in samples)
