import random

import pytest
import torch
import transformers
from datasets import Dataset

import kit
from kit import BOS, EOS, PAD
from robust_trainer.data.rendering import render_batch


def texts(start=(), end=(EOS,), lengths=(3, 8), rows=16):
    rng = random.Random(0)
    return [[*start, *rng.sample(range(5, 60), rng.randint(*lengths)), *end] for _ in range(rows)]


def tokenizer(pad="<pad>", **attributes):
    result = kit.tokenizer()
    for name, value in {"pad_token": pad, **attributes}.items():
        setattr(result, name, value)
    return result


def collator(relabel=None, pad=PAD, mask=True, left=False):
    """Pads, and masks the padding's labels; then `relabel` may change the labels."""

    def collate(rows):
        def padded(cells, value):
            tensors = [torch.tensor(cell) for cell in cells]
            return torch.nn.utils.rnn.pad_sequence(tensors, True, value, "left" if left else "right")

        ids = [row["input_ids"] for row in rows]
        batch = {"input_ids": padded(ids, pad), "labels": padded(ids, -100)}
        batch |= {"attention_mask": padded([[1] * len(each) for each in ids], 0)} if mask else {}
        return batch | ({"labels": relabel(batch)} if relabel else {})

    return collate


def verdict(ids, collate, tok=None, **settings):
    """The alarms of a real run, which `check()` must have foretold."""
    init = {"data_collator": collate, "processing_class": tok or tokenizer()}
    trainer = kit.make(data=Dataset.from_dict({"input_ids": ids}), init=init, **settings)
    foretold = [each.code for each in trainer.check() if each.severity != "info"]
    trainer.train()
    assert kit.alarms(trainer) == foretold
    assert not any("first batches" in each.message for each in kit.incidents(trainer, "check_skipped"))
    return foretold


def masking_by_id(tok):
    return transformers.DataCollatorForLanguageModeling(tok, mlm=False)


def test_pad_equal_to_eos_masks_the_eos():
    tok = tokenizer("</s>")
    assert verdict(texts(), masking_by_id(tok), tok) == ["eos_not_supervised"]
    assert verdict(texts(), masking_by_id(tokenizer())) == []


@pytest.mark.parametrize("mask", [True, False])
@pytest.mark.parametrize("left", [True, False])
def test_pad_equal_to_eos_is_fine_with_the_eos_supervised(mask, left):
    reads_padding = ["padding_changes_result"] * (left and not mask)
    assert verdict(texts(), collator(pad=EOS, mask=mask, left=left), tokenizer("</s>")) == reads_padding


def test_a_mask_that_hides_the_supervised_eos_is_fine():
    def collate(rows):
        batch = collator(pad=EOS)(rows)
        return batch | {"attention_mask": (batch["input_ids"] != EOS).long()}

    assert verdict(texts(), collate, tokenizer("</s>")) == []


def test_texts_without_eos_warn_but_chunks_do_not():
    assert verdict(texts(end=()), collator()) == ["eos_not_supervised"]
    assert verdict([*texts(end=(), lengths=(8, 8), rows=15), [5, 6, 7]], collator()) == []


def test_chunks_with_a_masked_separator_are_quiet():
    tok, stream = tokenizer("</s>"), [token for text in texts(lengths=(8, 14), rows=40) for token in text]
    assert verdict([stream[start : start + 24] for start in range(0, 384, 24)], masking_by_id(tok), tok) == []


@pytest.mark.parametrize("how", ["special token", "template", "generation config"])
def test_turns_may_end_with_another_token(how):
    tok, model = tokenizer("</s>"), kit.causal_lm()
    if how == "special token":
        tok.add_special_tokens({"additional_special_tokens": ["w63"]})
    elif how == "template":
        tok.chat_template = "{% for message in messages %}{{ message.content }} w63 {% endfor %}"
    else:
        model.generation_config.eos_token_id = [EOS, 63]
    assert verdict(texts(end=(63, 62, EOS)), masking_by_id(tok), tok, model=model) == []
    assert verdict(texts(end=(62, EOS)), masking_by_id(tok), tok, model=model) == ["eos_not_supervised"]


@pytest.mark.parametrize(("pad", "mask", "left"), [(PAD, True, False), (PAD, False, False), (EOS, True, True)])
def test_supervised_padding_warns(pad, mask, left):
    collate = collator(lambda batch: batch["input_ids"].clone(), pad, mask, left)
    assert verdict(texts(), collate, tokenizer("<pad>" if pad == PAD else "</s>")) == ["padding_supervised"]


def test_double_bos_warns():
    assert verdict(texts(start=(BOS, BOS)), collator(left=True)) == ["double_bos"]
    assert verdict(texts(start=(BOS,)), collator(left=True)) == []


def test_one_token_for_bos_eos_and_padding_is_no_double_bos():
    tok = tokenizer("</s>", bos_token="</s>")
    assert verdict(texts(start=(EOS,)), collator(pad=EOS, mask=False, left=True), tok) == ["padding_changes_result"]
    assert verdict(texts(start=(EOS, EOS)), collator(pad=EOS), tok) == ["double_bos"]


def test_double_bos_is_seen_inside_packed_rows():
    data = Dataset.from_dict({"text": [f"<s> <s> {text}" for text in kit.sentences(16)]})
    trainer = kit.make("SFTTrainer", data=data, packing=True, max_length=40)
    trainer.train()
    (incident,) = kit.incidents(trainer, "double_bos")
    assert incident.details["doubled"] == incident.details["documents"] >= 16


def test_a_run_of_one_step_gets_its_verdict():
    assert verdict(texts(start=(BOS, BOS)), collator(), max_steps=1) == ["double_bos"]


def test_a_token_from_a_custom_collator_is_named_before_it_crashes_the_step():
    trainer = kit.make(data=Dataset.from_dict({"input_ids": texts(end=(64,))}), init={"data_collator": collator()})
    with pytest.raises(IndexError):
        trainer.train()
    assert "input_ids holds 64" in kit.incidents(trainer, "malformed_row")[0].message


def test_render_batch_marks_what_is_supervised():
    tok = tokenizer()
    tok.add_tokens(["\x1b[2J\n"])
    batch = {
        "input_ids": torch.tensor([[5, 6, 7, EOS, PAD], [64, -200, 8, 9, EOS]]),
        "labels": torch.tensor([[-100, -100, 7, EOS, -100], [-100, -100, -100, 9, EOS]]),
        "attention_mask": torch.tensor([[1, 1, 1, 1, 0], [1] * 5]),
    }
    assert render_batch(batch, tok).split("\n") == [
        "row 0 (2 of 5 tokens supervised): w5 w6 [[w7 </s>]] (1 padding)",
        "row 1 (2 of 5 tokens supervised): \\x1b[2J\\n <-200> w8 [[w9 </s>]]",
    ]
    assert render_batch({"input_ids": torch.tensor([[5, 6]])}, None) == "row 0 (0 of 2 tokens supervised): <5> <6>"
    assert "no rows" in render_batch([{"prompt": "w5"}], tok)
