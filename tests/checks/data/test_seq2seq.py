"""What a decoder is taught to begin and end with, and how far an evaluation lets it write."""

import pytest
import torch
import transformers
from datasets import Dataset

import kit
import robust_trainer
from kit import BOS, EOS, PAD
from kit.heads import labelled, t5

LANGUAGE = 60
SIZES = {"vocab_size": 64, "d_model": 8, "pad_token_id": PAD, "bos_token_id": BOS, "eos_token_id": EOS}
SIZES |= {
    f"{half}_{name}": size
    for half in ("encoder", "decoder")
    for name, size in {"layers": 1, "attention_heads": 1, "ffn_dim": 8}.items()
}


def model_of(family, start):
    if family == "t5":
        return t5()
    transformers.set_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES, decoder_start_token_id=start)
    if family == "whisper":
        config.update({"num_mel_bins": 2, "max_source_positions": 2})
        return transformers.WhisperForConditionalGeneration(config)
    return transformers.AutoModelForSeq2SeqLM.from_config(config)


def targets(start=(), end=(EOS,), length=3):
    return [[*start, *range(5 + row, 5 + row + length), *end] for row in range(8)]


def said(model, labels, init=None):
    data = labelled(labels)
    if model.config.model_type == "whisper":
        features = [[[float(row)] * 4] * 2 for row in range(8)]
        data = Dataset.from_dict({"input_features": features, "labels": labels})
        init = {"data_collator": transformers.default_data_collator}
    found = kit.make(model=model, data=data, init=init).check()
    return [each for each in found if each.severity != "info"]


@pytest.mark.parametrize(
    ("family", "start", "healthy"),
    [
        ("t5", PAD, ()),
        ("bart", EOS, (BOS,)),
        ("marian", PAD, ()),
        ("m2m_100", EOS, (LANGUAGE,)),
        ("mbart", EOS, (LANGUAGE,)),
        ("whisper", 61, (LANGUAGE,)),
    ],
)
def test_a_start_token_that_comes_twice_until_it_is_left_out(family, start, healthy):
    model, faulty = model_of(family, start), targets((start, *healthy))
    (found,) = said(model, faulty)
    assert found.code == "double_bos" and "labels = labels[1:]" in found.message
    assert said(model, [labels[1:] for labels in faulty]) == []


def test_mbart_begins_with_its_last_label_whatever_its_configuration_says():
    assert said(model_of("mbart", LANGUAGE), targets((LANGUAGE,))) == []


def test_the_collators_own_decoder_inputs_are_the_ones_judged():
    def collate(rows):
        batch = transformers.default_data_collator(rows)
        return batch | {"decoder_input_ids": torch.nn.functional.pad(batch["labels"][:, :-1], (1, 0), value=61)}

    assert [each.code for each in said(t5(), targets((61,)), {"data_collator": collate})] == ["double_bos"]


def test_targets_without_an_end_until_it_is_appended():
    (found,) = said(t5(), targets(end=()))
    assert found.code == "eos_not_supervised" and "'</s>': append it" in found.message
    assert said(t5(), [[*labels, EOS] for labels in targets(end=())]) == []


def evaluated(model, length=40, **settings):
    arguments = transformers.Seq2SeqTrainingArguments(
        "out", use_cpu=True, report_to="none", disable_tqdm=True, predict_with_generate=True, **settings
    )
    trainer = robust_trainer.Seq2SeqTrainer(
        model=model, args=arguments, processing_class=kit.tokenizer(), compute_metrics=lambda _: {"score": 1.0}
    )
    trainer.evaluate(labelled(targets(length=length)))
    return kit.said(trainer)


def rambling(family):
    """It never writes an end, or padding, by itself."""
    model = model_of(family, EOS)
    model.generation_config.suppress_tokens = [PAD]
    model.generation_config.sequence_bias = [[[7], 100.0]]
    return model


@pytest.mark.parametrize("family", ["t5", "bart"])
def test_generations_that_are_cut_off_until_the_limit_is_raised(family):
    (found,) = evaluated(rambling(family))
    enough = found.details["suggested_limit"]
    assert found.code == "generations_truncated" and found.message.endswith(f"Set generation_max_length={enough}.")
    assert enough > 41 and evaluated(rambling(family), generation_max_length=enough) == []


def test_the_limit_that_wins_is_the_one_named():
    model = rambling("t5")
    model.generation_config.max_new_tokens = 8
    (found,) = evaluated(model, generation_max_length=64)
    exec(found.message.rpartition("Set ")[2].removesuffix("."), {"model": model})
    assert evaluated(model, generation_max_length=64) == []


def test_generations_that_end_by_themselves_or_near_their_labels_are_quiet():
    model = t5()
    model.generation_config.sequence_bias = [[[EOS], 100.0]]
    model.generation_config.min_length = 16
    assert evaluated(model) == [] and evaluated(rambling("t5"), length=22) == []
