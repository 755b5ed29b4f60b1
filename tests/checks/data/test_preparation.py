import itertools
import random

import pytest
import trl.trainer.sft_trainer
from datasets import Dataset, load_from_disk

import kit
from kit.packers import bins, documents, write
from robust_trainer import TrainingFault
from robust_trainer.upstream.versions import at_least

NEW_TRL = at_least("trl", "1.0")
BUILDS_LABELS = not hasattr(trl.trainer.sft_trainer.DataCollatorForLanguageModeling, "completion_only_loss")
STRATEGIES = ["bfd", "bfd_split", "wrapped"] if NEW_TRL else ["bfd", "wrapped"]


def sft(strategy=None, **settings):
    packing = {"packing": True, "packing_strategy": strategy} if strategy else {}
    return kit.make("SFTTrainer", **{"max_length": 32} | packing | settings)


def found(trainer, code):
    return [each for each in trainer.check() if each.code == code]


def loud(trainer):
    return [each.code for each in trainer.check() if each.severity != "info"]


def pairs(*lengths):
    """Prompt-completion rows of these many words. SFT appends one EOS to each."""
    words = itertools.cycle(f"{word} " for word in kit.WORDS)
    return Dataset.from_list([{"prompt": next(words) * ask, "completion": "w6 " * reply} for ask, reply in lengths])


@pytest.mark.parametrize("strategy", [None, *STRATEGIES])
def test_a_healthy_run_is_quiet_and_equal_to_stock(strategy):
    stock, guarded = (
        sft(strategy, stock=stock, init={"eval_dataset": kit.dataset("SFTTrainer", 8, seed=1)}) for stock in (1, 0)
    )
    assert guarded.train_dataset.to_dict() == stock.train_dataset.to_dict()
    stock.train()
    guarded.train()
    assert kit.same(kit.weights(stock), kit.weights(guarded))
    assert [each.code for each in guarded.incidents] == ["data_summary"]


@pytest.mark.parametrize("strategy", [None, "bfd"])
def test_the_cache_is_reused(strategy, tmp_path):
    def prepared(**settings):
        return sft(strategy, data=load_from_disk("data"), **settings).train_dataset.cache_files

    kit.dataset("SFTTrainer").save_to_disk("data")
    # Older releases of trl hash the trainer, class included, so there a subclass can only reuse its own files.
    first = prepared(stock=at_least("trl", "1.20"))
    files = sorted((tmp_path / "data").iterdir())
    assert prepared() == first and sorted((tmp_path / "data").iterdir()) == files


def test_upstream_is_left_unpatched_even_if_preparation_fails():
    before = Dataset.map, trl.trainer.sft_trainer.pack_dataset
    for strategy in (None, "bfd"):
        sft(strategy)
        with pytest.raises(KeyError):
            sft(strategy, data=Dataset.from_dict({"words": ["w5"]}))
        assert (Dataset.map, trl.trainer.sft_trainer.pack_dataset) == before


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_duplicates_shuffling_workers_and_many_map_batches_raise_nothing(strategy):
    rows = documents(random.Random(0), count=1700, shortest=0 if NEW_TRL else 3, longest=5, vocabulary=8)
    data = Dataset.from_dict({"input_ids": [row["input_ids"] for row in rows]}).shuffle(1)
    trainer = sft(strategy, data=data, dataset_num_proc=2, **{"shuffle_dataset": True} if NEW_TRL else {})
    assert [each.code for each in trainer.check()] == ["data_summary"]


def sabotage(monkeypatch, change, only_rows=None):
    pack = trl.trainer.sft_trainer.pack_dataset

    def broken(dataset, *args):
        packed = pack(dataset, *args)
        return Dataset.from_list(change(packed.to_list())) if only_rows in (None, len(dataset)) else packed

    monkeypatch.setattr(trl.trainer.sft_trainer, "pack_dataset", broken)


def swap_two(rows):
    ids = rows[1]["input_ids"]
    other = next(index for index, token in enumerate(ids) if token != ids[0])
    ids[0], ids[other] = ids[other], ids[0]
    return rows


def unmask(rows):
    name = "labels" if BUILDS_LABELS else "completion_mask"
    rows[0][name][0] = 1
    return rows


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("change", [lambda rows: rows[1:], lambda rows: [*rows, rows[0]], swap_two, unmask])
def test_a_broken_packer_stops_the_run(strategy, change, monkeypatch):
    sabotage(monkeypatch, change)
    texts = kit.sentences(16)
    trainer = sft(strategy, data=Dataset.from_dict({"prompt": [f"{text} " for text in texts], "completion": texts}))
    with pytest.raises(TrainingFault, match="did not conserve the training set") as raised:
        trainer.train()
    details = raised.value.incident.details
    assert raised.value.incident.code == "packing_corrupt" and (details["source_rows"] or details["packed_rows"])
    assert trainer.state.global_step == 0


@pytest.mark.parametrize("key", [None, "train", "eval"])
def test_evaluation_sets_are_audited(key, monkeypatch):
    sabotage(monkeypatch, lambda rows: rows[1:], only_rows=9)
    data = kit.dataset("SFTTrainer", 9)
    init = {"eval_dataset": data if key is None else {"other": kit.dataset("SFTTrainer", 8), key: data}}
    (incident,) = found(sft("bfd", init=init, eval_strategy="steps", eval_steps=2), "packing_corrupt")
    assert incident.severity == "error"
    assert incident.details["dataset"] == "the evaluation set" + ("" if key is None else f" {key!r}")


