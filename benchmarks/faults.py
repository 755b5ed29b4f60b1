"""Runs a catalogue of faults and healthy runs on stock, on the guarded trainers and on the peer, and judges them.

    python -m benchmarks.faults [--only REGEX] [--peer-python PATH] [--evidence FILE]

Each subject has its default settings, and one rule judges all three. Every fault has a twin: the same run without it.

contained    The run ends without an error, with all of the twin's steps and with finite weights, and the fault did no
             harm: the model gained at least 80% of what the twin gained on held-out data or, where such a score would
             hide the harm, it has the twin's very weights. "silently" means that no message pointed at the fault.
named        Not contained, but an error, or a warning that the subject does not give on the twin, points at the fault:
             it has one of the words that the case lists for the cause or the symptom. Stock's crashes count too.
missed       Neither. "crash" marks an error that does not point at the fault.
quiet        A healthy run ends without an error, and with no warning beyond those that stock gives on it.
false alarm  Any other healthy run.

A warning is a log record of that level, a Python warning, or a printed line that sounds an alarm. A logged metric is
none, even if it reads NaN. The cases are this project's choice: the totals say nothing of how common each fault is.
"""

import argparse
import dataclasses
import gc
import json
import re
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

from benchmarks.catalogue import FAULTS, HEALTHY
from benchmarks.catalogue.cases import OURS, PEER, STOCK, Fault
from benchmarks.catalogue.observe import Seen, beyond, observe

OUTCOMES = ["contained", "named", "missed", "quiet", "false alarm"]


def judge(case, seen, stock):
    """The outcome and a remark on it, from what was seen of a subject and of stock."""
    if not isinstance(case, Fault):
        return "false alarm" if seen.error or beyond(seen.warnings, stock.warnings) else "quiet", ""
    named = any(re.search(case.words, message, re.IGNORECASE) for message in [*seen.warnings, seen.error or ""])
    if seen.intact:
        return "contained", "" if named else "silently"
    if named:
        return "named", ""
    return "missed", "crash" if seen.error else ""


def observe_all(cases, subject):
    seen = {}
    for case in cases:
        print(f"{subject.name}: {case.title}", file=sys.stderr)
        seen[case.title] = observe(case, subject)
    return seen


def observe_peer(python, only):
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "peer.json")
        command = [python, "-m", "benchmarks.faults", "--as-peer", "--only", only, "--evidence", file]
        subprocess.run(command, check=True)
        return {title: Seen(**seen) for title, seen in json.loads(file.read_text())[PEER.name].items()}


def markdown(header, rows):
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in [header, ["---"] * len(header), *rows])


def report(cases, seen):
    rows, totals = {"Fault": [], "Healthy run": []}, {name: Counter() for name in seen}
    for case in cases:
        row = [case.title]
        for name in seen:
            outcome, remark = judge(case, seen[name][case.title], seen[STOCK.name][case.title])
            totals[name][outcome] += 1
            row.append(f"{outcome} ({remark})" if remark else outcome)
        rows["Fault" if isinstance(case, Fault) else "Healthy run"].append(row)
    rows["Total"] = [[outcome, *(totals[name][outcome] for name in seen)] for outcome in OUTCOMES]
    return "\n\n".join(markdown([title, *seen], body) for title, body in rows.items() if body)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", default="", metavar="REGEX", help="run the cases whose title matches")
    parser.add_argument("--peer-python", metavar="PATH", help="an interpreter that has arc-training and this stack")
    parser.add_argument("--evidence", type=Path, metavar="FILE", help="write every warning and error there, as JSON")
    parser.add_argument("--as-peer", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    cases = [case for case in [*FAULTS, *HEALTHY] if re.search(options.only, case.title, re.IGNORECASE)]
    if not cases:
        parser.error(f"no title matches {options.only!r}")

    gc.freeze()  # every train() collects garbage, and would walk all the imported libraries each time
    peer = {PEER.name: observe_peer(options.peer_python, options.only)} if options.peer_python else {}
    subjects = [PEER] if options.as_peer else [STOCK, OURS]
    seen = {subject.name: observe_all(cases, subject) for subject in subjects} | peer
    if options.evidence:
        options.evidence.write_text(json.dumps(seen, default=dataclasses.asdict, indent=1))
    if not options.as_peer:
        print(report(cases, seen))


if __name__ == "__main__":
    main()
