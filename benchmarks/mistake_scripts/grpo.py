"""distilgpt2 learns, through LoRA, to reply with a number and end the line.

The metric is the share of sampled replies that do so, whatever reward the script trains on.
"""

import re

from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer

from robust_trainer import GRPOConfig, GRPOTrainer

from . import common
from .common import Mistake, Script

CHANCE = 0.0


def is_a_number(text):
    return text.strip().isdigit()


def number_reward(completions, **kwargs):
    return [(bool(re.match(r"\s*\d", text)) + is_a_number(text)) / 2 for text in completions]


def script(output_dir, *, rewards=(number_reward,), **settings):
    rows = [{"prompt": f"Q: How many?\nA: 12 cats\nQ: {row['question']}\nA:"} for row in common.counting_questions()]
    train, _, test = common.split(rows)
    line_break = "Ċ"
    tokenizer = AutoTokenizer.from_pretrained(common.GPT2, eos_token=line_break, pad_token="<|endoftext|>")
    usual = common.usual_settings(output_dir, steps=30, batch_size=8, learning_rate=3e-3)
    usual |= {"eval_strategy": "no", "logging_steps": 1, "num_generations": 4, "max_completion_length": 4}
    trainer = GRPOTrainer(
        model=AutoModelForCausalLM.from_pretrained(common.GPT2),
        reward_funcs=list(rewards),
        args=GRPOConfig(**usual | settings),
        train_dataset=Dataset.from_list(train),
        processing_class=tokenizer,
        peft_config=common.lora(layers_to_transform=[3, 4, 5]),
    )

    def share_of_numbers():
        replies = common.continuations(
            trainer.model, tokenizer, [row["prompt"] for row in test], do_sample=True, top_k=0
        )
        return sum(is_a_number(reply.partition("\n")[0]) for reply in replies) / len(replies)

    return Script(trainer, share_of_numbers)


def marker_reward(completions, **kwargs):
    return [float(bool(re.search(r"#### \d+", text))) for text in completions]


def prompt_reward(prompts, **kwargs):
    return number_reward([prompt.rpartition("Q:")[2] for prompt in prompts])


def length_penalty(completions, **kwargs):
    return [-float(len(text.strip())) for text in completions]


MISTAKES = [
    Mistake("default_rate_for_lora", common.RATE_TOO_LOW, {"learning_rate": 1e-6}),
    Mistake("rate_100_times_too_high", common.RATE_TOO_HIGH, {"learning_rate": 0.3}),
    Mistake("reward_wants_a_marker_never_asked_for", r"marker_reward", {"rewards": [marker_reward]}),
    Mistake("reward_reads_the_prompt", r"prompt_reward", {"rewards": [prompt_reward]}),
    Mistake("length_penalty_swamps_the_reward", r"length_penalty", {"rewards": [number_reward, length_penalty]}),
    Mistake("temperature_near_zero", r"temperature", {"temperature": 0.01}),
]
