"""Trains a chat model with GRPO to answer maths problems. An ordinary TRL script but for one import.

python examples/grpo.py --output_dir outputs/grpo --max_steps 5 [--data gsm8k/train.jsonl]
"""

import re
from dataclasses import dataclass

from datasets import Dataset

from robust_trainer import GRPOConfig, GRPOTrainer, TrlParser


@dataclass
class Options:
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    data: str | None = None  # JSON Lines with `question` and `answer`, as in GSM8K; without it, sums are made up


def problems(options):
    if options.data:
        return Dataset.from_json(options.data)
    return Dataset.from_list(
        [{"question": f"What is {a} + {a + 5}?", "answer": f"#### {2 * a + 5}"} for a in range(64)]
    )


def as_prompt(problem):
    result = problem["answer"].split("####")[-1].replace(",", "")
    return {"prompt": [{"role": "user", "content": problem["question"]}], "result": float(result)}


def closeness(completions, result, **_):
    """1 if the last number of a completion is the result, and less the further off it is."""
    last_numbers = [re.findall(r"\d+", completion[0]["content"])[-1:] for completion in completions]
    return [
        1 / (1 + abs(float(last[0]) - right)) if last else 0.0 for last, right in zip(last_numbers, result, strict=True)
    ]


def main():
    parser = TrlParser((Options, GRPOConfig))
    parser.set_defaults(per_device_train_batch_size=4, num_generations=4, max_completion_length=96, learning_rate=1e-5)
    options, config = parser.parse_args_and_config()
    trainer = GRPOTrainer(
        model=options.model,
        args=config,
        train_dataset=problems(options).map(as_prompt, remove_columns=["question", "answer"]),
        reward_funcs=closeness,
    )
    trainer.train()
    trainer.save_model()


if __name__ == "__main__":
    main()
