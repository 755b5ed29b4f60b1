"""Fine-tunes SmolLM2 twice, under stock TRL and guarded, with one NaN injected into each run."""

import math
import random
import tempfile

import datasets
import torch
import transformers
import trl
from peft import LoraConfig

import robust_trainer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS, BAD_STEP = 16, 6


def order(number):
    return [{"role": "user", "content": f"Where is order {number}?"}]


def made_up_orders():
    rng = random.Random(0)
    numbers = [rng.randrange(100, 999) for _ in range(200)]
    replies = [[{"role": "assistant", "content": f"Order {number} is on its way."}] for number in numbers]
    return datasets.Dataset.from_dict({"prompt": list(map(order, numbers)), "completion": replies})


def fine_tune(trainer_class, output_dir):
    class WithFault(trainer_class):
        def compute_loss(self, *args, **kwargs):
            loss = super().compute_loss(*args, **kwargs)
            return loss * math.nan if self.state.global_step + 1 == BAD_STEP else loss  # the injected fault

    transformers.set_seed(0)
    trainer = WithFault(
        model=transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32),
        args=trl.SFTConfig(
            output_dir,
            packing=True,
            max_length=256,
            per_device_train_batch_size=1,
            max_steps=STEPS,
            learning_rate=2e-3,
            logging_steps=4,
            save_strategy="no",
            report_to="none",
            bf16=False,
            dataloader_pin_memory=False,
        ),
        train_dataset=made_up_orders(),
        peft_config=LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear"),
    )
    result = trainer.train()
    return outcome(trainer, result)


def outcome(trainer, result):
    model, tokenizer = trainer.model.eval(), trainer.processing_class
    prompt = tokenizer.apply_chat_template(
        order(512), add_generation_prompt=True, return_tensors="pt", return_dict=True
    )
    reply = model.generate(**prompt.to(model.device), max_new_tokens=12, do_sample=False)[
        0, prompt["input_ids"].shape[1] :
    ]
    adapters = [weight for weight in model.parameters() if weight.requires_grad]
    warnings = [
        f"{each.code} at step {each.step}" for each in getattr(trainer, "incidents", []) if each.severity != "info"
    ]
    return {
        "steps reported": result.global_step,
        "train_loss reported": f"{result.training_loss:.3f}",
        "warnings about the fault": ", ".join(warnings) or "none",
        "adapter tensors with NaN": f"{sum(bool(each.isnan().any()) for each in adapters)} of {len(adapters)}",
        "Where is order 512?": repr(tokenizer.decode(reply, skip_special_tokens=True)),
    }


def main():
    datasets.disable_progress_bars()
    print(f"Each run multiplies its loss by NaN at step {BAD_STEP} of {STEPS}.\n\nStock:", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        stock = fine_tune(trl.SFTTrainer, folder)
    print("\nGuarded:", flush=True)
    guarded = fine_tune(robust_trainer.SFTTrainer, "outputs/demo")
    print(f"\n{'':28}{'trl.SFTTrainer':24}robust_trainer.SFTTrainer")
    for name in stock:
        print(f"{name:28}{stock[name]!s:24}{guarded[name]}")


if __name__ == "__main__":
    main()
