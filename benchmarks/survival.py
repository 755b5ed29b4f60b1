"""How much of the wall time goes into steps that a job keeps, when one command restarts it whenever it dies.

    python -m benchmarks.survival [--peer] [--seed N]

From outside come SIGKILL and SIGTERM, at random times. From the data come batches that do not fit, NaN steps and an
exception. The job is `dying_job.py`, in a process that is forked with the libraries already imported. Its clock is
scaled: a step is padded to about 30 ms, and `save_seconds` is 1.5. Adam's own count says how many updates it has kept.
"""

import argparse
import contextlib
import math
import os
import random
import signal
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from datasets import Dataset
from safetensors.torch import load_file
from torch.nn.modules.module import register_module_forward_hook
from torch.optim.optimizer import register_optimizer_step_post_hook
from transformers import trainer_jit_checkpoint

import kit
from kit.mishaps import saved_steps, started
from robust_trainer import cli
from robust_trainer.launch import interpreter

JOB = str(Path(__file__).with_name("dying_job.py"))
STEPS = 1000
ROWS = 4  # in a step
FITS = 100  # tokens; an ordinary batch has 36, and one with a long row 132
PADDING_SECONDS = 0.02
SAVE_SECONDS = 1.5
GRACE_SECONDS = 5
JIT_WAIT_SECONDS = 3 * SAVE_SECONDS / 600  # upstream's, on the scaled clock
SIGNALS = [signal.SIGKILL, signal.SIGKILL, signal.SIGTERM] * 2
MOST_STARTS = 40
LONG, NAN, BAD = range(60, 63)  # a row's first token says what is wrong with it
FAULTY_ROWS = {LONG: 3, NAN: 3, BAD: 1}
SUBJECTS = {
    "Stock": [],
    "Stock with the resume edit": ["--resume"],
    "The same with `enable_jit_checkpoint`": ["--resume", "--jit"],
    "The peer, with the resume edit": ["--resume", "--peer"],
    "robust_trainer": None,
}


class Update(NamedTuple):
    number: int
    time: float


@dataclass
class Outcome:
    seconds: float
    attempts: list[list[Update]]
    killed: list[int]  # the attempts that SIGKILL has ended
    last_sound_step: int
    kept: int
    weights: dict


def write_inputs(seed):
    rng = random.Random(seed)
    rows = [[*rng.choices(range(4, LONG), k=8), kit.EOS] for _ in range(STEPS * ROWS)]
    marks = [mark for mark, count in FAULTY_ROWS.items() for _ in range(count)]
    for number, (row, mark) in enumerate(zip(rng.sample(rows, len(marks)), marks, strict=True)):
        row[:2] = mark, 4 + number
        if mark == LONG:
            row[2:-1] *= 5
    Dataset.from_dict({"input_ids": rows, "labels": rows}).save_to_disk("data")
    kit.causal_lm().save_pretrained("model")
    kit.tokenizer().save_pretrained("model")


def machine(faults):
    """Makes the marked rows fail. One that has crashed the job is let through, or no restart could get past it."""
    passed = set(Path("crashed_at").read_text().split())

    def after_module(module, args, output):
        if not isinstance(module, torch.nn.Embedding) or not module.training:
            return None
        for mark, number in args[0][:, :2].tolist():
            if mark not in faults or str(number) in passed:
                continue
            if mark == NAN:
                return output * math.nan
            Path("struck").write_text(f"{number} ")
            if mark == BAD:
                raise RuntimeError("a device-side error")
            if args[0].numel() > FITS:
                raise torch.OutOfMemoryError("CUDA out of memory. This is a stand-in.")
        return None

    def after_update(optimizer, *_):
        time.sleep(PADDING_SECONDS)
        with open("updates", "a") as file:
            print(int(next(iter(optimizer.state.values()))["step"]), time.time(), file=file)

    register_module_forward_hook(after_module)
    register_optimizer_step_post_hook(after_update)
    trainer_jit_checkpoint.CheckpointManager.__init__.__defaults__ = (JIT_WAIT_SECONDS,)


