"""Counts the false alarms of the rules over curves on simulated healthy runs, and the catches on their faulty twins.

    python -m benchmarks.false_alarms [--runs 10000] [--twins 200] [--first-seed 1000000]

A run draws a false alarm if it gets any warning, while it trains or from `report`. The rules were tuned on seeds
below 100,000. The exit code is 1 if over 0.2% of the runs draw one. `kit/noisy_logs.py` has the runs.
"""

import argparse
import sys
from collections import Counter

from kit.noisy_logs import FAULTS, KINDS, ROWS, faulty_run, healthy_run
from kit.playback import alarms, in_the_report, while_training

MOST_FALSE_ALARMS = 0.002


def false_alarms(seeds):
    """Prints the false alarms by kind of run, by rows a step and by code. Returns their share of all runs."""
    runs = Counter()
    wrong = Counter()
    seeds_by_code = {}
    spikes = steps = 0
    for seed in seeds:
        run = healthy_run(seed)
        incidents = while_training(run)
        spikes += sum(each.code == "spike" for each in incidents)
        steps += run.steps
        live = alarms(incidents)
        reported = alarms(in_the_report(run))
        for group in ("all", run.kind, f"{run.rows} rows a step"):
            runs[group] += 1
            wrong[group, "live"] += bool(live)
            wrong[group, "report"] += bool(reported)
            wrong[group, "either"] += bool(live or reported)
        for code in live | reported:
            seeds_by_code.setdefault(code, []).append(seed)

    print(f"{'Healthy runs':18} {'runs':>6} {'live':>6} {'report':>6} {'either':>6}")
    for group in filter(runs.get, ("all", *KINDS, *(f"{rows} rows a step" for rows in ROWS))):
        counts = " ".join(f"{wrong[group, way]:6}" for way in ("live", "report", "either"))
        print(f"{group:18} {runs[group]:6} {counts} {wrong[group, 'either'] / runs[group]:7.2%}")
    for code, found in sorted(seeds_by_code.items()):
        print(f"{code}: {len(found)}, such as the seeds {found[:8]}")
    print(f"Steps that are noted as a spike: {spikes / steps:.3%}")
    return wrong["all", "either"] / runs["all"]


def catches(seeds):
    """Prints the share of each fault's runs that is named. In a short run of small batches, noise hides a fault."""
    print(f"\n{'Faulty twins':34} {'live':>6} {'report':>6}   and with 200 steps of 8 rows or more")
    for fault, (_, codes) in FAULTS.items():
        everyone = []
        large = []
        for seed in seeds:
            run = faulty_run(seed, fault)
            named = [bool(codes & alarms(judge(run))) for judge in (while_training, in_the_report)]
            everyone.append(named)
            if run.steps >= 200 and run.rows >= 8:
                large.append(named)
        print(f"{fault:34} {shares(everyone)}   {shares(large)}")


def shares(outcomes):
    return " ".join(f"{sum(column) / len(column):6.0%}" for column in zip(*outcomes, strict=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--runs", type=int, default=10_000, help="how many healthy runs")
    parser.add_argument("--twins", type=int, default=200, help="how many runs with each fault")
    parser.add_argument("--first-seed", type=int, default=1_000_000)
    args = parser.parse_args()
    share = false_alarms(range(args.first_seed, args.first_seed + args.runs))
    if args.twins:
        catches(range(args.first_seed, args.first_seed + args.twins))
    sys.exit(share > MOST_FALSE_ALARMS)


if __name__ == "__main__":
    main()
