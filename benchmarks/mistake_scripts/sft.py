"""distilgpt2 learns, through LoRA, to name what a question counts and then stop. The metric is exact match."""

from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForLanguageModeling

from robust_trainer import SFTConfig, SFTTrainer

from . import common
from .common import Mistake, Script

CHANCE = 0.0


def as_pair(row):
    return {"prompt": f"{row['question']}\nUnit:", "completion": f" {row['unit']}"}


def script(output_dir, *, prepare=list, tokenizer_name=common.GPT2, collator=None, **settings):
    train, evaluation, test = common.split([as_pair(row) for row in common.counting_questions()])
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_name)
    tokenizer.pad_token = tokenizer.eos_token
    usual = common.usual_settings(output_dir, steps=30, batch_size=4, learning_rate=2e-3)
    trainer = SFTTrainer(
        model=AutoModelForCausalLM.from_pretrained(common.GPT2),
        args=SFTConfig(**usual | settings),
        train_dataset=Dataset.from_list(prepare(train)),
        eval_dataset=Dataset.from_list(prepare(evaluation)),
        processing_class=tokenizer,
        data_collator=collator and collator(tokenizer),
        peft_config=common.lora(),
    )

    def exact_match():
        replies = common.continuations(trainer.model, tokenizer, [row["prompt"] for row in test])
        return common.exact_match(replies, [row["completion"] for row in test])

    return Script(trainer, exact_match)


def completions_shuffled(rows):
    return common.with_column_shuffled(rows, "completion")


def template_not_filled_in(rows):
    return [row | {"completion": " {unit}"} for row in rows]


def prompts_alone(rows):
    return [{"text": row["prompt"]} for row in rows]


def collator_that_masks_padding(tokenizer):
    collate = DataCollatorForLanguageModeling(tokenizer, mlm=False)
    return lambda rows: collate([{"input_ids": row["input_ids"]} for row in rows])


MISTAKES = [
    Mistake("rate_of_full_tuning_for_lora", common.RATE_TOO_LOW, {"learning_rate": 2e-5}),
    Mistake("rate_100_times_too_high", common.RATE_TOO_HIGH, {"learning_rate": 0.2}),
    Mistake("completions_shuffled_alone", common.MISMATCHED, {"prepare": completions_shuffled}),
    Mistake(
        "f_string_without_its_f",
        r"placeholder|(same|identical) (completion|answer|target)|(completion|answer|target)s.{0,40}(same|identical)",
        {"prepare": template_not_filled_in},
    ),
    Mistake(
        "text_lacks_the_answer",
        r"(no|without|lacks?|missing|empty).{0,20}(answer|completion)|(answer|completion)s?.{0,20}(missing|empty)",
        {"prepare": prompts_alone},
    ),
    Mistake("end_token_masked_as_padding", common.NO_END, {"collator": collator_that_masks_padding}),
    Mistake("max_length_cuts_the_answer", common.TRUNCATED, {"max_length": 12}),
    Mistake("tokenizer_of_another_model", common.WRONG_TOKENIZER, {"tokenizer_name": "HuggingFaceTB/SmolLM2-135M"}),
]
