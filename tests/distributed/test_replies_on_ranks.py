"""The first rank alone generates the replies, or steps aside."""

from pathlib import Path

import pytest
import torch

import kit
from kit.ranks import on_two_ranks, rank, trained
from robust_trainer.runtime.replies_file import REPLIES_FILE, Replies

pytestmark = [pytest.mark.distributed, pytest.mark.skipif(torch.cuda.is_available(), reason="runs on CPU ranks")]


@pytest.mark.parametrize("engine", ["ddp", "fsdp2"])
@on_two_ranks
def test_the_replies_need_no_other_rank(engine):
    trainer = trained(engine, max_steps=10)
    skipped = [each for each in kit.incidents(trainer, "check_skipped") if "replies" in each.message]
    if engine == "fsdp2":
        assert skipped and not Path("out", REPLIES_FILE).exists()
    elif rank() == 0:
        samples = Replies.read(Path("out")).samples
        assert not skipped and samples and all(each.before and each.after for each in samples)
