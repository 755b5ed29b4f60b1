"""One thing changes between two attempts, and the second must never go on from the first."""

import json
import os
import random
import sys
import types
from pathlib import Path

import pytest
import torch
import transformers
from datasets import Dataset

import kit
from kit.mishaps import broken_off, first_step

ROWS = 600
JOB = {"max_steps": 4, "save_strategy": "steps", "save_steps": 500}
OTHER_ARGUMENTS = {
    "learning_rate": 2e-2,
    "weight_decay": 0.1,
    "seed": 7,
    "max_steps": 5,
    "warmup_steps": 1,
    "max_grad_norm": 0.5,
    "lr_scheduler_type": "cosine",
    "per_device_train_batch_size": 2,
    "adam_beta2": 0.9,
}


def rows(rng):
    ids = kit.dataset("Trainer", ROWS).to_dict()["input_ids"]
    if rng:
        ids[rng.randrange(ROWS)][rng.randrange(8)] = 63
    return [{"input_ids": row, "labels": row} for row in ids]


class InMemory(torch.utils.data.Dataset):
    def __init__(self, rows):
        self.ids = torch.tensor([row["input_ids"] for row in rows])

    def __len__(self):
        return len(self.ids)

    def __getitem__(self, index):
        return {"input_ids": self.ids[index], "labels": self.ids[index]}


class InFile(torch.utils.data.Dataset):
    def __init__(self, rows):
        self.path = "rows.json"
        Path(self.path).write_text(json.dumps(rows))

    def __len__(self):
        return ROWS

    def __getitem__(self, index):
        return json.loads(Path(self.path).read_text())[index]


def on_disk(rows):
    Dataset.from_list(rows).save_to_disk("rows")
    return Dataset.load_from_disk("rows")


DATASETS = {
    "table": Dataset.from_list,
    "shuffled table": lambda rows: Dataset.from_list(rows).shuffle(0),
    "selection": lambda rows: Dataset.from_list(rows * 12).select(range(ROWS - 1, -1, -1)),
    "table on disk": on_disk,
    "transformed table": lambda rows: Dataset.from_list(rows).with_transform(lambda batch: batch),
    "list": list,
    "class": InMemory,
    "subset": lambda rows: torch.utils.data.Subset(InMemory(rows), range(ROWS)),
    "file": InFile,
}


def argument(rng):
    return dict([rng.choice(list(OTHER_ARGUMENTS.items()))]) if rng else {}


def command_line(rng):
    sys.argv[1:] = ["--mixture", str(rng.random()) if rng else "0"]
    return {}


def order_of_rows(rng):
    return {"data": kit.dataset("Trainer", ROWS).shuffle(rng.randrange(1, 99) if rng else 0)}


def weight(rng):
    model = kit.causal_lm()
    if rng:
        values = rng.choice(list(model.parameters())).data.view(-1)
        values[rng.randrange(len(values))] += 1e-6
    return {"model": model}


def frozen_layer(rng):
    model = kit.causal_lm()
    if rng:
        rng.choice(list(model.parameters())).requires_grad = False
    return {"model": model}


def configuration(rng):
    return {"model": kit.causal_lm(attention_dropout=rng.random() / 2 if rng else 0.0)}


def optimizer(rng):
    model = kit.causal_lm()
    passed = torch.optim.SGD(model.parameters(), lr=0.1, momentum=rng.random() if rng else 0.5)
    return {"model": model, "init": {"optimizers": (passed, None)}}


def collator(rng):
    padding = {"pad_to_multiple_of": rng.randrange(2, 9) if rng else 1}
    return {"init": {"data_collator": transformers.DataCollatorForSeq2Seq(kit.tokenizer(), **padding)}}


def line_of_a_module(rng):
    Path("helper.py").write_text(f"LATER = {rng.random() if rng else 0}\n")
    sys.modules["helper"].__file__ = os.path.abspath("helper.py")
    return {}


