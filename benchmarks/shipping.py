"""The checks of what is shipped, on real models: whether they stay quiet, and what they cost.

    python -m benchmarks.shipping [--only quiet cost] [--rounds 60]

The exit code is 1 if a healthy run draws one of their warnings, or if the faulty one draws none.
"""

import argparse
import contextlib
import io
import logging
import os
import shutil
import sys
import tempfile
import time
from statistics import median

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import datasets
import torch
import transformers
from datasets import Dataset
from peft import LoraConfig, get_peft_model

import kit
from kit import real
from kit.faults import trained
from robust_trainer.checks.runner import Runner
from robust_trainer.upstream.transformers.seams import Seams
from robust_trainer.weights.save_observer import SaveObserver

CODES = {
    "adapter_misconfigured",
    "loss_misscaled",
    "saved_model_differs",
    "setting_ineffective",
    "stop_token_mismatch",
    "template_drops_content",
    "template_mismatch",
    "tokens_untrainable",
    "weights_not_saved",
    "weights_without_gradient",
}
SHORT = {"max_steps": 7, "learning_rate": 2e-5, "save_strategy": "steps", "save_steps": 7, "save_only_model": True}


def smollm(form, lora, rows=256, name=real.SMOLLM, **more):
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    init = {"processing_class": transformers.AutoTokenizer.from_pretrained(real.SMOLLM)}
    init |= {"peft_config": LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")} if lora else {}
    sizes = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2}
    return {"kind": "SFTTrainer", "model": model, "data": real.dataset(form, rows), "init": init, **sizes | more}


def distilbert(lora):
    name, pairs = "distilbert/distilbert-base-uncased", real.questions_and_answers()[:64]
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name)
    adapter = LoraConfig(task_type="SEQ_CLS", target_modules=["q_lin", "v_lin"])
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    data = Dataset.from_list([dict(tokenizer(pair[at % 2]), labels=at % 2) for at, pair in enumerate(pairs)])
    return {
        "model": get_peft_model(model, adapter) if lora else model,
        "data": data,
        "init": {"processing_class": tokenizer},
    }


def t5(lora):
    name, pairs = "google-t5/t5-small", real.questions_and_answers()[:64]
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    data = Dataset.from_list([dict(tokenizer(question, text_target=answer)) for question, answer in pairs])
    init = {"processing_class": tokenizer, "data_collator": transformers.DataCollatorForSeq2Seq(tokenizer)}
    return {
        "model": get_peft_model(model, LoraConfig(task_type="SEQ_2_SEQ_LM")) if lora else model,
        "data": data,
        "init": init,
    }


def quiet():
    runs = {
        f"SmolLM2, {form}": lambda lora, form=form: smollm(form, lora) for form in ("chat", "prompt-completion", "text")
    }
    runs |= {"DistilBERT": distilbert, "T5": t5}
    runs["SmolLM2's base model, chat"] = lambda lora: smollm("chat", lora, name=real.SMOLLM.removesuffix("-Instruct"))
    print("| Run | Warnings | Notes |\n|---|---|---|")
    wrong = 0
    for title, settings in runs.items():
        for lora in (False, True):
            with contextlib.redirect_stdout(io.StringIO()):
                trainer = trained(**settings(lora) | SHORT)
                trainer.save_model()
            shutil.rmtree("out")
            warnings = {*kit.alarms(trainer)}
            notes = {each.details.get("check", each.code) for each in trainer.incidents if each.severity == "info"}
            # The base model has never learnt the chat's end-of-turn token, and under LoRA it cannot.
            wrong += warnings & CODES != ({"tokens_untrainable"} if lora and "base" in title else set())
            print(f"| {title}, {'LoRA' if lora else 'full'} | {sorted(warnings)} | {sorted(notes)} |", flush=True)
    return wrong


@contextlib.contextmanager
def clocked(owner, name, counts=lambda *_: True):
    """Yields a list, whose one number is the time spent in the calls that count."""
    total = [0.0]

    def timed(call, *args, **kwargs):
        start = time.perf_counter()
        try:
            return call(*args, **kwargs)
        finally:
            total[0] += (time.perf_counter() - start) * counts(*args)

    with Seams(None) as seams:
        seams.wrap(owner, name, timed)
        yield total


def timed(action, *args):
    start = time.perf_counter()
    action(*args)
    return time.perf_counter() - start


def save_time(save, *args, flushes=False):
    """The time of one save, whose files are then removed."""
    seconds = timed(save, *args)
    if flushes:
        seconds += timed(os.sync)
    shutil.rmtree("out")
    return seconds


def proof_time(trainer):
    """The time that one guarded `save_model` spends on reading the model back."""
    with clocked(SaveObserver, "_prove") as proving:
        save_time(trainer.save_model)
    return proving[0]


def cost(rounds):
    print("| Run | These checks | The proof | A checkpoint | save_model | The same, flushed |\n" + "|---" * 6 + "|")
    for lora in (False, True):
        trainer = kit.make(**smollm("chat", lora, rows=7473, max_steps=7))
        clock = clocked(Runner, "_collect", lambda _, active, *__: bool(CODES & {*active.check.codes}))
        with clock as checks, contextlib.redirect_stdout(io.StringIO()):
            trainer.train()
        os.sync()
        proof = median(proof_time(trainer) for _ in range(rounds))
        trainer.guard = type(trainer.guard)(enabled=False)
        saves = [save_time(trainer.save_model) for _ in range(rounds)]
        flushed = [save_time(trainer.save_model, flushes=True) for _ in range(10)]
        checkpoints = [save_time(trainer._save_checkpoint, trainer.model, None) for _ in range(10)]
        wholes = map(median, (checkpoints, saves, flushed))
        cells = [f"{checks[0]:.2f} s", f"{proof:.3f} s", *(f"{each:.2f} s ({proof / each:.0%})" for each in wholes)]
        print(f"| {'LoRA' if lora else 'Full'} | {' | '.join(cells)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=["quiet", "cost"], default=["cost", "quiet"])
    parser.add_argument("--rounds", type=int, default=60)
    options = parser.parse_args()
    datasets.disable_progress_bars()
    transformers.logging.disable_progress_bar()
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        if "cost" in options.only:
            cost(options.rounds)
        return int("quiet" in options.only and quiet() > 0)


if __name__ == "__main__":
    sys.exit(main())
