"""Runs a faulty script of each family twice, under stock and guarded, and shows the results side by side.

python examples/demo [--only FAULT ...]
"""

import argparse
import contextlib
import io
import json
import shutil
import tempfile
from pathlib import Path
from types import SimpleNamespace

import datasets
import transformers
import trl
from faults import FAULTS

import robust_trainer

STOCK = SimpleNamespace(Trainer=transformers.Trainer, SFTTrainer=trl.SFTTrainer, GRPOTrainer=trl.GRPOTrainer)
OUTPUT = Path("outputs/demo")


def run(fault, library, folder):
    with contextlib.redirect_stdout(io.StringIO()):  # the trainers' own logs
        return fault(library, str(folder))


def warnings_in(folder):
    lines = (line for file in folder.glob("incidents.jsonl") for line in file.read_text().splitlines())
    printed = (each for each in map(json.loads, lines) if each["severity"] != "info" or each["details"].get("mended"))
    return dict.fromkeys(each["code"] for each in printed)


def main():
    by_name = {fault.__name__: fault for fault in FAULTS}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", choices=by_name, default=by_name)
    datasets.disable_progress_bars()
    transformers.logging.disable_progress_bar()
    results = []
    for name in parser.parse_args().only:
        fault, folder = by_name[name], OUTPUT / name
        print(f"\n=== {fault.__doc__} ===", flush=True)
        shutil.rmtree(folder, ignore_errors=True)
        with tempfile.TemporaryDirectory() as scratch:
            stock = run(fault, STOCK, scratch)
        guarded, codes = run(fault, robust_trainer, folder), ", ".join(warnings_in(folder)) or "no warning"
        results.append(f"{fault.__doc__}\n  stock:    {stock}\n  guarded:  {guarded} [{codes}]")
    print("\n=== Side by side ===", *results, f"For more: robust-trainer report {folder}", sep="\n\n")


if __name__ == "__main__":
    main()
