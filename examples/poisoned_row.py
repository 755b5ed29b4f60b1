"""Shows a bad row being named. One layer of SmolLM2 is rigged to overflow on a token that only one row holds.

python examples/poisoned_row.py gsm8k/train.jsonl
"""

import sys

import torch
from datasets import Dataset
from peft import LoraConfig

from robust_trainer import AutoModelForCausalLM, AutoTokenizer, SFTConfig, SFTTrainer

MODEL, POISON = "HuggingFaceTB/SmolLM2-135M-Instruct", "<jupyter_start>"


def rigged_model():
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    token, seen = AutoTokenizer.from_pretrained(MODEL).convert_tokens_to_ids(POISON), {}
    model.get_input_embeddings().register_forward_pre_hook(lambda _, args: seen.update(ids=args[0]))
    model.model.layers[7].mlp.register_forward_hook(
        lambda _, args, output: output * torch.where(seen["ids"] == token, 3e38, 1.0).unsqueeze(-1)
    )
    return model


def main():
    texts = [f"{row['question']}\n{row['answer']}" for row in Dataset.from_json(sys.argv[1]).select(range(16))]
    texts[9] = texts[9].replace(" ", f" {POISON} ", 1)
    trainer = SFTTrainer(
        model=rigged_model(),
        args=SFTConfig("outputs/poisoned", num_train_epochs=1, per_device_train_batch_size=2, bf16=False),
        train_dataset=Dataset.from_dict({"text": texts}),
        peft_config=LoraConfig(task_type="CAUSAL_LM"),
    )
    trainer.train()
    print("All weights are finite:", all(weight.isfinite().all() for weight in trainer.model.parameters()))


if __name__ == "__main__":
    main()
