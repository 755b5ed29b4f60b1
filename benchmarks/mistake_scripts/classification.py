"""MiniLM learns whether a question asks how many, how much, or something else. The metric is accuracy."""

from datasets import Dataset
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from robust_trainer import Trainer, TrainingArguments

from . import common
from .common import Mistake, Script

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
CHANCE = 1 / 3
ROWS_A_CLASS = 200


def labelled_questions():
    classes = [[], [], []]
    for row in common.last_questions():
        text = row["question"].lower()
        label = 2
        if "how many" in text:
            label = 0
        elif "how much" in text:
            label = 1
        classes[label].append(row | {"label": label})
    return [rows[index] for index in range(ROWS_A_CLASS) for rows in classes]


def script(output_dir, *, prepare=list, column="question", max_length=32, tokenizer_name=MODEL, frozen=(), **settings):
    train, evaluation, test = common.split(labelled_questions())
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_name)
    model = AutoModelForSequenceClassification.from_pretrained(MODEL, num_labels=3)
    for name, parameter in model.named_parameters():
        parameter.requires_grad = not name.startswith(frozen)

    def encode(rows):
        encoded = [tokenizer(row[column], truncation=True, max_length=max_length) for row in rows]
        return Dataset.from_list([{**ids, "label": row["label"]} for ids, row in zip(encoded, rows, strict=True)])

    def accuracy():
        texts = [row[column] for row in test]
        batch = tokenizer(texts, truncation=True, max_length=max_length, padding=True, return_tensors="pt")
        guesses = model(**batch).logits.argmax(-1).tolist()
        return sum(guess == row["label"] for guess, row in zip(guesses, test, strict=True)) / len(test)

    usual = common.usual_settings(output_dir, steps=60, batch_size=8, learning_rate=1e-4)
    trainer = Trainer(
        model=model,
        args=TrainingArguments(**usual | settings),
        train_dataset=encode(prepare(train)),
        eval_dataset=encode(evaluation),
        processing_class=tokenizer,
    )
    return Script(trainer, accuracy)


def labels_shuffled(rows):
    return common.with_column_shuffled(rows, "label")


def head_of_a_sorted_file(rows):
    return sorted(rows, key=lambda row: row["label"])[:160]


def labels_numbered_otherwise(rows):
    return [row | {"label": (row["label"] + 1) % 3} for row in rows]


MISTAKES = [
    Mistake("rate_100_times_too_low", common.RATE_TOO_LOW, {"learning_rate": 1e-6}),
    Mistake("rate_100_times_too_high", common.RATE_TOO_HIGH, {"learning_rate": 1e-2}),
    Mistake("labels_shuffled_alone", common.MISMATCHED + "|label column", {"prepare": labels_shuffled}),
    Mistake(
        "head_of_a_sorted_file",
        r"(rows|labels|training (set|data)).{0,60}(same|one|single) (label|class)|never.{0,40}in training",
        {"prepare": head_of_a_sorted_file},
    ),
    Mistake(
        "splits_number_their_labels_differently",
        r"label2id|(label|class).{0,80}(numbered|mapping|mapped|encoded)",
        {"prepare": labels_numbered_otherwise},
    ),
    Mistake("wrong_text_column", r"(text|input) column|wrong column|inputs?.{0,40}(say|tell)", {"column": "answer"}),
    Mistake("max_length_cuts_the_text", common.TRUNCATED, {"max_length": 3}),
    Mistake("body_left_frozen", r"frozen|requires_grad", {"frozen": ("bert.",)}),
    Mistake("warm_up_of_a_longer_run", common.LONG_WARM_UP, {"warmup_steps": 5000}),
]
