"""An incident names a row by its index in the dataset that the user passed, or says that it cannot."""

import math
import random

import pytest
import torch
import transformers
from datasets import Dataset

import kit
from kit import ranks
from kit.faults import MARK, overflow_on_mark, poisoned, stream, trained
from kit.heads import bert, edited, labelled, pairs, preferring
from robust_trainer.data import search
from robust_trainer.upstream.versions import TRANSFORMERS_5, at_least
from tests.report.folders import call, report

EPOCH = {"max_steps": -1, "num_train_epochs": 1}
SYSTEM = " ".join(kit.sentences(1, 9, 90, 90))


def marked(data, rows=(21,), column="text"):
    return edited(data, rows, **{column: lambda row: f"{row[column]} w{MARK} w5"})


def marked_ids(data, rows=(21,)):
    return edited(data, rows, input_ids=lambda row: [*row["input_ids"][:3], MARK, *row["input_ids"][4:]])


def blamed(trainer, code="step_skipped"):
    """The rows of all the incidents, each of which must name its own in its message."""
    rows = set()
    for each in kit.incidents(trainer, code):
        assert each.details["dataset_rows"], each.message
        assert f" {each.details['dataset_rows'][0]}" in each.message.partition("as you passed it:")[2]
        rows.update(each.details["dataset_rows"])
    return sorted(rows)


def sft(data, **settings):
    return trained("SFTTrainer", model=overflow_on_mark(kit.causal_lm()), data=data, **EPOCH | settings)


@pytest.mark.parametrize("shuffles", [False, True] if TRANSFORMERS_5 else [False])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"padding_free": True, "max_length": None},
        {"packing": True, "max_length": 32},
        {"packing": True, "max_length": 32, "packing_strategy": "wrapped"},
        *[{"packing": True, "max_length": 6, "packing_strategy": "bfd_split"}] * at_least("trl", "1.0"),
    ],
    ids=str,
)
def test_through_shuffling_and_packing(settings, shuffles):
    data = marked(kit.dataset("SFTTrainer", 48).shuffle(seed=1), (5, 40)).shuffle(seed=2)
    trainer = sft(data, per_device_train_batch_size=2, **settings, **{"shuffle_dataset": True} if shuffles else {})
    assert blamed(trainer) == [at for at, row in enumerate(data) if f"w{MARK}" in row["text"]]


@pytest.mark.parametrize("by_token", [True, False], ids=["a shifted loss", "a loss for the whole row"])
def test_a_fault_in_the_loss_does_not_fall_on_the_first_document_of_a_pack(by_token):
    class OwnLoss(kit.trainer_class("Trainer")):
        def compute_loss(self, model, inputs, **_):
            ids = inputs["input_ids"]
            scores, bad = model(ids, position_ids=inputs["position_ids"]).logits[:, :-1, 0], ids[:, 1:] == MARK
            if not by_token:
                scores, bad = scores.mean(1), bad.any(1)
            return (scores * torch.where(bad, math.nan, 1)).mean()

    data = marked_ids(kit.dataset("Trainer", 4), (2,)).select_columns("input_ids")
    init = {"data_collator": transformers.DataCollatorWithFlattening()}
    guard = {"severity": {"skip_limit": "info"}}
    trainer = trained(cls=OwnLoss, data=data, init=init, guard=guard, per_device_train_batch_size=4)
    assert blamed(trainer) == ([2] if by_token else [0, 1, 2, 3])


def test_past_the_rows_that_trl_drops():
    data = pairs().rename_column("chosen", "completion").remove_columns("rejected")
    data = edited(marked(data, column="completion"), {0, 4}, prompt=lambda row: " ".join([row["prompt"]] * 6))
    assert blamed(sft(data, max_length=16)) == [21]


