"""t5-small learns to rewrite "How many clips did she sell?" as "number of clips". The metric is exact match."""

from datasets import Dataset
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer, DataCollatorForSeq2Seq

from robust_trainer import Seq2SeqTrainer, Seq2SeqTrainingArguments

from . import common
from .common import Mistake, Script

MODEL = "google-t5/t5-small"
CHANCE = 0.0


def script(output_dir, *, prepare=list, target="target", target_options=None, **settings):
    rows = [row | {"target": f"number of {row['unit']}"} for row in common.counting_questions()]
    train, evaluation, test = common.split(rows)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForSeq2SeqLM.from_pretrained(MODEL)

    def encode(row):
        labels = tokenizer(text_target=row[target], **target_options or {})["input_ids"]
        return {**tokenizer(row["question"]), "labels": labels}

    def exact_match():
        batch = tokenizer([row["question"] for row in test], padding=True, return_tensors="pt")
        replies = tokenizer.batch_decode(model.generate(**batch, max_new_tokens=8), skip_special_tokens=True)
        return common.exact_match(replies, [row["target"] for row in test])

    usual = common.usual_settings(output_dir, steps=40, batch_size=4, learning_rate=5e-4)
    trainer = Seq2SeqTrainer(
        model=model,
        args=Seq2SeqTrainingArguments(**usual | settings),
        train_dataset=Dataset.from_list([encode(row) for row in prepare(train)]),
        eval_dataset=Dataset.from_list([encode(row) for row in prepare(evaluation)]),
        data_collator=DataCollatorForSeq2Seq(tokenizer, model=model),
        processing_class=tokenizer,
    )
    return Script(trainer, exact_match)


def targets_shuffled(rows):
    return common.with_column_shuffled(rows, "target")


MISTAKES = [
    Mistake("rate_100_times_too_low", common.RATE_TOO_LOW, {"learning_rate": 5e-6}),
    Mistake("rate_100_times_too_high", common.RATE_TOO_HIGH, {"learning_rate": 5e-2}),
    Mistake("targets_shuffled_alone", common.MISMATCHED, {"prepare": targets_shuffled}),
    Mistake(
        "labels_made_from_the_input",
        r"(label|target)s?.{0,60}(same as|equal|identical|cop(y|ies)|repeat).{0,30}input",
        {"target": "question"},
    ),
    Mistake("targets_without_an_end_token", common.NO_END, {"target_options": {"add_special_tokens": False}}),
    Mistake("max_length_cuts_the_target", common.TRUNCATED, {"target_options": {"truncation": True, "max_length": 3}}),
    Mistake(
        "padding_left_in_the_labels",
        r"pad.{0,80}(label|-100|loss)|label.{0,80}pad",
        {"target_options": {"padding": "max_length", "max_length": 48}},
    ),
]
