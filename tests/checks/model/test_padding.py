"""Whether a row's result depends on how the collator pads it."""

import pytest
import torch
from torch.nn.functional import pad

import kit
from kit import architectures
from kit.faults import trained
from robust_trainer import Trainer


def collator(task, *, left=False, mask=True, token=kit.PAD, positions=False):
    def collate(rows):
        texts = [torch.tensor(row["input_ids"][3 * number : architectures.LENGTH]) for number, row in enumerate(rows)]

        def padded(values, filler):
            gaps = [architectures.LENGTH - len(each) for each in values]
            sides = [(gap, 0) if left else (0, gap) for gap in gaps]
            return torch.stack([pad(each, side, value=filler) for each, side in zip(values, sides, strict=True)])

        batch = {"input_ids": padded(texts, token), "labels": torch.tensor([row["labels"] for row in rows])}
        if task == "causal":
            batch["labels"] = padded(texts, -100)
        if mask:
            batch["attention_mask"] = padded([torch.ones_like(text) for text in texts], 0)
        if positions:
            batch["position_ids"] = padded([torch.arange(len(text)) for text in texts], 0)
        return batch

    return collate


def make(task, family, dtype=torch.float32, cls=None, **padding):
    spread = {"initializer_range": 0.2} if task == "classification" else {}  # or its result hardly depends on the text
    model = architectures.toy(task, family, **spread).to(dtype)
    init = {"data_collator": collator(task, **padding)}
    return {"model": model, "data": architectures.rows(task, 16), "init": init, "cls": cls, "max_steps": 1}


def findings(*args, **padding):
    trainer = trained(**make(*args, **padding), learning_rate=1e-4)
    assert not [each for each in kit.incidents(trainer, "check_skipped") if "padding" in each.message]
    return kit.incidents(trainer, "padding_changes_result")


FAULTS = [
    ("causal", "gpt2", {"left": True}, "Pad on the right"),
    ("causal", "llama", {"left": True, "mask": False}, "attention_mask"),
    ("classification", "bert", {"left": True}, "Pad on the right"),
    ("classification", "bert", {"mask": False}, "attention_mask"),
    ("classification", "llama", {"token": kit.UNK}, "pad_token_id=3"),
    ("seq2seq", "t5", {"mask": False}, "attention_mask"),
]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("task", "family", "padding", "remedy"), FAULTS)
def test_padding_that_changes_the_result_is_named_with_what_helps(task, family, padding, remedy, dtype):
    (incident,) = findings(task, family, dtype, **padding)
    assert incident.severity == "warning" and remedy in incident.message


SOUND = [
    *[(task, family, {}) for task, family in dict.fromkeys(fault[:2] for fault in FAULTS)],  # each fault, remedied
    ("causal", "llama", {"left": True}),
    ("causal", "mixtral", {"left": True}),
    ("causal", "gpt2", {"left": True, "positions": True}),
    ("causal", "gpt2", {"mask": False}),
    ("classification", "llama", {"left": True}),
]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("task", "family", "padding"), SOUND)
def test_harmless_padding_is_quiet(task, family, padding, dtype):
    assert findings(task, family, dtype, **padding) == []


def test_the_pad_token_that_the_message_names_works():
    settings = make("classification", "llama", token=kit.UNK)
    settings["model"] = architectures.toy("classification", "llama", pad_token_id=kit.UNK)
    settings["init"]["processing_class"] = None
    assert kit.alarms(trained(**settings)) == []


def test_a_model_that_needs_its_padding_on_the_left_and_the_remedy():
    (incident,) = findings("classification", "xlnet")
    assert incident.severity == "warning" and "Pad on the left" in incident.message
    assert findings("classification", "xlnet", left=True) == []


def test_an_architecture_that_reads_its_padding_is_only_a_note():
    (incident,) = findings("classification", "convbert")
    assert incident.severity == "info"


@pytest.mark.parametrize("adds_positions", [False, True])
def test_what_the_scripts_own_loss_passes_to_the_model_is_what_counts(adds_positions):
    class Own(Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            positions = (inputs["attention_mask"].cumsum(1) - 1).clamp(min=0)
            return model(**inputs, **{"position_ids": positions} if adds_positions else {}).loss

    assert len(findings("causal", "gpt2", cls=Own, left=True)) == (not adds_positions)


def test_check_finds_it_without_a_step():
    found = kit.make(**make("causal", "gpt2", left=True)).check()
    assert "padding_changes_result" in [each.code for each in found]
