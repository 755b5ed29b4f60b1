"""distilgpt2 learns, through LoRA, to prefer an answer with its unit to a bare number.

The metric is the share of pairs in which the model itself, without a reference, finds the chosen answer likelier.
"""

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer

from robust_trainer import DPOConfig, DPOTrainer

from . import common
from .common import Mistake, Script

CHANCE = 0.5


def as_pair(row):
    return {
        "prompt": f"{row['question']}\nAnswer:",
        "chosen": f" {row['answer']} {row['unit']} in all",
        "rejected": f" {row['answer']}.",
    }


def log_probabilities(model, tokenizer, texts):
    batch = tokenizer(texts, padding=True, padding_side="right", return_tensors="pt")
    logits = model(**batch).logits[:, :-1]
    losses = torch.nn.functional.cross_entropy(
        logits.flatten(0, 1), batch["input_ids"][:, 1:].flatten(), reduction="none"
    )
    return -(losses.view(len(texts), -1) * batch["attention_mask"][:, 1:]).sum(-1)


def script(output_dir, *, prepare=list, **settings):
    train, evaluation, test = common.split([as_pair(row) for row in common.counting_questions()])
    tokenizer = AutoTokenizer.from_pretrained(common.GPT2)
    tokenizer.pad_token = tokenizer.eos_token
    usual = common.usual_settings(output_dir, steps=30, batch_size=4, learning_rate=1e-3)
    trainer = DPOTrainer(
        model=AutoModelForCausalLM.from_pretrained(common.GPT2),
        args=DPOConfig(**usual | {"eval_steps": 30} | settings),
        train_dataset=Dataset.from_list(prepare(train)),
        eval_dataset=Dataset.from_list(evaluation[:16]),
        processing_class=tokenizer,
        peft_config=common.lora(layers_to_transform=[3, 4, 5]),
    )

    def likelihood(side):
        texts = [row["prompt"] + row[side] + tokenizer.eos_token for row in test]
        return log_probabilities(trainer.model, tokenizer, texts)

    def preference_accuracy():
        return (likelihood("chosen") > likelihood("rejected")).float().mean().item()

    return Script(trainer, preference_accuracy)


def sides_swapped(rows):
    return [row | {"chosen": row["rejected"], "rejected": row["chosen"]} for row in rows]


def winner_column_ignored(rows):
    """The source lists two answers in no order and names the winner apart. The script takes the first as chosen."""
    return rows[::2] + sides_swapped(rows[1::2])


def one_column_twice(rows):
    return [row | {"rejected": row["chosen"]} for row in rows]


SWAPPED = r"swapped|reversed|(wrong|other) way|flipped"
MISTAKES = [
    Mistake("default_rate_for_lora", common.RATE_TOO_LOW, {"learning_rate": 1e-6}),
    Mistake("sides_swapped_in_training", SWAPPED, {"prepare": sides_swapped}),
    Mistake("winner_column_ignored", SWAPPED + "|at random|contradict", {"prepare": winner_column_ignored}),
    Mistake(
        "chosen_copied_to_rejected",
        r"chosen.{0,60}(same|identical|equal)|(same|identical).{0,40}chosen",
        {"prepare": one_column_twice},
    ),
    Mistake("max_length_cuts_the_answers", common.TRUNCATED, {"max_length": 12}),
]
