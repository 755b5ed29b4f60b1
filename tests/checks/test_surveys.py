import copy
import gc
import pickle
import random
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
import trl.trainer.sft_trainer
from datasets import Dataset

import kit
from robust_trainer.data.table import Table
from robust_trainer.guard.context import Context, Memory

CPU = torch.device("cpu")


def sft(**settings):
    return kit.make("SFTTrainer", **{"packing": True, "max_length": 10} | settings)


def found(trainer, ranks=None):
    """What the checks find before training, on one of these `ranks`."""
    context, findings = Context(trainer, trainer.guard, [], trainer._guard_memory), []
    journal = context.journal.preview(findings)
    journal.ranks = ranks or context.ranks
    context.runner(journal).call_once("before_training")
    return [replace(each, details={k: v for k, v in each.details.items() if k != "ranks"}) for each in findings]


def on_ranks(trainers):
    """What each rank of a job finds with one of these trainers. Threads stand in for the processes."""
    barrier, sent = threading.Barrier(len(trainers), timeout=60), {}

    def job(rank):
        def gather(item):
            sent[rank] = pickle.dumps(item)
            barrier.wait()
            items = [pickle.loads(sent[each]) for each in sorted(sent)]
            barrier.wait()
            return items

        return found(trainers[rank], SimpleNamespace(rank=rank, world=len(trainers), device=CPU, gather=gather))

    with ThreadPoolExecutor(len(trainers)) as pool:
        return list(pool.map(job, range(len(trainers))))


@pytest.fixture
def rows_read(monkeypatch):
    counts, blocks = [], Table.blocks

    def counting(self, *args, **kwargs):
        for block in blocks(self, *args, **kwargs):
            counts.append(len(block.ids.lengths))
            yield block

    monkeypatch.setattr(Table, "blocks", counting)
    return counts


@pytest.mark.parametrize("strategy", ["bfd", "wrapped"])
def test_ranks_share_the_reading_and_agree(strategy, rows_read):
    trainers = [sft(data=kit.dataset("SFTTrainer", 600), packing_strategy=strategy) for _ in range(4)]
    single = trainers.pop()
    alone, whole = found(single), sum(rows_read)
    rows_read.clear()
    assert on_ranks(trainers) == [alone] * 3
    assert sum(rows_read) / 3 < 0.4 * whole


def test_every_rank_learns_of_a_corrupt_packing(monkeypatch):
    pack = trl.trainer.sft_trainer.pack_dataset
    monkeypatch.setattr(trl.trainer.sft_trainer, "pack_dataset", lambda *args: pack(*args).skip(1))
    first, second = on_ranks([sft(), sft()])
    assert first == second and "packing_corrupt" in [each.code for each in first]


def test_ranks_with_different_data_each_check_all_of_theirs():
    def trainer(bad_row):
        ids = [[5, 64 if row == bad_row else 6, 2] for row in range(8)]
        return kit.make(data=Dataset.from_dict({"input_ids": ids, "labels": [[5, 6, 2]] * 8}))

    faulty = on_ranks([trainer(7), trainer(0)])
    assert [[each.details["row"] for each in kit.said(seen)] for seen in faulty] == [[7, 0]] * 2
    healthy = on_ranks([sft(data=kit.dataset("SFTTrainer", seed=seed), max_length=32) for seed in (1, 2)])
    assert [[each.code for each in seen] for seen in healthy] == [["data_summary"] * 2] * 2


def test_a_rank_that_checked_earlier_spares_the_others():
    first, second = sft(), sft()
    alone = found(first)
    assert on_ranks([first, second]) == [alone] * 2


@pytest.mark.parametrize(
    "broken",
    [
        "checks.data.rows.expectations",
        "data.table.Table.blocks",
        "data.counts.Counts.summary",
        "checks.data.preparation.count_tokens",
    ],
)
@pytest.mark.breaks_a_check
def test_a_check_that_fails_steps_aside_and_adds_no_collective(broken, monkeypatch):
    trainer, calls = sft(max_length=32), []
    ranks = SimpleNamespace(rank=0, world=1, device=CPU, gather=lambda mine: calls.append(1) or [mine])
    found(sft(max_length=32), ranks)
    usual = len(calls)
    monkeypatch.setattr(f"robust_trainer.{broken}", lambda *_, **__: 1 / 0)
    assert any(each.code == "check_skipped" and "ZeroDivisionError" in each.message for each in found(trainer, ranks))
    assert len(calls) == 2 * usual
    assert trainer.train().global_step == 4 and set(kit.alarms(trainer)) == {"check_skipped"}


def test_a_second_run_reads_next_to_nothing_and_the_source_is_freed(rows_read):
    trainer = sft(data=kit.dataset("SFTTrainer", 600))
    source, first = weakref.ref(trainer._guard_memory.preparations[0].source), found(trainer)
    trainer.train()
    gc.collect()
    rows_read.clear()
    assert source() is None and found(trainer) == first and sum(rows_read) <= 64


def test_the_guard_pickles_the_same_whatever_it_has_seen():
    trainer = sft()
    trainer.check()
    assert pickle.dumps(trainer._guard_memory) == pickle.dumps(Memory())
    assert copy.deepcopy(trainer._guard_memory).preparations == []


def test_check_moves_no_generator_of_a_collator_or_dataset():
    own = random.Random(0)

    class Noisy(torch.utils.data.Dataset):
        def __init__(self):
            self.rng, self.reads = np.random.default_rng(0), 0

        def __len__(self):
            return 16

        def __getitem__(self, index):
            self.reads += 1
            ids = [int(self.rng.integers(5, 60)), 5 + self.reads % 50, random.randrange(5, 60), kit.EOS]
            return {"input_ids": ids, "labels": list(ids)}

    def collate(rows):
        own.shuffle(rows)
        return transformers.default_data_collator([rows[index] for index in torch.randperm(len(rows))])

    trainer = kit.make(data=Noisy(), init={"data_collator": collate})

    def state():
        data = trainer.train_dataset
        return own.getstate(), random.getstate(), torch.get_rng_state(), data.rng.bit_generator.state, data.reads

    before = state()
    assert [each for each in kit.said(trainer.check()) if "first batches" in each.message] == [] and kit.same(
        before, state()
    )


@pytest.mark.parametrize("kind", kit.RL_KINDS)
def test_prompts_are_nothing_to_check(kind):
    assert kit.said(kit.make(kind).check()) == []


def test_the_checks_share_one_pass_over_each_dataset(rows_read):
    trainer = sft(data=kit.dataset("SFTTrainer", 600), max_length=32)
    assert [each.code for each in found(trainer)] == ["data_summary"]
    assert sum(rows_read) == 600 + len(trainer.train_dataset)