@pytest.mark.parametrize(("strategy", "rows"), [(None, 3), ("bfd", 2), ("wrapped", 3)])
def test_the_summary_counts_before_and_after(strategy, rows):
    trainer = sft(strategy, data=pairs((2, 2), (1, 3), (4, 9)), max_length=10, init={"eval_dataset": pairs((1, 1))})
    (summary,) = found(trainer, "data_summary")
    before = {"rows": 3, "tokens": 24, "supervised_tokens": 17, "eos_tokens": 3}
    after = before if strategy == "wrapped" else {"rows": rows, "tokens": 20, "supervised_tokens": 13, "eos_tokens": 2}
    assert (summary.details["before"], summary.details["after"]) == (before, after)
    assert summary.details["packing_efficiency"] == {None: None, "bfd": 1.0, "wrapped": 0.8}[strategy]
    assert [other["after"]["tokens"] for other in summary.details["others"]] == [3]


@pytest.mark.parametrize("settings", [{"max_length": None}, {"dataset_kwargs": {"skip_prepare_dataset": True}}])
def test_there_is_a_summary_where_nothing_is_cut(settings):
    incidents = sft(data=kit.dataset("Trainer", 4), **settings).check()
    assert [(each.code, each.details["after"]["tokens"]) for each in incidents] == [("data_summary", 36)]


@pytest.mark.parametrize("strategy", [None, "bfd"])
def test_truncation_warns_above_five_percent(strategy):
    def trainer(long_rows):
        return sft(strategy, data=pairs(*[(2, 7)] * (100 - long_rows), *[(2, 17)] * long_rows), max_length=10)

    assert loud(trainer(4)) == []
    (incident,) = found(trainer(5), "data_truncated")
    assert incident.details["supervised_share_lost"] == pytest.approx(50 / 850)
    assert "5.9% of the supervised tokens" in incident.message and "max_length=20 would keep 99%" in incident.message


@pytest.mark.parametrize("strategy", [None, "bfd"])
def test_rows_left_with_nothing_supervised_warn_above_five_percent(strategy):
    def trainer(rows):
        return sft(strategy, data=pairs(*[(1, 28)] * (100 - rows), *[(40, 1)] * rows))

    assert loud(trainer(5)) == []
    (incident,) = found(trainer(6), "data_truncated")
    assert incident.details["rows_share_lost"] == 0.06 and "6 of 100 rows" in incident.message


@pytest.mark.parametrize("strategy", STRATEGIES[1:])
def test_strategies_that_split_lose_nothing(strategy):
    texts = Dataset.from_list([{"text": row["prompt"] + row["completion"]} for row in pairs(*[(20, 40)] * 8)])
    assert loud(sft(strategy, data=texts)) == []


@pytest.mark.parametrize("strategy", [None, "bfd"])
def test_prompts_that_fill_max_length_are_named(strategy):
    trainer = sft(strategy, data=pairs(*[(40, 3)] * 8))
    with pytest.raises(TrainingFault, match=r"fills max_length=32(.|\n)*max_length=44") as raised:
        trainer.train()
    assert raised.value.incident.code == "no_supervised_tokens" and isinstance(raised.value, ValueError)
    assert loud(trainer) == ["no_supervised_tokens"]


@pytest.mark.parametrize("kind", ["Trainer", "SFTTrainer"])
def test_labels_that_are_all_masked_are_named(kind):
    def trainer(last):
        labels = [[-100] * 3] * 99 + [last]
        return kit.make(kind, data=Dataset.from_dict({"input_ids": [[5, 6, 2]] * 100, "labels": labels}))

    with pytest.raises(TrainingFault, match="every token is masked"):
        trainer([-100] * 3).train()
    assert found(trainer([-100, -100, 2]), "no_supervised_tokens") == []


def test_a_dataset_that_is_replaced_after_construction_is_the_one_judged():
    trainer = sft(data=kit.dataset("Trainer"))
    trainer.train_dataset = trainer.train_dataset.select(range(4))
    assert loud(trainer) == []
    trainer.train_dataset = trainer.train_dataset.map(lambda row: {"labels": [-100] * len(row["labels"])})
    assert loud(trainer) == ["no_supervised_tokens"]


@pytest.mark.parametrize("boundaries", ["seq_lengths", "position_ids", "attention_mask"])
def test_packing_packed_rows_again_warns(boundaries):
    docs = documents(random.Random(0), count=16, shortest=4, vocabulary=60)

    def trainer(groups):
        return sft("bfd", data=Dataset.from_list(write(groups, boundaries, labels=False)))

    (incident,) = found(trainer(bins(docs, 32)), "packing_dropped_input")
    assert incident.details["column"] == boundaries and "packing=False" in incident.message
    assert loud(trainer([[doc] for doc in docs])) == []


def test_discarded_labels_warn():
    masked = Dataset.from_list(documents(random.Random(0), count=16, shortest=4, vocabulary=60))
    assert loud(sft("bfd", data=masked, guard={"mend": False})) == ([] if BUILDS_LABELS else ["packing_dropped_input"])
    assert loud(sft("bfd", data=kit.dataset("Trainer"))) == []


@pytest.mark.skipif(not NEW_TRL, reason="it has no truncation_mode")
def test_keeping_the_end_keeps_the_answers():
    assert loud(sft(data=pairs(*[(40, 3)] * 8), truncation_mode="keep_end")) == []


def test_a_bad_token_that_is_cut_off_is_no_fault():
    def judged(at):
        ids = [[*range(5 + row, 45 + row)] for row in range(8)]
        ids[3][at] = 999
        return "malformed_row" in loud(sft(data=Dataset.from_dict({"input_ids": ids})))

    assert (judged(31), judged(32)) == (True, False)
