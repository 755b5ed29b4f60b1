"""How the checks over a whole dataset grow with its rows, in time and in memory.

    python -m benchmarks.data_checks [--rows 1000000]

Each figure is for `trainer.check()` on a shuffled training set in memory, with an evaluation set of 1,000 rows. Times
are the processor time of the quickest of `--repeats` runs. Memory is the most that Python, NumPy and Arrow allocate.
"""

import argparse
import tempfile
from functools import partial

import datasets
import numpy as np
import pyarrow as pa

import kit
from benchmarks.packing_audit import peak_memory, quickest
from kit.heads import bert, pairs, preferring, t5
from robust_trainer.checks.surveyor import Surveyor
from robust_trainer.guard.mixin import preview

LENGTH = 64


def table(rows, seed, columns):
    rng = np.random.default_rng(seed)

    def tokens():
        values = rng.integers(4, 63, (rows, LENGTH), np.int32)
        values[:, -1] = kit.EOS
        return pa.ListArray.from_arrays(np.arange(rows + 1, dtype=np.int32) * LENGTH, values.ravel())

    cells = {name: pa.array(rng.integers(0, 2, rows)) if name == "label" else tokens() for name in columns}
    whole = pa.Table.from_batches(pa.table(cells).to_batches(1000))
    return datasets.Dataset(whole, fingerprint=f"{rows}-{seed}").shuffle(seed=0)


def checker(kind, rows, folder):
    settings = {"output_dir": folder, "eval_strategy": "epoch", "init": {"eval_dataset": pairs(8)}}
    if kind == "DPO":  # its rows are put in as they are prepared, because tokenizing them is not what is measured
        trainer = preferring("DPOTrainer", **settings)
        columns = [name for name in trainer.train_dataset.column_names if name.endswith("_ids")]
    else:
        trainer = kit.make(model={"causal": kit.causal_lm, "classifier": bert, "seq2seq": t5}[kind](), **settings)
        columns = ["input_ids", "label" if kind == "classifier" else "labels"]
    trainer.train_dataset, trainer.eval_dataset = table(rows, 0, columns), table(1000, 1, columns)

    def check():
        trainer._guard_memory.surveyor = Surveyor()  # which would remember its verdicts
        assert {each.code for each in preview(trainer, rehearse=False)} == {"data_summary"}

    return check


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    datasets.disable_progress_bars()
    sizes = args.rows // 10, args.rows
    print(f"| Trainer | {sizes[0]:,} rows | {sizes[1]:,} rows | Growth | Peak memory | For each further row |")
    print("|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for kind in ("causal", "classifier", "seq2seq", "DPO"):
            checks = dict(zip(sizes, map(partial(checker, kind, folder=folder), sizes), strict=True))
            (few, many), (less, more) = quickest(checks, args.repeats).values(), map(peak_memory, checks.values())
            slope = (more - less) / (sizes[1] - sizes[0])
            print(f"| {kind} | {few:.2f} s | {many:.2f} s | {many / few:.1f} | {more / 1e6:.0f} MB | {slope:.0f} B |")


if __name__ == "__main__":
    main()
