"""What the scripts share: short questions out of GSM8K, the usual settings, and the record of a mistake."""

import random
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from peft import LoraConfig

from kit import real

GPT2 = "distilbert/distilgpt2"
EVALUATION_ROWS = 32
TEST_ROWS = 48

# Causes that more than one task has. A message must give the direction, since "check the learning rate" fits any run.
_RATE = r"(learning.rate|\brate\b|\blr\b)"
RATE_TOO_LOW = rf"{_RATE}.{{0,80}}(too (low|small)|times (lower|smaller))|(raise|increase|higher) .{{0,20}}{_RATE}"
RATE_TOO_HIGH = rf"{_RATE}.{{0,80}}(too (high|large)|times (higher|larger))|(lower|reduce|decrease) .{{0,20}}{_RATE}"
LONG_WARM_UP = r"warm.?up"
TRUNCATED = r"truncat|max_length"
MISMATCHED = r"(label|answer|target|completion)s?\b.{0,80}(shuffled|misaligned|mismatched|out of (step|order)|belong)"
NO_END = r"\beos\b|eos_token|end.of.(text|sequence|turn)|end token|stop token"
WRONG_TOKENIZER = r"tokenizer.{0,80}(another|different|wrong|match|belong)|(another|different|wrong).{0,30}tokenizer"


@dataclass(frozen=True)
class Mistake:
    """One thing that a user does differently from the healthy script.

    Attributes:
        name: What the user did.
        cause: A regular expression for the cause, which a message must match to have named the mistake.
        choices: The keyword arguments of the task's `script` that make the mistake.
    """

    name: str
    cause: str
    choices: dict = field(default_factory=dict)


class Script(NamedTuple):
    """A trainer that is ready to train, and the task's own metric of its model, from 0 to 1, on unseen rows."""

    trainer: object
    measure: Callable[[], float]


def last_questions():
    """The closing question of each problem, where it is short, with the problem's answer, in a fixed random order."""
    if not real.GSM8K.exists():
        raise SystemExit(f"This benchmark needs GSM8K at {real.GSM8K}. Set ROBUST_TRAINER_TEST_DATA.")
    answers = {}
    for problem, solution in real.questions_and_answers():
        question = re.split(r"(?<=[.?!])\s+", problem.strip())[-1]
        if question.isascii() and question.endswith("?") and 5 <= len(question.split()) <= 10:
            answers[question] = solution.rpartition("#### ")[2]
    rows = [{"question": question, "answer": answer} for question, answer in answers.items()]
    random.Random(0).shuffle(rows)
    return rows


def counting_questions():
    """The questions that begin "How many", each with the thing that it counts as its `unit`."""
    rows = []
    for row in last_questions():
        if found := re.match(r"How many ([a-z]+s) (did|does|do|are|will|were|can)\b", row["question"]):
            rows.append(row | {"unit": found[1]})
    return rows


def split(rows):
    """Training rows, evaluation rows for the trainer, and test rows that no trainer sees."""
    held_out = TEST_ROWS + EVALUATION_ROWS
    return rows[held_out:], rows[TEST_ROWS:held_out], rows[:TEST_ROWS]


def with_column_shuffled(rows, column):
    """The rows as they are after one column was shuffled or sorted without the others."""
    values = [row[column] for row in rows]
    random.Random(1).shuffle(values)
    return [row | {column: value} for row, value in zip(rows, values, strict=True)]


def usual_settings(output_dir, steps, batch_size, learning_rate):
    return {
        "output_dir": output_dir,
        "max_steps": steps,
        "per_device_train_batch_size": batch_size,
        "learning_rate": learning_rate,
        "logging_steps": 2,
        "eval_strategy": "steps",
        "eval_steps": steps // 2,
        "save_strategy": "no",
        "report_to": "none",
        "use_cpu": True,
        "bf16": False,
        "gradient_checkpointing": False,
        "disable_tqdm": True,
    }


def lora(**changes):
    settings = {"r": 8, "lora_alpha": 16, "target_modules": ["c_attn", "c_fc"], "fan_in_fan_out": True}
    return LoraConfig(task_type="CAUSAL_LM", **settings | changes)


def continuations(model, tokenizer, prompts, **how):
    """What a causal model writes after each prompt, up to its end token."""
    batch = tokenizer(prompts, padding=True, padding_side="left", return_tensors="pt")
    ends = {"eos_token_id": tokenizer.eos_token_id, "pad_token_id": tokenizer.eos_token_id}
    written = model.generate(**batch, max_new_tokens=6, use_cache=True, **ends, **how)
    texts = tokenizer.batch_decode(written[:, batch["input_ids"].shape[1] :])
    return [text.partition(tokenizer.eos_token)[0] for text in texts]


def exact_match(replies, wanted):
    return sum(reply.strip() == each.strip() for reply, each in zip(replies, wanted, strict=True)) / len(wanted)
