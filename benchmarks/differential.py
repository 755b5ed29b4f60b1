"""Composes legitimate scripts from parts, runs each under stock and guarded, and prints every difference.

    python -m benchmarks.differential [--seeds FIRST LAST] [--broken]

With `--broken`, each script is ended by a signal or an exception and launched again, and it differs if stock keeps a
checkpoint that the guard has lost. A script that stock does not finish with finite weights is passed over. The exit
code is 1 if any other differs.
"""

import argparse
import gc
import logging
import os
import sys

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import datasets
import torch
import transformers

from kit.scripts.breaks import compare_broken, compose_broken
from kit.scripts.compare import compare, compose


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", nargs=2, type=int, default=(0, 699), metavar=("FIRST", "LAST"))
    parser.add_argument("--broken", action="store_true")
    options = parser.parse_args()
    first, last = options.seeds
    datasets.disable_progress_bars()
    transformers.logging.disable_progress_bar()
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)

    compared = differing = 0
    for seed in range(first, last + 1):
        if options.broken:
            script = compose_broken(seed)
            differences = compare_broken(*script)
        else:
            script = compose(seed)
            differences = compare(script)
        if seed == first:
            gc.freeze()  # every train() collects garbage, and would walk all the imported libraries each time
        compared, differing = compared + (differences is not None), differing + bool(differences)
        if differences:
            print(f"Seed {seed}: {script}", *differences[:5], sep="\n  ", flush=True)
    print(f"{last + 1 - first} scripts, of which stock finished {compared}. Under the guard, {differing} differed.")
    return int(differing > 0)


if __name__ == "__main__":
    sys.exit(main())
