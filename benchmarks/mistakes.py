"""Ordinary mistakes on real small models and GSM8K: whether the guard's verdict is true, and names the cause.

    python -m benchmarks.mistakes [--only REGEX] [--evidence FILE] [--dry]
    python -m benchmarks.mistakes --evidence FILE --summary

Each task has one healthy script, the twin, and each mistake changes one thing in it. The mistakes and the patterns
for their causes were written without sight of the guard's messages, and must not be fitted to them. The truth about
a run is the task's own metric on rows that the trainer never had.

The exit code is 1 if a run that did not succeed is called learned, a twin warns or does not succeed, or fewer than
80% of the mistakes are named.
"""

import argparse
import contextlib
import io
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import datasets
import torch
import transformers

from benchmarks.mistake_scripts import classification, dpo, grpo, seq2seq, sft
from benchmarks.mistake_scripts.common import Mistake
from robust_trainer import TrainingFault

TASKS = {"classification": classification, "sft": sft, "seq2seq": seq2seq, "dpo": dpo, "grpo": grpo}
TWIN = Mistake("twin", cause="")
SUCCESS = 0.75  # of the task's metric
LEAST_GAIN = 0.15  # over the start and over chance, which is about two standard errors on the test rows
SHARE_TO_NAME = 0.8


def runs():
    for task_name, task in TASKS.items():
        for mistake in [TWIN, *task.MISTAKES]:
            yield f"{task_name}/{mistake.name}", task, mistake


def measured(script):
    """The task's metric, taken without moving the generator that training draws from."""
    model = script.trainer.model
    was_training = model.training
    model.eval()
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        score = script.measure()
    model.train(was_training)
    return score


def outcome(before, after, chance):
    if after < max(before, chance) + LEAST_GAIN:
        return "failed"
    if after < SUCCESS:
        return "spoilt"
    return "succeeded"


def called_learned(folder):
    command = [sys.executable, "-m", "robust_trainer", "report", "--json", folder]
    learned = json.loads(subprocess.run(command, capture_output=True, text=True, check=False).stdout)["learned"]
    if not isinstance(learned, bool | None):
        raise TypeError(f"The report's `learned` is {learned!r}, which this benchmark cannot read.")
    return bool(learned)


def incidents_in(folder):
    path = Path(folder, "incidents.jsonl")
    if not path.exists():  # the run recorded nothing
        return []
    lines = path.read_text().splitlines()
    return [record for record in map(json.loads, lines) if "code" in record]


def try_one_step(task, mistake):
    with tempfile.TemporaryDirectory() as folder:
        script = task.script(folder, **mistake.choices, max_steps=1, eval_strategy="no")
        with contextlib.suppress(TrainingFault):
            script.trainer.train()


def run(name, task, mistake):
    started = time.process_time()
    with tempfile.TemporaryDirectory() as folder:
        transformers.set_seed(0)
        script = task.script(folder, **mistake.choices)
        before = measured(script)
        stopped = False
        try:
            script.trainer.train()
        except TrainingFault:
            stopped = True
        script.trainer.save_state()
        after = measured(script)
        learned = called_learned(folder)
        incidents = incidents_in(folder)
    warnings = [each for each in incidents if each["severity"] != "info"]
    mends = [each for each in incidents if each["details"].get("mended")]
    is_twin = mistake is TWIN
    return {
        "name": name,
        "twin": is_twin,
        "before": before,
        "after": after,
        "outcome": outcome(before, after, task.CHANCE),
        "stopped": stopped,
        "learned": learned,
        "warnings": sorted({each["code"] for each in warnings}),
        "mends": sorted({each["code"] for each in mends}),
        "named": not is_twin and any(re.search(mistake.cause, each["message"], re.I) for each in warnings + mends),
        "cpu_seconds": time.process_time() - started,
        "incidents": incidents,
    }


def row(result):
    codes = ", ".join(result["warnings"] + [f"{code} (mended)" for code in result["mends"]])
    figures = (
        "{name:54} {before:.2f} -> {after:.2f} {outcome:9} learned={learned!s:5} named={named!s:5} {cpu_seconds:3.0f} s"
    )
    return f"{figures.format(**result)}  {codes}"


def summarise(results):
    """Prints the totals, and returns whether they meet the targets."""
    twins = [each for each in results if each["twin"]]
    mistakes = [each for each in results if not each["twin"]]
    bad = [each for each in results if each["outcome"] != "succeeded"]
    praised = sum(each["learned"] for each in bad)
    noisy = sum(bool(each["warnings"]) for each in twins)
    named = sum(each["named"] for each in mistakes)
    weak_twins = sum(each["twin"] for each in bad)
    harmless = sum(each["outcome"] == "succeeded" and not each["mends"] for each in mistakes)
    print(f"\nRuns: {len(results)} of {len(list(runs()))}")
    print(f"Failed or spoilt runs called learned: {praised} of {len(bad)}")
    print(f"Twins that warn: {noisy} of {len(twins)}")
    print(f"Mistakes named with their cause: {named} of {len(mistakes)} ({named / max(len(mistakes), 1):.0%})")
    print(f"Twins that did not succeed: {weak_twins}. Mistakes that succeeded with no mend: {harmless}.")
    return not (praised or noisy or weak_twins) and named >= SHARE_TO_NAME * len(mistakes)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", default="", metavar="REGEX", help="the runs to make, by task/name")
    parser.add_argument("--evidence", type=Path, help="a JSON Lines file to which each result is appended")
    parser.add_argument("--summary", action="store_true", help="print the newest result of each run in --evidence")
    parser.add_argument("--dry", action="store_true", help="only see that each script builds and takes a step")
    args = parser.parse_args()
    if args.summary:
        if not args.evidence:
            parser.error("--summary needs --evidence")
        newest = {each["name"]: each for each in map(json.loads, args.evidence.read_text().splitlines())}
        results = [each for name, each in newest.items() if re.search(args.only, name)]
        print(*map(row, results), sep="\n")
        return int(not summarise(results))

    chosen = [(name, task, mistake) for name, task, mistake in runs() if re.search(args.only, name)]
    if not chosen:
        parser.error("--only matches no run")
    datasets.disable_progress_bars()
    transformers.logging.disable_progress_bar()
    results = []
    for name, task, mistake in chosen:
        if args.dry:
            with contextlib.redirect_stdout(io.StringIO()):
                try_one_step(task, mistake)
            print(name, "builds", flush=True)
            continue
        with contextlib.redirect_stdout(io.StringIO()):
            result = run(name, task, mistake)
        results.append(result)
        print(row(result), flush=True)
        if args.evidence:
            with args.evidence.open("a") as file:
                file.write(json.dumps(result) + "\n")
    return int(not args.dry and not summarise(results))


if __name__ == "__main__":
    sys.exit(main())
