"""Fine-tunes a chat model on maths problems, with packing and LoRA. An ordinary TRL script but for one import.

python examples/sft.py --output_dir outputs/sft --max_steps 20 [--data gsm8k/train.jsonl]
"""

from dataclasses import dataclass

from datasets import Dataset
from peft import LoraConfig
from transformers import set_seed

from robust_trainer import SFTConfig, SFTTrainer, TrlParser


@dataclass
class Options:
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    data: str | None = None  # JSON Lines with `question` and `answer`, as in GSM8K; without it, sums are made up
    rows: int = 256


def problems(options):
    if options.data:
        return Dataset.from_json(options.data)
    pairs = [(7 * row % 90, 13 * row % 70) for row in range(options.rows)]
    return Dataset.from_list([{"question": f"What is {a} + {b}?", "answer": f"#### {a + b}"} for a, b in pairs])


def as_chat(problem):
    turns = (("user", problem["question"]), ("assistant", problem["answer"]))
    return {"messages": [{"role": role, "content": content} for role, content in turns]}


def main():
    parser = TrlParser((Options, SFTConfig))
    parser.set_defaults(packing=True, max_length=512, per_device_train_batch_size=2, learning_rate=2e-4)
    options, config = parser.parse_args_and_config()
    set_seed(config.seed)
    trainer = SFTTrainer(
        model=options.model,
        args=config,
        train_dataset=problems(options).map(as_chat, remove_columns=["question", "answer"]),
        peft_config=LoraConfig(task_type="CAUSAL_LM"),
    )
    trainer.train()
    trainer.save_model()


if __name__ == "__main__":
    main()
