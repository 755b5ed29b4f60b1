"""What the guard costs a step, in wall time: stock against guarded, at default settings, on a GPU where there is one.

    python -m benchmarks.overhead [--only toy-trainer smol-sft ...] [--data gsm8k/train.jsonl] [--peer]

Stock, stock again as the control, and the guard each train in a process of their own. They take short turns, so that
all meet the same noise. A GPU is waited for only at the two ends of a turn, so a sync within it costs what it does in
a real run. The table gives the median ratio of a turn to stock's neighbouring one, with a 95% bootstrap interval.
"""

import argparse
import contextlib
import gc
import io
import itertools
import multiprocessing
import os
import resource
import tempfile
import time

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import datasets
import numpy as np
import psutil
import torch
import transformers

import kit
from benchmarks import workloads
from kit.counters import Collectives, Syncs
from kit.faults import On
from kit.ranks import free_port

CASES = [*(f"{size}-{workload}" for size in ("toy", "smol") for workload in workloads.KINDS), "toy-trainer-ddp"]
GPU = torch.cuda.is_available()
CONTEXT = multiprocessing.get_context("spawn" if GPU else "fork")  # CUDA cannot fork
DEPTHS = 120  # frames of `descend`, at 136 bytes each, fill one 16 KiB chunk of CPython 3.11's stack
SETTLED = 8  # steps after which the one-off checks and the warm-up are over


def now():
    if GPU:
        torch.cuda.synchronize()
    return time.perf_counter()


def at_shifting_depths(step):
    """CPython maps and unmaps a chunk of its stack whenever a call crosses the chunk's edge. Where that edge falls
    moves a toy's step by several per cent, either way. So the steps run at depths all over a chunk, and each process
    starts from a random offset, or a subject would meet the same edges in every round."""
    start, nudges = np.random.default_rng().integers(DEPTHS, size=2).tolist()
    depths = itertools.count(start, 61)

    def descend(frames, args):
        return descend(frames - 1, args) if frames else step(*args)

    def nudge(frames, depth, args):  # its frames have another size, which reaches the offsets between those above
        return nudge(frames - 1, depth, args) if frames else descend(depth, args)

    return lambda *args: nudge(nudges, next(depths) % DEPTHS, args)


def train(case, subject, options, plan, pipe, rank, port):
    """Reports its start-up, then runs a turn whenever it is told to. The last step counts syncs and collectives."""
    size, workload, *ddp = case.split("-")
    if ddp:
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo")
    if size == "toy":  # a second thread only adds noise to so small a model
        torch.set_num_threads(1)
    (turns, length), modes = plan, (Syncs(), Collectives())
    last, settings = SETTLED + turns * length, workloads.ingredients(workload, size, options)

    def step_end(state, **_):
        nonlocal since
        step = state.global_step
        if step == 1 and not rank:
            pipe.send(now() - since)
        if SETTLED <= step <= last and (step - SETTLED) % length == 0 and not rank:
            pipe.send(now() - since)
            pipe.recv()
            since = now()
        for mode in modes if step == last else ():
            mode.__enter__()
        for mode in modes[::-1] if step > last else ():
            mode.__exit__(None, None, None)

    settings["init"]["callbacks"] = [On(step_end=step_end)]
    if subject == "peer":
        from kit import peer

        settings["init"]["callbacks"].append(peer.callback())
    settings |= {"ddp_backend": "gloo"} if ddp else {}
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        since = now()
        trainer = kit.make(stock=subject != "guarded", max_steps=last + 1, output_dir=folder, **settings)
        trainer.training_step = at_shifting_depths(trainer.training_step)
        trainer.train()
    peak = torch.cuda.max_memory_allocated() if GPU else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    if not rank:
        pipe.send({"peak": peak, "syncs": modes[0].count, "collectives": modes[1].count})