@pytest.mark.parametrize("packing", [False, True])
def test_a_malformed_row_past_the_filter_the_shuffle_and_the_packing(packing):
    data = edited(kit.dataset("Trainer").remove_columns("labels"), {21}, input_ids=lambda row: [5, 64, kit.EOS])
    data = data.add_column("completion_mask", [[at > 3] * len(row["input_ids"]) for at, row in enumerate(data)])
    settings = {"shuffle_dataset": True} if TRANSFORMERS_5 else {}
    trainer = kit.make("SFTTrainer", data=data, packing=packing, max_length=32, completion_only_loss=True, **settings)
    found = next(each for each in trainer.check() if each.code == "malformed_row")
    assert (found.details["dataset_rows"], found.details["row"]) == ([21], 21) and "row 21 of" in found.message


def test_in_a_selection_that_trl_only_shuffles():
    data = marked_ids(kit.dataset("Trainer", 48), (30,)).select(range(47, 10, -1))
    assert blamed(sft(data, max_length=None, **{"shuffle_dataset": True} if TRANSFORMERS_5 else {})) == [17]


@pytest.mark.parametrize("kind", ["DPOTrainer", "KTOTrainer"])
def test_in_preferences(kind):
    data = edited(marked(pairs(), column="rejected"), {0}, prompt=lambda row: " ".join([row["prompt"]] * 6))
    if kind == "KTOTrainer":  # whose KL term would put the answer behind another row's prompt too
        data = marked(edited(pairs(), {0}, prompt=lambda row: " ".join([row["prompt"]] * 6)), column="prompt")
    trainer = preferring(kind, data, overflow_on_mark(kit.causal_lm()), max_length=16, **EPOCH)
    trainer.train()
    if kind == "DPOTrainer" or at_least("trl", "1.0"):
        assert blamed(trainer) == [21]
    else:
        assert "is not known" in kit.incidents(trainer, "step_skipped")[0].message


@pytest.mark.parametrize("kind", kit.RL_KINDS)
def test_of_a_prompt(kind):
    model, data = kit.causal_lm(), marked(kit.dataset(kind, 8), (5,), "prompt")

    def overflow(_, args, out):
        return out * torch.where((args[0] == MARK) & torch.is_grad_enabled(), math.inf, 1)[..., None]

    model.get_input_embeddings().register_forward_hook(overflow)
    trainer = trained(kind, model=model, data=data, generation_kwargs={"suppress_tokens": [MARK]}, **EPOCH)
    assert blamed(trainer) == [5]


def test_of_a_reward_that_is_not_finite():
    def reward(completions, answer, **_):
        return [math.nan if each == 5 else len(text) for text, each in zip(completions, answer, strict=True)]

    data = Dataset.from_dict({"prompt": ["w5 w6"] * 8, "answer": list(range(8))})
    assert blamed(trained("GRPOTrainer", data=data, init={"reward_funcs": reward}, **EPOCH), "non_finite_reward") == [5]


class Rows(torch.utils.data.Dataset):
    def __init__(self, rows, change=lambda row: row):
        self.rows, self.change = rows, change

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, number):
        return self.change(self.rows[number])


@pytest.mark.parametrize("form", ["table", "list", "own dataset", "own collator"])
def test_of_a_plain_trainer(form):
    data, init = marked_ids(kit.dataset("Trainer")), {}
    if form == "own collator":
        data = Dataset.from_dict({"text": kit.tokenizer().batch_decode(list(data["input_ids"]))})

        def collate(rows):
            batch = kit.tokenizer()([row["text"] for row in rows], return_tensors="pt")
            return {**batch, "labels": batch["input_ids"]}

        init = {"data_collator": collate}
    data = {"list": data.to_list(), "own dataset": Rows(data.to_list())}.get(form, data)
    model = overflow_on_mark(kit.causal_lm())
    assert blamed(trained(model=model, data=data, init=init, remove_unused_columns=not init, **EPOCH)) == [21]


def test_of_a_classifier_whose_input_another_row_has_too():
    data = marked_ids(labelled([0, 1] * 16), (21,))
    data = edited(data, {4}, input_ids=lambda _: data[21]["input_ids"])
    model = overflow_on_mark(bert(), "bert.encoder.layer.0.intermediate")
    trainer = trained(model=model, data=data, per_device_train_batch_size=1, **EPOCH)
    assert sorted(each.details["dataset_rows"] for each in kit.incidents(trainer, "step_skipped")) == [[4], [21]]


