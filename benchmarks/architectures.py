"""Trains every architecture that transformers lists, shrunk, with accumulation, and judges what the guard does.

    python -m benchmarks.architectures [TASK | MODEL_TYPE ...]

Each takes one SGD step on 8 rows three times: stock unsplit, stock in 4 micro-batches, and guarded in 4. What is wrong
with it is found here by plain forward passes, which share no code with the guard.
"""

import contextlib
import copy
import gc
import inspect
import io
import logging
import os
import sys
import tempfile
import warnings
from collections import Counter

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["USE_HUB_KERNELS"] = "0"

import datasets
import torch
import transformers
from torch.nn.functional import cross_entropy

import kit
from kit import architectures

PARTS = 4


def update(model, data, folder, *, stock, parts):
    """What one step adds to the weights, and its trainer."""
    model = copy.deepcopy(model)
    before = torch.cat([weight.detach().flatten() for weight in model.parameters()])
    settings = {"optim": "sgd", "learning_rate": 0.01, "max_grad_norm": 0, "max_steps": 1, "output_dir": folder}
    sizes = {"per_device_train_batch_size": len(data) // parts, "gradient_accumulation_steps": parts}
    settings["remove_unused_columns"] = "labels" in inspect.signature(model.forward).parameters
    trainer = kit.make(model=model, data=data, stock=stock, init={"processing_class": None}, **settings, **sizes)
    trainer.train()
    return torch.cat([weight.detach().flatten() for weight in model.parameters()]) - before, trainer


def with_columns(task, batch, columns):
    names = ["input_ids", "attention_mask"] + ["labels"] * (task in ("causal", "masked"))
    return batch | {name: batch[name][:, columns].contiguous() for name in names}


def needs_left_padding(task, model, batch):
    """Whether padding on the right changes a row's result, and padding on the left does not."""
    if task not in ("causal", "classification") or "pixel_values" in batch:
        return False

    def result(columns):
        inputs = with_columns(task, batch, columns)
        logits = model(**inputs).logits
        return logits[inputs["attention_mask"].bool()] if task == "causal" else logits

    columns = torch.arange(architectures.LENGTH + architectures.PADDING)
    alone = result(columns[: architectures.LENGTH])
    limit = 1e-3 * alone.norm()
    if (result(columns) - alone).norm() < limit:
        return False
    return (result(columns.roll(architectures.PADDING)) - alone).norm() < limit


@torch.no_grad()
def faults_of(task, model, data):
    """The codes of what is wrong with the model's loss, its attention and its padding."""
    batch = data.with_format("torch")[:2]
    faults = {"padding_changes_result"} if needs_left_padding(task, model.eval(), batch) else set()
    if task in ("classification", "masked"):
        return faults
    return faults | faults_of_decoder(task, model, with_columns(task, batch, slice(architectures.LENGTH)))


def faults_of_decoder(task, model, batch):
    output = model(**batch)
    labels = batch["labels"]
    text = slice(-labels.shape[1], None)  # a picture's positions come first
    logits = output.logits[:, text]
    in_place = cross_entropy(logits.flatten(0, 1), labels.flatten())
    shifted = cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())
    does_shift = abs(output.loss - shifted) < abs(output.loss - in_place)
    if does_shift == (task == "seq2seq"):
        return {"labels_shifted"}
    name = "input_ids"
    if task == "seq2seq":
        name = "decoder_input_ids" if "decoder_input_ids" in batch else "labels"
    changed = batch[name].clone()
    changed[:, 8:11] = 5
    moved = (model(**batch | {name: changed}).logits[:, text] - logits)[:, :8].norm() / logits[:, :8].norm()
    return {"attention_leak"} if moved > 3e-6 else set()


def judge(task, model_type, folder):
    """The outcome's name, and a remark."""
    try:
        model = architectures.toy(task, model_type)
        task = architectures.real_task(task, model)
        data = architectures.rows_for(task, model, 8)
        whole, _ = update(model, data, folder, stock=True, parts=1)
        split, _ = update(model, data, folder, stock=True, parts=PARTS)
        faults = faults_of(task, copy.deepcopy(model), data)
        if not 0 < whole.norm() < torch.inf:
            raise ValueError("its update is 0 or not finite")
    except Exception as error:
        return "stock cannot train the toy", f"{type(error).__name__}: {error}"[:110].replace("\n", " ")

    guarded, trainer = update(model, data, folder, stock=False, parts=PARTS)
    warned = set(kit.alarms(trainer))
    mended = any(incident.is_mended for incident in trainer.incidents)
    stock_size, size = (float(each @ whole / whole.square().sum()) for each in (split, guarded))
    is_sound = 0.8 < stock_size < 1.25
    skipped = [each.message[:110] for each in kit.incidents(trainer, "check_skipped")]
    remark = f"stock {stock_size:.2f}, guarded {size:.2f}, warned of {sorted(warned)}, has {sorted(faults)} {skipped}"
    if is_sound and not torch.equal(guarded, split):
        return "WRONG: differs from stock", remark
    if not 0.8 < size < 1.25:
        faults.add("loss_misscaled")
    if warned != faults:
        return "WRONG: said something else", remark
    if faults:
        return "told: " + ", ".join(sorted(faults)) + " (and mended)" * mended, remark
    is_exact = (guarded - whole).norm() < 0.02 * whole.norm()
    return ("mended" if mended else "identical and quiet") + " (rows interact)" * (not is_exact), remark


def main(wanted):
    warnings.simplefilter("ignore")
    datasets.disable_progress_bars()
    transformers.logging.set_verbosity(logging.CRITICAL)
    logging.getLogger("robust_trainer").setLevel(logging.CRITICAL)
    counts = Counter()
    with tempfile.TemporaryDirectory() as folder:
        for task, listed in architectures.TASKS.items():
            for model_type in listed:
                if wanted and not {task, model_type} & wanted:
                    continue
                gc.collect()
                gc.freeze()  # every train() collects garbage, and would walk all the imported modules each time
                with contextlib.redirect_stdout(io.StringIO()):
                    outcome, remark = judge(task, model_type, folder)
                counts[task, outcome] += 1
                print(f"{task:15}{model_type:28}{outcome:36}{remark}", flush=True)
    print()
    for (task, outcome), count in sorted(counts.items()):
        print(f"{task:15}{outcome:48}{count:4}")
    return any(outcome.startswith("WRONG") for _, outcome in counts)


if __name__ == "__main__":
    sys.exit(main(set(sys.argv[1:])))
