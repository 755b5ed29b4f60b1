"""What the probes of a run's start and first steps cost on SmolLM2-135M, in time and in memory.

    python -m benchmarks.probes [--only sft trainer] [--batches 1 4]

Stock and the guard each take the same three steps in a fresh process. The difference is that of the whole guard, so the
probes cost at most that. Times are processor time in user mode.
"""

import argparse
import contextlib
import ctypes
import gc
import itertools
import os
import resource
import tempfile
from typing import NamedTuple

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import datasets
import peft
import torch
import transformers

import kit
from benchmarks.start_up import in_a_process
from kit import real
from kit.faults import On

STEPS = 3
ROWS = 256
M_MMAP_THRESHOLD = -3


class Cost(NamedTuple):
    seconds: float
    ordinary_step: float
    peak_megabytes: float
    said: list[str]


def usage():
    return resource.getrusage(resource.RUSAGE_SELF)


def short_rows(form):
    """Short rows make a step cheap, and so the probes dear."""
    rows = sorted(real.dataset(form, 8 * ROWS), key=lambda row: len(str(row)))
    return datasets.Dataset.from_list(rows[:ROWS])


def ingredients(workload, has_lora):
    """The keywords of `kit.make`. The prompts are masked, so that the answers are tried against them too."""
    transformers.set_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(real.SMOLLM)
    model = transformers.AutoModelForCausalLM.from_pretrained(real.SMOLLM, dtype=torch.float32)
    if has_lora:
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM"))
    settings = {"model": model, "init": {"processing_class": tokenizer}}
    if workload == "sft":
        return settings | {"kind": "SFTTrainer", "data": short_rows("chat")}

    def tokenized(row):
        prompt = tokenizer(row["prompt"])["input_ids"]
        answer = [*tokenizer(row["completion"])["input_ids"], tokenizer.eos_token_id]
        return {"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer}

    data = datasets.Dataset.from_list([tokenized(row) for row in short_rows("prompt-completion")])
    settings["init"]["data_collator"] = transformers.DataCollatorForSeq2Seq(tokenizer)
    return settings | {"data": data, "gradient_accumulation_steps": 2}


def measure(workload, has_lora, batch, *, stock):
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 1 << 17)  # freed tensors go back to the system, so the peak repeats
    settings = {"max_steps": STEPS, "per_device_train_batch_size": batch, "learning_rate": 1e-5}
    trainer = kit.make(stock=stock, **ingredients(workload, has_lora), **settings)
    ends = []
    trainer.add_callback(On(step_end=lambda **_: ends.append(usage().ru_utime)))
    start = usage().ru_utime
    trainer.train()
    return Cost(
        seconds=usage().ru_utime - start,
        ordinary_step=(ends[-1] - ends[0]) / (STEPS - 1),
        peak_megabytes=usage().ru_maxrss / 1024,
        said=[] if stock else [incident.code for incident in kit.said(trainer)],
    )


def row(workload, has_lora, batch):
    stock = in_a_process(lambda _: measure(workload, has_lora, batch, stock=True))
    guarded = in_a_process(lambda _: measure(workload, has_lora, batch, stock=False))
    added = guarded.seconds - stock.seconds
    cells = [
        f"{workload}, {'LoRA' if has_lora else 'full'}, batch {batch}",
        f"{stock.ordinary_step:.2f} s",
        f"{added:.2f} s",
        f"{added / stock.ordinary_step:.1f}",
        f"{stock.peak_megabytes:,.0f} MB",
        f"{guarded.peak_megabytes - stock.peak_megabytes:+.0f} MB",
        ", ".join(guarded.said) or "nothing",
    ]
    print(f"| {' | '.join(cells)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", choices=["sft", "trainer"], default=["sft", "trainer"])
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 4])
    options = parser.parse_args()
    datasets.disable_progress_bars()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    print("| Run | Stock step | Added | In steps | Stock's peak | Added | Said |\n|---|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        with contextlib.redirect_stdout(None):
            kit.make("SFTTrainer", max_steps=1).train()  # so that no import is measured
        gc.freeze()
        for workload, batch, has_lora in itertools.product(options.only, options.batches, (False, True)):
            row(workload, has_lora, batch)


if __name__ == "__main__":
    main()
