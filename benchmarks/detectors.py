"""Compares the divergence detector with two known rules, on a folder of logs and on tiny models trained here.

    python -m benchmarks.detectors [LOGS] [--seeds 0 1 2] [--cache FOLDER]

LOGS holds trainer_state.json files and a SOURCES.tsv with the columns `file`, `class` and `label`. A log counts as
diverged where its label says so, and as healthy where its class does. A run trained here is labelled by its loss on
held-out text, which no rule sees. The policy runs have no such loss, and serve as healthy runs only.
"""

import argparse
import csv
import json
import math
import random
import statistics
import tempfile
import time
from collections import deque
from pathlib import Path
from pydoc_data.topics import topics

from robust_trainer.curves.divergence import Detector
from robust_trainer.curves.rollouts import Rollout, RolloutHealth

STEPS, FAULT_AT, LENGTH = 400, 200, 32
TEXT = " ".join(" ".join(topics.values()).split()).encode("ascii", "ignore")


def ours(rows, judge_loss):
    detector = Detector(judge_loss)
    return [found.step for row in rows if (found := detector.observe(*row)) and found.code == "diverged"]


def _signals(rows, judge_loss):
    for column in (1, 2) if judge_loss else (1,):
        yield [(row[0], row[column]) for row in rows if row[column] is not None and math.isfinite(row[column])]


def six_sigma(rows, judge_loss):
    """Six standard deviations above the mean of the last 128 values, from the 16th value on."""
    alarms = []
    for points in _signals(rows, judge_loss):
        window = deque(maxlen=128)
        for step, value in points:
            if len(window) >= 16 and value > statistics.fmean(window) + 6 * statistics.pstdev(window):
                alarms.append(step)
            window.append(value)
    return sorted(alarms)


def ten_times(rows, judge_loss):
    """Ten times the maximum of the first five values."""
    signals = _signals(rows, judge_loss)
    return sorted(at for points in signals for at, value in points[5:] if value > 10 * max(v for _, v in points[:5]))


RULES = {"robust_trainer": ours, "6 sigma of 128": six_sigma, "10 x early max": ten_times}

# Settings of `train`. `boost` multiplies the learning rate: at once, or spread over `ramp` steps.
RECIPES = {
    "plain": {},
    "batch of 1": {"batch": 1},
    "memorised, epochs of 16 steps": {"rows": 128},
    "memorised, batch of 1": {"rows": 12, "batch": 1},
    "classifier": {"classify": True},
    "classifier, batch of 1": {"classify": True, "batch": 1},
    "sorted by length": {"sawtooth": True},
    "new data halfway": {"switch": True},
    "fine-tuning": {"pretrain": True},
    "rate x 3": {"boost": 3},
    "rate x 30": {"boost": 30},
    "rate x 100": {"boost": 100},
    "rate x 300, batch of 1": {"boost": 300, "batch": 1},
    "rate x 1000 over 200 steps": {"boost": 1000, "ramp": 200},
    "rate x 300, no clipping": {"boost": 300, "clip": math.inf},
    "rate x 100, memorised": {"boost": 100, "rows": 128},
    "rate x 300 from the start": {"boost": 300, "pretrain": True, "at": 0, "ramp": 10},
    "gradient ascent": {"boost": -1},
}


def tiny_llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 48, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=128, pad_token_id=0, use_cache=False, **sizes))


