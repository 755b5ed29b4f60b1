"""What the scores and the replies cost in a run of SmolLM2-135M, in time and in memory. It needs Linux.

    python -m benchmarks.verdict_cost [--steps 230] [--form chat] [--lora]

One guarded run trains on GSM8K. Every call of the two checks is timed, and the peak of the resident memory is taken
within those calls and outside them. The default steps take a little over ten minutes on 2 cores.
"""

import argparse
import contextlib
import ctypes
import os
import re
import tempfile
import time
from collections import Counter
from pathlib import Path

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import peft
import torch
import transformers

import kit
from benchmarks.probes import M_MMAP_THRESHOLD
from kit import real
from robust_trainer.checks.runner import Runner
from robust_trainer.checks.training.scores import Scores
from robust_trainer.checks.training.trained_replies import TrainedReplies

EVALUATION_ROWS = 64
RESET_PEAK = "5"


def peak_since_last_call():
    """In megabytes."""
    peak = int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024
    Path("/proc/self/clear_refs").write_text(RESET_PEAK)
    return peak


def time_the_checks(seconds, peaks):
    collect = Runner._collect

    def timed(runner, active, *args):
        if not isinstance(active.check, Scores | TrainedReplies):
            return collect(runner, active, *args)
        peaks["training"] = max(peaks["training"], peak_since_last_call())
        began = time.monotonic()
        found = collect(runner, active, *args)
        seconds[type(active.check).__name__] += time.monotonic() - began
        peaks["checks"] = max(peaks["checks"], peak_since_last_call())
        return found

    Runner._collect = timed


def trainer_of(steps, form, has_lora):
    rows = real.dataset(form, 2048)
    init = {
        "processing_class": transformers.AutoTokenizer.from_pretrained(real.SMOLLM),
        "eval_dataset": rows.take(EVALUATION_ROWS),
        "peft_config": peft.LoraConfig(task_type="CAUSAL_LM") if has_lora else None,
    }
    model = transformers.AutoModelForCausalLM.from_pretrained(real.SMOLLM, dtype=torch.float32)
    settings = {"max_steps": steps, "per_device_train_batch_size": 1, "learning_rate": 5e-4 if has_lora else 5e-5}
    return kit.make("SFTTrainer", model=model, data=rows.skip(EVALUATION_ROWS), init=init, **settings)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=230)
    parser.add_argument("--form", choices=["chat", "prompt-completion", "text"], default="chat")
    parser.add_argument("--lora", action="store_true")
    options = parser.parse_args()
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 1 << 17)  # freed tensors go back to the system, so the peak repeats
    seconds = Counter()
    peaks = Counter()
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder), contextlib.redirect_stdout(None):
        trainer = trainer_of(options.steps, options.form, options.lora)
        time_the_checks(seconds, peaks)
        peak_since_last_call()
        began = time.monotonic()
        trainer.train()
        total = time.monotonic() - began
    print(f"{options.steps} steps took {total:.0f} s. Warnings: {kit.alarms(trainer) or 'none'}.")
    for name, spent in seconds.items():
        print(f"{name}: {spent:.1f} s")
    print(f"Together: {seconds.total() / total:.2%} of the run.")
    print(f"Peak memory: {peaks['checks']:,.0f} MB in these checks, and {peaks['training']:,.0f} MB in training.")


if __name__ == "__main__":
    main()
