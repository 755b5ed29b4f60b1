"""Writes logs and output folders as trainers leave them, and runs the report on them."""

import argparse
import io
import json
import os
import random
from contextlib import redirect_stderr, redirect_stdout
from datetime import UTC, datetime
from pathlib import Path

from robust_trainer.report import command

NAN, INF = float("nan"), float("inf")
GUARDED = {"frac_non_finite_loss": 0.0, "frac_non_finite_grad": 0.0}
DAY = 86_400


def history(steps=400, every=10, seed=0, **extra):
    """A healthy fine-tuning run that has reached a plateau."""
    rng = random.Random(seed)
    return [
        {"step": step, "loss": rng.uniform(1.4, 1.6), "grad_norm": rng.uniform(0.5, 1), "learning_rate": 1e-4, **extra}
        for step in range(every, steps + 1, every)
    ]


def rl_history(steps=400, every=10, **extra):
    usual = {"loss": 0.0, "reward": 0.4, "reward_std": 0.3, "frac_reward_zero_std": 0.5}
    return history(steps, every, **usual | extra)


def changed(rows, first, last=INF, **values):
    return [row | values if first <= row["step"] <= last else row for row in rows]


def without(rows, key):
    return [{name: value for name, value in row.items() if name != key} for row in rows]


def write_log(rows, folder=".", **state):
    path = Path(folder, "trainer_state.json")
    path.parent.mkdir(parents=True, exist_ok=True)
    last = rows[-1].get("step") if rows else 0
    path.write_text(json.dumps({"global_step": last, "max_steps": last, "log_history": rows} | state))
    return path


def write_checkpoints(rows, steps, run=None, day=None, **ours):
    """Checkpoints in `out`, of a guarded run if it has an id, saved on the given day of 1970 or now."""
    for step in steps:
        folder = Path("out", f"checkpoint-{step}")
        log = write_log([row for row in rows if row["step"] <= step], folder, global_step=step)
        (folder / "model.safetensors").write_bytes((2).to_bytes(8, "little") + b"{}")
        if run:
            state = {"format_version": 1, "run": run, "step": step, "weights_finite": True} | ours
            (folder / "robust_trainer_state.json").write_text(json.dumps(state))
        if day:
            os.utime(log, (day * DAY, day * DAY))


def write_incident(code, step, severity="warning", run="a", message="it happened.", day=1, **details):
    path, time = Path("out", "incidents.jsonl"), datetime.fromtimestamp(day * DAY, UTC).isoformat()
    path.parent.mkdir(exist_ok=True)
    fields = {"code": code, "severity": severity, "step": step, "message": message, "details": details}
    with path.open("a") as file:
        file.write(json.dumps({"format_version": 1, "run": run, "time": time} | fields) + "\n")
    os.utime(path, (day * DAY, day * DAY))


def call(*argv):
    """The exit code, standard output and standard error."""
    parser, out, err = argparse.ArgumentParser(), io.StringIO(), io.StringIO()
    command.add_arguments(parser)
    with redirect_stdout(out), redirect_stderr(err):
        code = command.run(parser.parse_args(list(map(str, argv))))
    return code, out.getvalue(), err.getvalue()


def report(path="out"):
    """The JSON report, checked for being strict and for agreeing with the exit code."""
    code, out, err = call(path, "--json")
    assert not err
    result = json.loads(out, parse_constant=lambda name: 1 / 0)
    assert code == (result["verdict"] != "healthy")
    return result


def alarms(path="out"):
    return [(each["code"], each["step"]) for each in report(path)["findings"] if each["severity"] != "info"]