def with_loss(factor):
    def loss(outputs, labels, num_items_in_batch):
        logits = outputs.logits[:, :-1].flatten(0, 1)
        return torch.nn.functional.cross_entropy(logits, labels[:, 1:].flatten()) * factor()

    return {"init": {"compute_loss_func": loss}}


def file_that_the_loss_reads(rng):
    Path("factor").write_text(str(1 + rng.uniform(1e-3, 1) if rng else 1))
    return with_loss(lambda: float(Path("factor").read_text()))


def variable_that_the_loss_reads_later(rng):
    settings = types.SimpleNamespace(late_factor=2 + rng.random() if rng else 2, began=random.SystemRandom().random())

    class Mine(kit.trainer_class("Trainer")):
        def compute_loss(self, *args, **kwargs):
            return super().compute_loss(*args, **kwargs) * (settings.late_factor if self.state.global_step else 1)

    return {"cls": Mine}


def file_that_the_collator_reads(rng):
    Path("kept").write_text(str(rng.randrange(3, 8) if rng else 8))

    def collate(rows):
        batch = transformers.default_data_collator(rows)
        return {name: values[:, : int(Path("kept").read_text())] for name, values in batch.items()}

    return {"init": {"data_collator": collate}}


def file_that_a_reward_reads(rng):
    Path("bonus").write_text(str(rng.uniform(1e-3, 1) if rng else 0))

    def reward(completions, **_):
        return [each + float(Path("bonus").read_text()) for each in kit.varied_reward(completions)]

    return {"kind": "GRPOTrainer", "init": {"reward_funcs": reward}}


def variable_of_a_reward_that_nothing_has_earned(rng):
    prize = 1 + rng.random() if rng else 1

    def reward(completions, **_):
        return [prize * ("w63 w63 w63" in text) for text in completions]

    return {"kind": "RLOOTrainer", "init": {"reward_funcs": [kit.varied_reward, reward]}}


CHANGES = {
    argument: "the argument",
    command_line: "the command line",
    order_of_rows: "the training set",
    weight: "starting state",
    frozen_layer: "configuration",
    configuration: "configuration",
    optimizer: "the optimizer",
    collator: "the collator",
    line_of_a_module: "the module helper",
    file_that_the_loss_reads: "another loss",
    variable_that_the_loss_reads_later: "compute_loss.settings.late_factor",
    file_that_the_collator_reads: "the first batch is another",
    file_that_a_reward_reads: "other rewards",
    variable_of_a_reward_that_nothing_has_earned: "prize",
}


class Begun(BaseException):
    pass


def start_of(settings):
    """The step at which an attempt begins, and why not later. It leaves the folder as it was."""
    status = Path("out/_robust_trainer_status.json")
    stored = status.read_bytes()
    trainer = kit.make(**JOB | settings)
    began = first_step(trainer)

    def stop(*_, **__):
        raise Begun

    trainer.callback_handler.on_step_begin = stop
    with pytest.raises(Begun):
        trainer.train()
    status.write_bytes(stored)
    Path("out/incidents.jsonl").unlink()
    return began[0], "".join(each.message for each in kit.incidents(trainer, "earlier_attempt"))


def holds(settings_for, words):
    broken_off(kit.make(**JOB | settings_for(None)), 2)
    for seed in range(3):
        step, why = start_of(settings_for(random.Random(seed)))
        assert step == 0 and words in why
    assert start_of(settings_for(None)) == (2, "")


@pytest.mark.parametrize("change", CHANGES, ids=lambda change: change.__name__)
def test_after_a_change_it_starts_over_and_without_one_it_goes_on(change, monkeypatch):
    monkeypatch.setattr("sys.argv", ["train.py"])
    monkeypatch.setitem(sys.modules, "helper", types.ModuleType("helper"))
    holds(change, CHANGES[change])


@pytest.mark.parametrize("kind", DATASETS)
def test_one_token_anywhere_in_the_data_is_noticed(kind):
    holds(lambda rng: {"data": DATASETS[kind](rows(rng))}, "the training set has changed")
