"""One fault of each family. Each script takes its trainer from `library`, and returns what its user ends up with."""

import contextlib
import math
import os
import signal

import torch
import transformers
import trl
from orders import MODEL, QUIET, conversations, loss_of, question, tiny_model, tokenized, tokenizer
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file


def plain_trainer(library, folder, model=None, init=None, **settings):
    defaults = {"learning_rate": 3e-2, "per_device_train_batch_size": 2, "save_strategy": "no"}
    args = transformers.TrainingArguments(folder, **QUIET | defaults | settings)
    return library.Trainer(model or tiny_model(), args, **{"train_dataset": tokenized()} | (init or {}))


def nan_step(library, folder):
    """Step: the loss of SmolLM2 is NaN at step 6 of 16"""

    class WithFault(library.SFTTrainer):
        def compute_loss(self, *args, **kwargs):
            loss = super().compute_loss(*args, **kwargs)
            return loss * math.nan if self.state.global_step + 1 == 6 else loss

    transformers.set_seed(0)
    settings = {"packing": True, "max_length": 160, "per_device_train_batch_size": 1, "learning_rate": 2e-3}
    trainer = WithFault(
        model=transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32),
        args=trl.SFTConfig(folder, max_steps=16, logging_steps=4, save_strategy="no", **settings, **QUIET),
        train_dataset=conversations(),
        peft_config=LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear"),
    )
    loss, model = trainer.train().training_loss, trainer.model.eval()
    prompt = tokenizer().apply_chat_template(
        question(512), add_generation_prompt=True, return_tensors="pt", return_dict=True
    )
    ids = model.generate(**prompt.to(model.device), max_new_tokens=12, do_sample=False)[0]
    reply = tokenizer().decode(ids[prompt["input_ids"].shape[1] :], skip_special_tokens=True)
    return f"logs a loss of {loss:.2f}, and replies {reply!r}"


def long_prompts(library, folder):
    """Data: most prompts are longer than max_length"""
    data = conversations(64, lambda row: "Hello again. " * 20 * (row % 4 > 0))
    args = trl.SFTConfig(folder, max_length=64, max_steps=2, save_strategy="no", **QUIET)
    trainer = library.SFTTrainer(tiny_model(), args, train_dataset=data, processing_class=tokenizer())
    trainer.train()
    taught = sum(int((batch["labels"] != -100).any(1).sum()) for batch in trainer.get_train_dataloader())
    return f"learns from {taught} of {len(data)} rows"


def unsaved_head(library, folder):
    """Saved model: a head is trained beside an adapter"""
    model = get_peft_model(tiny_model(), LoraConfig(target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM"))
    model.base_model.model.lm_head.requires_grad_(True)
    trainer = plain_trainer(library, folder, model, max_steps=40)
    trainer.train()
    trainer.save_model()
    loaded = PeftModel.from_pretrained(tiny_model(), folder)
    if os.path.exists(extra := f"{folder}/unsaved_weights.safetensors"):  # as the guard's message says to do
        loaded.load_state_dict(load_file(extra), strict=False)
    return f"loss {loss_of(model, tokenized()):.1f} as trained, {loss_of(loaded, tokenized()):.1f} as loaded"


def wrong_best(library, folder):
    """Learning: the best model is chosen by an error rate"""
    rows = tokenized()
    init = {
        "train_dataset": rows.select(range(8, len(rows))),
        "eval_dataset": rows.select(range(8)),
        "preprocess_logits_for_metrics": lambda logits, _: logits.argmax(-1),
        "compute_metrics": lambda seen: {"wer": float((seen.predictions[:, :-1] != seen.label_ids[:, 1:]).mean())},
    }
    every = {"eval_strategy": "steps", "eval_steps": 10, "save_strategy": "steps", "save_steps": 10}
    best = {"load_best_model_at_end": True, "metric_for_best_model": "wer"}
    trainer = plain_trainer(library, folder, init=init, max_steps=40, **every, **best)
    trainer.train()
    lowest = min(row["eval_wer"] for row in trainer.state.log_history if "eval_wer" in row)
    if trainer.state.best_metric == lowest:
        return f"keeps the model with {lowest:.0%} errors, the lowest"
    return f"keeps the model with {trainer.state.best_metric:.0%} errors, not {lowest:.0%}"


def dead_reward(library, folder):
    """RL: one of two reward functions can never be earned"""

    def brevity(completions, **_):
        return [-len(each[0]["content"]) / 10 for each in completions]

    def correct(completions, **_):
        return [float("on its way" in each) for each in completions]  # each is a list of messages, not a text

    settings = {"num_generations": 4, "per_device_train_batch_size": 4, "max_completion_length": 2, "logging_steps": 2}
    args = trl.GRPOConfig(folder, max_steps=24, save_strategy="no", **settings, **QUIET)
    data = conversations().select_columns("prompt")
    trainer = library.GRPOTrainer(tiny_model(), [brevity, correct], args, data, processing_class=tokenizer())
    trainer.train()
    earned = sum(row.get("rewards/correct/mean", 0) for row in trainer.state.log_history)
    return f"finishes {trainer.state.global_step} steps, in which `correct` gave {earned:g}"


def torn_checkpoint(library, folder):
    """Checkpoint: the newest one was cut short by a full disk"""
    saving = {"save_strategy": "steps", "save_steps": 10}
    plain_trainer(library, folder, max_steps=20, **saving).train()
    os.truncate(f"{folder}/checkpoint-20/optimizer.pt", 1000)
    try:
        result = plain_trainer(library, folder, max_steps=30, **saving).train(resume_from_checkpoint=True)
    except RuntimeError:
        return "the resume raises RuntimeError"
    return f"resumes, and ends at step {result.global_step}"


def interruption(library, folder):
    """Machine: Ctrl-C at step 19, with a checkpoint every 10"""

    class Interrupt(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == 19:
                signal.raise_signal(signal.SIGINT)

    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs ignore it
    saving = {"save_strategy": "steps", "save_steps": 10}
    with contextlib.suppress(KeyboardInterrupt):
        plain_trainer(library, folder, init={"callbacks": [Interrupt()]}, max_steps=40, **saving).train()
    return f"keeps {transformers.trainer_utils.get_last_checkpoint(folder).rpartition('-')[2]} steps"


FAULTS = [nan_step, long_prompts, unsaved_head, wrong_best, dead_reward, torn_checkpoint, interruption]