def command(options, faults):
    log = os.open("log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    machine(faults)
    if options is None:
        os.environ["ROBUST_TRAINER_SAVE_SECONDS"] = str(SAVE_SECONDS)
        cli.main(["run", JOB])
    else:
        interpreter.execute(JOB, options, module=False)


def attempt(options, faults, blow):
    """Starts the job once, and strikes it if it lives that long. Returns its exit code and its updates."""
    Path("updates").write_text("")
    process = started(lambda: command(options, faults))
    process.join(blow and max(blow[0] - time.monotonic(), 0))
    if process.is_alive():
        os.kill(process.pid, blow[1])
        process.join(GRACE_SECONDS)
        process.kill()
        process.join()
    if process.exitcode == 1:
        with open("crashed_at", "a") as file:
            file.write(Path("struck").read_text())
    lines = map(str.split, Path("updates").read_text().splitlines())
    return process.exitcode, [Update(int(number), float(at)) for number, at in lines]


def outcome(options, faults, blows=()):
    """`blows` are signals, each with its time from the first start. Ruined weights keep their last sound checkpoint."""
    attempts = []
    killed = []
    with tempfile.TemporaryDirectory(dir=".") as folder, contextlib.chdir(folder):
        Path("crashed_at").touch()
        Path("struck").touch()
        began = time.monotonic()
        while not Path(f"out/checkpoint-{STEPS}/trainer_state.json").exists() and len(attempts) < MOST_STARTS:
            coming = [(began + at, number) for at, number in blows if began + at > time.monotonic()]
            code, updates = attempt(options, faults, min(coming, default=None))
            if code == -signal.SIGKILL:
                killed.append(len(attempts))
            attempts.append(updates)
        seconds = time.monotonic() - began
        for step in reversed(saved_steps()):
            weights = load_file(f"out/checkpoint-{step}/model.safetensors")
            if all(each.isfinite().all() for each in weights.values()):
                state = torch.load(f"out/checkpoint-{step}/optimizer.pt")["state"]
                return Outcome(seconds, attempts, killed, step, int(state[0]["step"]), weights)
    return Outcome(seconds, attempts, killed, 0, 0, {})


def worst_kill(run, step_seconds):
    """The most work that one SIGKILL has cost: from the first update that had to be made again to the last."""
    costs = [0.0]
    for number in run.killed:
        again = next((updates[0].number for updates in run.attempts[number + 1 :] if updates), math.inf)
        if lost := [update for update in run.attempts[number] if update.number >= again]:
            costs.append(lost[-1].time - lost[0].time + step_seconds)
    return max(costs)


def table(subjects, seed):
    calm = outcome([], faults=())
    step_seconds = (calm.attempts[0][-1].time - calm.attempts[0][0].time) / (STEPS - 1)
    rng = random.Random(seed)
    stretch = calm.seconds / len(SIGNALS)  # each signal falls at a random time in a stretch of its own
    blows = [(stretch * (place + rng.random()), number) for place, number in enumerate(SIGNALS)]
    print(f"Without a fault, stock takes {calm.seconds:.1f} s, and {1000 * step_seconds:.1f} ms for a step.\n")
    print("| Faults | Subject | Starts | Wall time | Steps kept | Share of the time | Worst kill | Last weights |")
    print("|---|---|---|---|---|---|---|---|")
    for title, faults in (("Signals", ()), ("All", tuple(FAULTY_ROWS))):
        for subject in subjects:
            options = SUBJECTS[subject]
            run = outcome(options, faults, blows)
            unbroken = outcome(None, (LONG, NAN)) if faults and options is None else calm
            if kit.same(run.weights, unbroken.weights):
                end = "The unbroken run's"
            elif run.last_sound_step == STEPS:
                end = "Sound"
            else:
                end = "NaN" if len(run.attempts) < MOST_STARTS else "Never reached"
            share = run.kept * step_seconds / run.seconds
            cells = len(run.attempts), f"{run.seconds:.1f} s", f"{run.kept:,}", f"{share:.0%}"
            row = title, subject, *cells, f"{worst_kill(run, step_seconds):.2f} s", end
            print(f"| {' | '.join(map(str, row))} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--peer", action="store_true", help="also run arc-training, which must be installed")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    torch.set_num_threads(1)  # a fork would hang in a pool of threads
    with contextlib.redirect_stdout(None):
        kit.make().train()  # so that what the trainers import late is imported before the forks
    subjects = [name for name, options in SUBJECTS.items() if args.peer or "--peer" not in (options or ())]
    write_inputs(args.seed)
    table(subjects, args.seed)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as top, contextlib.chdir(top):
        main()
