"""The labels that a collator really delivers: their count, rows without any, and runs without any."""

import pytest
import torch
import transformers
from datasets import Dataset

import kit
from kit import EOS, PAD, ranks
from kit.counters import Syncs
from kit.faults import On, stream, trained
from kit.heads import bert, t5
from robust_trainer import TrainingFault

LENGTH = 30


def rows(count, unlabelled=lambda row: False):
    """Those that are to be `unlabelled` begin with the token 4."""
    texts = kit.tokenizer()(kit.sentences(count, 0, LENGTH - 2, LENGTH - 2))["input_ids"]
    return Dataset.from_dict({"input_ids": [[4 if unlabelled(at) else 5, *ids, EOS] for at, ids in enumerate(texts)]})


def collate(features):
    ids = torch.tensor([row["input_ids"] for row in features])
    return {"input_ids": ids, "labels": torch.where(ids[:, :1] == 4, -100, ids)}


def flatten(features):
    """Lays the rows end to end, with three tokens of padding."""
    batch = collate(features) | {"position_ids": torch.arange(LENGTH).repeat(len(features))}
    padding = {"input_ids": PAD, "labels": -100, "position_ids": 0}
    return {name: torch.cat([batch[name].flatten(), torch.full((3,), padding[name])])[None] for name in batch}


def make(data, collator=collate, **settings):
    settings.setdefault("model", kit.causal_lm(num_hidden_layers=1, use_cache=False))
    return kit.make(data=data, init={"data_collator": collator} | settings.pop("init", {}), **settings)


def delivered(trainer):
    return kit.incidents(trainer, "data_summary")[-1].details["delivered"]


@pytest.mark.parametrize(
    ("model", "collator"),
    [
        (kit.causal_lm, collate),
        (kit.causal_lm, flatten),
        (t5, collate),
        (lambda: bert("MaskedLM"), collate),
        (lambda: bert("TokenClassification", num_labels=64), collate),
    ],
    ids=["causal", "padding-free", "seq2seq", "masked", "tags"],
)
@pytest.mark.parametrize("unlabelled", [0, 7])
def test_rows_without_a_label_are_counted_and_named(model, collator, unlabelled):
    trainer = make(rows(80, lambda at: at % 10 < unlabelled), collator, model=model(), per_device_train_batch_size=20)
    trainer.train()
    counts = delivered(trainer)
    assert (counts["rows"], counts["tokens"], counts["supervised_rows"]) == (80, 80 * LENGTH, 80 - 8 * unlabelled)
    assert counts["supervised_tokens"] // counts["supervised_rows"] in (LENGTH - 1, LENGTH)
    shares = [each.details["rows_share_lost"] for each in kit.incidents(trainer, "data_truncated")]
    assert shares == [0.7] * bool(unlabelled)


def test_check_foretells_rows_without_a_label():
    found = make(rows(64, lambda at: at % 10 < 7)).check()
    assert [each.code for each in found if each.severity != "info"] == ["data_truncated"]


def test_random_masking_may_miss_short_rows():
    tokenizer = kit.tokenizer()
    tokenizer.mask_token = "w63"
    data = Dataset.from_dict({"input_ids": tokenizer(kit.sentences(256, 0, 3, 6))["input_ids"]})
    collator = transformers.DataCollatorForLanguageModeling(tokenizer)
    trainer = make(data, collator, model=bert("MaskedLM"), per_device_train_batch_size=64)
    trainer.train()
    assert delivered(trainer)["supervised_rows"] < 180 and kit.alarms(trainer) == []
    assert kit.incidents(trainer, "data_summary")[0].details["after"]["supervised_tokens"] is None


def test_stored_padding_is_not_counted():
    tokenizer = kit.tokenizer()
    texts = [f"{text} </s>" for text in kit.sentences(16, 0, 4, 4)]
    data = Dataset.from_dict(dict(tokenizer(texts, padding="max_length", max_length=20)))
    trainer = trained(data=data, init={"data_collator": transformers.DataCollatorForLanguageModeling(tokenizer, False)})
    (summary,) = trainer.incidents
    assert summary.details["after"] == {"rows": 16, "tokens": 80, "supervised_tokens": 80, "eos_tokens": 16}


@pytest.mark.stackless
@pytest.mark.parametrize(("data", "steps"), [(rows(400, lambda _: True), 32), (stream(rows(140, lambda _: True)), 36)])
def test_a_run_without_any_label_stops_early(data, steps):
    trainer = make(data, max_steps=300)
    with pytest.raises(TrainingFault, match="no_supervised_tokens"):
        trainer.train()
    assert trainer.state.global_step == steps


def test_a_short_run_without_any_label_does_not_end_in_success():
    with pytest.raises(TrainingFault, match="no_supervised_tokens"):
        make(rows(64, lambda _: True), model=t5()).train()


class InOrder(kit.trainer_class("Trainer")):
    def _get_train_sampler(self, *_):
        return torch.utils.data.SequentialSampler(self.train_dataset)


@pytest.mark.parametrize("is_stream", [False, True])
def test_data_that_only_begins_without_labels_is_not_stopped(is_stream):
    data = rows(200, lambda at: at < 136)
    trainer = make(stream(data), max_steps=36) if is_stream else make(data, cls=InOrder, max_steps=36)
    trainer.train()
    assert trainer.state.global_step == 36 and not kit.incidents(trainer, "no_supervised_tokens")


def test_a_loss_that_needs_no_labels_is_not_stopped():
    init = {"compute_loss_func": lambda outputs, *_, **__: outputs.logits.square().mean()}
    trainer = make(rows(16, lambda _: True), init=init)
    trainer.train()
    assert not kit.incidents(trainer, "no_supervised_tokens")


def test_counting_takes_no_host_sync():
    def syncs(guard):
        trainer, counter = make(rows(64), flatten, max_steps=7, logging_steps=100, guard=guard), Syncs()
        switch = {5: counter.__enter__, 7: lambda: counter.__exit__(None, None, None)}
        trainer.add_callback(On(step_end=lambda state, **_: switch.get(state.global_step, int)() and None))
        trainer.train()
        return counter.count

    ignored = dict.fromkeys(["no_supervised_tokens", "data_truncated", "data_summary"], "ignore")
    assert syncs({}) == syncs({"severity": ignored}) > 0


@pytest.mark.distributed
@pytest.mark.stackless
@ranks.on_two_ranks
def test_ranks_stop_together_and_only_if_none_has_a_label():
    def trainer(unlabelled_ranks):
        def collator(features):
            batch = collate(features)
            return batch | {"labels": batch["labels"].masked_fill(torch.tensor(ranks.rank() in unlabelled_ranks), -100)}

        return ranks.make("ddp", data=rows(400), init={"data_collator": collator}, max_steps=36)

    one = trainer({1})
    one.train()
    assert [each.details["rows_share_lost"] for each in kit.incidents(one, "data_truncated")] == [0.5]
    both = trainer({0, 1})
    with pytest.raises(TrainingFault, match="no_supervised_tokens"):
        both.train()
    assert both.state.global_step < 36