def one_round(case, subjects, options, plan):
    pipes, processes, results = {}, [], {}
    for subject in subjects:
        (pipes[subject], theirs), port = CONTEXT.Pipe(), free_port()
        for rank in range(2 if case.endswith("ddp") else 1):
            processes.append(CONTEXT.Process(target=train, args=(case, subject, options, plan, theirs, rank, port)))
            processes[-1].start()
        theirs.close()
        results[subject] = {"start": pipes[subject].recv(), "turns": []}
        pipes[subject].recv()  # it has settled

    def go(subject):
        pipes[subject].send(None)
        return pipes[subject].recv()

    rng = np.random.default_rng(0)
    for _ in range(plan[0]):
        for subject in rng.permutation(subjects):
            results[subject]["turns"].append(go(subject))
    for subject in subjects:
        results[subject] |= go(subject)
    for process in processes:
        process.join()
    return results


def interval(ratios):
    """Resamples the rounds, and the turns within each: a process may be a little slower for its whole life."""
    rng = np.random.default_rng(0)
    medians = [
        np.median([rng.choice(each, len(each)) for each in rng.choice(ratios, len(ratios))]) for _ in range(2000)
    ]
    low, high = np.percentile(medians, [2.5, 97.5])
    return f"{np.median(ratios):.3f} ({low:.3f} to {high:.3f})"


def measure(case, options):
    is_slow = case.startswith("smol") and (not GPU or case.endswith("grpo"))
    plan = (16, 1) if is_slow else (20, 10)  # turns, and steps in each
    subjects = ["stock", "control", "guarded", *["peer"] * options.peer]
    count = options.rounds or (2 if is_slow else 8)
    rounds = [one_round(case, np.roll(subjects, turn).tolist(), options, plan) for turn in range(count)]

    def of(subject, key):
        return np.array([each[subject][key] for each in rounds])

    def added(key):
        return np.median(of("guarded", key) - of("stock", key))

    return {
        "Case": case,
        "Stock step": f"{np.median(of('stock', 'turns')) / plan[1] * 1e3:,.1f} ms",
        **{subject.title(): interval(of(subject, "turns") / of("stock", "turns")) for subject in subjects[1:]},
        "Start-up": f"{added('start'):+.2f} s",
        "Peak memory": f"{np.median(of('guarded', 'peak') / of('stock', 'peak')):.3f}",
        **{name.title(): f"{added(name):+.0f}" for name in ("syncs", "collectives")},
    }


def long_run(steps=100_000, stretch=10_000):
    ends, memory = np.ones(steps), []  # filled now, so that it does not count as growth

    def step_end(state, **_):
        ends[state.global_step - 1] = time.perf_counter()
        if state.global_step % stretch == 0:
            memory.append(f"{psutil.Process().memory_info().rss / 1e6:.1f}")

    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        trainer = kit.make(max_steps=steps, output_dir=folder, **workloads.endless())
        trainer.add_callback(On(step_end=step_end))
        trainer.train()
    first, last = (np.median(np.diff(part)) * 1e6 for part in (ends[:stretch], ends[-stretch:]))
    print(f"\nA step takes {first:.0f} µs in the first {stretch:,} of {steps:,}, and {last:.0f} µs in the last.")
    print(f"Resident memory every {stretch:,} steps, in MB:", *memory)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=[*CASES, "long"], default=[*CASES, "long"])
    parser.add_argument("--rounds", type=int, help="how often the processes are started anew")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--random-weights", action="store_true", help="build the model from its config")
    parser.add_argument("--data", help="GSM8K's train.jsonl; without it, as many rows are made up")
    parser.add_argument("--peer", action="store_true", help="add arc-training's callback, if this environment has it")
    options = parser.parse_args()
    datasets.disable_progress_bars()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    for kind in workloads.KINDS.values():
        kit.trainer_class(kind)
    gc.freeze()

    print(torch.cuda.get_device_name() if GPU else "CPU,", f"torch {torch.__version__}\n")
    cases = [case for case in options.only if case != "long" and not (GPU and case.endswith("ddp"))]
    for index, case in enumerate(cases):
        row = measure(case, options)
        if index == 0:
            print(f"| {' | '.join(row)} |\n|{'---|' * len(row)}")
        print(f"| {' | '.join(row.values())} |", flush=True)
    if "long" in options.only:
        long_run()


if __name__ == "__main__":
    main()