def test_of_features():
    class Regression(torch.nn.Linear):
        def forward(self, x, labels):
            return {"loss": (self.inner(x)[:, 0] - labels).square().mean()}

    torch.manual_seed(0)
    model = Regression(1, 1)
    model.inner = torch.nn.Linear(2, 1)
    data = Dataset.from_dict(
        {"x": [[row / 32, math.nan if row == 21 else 1.0] for row in range(32)], "labels": [0.5] * 32}
    )
    assert blamed(trained(model=model, data=data, init={"processing_class": None}, **EPOCH)) == [21]


@pytest.mark.parametrize("cause", ["a stream has none", "altered at random", "used up", "not replayed"])
def test_where_the_index_cannot_be_known_the_message_says_so(cause, monkeypatch):
    data, guard = marked_ids(kit.dataset("Trainer")), {"replay": cause != "not replayed"}
    if cause == "used up":
        monkeypatch.setattr(search, "_SECONDS", 0)
    elif cause == "a stream has none":
        data = stream(data)
    elif cause == "altered at random":
        data = Rows(data.to_list(), lambda row: row | {"input_ids": random.sample(row["input_ids"], 9)})
    trainer = trained(model=overflow_on_mark(kit.causal_lm()), data=data, guard=guard, max_steps=8)
    (found,) = kit.incidents(trainer, "step_skipped")
    assert found.details["dataset_rows"] is None and "is not known, because" in found.message and cause in found.message


def test_the_search_moves_no_generator_and_a_healthy_run_makes_none(monkeypatch):
    def run(**guard):
        noisy = Rows(kit.dataset("Trainer").to_list(), lambda row: row | {"labels": random.sample(row["labels"], 9)})
        return trained(cls=poisoned("Trainer", {2}), data=noisy, guard=guard)

    assert kit.same(kit.weights(run()), kit.weights(run(replay=False)))
    monkeypatch.setattr(search, "batch_maker", None)
    monkeypatch.setattr(search, "Table", None)
    assert [each.code for each in trained().incidents] == ["data_summary"]


@pytest.mark.parametrize("batch", [1, 4])
@pytest.mark.parametrize("is_stream", [False, True])
def test_the_quote_begins_where_the_row_differs(batch, is_stream):
    data = marked(kit.dataset("SFTTrainer", 8), (5,))
    own, data = data[5]["text"], data.map(lambda row: {"text": f"{SYSTEM} {row['text']}"})
    settings = {"per_device_train_batch_size": batch, "gradient_accumulation_steps": 4 // batch, "max_steps": 2}
    (found,) = kit.incidents(sft(stream(data) if is_stream else data, **settings), "step_skipped")
    assert f'"... {own} </s>"' in found.message


def test_the_report_lists_the_rows_ready_to_paste():
    data = marked(kit.dataset("SFTTrainer", 48), (5, 40))
    sft(data, per_device_train_batch_size=1)
    assert report()["dataset_rows"] == [
        {"dataset": "the training set", "code": "step_skipped", "rows": [5, 40], "is_complete": True}
    ]
    comment, assignment, select, leave_out = map(
        str.strip, call("out")[1].split("Rows to inspect\n")[1].split("\n")[:4]
    )
    names = {"dataset": data}
    exec(f"{comment}\n{assignment}", names)
    assert all(f"w{MARK}" in row["text"] for row in eval(select, names))
    assert kit.alarms(sft(eval(leave_out, names))) == []


@pytest.mark.distributed
@pytest.mark.parametrize("packing", [False, True])
@ranks.on_two_ranks
def test_through_the_ranks(packing):
    data, model = marked(kit.dataset("SFTTrainer", 48), (5, 6, 7, 8, 40)), overflow_on_mark(kit.causal_lm())
    settings = {"packing": packing, "max_length": 32, "per_device_train_batch_size": 1 if packing else 4}
    trainer = ranks.trained("ddp", "SFTTrainer", model=model, data=data, **settings, **EPOCH)
    assert blamed(trainer) == [5, 6, 7, 8, 40]
    assert trainer.incidents == ranks.gathered(trainer.incidents)[1]
