"""Runs of a model that comes from a checkpoint, healthy or with a planted fault, for any engine or stack."""

import torch
import transformers
from datasets import Dataset

import kit
from kit import pretrained

LENGTH = 12
CODES = ["labels_shifted", "attention_leak"]


def model(**loading):
    """The counter, with dropout."""
    return pretrained.counter(attention_dropout=0.1, **loading)


def experts(folder="experts"):
    """A mixture of experts with dropout and a router that jitters. It was never trained."""
    noise = {"attention_dropout": 0.1, "router_jitter_noise": 0.1}
    kit.causal_lm("mixtral", num_local_experts=4, **noise).save_pretrained(folder)
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def rows(fault=None):
    """Rows of several lengths that count on."""
    ids = [[*pretrained.count(row, LENGTH - 1 - row % 4), kit.EOS] for row in range(32)]
    labels = ids
    if fault == "labels_shifted":
        labels = [[*row[1:], -100] for row in ids]
    return Dataset.from_dict({"input_ids": ids, "labels": labels})


def settings(fault=None):
    """The keywords of `kit.make` for two steps with padding and accumulation. `fault` is one of `CODES`."""
    pad = transformers.DataCollatorForSeq2Seq(kit.tokenizer(), padding="max_length", max_length=LENGTH)

    def with_open_mask(features):
        batch = pad(features)
        batch["attention_mask"] = torch.ones(len(features), 1, LENGTH, LENGTH, dtype=torch.bool)
        return batch

    collator = with_open_mask if fault == "attention_leak" else pad
    steps = {"max_steps": 2, "gradient_accumulation_steps": 2, "learning_rate": 1e-3}
    return {"data": rows(fault), "init": {"data_collator": collator}, **steps}


def outcome(trainer, fault):
    """Whether the fault was "named", or the probe "stepped aside" and said so. Anything else fails."""
    if kit.alarms(trainer) == [fault]:
        return "named"
    assert kit.alarms(trainer) == []
    assert any("first step teaches" in each.message for each in kit.incidents(trainer, "check_skipped"))
    return "stepped aside"