def train(seed, batch=8, rows=None, boost=1, at=FAULT_AT, ramp=1, clip=1.0, **kind):
    """Trains a byte-level model on Python's help texts. Returns (step, norm, loss) rows and the held-out losses."""
    import torch

    torch.manual_seed(seed)
    rng, model = random.Random(seed), tiny_llama()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    split = len(TEXT) * 9 // 10
    starts = rng.sample(range(split - LENGTH), rows or 20_000)

    def loss_of(offsets, length=LENGTH, text=TEXT):
        ids = torch.tensor([list(text[offset : offset + length]) for offset in offsets])
        if not kind.get("classify"):
            return model(ids, labels=ids).loss
        return torch.nn.functional.cross_entropy(model(ids).logits[:, -1, :2], (ids[:, -3:] == 32).any(1).long())

    def update(loss):
        optimizer.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
        return norm.item(), loss.item()

    for _ in range(200 if kind.get("pretrain") else 0):
        update(loss_of(rng.sample(starts, 8)))
    probe = starts[:32] if rows else rng.sample(range(split, len(TEXT) - LENGTH), 32)
    code = Path(argparse.__file__).read_bytes().decode().encode("ascii", "ignore")
    log, held_out, queue = [], [], []
    for step in range(1, STEPS + 1):
        progress = min(max((step - at) / ramp, 0), 1)
        factor = abs(boost) ** progress * (math.copysign(1, boost) if progress else 1)
        optimizer.param_groups[0]["lr"] = 3e-3 * factor
        queue = queue or rng.sample(starts, len(starts))
        offsets, queue = queue[:batch], queue[batch:]
        if kind.get("switch") and step > at:
            loss = loss_of([offset % (len(code) - LENGTH) for offset in offsets], text=code)
        else:
            loss = loss_of(offsets, LENGTH - step % 50 * 3 // 5 if kind.get("sawtooth") else LENGTH)
        log.append((step, *update(loss)))
        if boost != 1 and step % 5 == 0:
            with torch.no_grad():
                held_out.append((step, loss_of(probe).item()))
    return log, held_out


def train_policy(seed, beta, reward):
    """Trains a tiny policy with TRL's own GRPO trainer, on a reward that is dense or that is rare at first."""
    import transformers
    import trl
    from datasets import Dataset
    from tokenizers import Tokenizer, models, pre_tokenizers

    def score(completion_ids, **_):
        return [sum(ids) / 500 if reward == "dense" else float(ids[0] < 4) for ids in completion_ids]

    transformers.set_seed(seed)
    core = Tokenizer(models.WordLevel({f"w{i}": i for i in range(128)}, unk_token="w1"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="w0", eos_token="w2")
    with tempfile.TemporaryDirectory() as folder:
        tiny_llama().save_pretrained(folder)
        settings = {"max_steps": 200, "num_generations": 4, "max_completion_length": 4, "learning_rate": 1e-3}
        plumbing = {"use_cpu": True, "bf16": False, "report_to": "none", "save_strategy": "no", "disable_tqdm": True}
        args = trl.GRPOConfig(
            folder, beta=beta, seed=seed, per_device_train_batch_size=4, logging_steps=1, **settings, **plumbing
        )
        data = Dataset.from_dict({"prompt": [f"w{i} w{i + 1}" for i in range(4, 100)]})
        trainer = trl.GRPOTrainer(folder, score, args, train_dataset=data, processing_class=tokenizer)
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    return rows_of(trainer.state.log_history), []


def true_onset(held_out):
    """The first step from which the held-out loss stays half as high again as its best, for 40 steps or more."""
    for i in range(len(held_out) - 8):
        best = min(loss for _, loss in held_out[: i + 1])
        if all(not loss < 1.5 * best for _, loss in held_out[i : i + 9]):
            return held_out[i][0]
    return None


def rows_of(history):
    return [(row["step"], row.get("grad_norm"), row["loss"]) for row in history if "loss" in row]


def as_logged(rows, every):
    """What a log would keep of `rows`: the last norm and the mean loss of each window."""
    windows = (rows[i : i + every] for i in range(0, len(rows) - every + 1, every))
    return [(*window[-1][:2], statistics.fmean(row[2] for row in window)) for window in windows]


def trained_runs(seeds, cache):
    jobs = [(name, train, recipe) for name, recipe in RECIPES.items()]
    for beta, reward in [(0.0, "sparse"), (0.04, "sparse"), (0.04, "dense")]:
        jobs.append((f"GRPO, {reward}, beta {beta}", train_policy, {"beta": beta, "reward": reward}))
    for seed in seeds:
        for name, job, recipe in jobs:
            file = cache / f"{name} {seed}.json"
            if not file.exists():
                file.write_text(json.dumps(job(seed, **recipe)))
            rows, held_out = json.loads(file.read_text())
            onset = true_onset(held_out)
            if onset or abs(recipe.get("boost", 1)) <= 3:  # a far too hot run that held together is neither
                yield f"{name}, seed {seed}", rows, job is train, onset


def logged_runs(folder):
    with (folder / "SOURCES.tsv").open(newline="", encoding="utf-8") as file:
        for source in csv.DictReader(file, delimiter="\t"):
            history = json.loads((folder / source["file"]).read_bytes())["log_history"]
            diverged = source["class"] == "faulty" and any(w in source["label"] for w in ("diverge", "grad"))
            if diverged or source["class"] == "healthy":
                yield source["file"], rows_of(history), "reward" not in history[0], 0 if diverged else None


def compare(title, runs):
    """Prints each rule's score on `runs`: (name, rows, judge_loss, onset), with an onset of 0 where it is unknown."""
    healthy = sum(onset is None for *_, onset in runs)
    print(f"\n{title}: {healthy} healthy, {len(runs) - healthy} diverged")
    print(f"  {'rule':16} {'false alarms':>12} {'caught':>7} {'in 40 steps':>12} {'median delay':>13}")
    mistakes = []
    for name, rule in RULES.items():
        false, delays, caught = 0, [], 0
        for run, rows, judge_loss, onset in runs:
            alarms = rule(rows, judge_loss)
            false += onset is None and bool(alarms)
            hits = [] if onset is None else [step for step in alarms if step >= onset - 40]
            caught += bool(hits)
            delays += [hits[0] - onset] if hits and onset else []
            if rule is ours and (alarms if onset is None else not hits or (onset and hits[0] > onset + 40)):
                mistakes.append(f"  wrong or late: {run} (onset {onset}, alarms {alarms})")
        timing = (sum(delay <= 40 for delay in delays), statistics.median(delays)) if delays else ("-", "-")
        print(f"  {name:16} {false:12} {caught:7} {timing[0]:>12} {timing[1]:>13}")
    print(*mistakes, sep="\n", end="\n" if mistakes else "")


def cost():
    rng, calls = random.Random(0), 200_000
    rows = [(step, rng.lognormvariate(0, 0.5), rng.lognormvariate(0, 0.2)) for step in range(1, calls + 1)]
    rollouts = [(step, Rollout(8, 4, 32, 3)) for step in range(1, calls + 1)]
    for judge, inputs in ((Detector(True), rows), (RolloutHealth(), rollouts)):
        start = time.process_time()
        for each in inputs:
            judge.observe(*each)
        micros, size = (time.process_time() - start) / calls * 1e6, len(json.dumps(judge.state()))
        print(f"{type(judge).__name__}.observe: {micros:.1f} us a call, state of {size} bytes")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("logs", nargs="?", type=Path)
    parser.add_argument("--seeds", nargs="*", type=int, default=[0, 1, 2])
    parser.add_argument("--cache", type=Path, help="an existing folder that keeps the trained runs between calls")
    args = parser.parse_args()
    cost()
    if args.logs:
        compare(f"Logs in {args.logs}", list(logged_runs(args.logs)))
    with tempfile.TemporaryDirectory() as scratch:
        runs = list(trained_runs(args.seeds, args.cache or Path(scratch)))
    compare("Trained here, every step", runs)
    compare("Trained here, logged every 10 steps", [(name, as_logged(rows, 10), *rest) for name, rows, *rest in runs])
    spikes = steps = 0
    for _, rows, judge_loss, onset in runs:
        detector = Detector(judge_loss)
        for row in rows if onset is None else ():
            detector.observe(*row)
            spikes, steps = spikes + detector.outlier, steps + 1
    print(f"\nSteps of healthy runs that on_spike='skip' would withhold: {spikes} of {steps}")


if __name__ == "__main__":
    main()
