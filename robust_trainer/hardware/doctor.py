"""`robust-trainer doctor`: the long self-check on every device, and what is known about the installed libraries.

Only the devices decide the exit code. An untested stack or a known bug is advice, since most runs meet neither.
"""

import json
import math
import platform
import socket
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import asdict
from itertools import product
from typing import Any

import torch

from ..runtime.text import printable, shorten
from ..upstream import releases
from .computations import COMPUTATIONS, matmul_precision
from .selfcheck import BATCH_SIZES, DTYPES, full_check

_NVIDIA_SMI_SECONDS = 30


def run(names: Sequence[str], repeats: int, as_json: bool) -> int:
    """Examines the devices with these `names`, or else all, prints the result and returns the exit code."""
    visible = {str(device): device for device in visible_devices()}
    if unknown := [name for name in names if name not in visible]:
        problem = f"there is no device {unknown[0]!r} here; choose from {', '.join(visible)}"
        print(f"robust-trainer doctor: {problem}.", file=sys.stderr)
        return 2
    result = examine([visible[name] for name in dict.fromkeys(names or visible)], repeats)
    print(json.dumps(result, indent=2, allow_nan=False) if as_json else render(result))
    return 0 if result["ok"] else 1


def visible_devices() -> list[torch.device]:
    """The CPU, then every accelerator that this process can see."""
    devices = [torch.device("cpu")]
    if torch.accelerator.is_available() and (accelerator := torch.accelerator.current_accelerator()):
        devices += [torch.device(accelerator.type, index) for index in range(torch.accelerator.device_count())]
    return devices


def examine(devices: Sequence[torch.device], repeats: int) -> dict[str, Any]:
    """Everything that `doctor` reports, as `--json` prints it."""
    packages = releases.installed()
    examined = [_examine_device(device, repeats) for device in devices]
    differences = releases.untested(packages)
    return {
        "ok": all(device["ok"] for device in examined),
        "host": socket.gethostname(),
        "batch_sizes": list(BATCH_SIZES),
        "devices": examined,
        "versions": {"python": platform.python_version(), **packages, **_gpu_versions()},
        "tested_stack": not differences,
        "nearest_tested": differences,
        "known_bugs": [asdict(bug) for bug in releases.known_bugs(packages)],
    }


def _examine_device(device: torch.device, repeats: int) -> dict[str, Any]:
    rows = [_row(operation, device, dtype, repeats) for dtype, operation in product(DTYPES, COMPUTATIONS)]
    name = ""
    if device.type == "cpu":
        name = platform.machine()
    elif device.type == "cuda" and any(row["runs"] for row in rows):  # one that answers nothing may not tell its name
        name = torch.cuda.get_device_name(device)
    return {
        "device": str(device),
        "name": name,
        "float32_matmul": matmul_precision(device).replace("none", "ieee"),
        "ok": all(row["status"] in ("ok", "unsupported") for row in rows),
        "checks": rows,
    }


def _row(operation: str, device: torch.device, dtype: torch.dtype, repeats: int) -> dict[str, Any]:
    """How a device did on one operation in one dtype, over all batch sizes. docs/files.md gives the keys."""
    subject = {"operation": operation, "dtype": str(dtype).removeprefix("torch.")}
    try:
        measurements = full_check(operation, device, dtype, repeats=repeats)
    except Exception as error:
        lacking = dtype != torch.float32 and isinstance(error, NotImplementedError | TypeError)
        status = "unsupported" if lacking else "crashed"
        note = shorten(printable(f"{type(error).__name__}: {error}"))
        return subject | {"status": status, "runs": 0, "wrong": 0, "error": None, "tolerance": None, "note": note}
    closest = max(measurements, key=lambda measurement: measurement.worst.error / measurement.tolerance)
    sizes = ", ".join(str(measurement.batch_size) for measurement in measurements if measurement.wrong)
    return subject | {
        "status": "wrong" if sizes else "ok",
        "runs": repeats * len(measurements),
        "wrong": sum(measurement.wrong for measurement in measurements),
        "error": closest.worst.error if math.isfinite(closest.worst.error) else None,
        "tolerance": closest.tolerance,
        "note": f"At batch size {sizes}; at worst {closest.worst}." if sizes else "",
    }


def _gpu_versions() -> dict[str, str]:
    if torch.version.hip:
        return {"rocm": torch.version.hip}
    if not torch.version.cuda:
        return {}
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        answer = subprocess.run(query, capture_output=True, text=True, check=True, timeout=_NVIDIA_SMI_SECONDS)
        driver = answer.stdout.partition("\n")[0]
    except (OSError, subprocess.SubprocessError):
        driver = "unknown (nvidia-smi did not answer)"
    return {"cuda": torch.version.cuda, "driver": driver}


def render(result: dict[str, Any]) -> str:
    """The result of `examine` for a terminal."""
    lines = []
    for device in result["devices"]:
        title = device["device"]
        if device["name"]:
            title += f" ({device['name']})"
        lines += [f"{title}, float32 products in {device['float32_matmul']}", *_table(device["checks"]), ""]
    lines.append("Versions: " + ", ".join(f"{name} {text}" for name, text in result["versions"].items()))
    nearest = ", ".join(f"{name} {text}" for name, text in result["nearest_tested"].items())
    if nearest:
        lines.append(f"This stack is untested. The nearest tested one has {nearest}.")
    else:
        lines.append("This stack is tested.")
    for bug in result["known_bugs"]:
        lines += [f"Known bug in {bug['package']} {result['versions'][bug['package']]}: {bug['effect']}"]
        lines += [f"  {bug['remedy']}"]
    return "\n".join([*lines, "", _verdict(result)])


def _verdict(result: dict[str, Any]) -> str:
    if failed := ", ".join(device["device"] for device in result["devices"] if not device["ok"]):
        return f"FAILED: {failed} on host {result['host']}. Do not train there; check the driver, then the hardware."
    return f"Passed: {', '.join(device['device'] for device in result['devices'])} on host {result['host']}."


def _table(rows: list[dict[str, Any]]) -> list[str]:
    line = "  {:<27}{:<10}{:>9}{:>11}{:>12}  {}".format
    lines = [line("operation", "dtype", "error", "tolerance", "wrong runs", "result")]
    for row in rows:
        error = _number(row["error"])
        tolerance = _number(row["tolerance"])
        wrong_runs = f"{row['wrong']}/{row['runs']}"
        lines.append(line(row["operation"], row["dtype"], error, tolerance, wrong_runs, row["status"]))
        if row["note"]:
            lines.append(f"    {row['note']}")
    return lines


def _number(value: float | None) -> str:
    return "-" if value is None else f"{value:.1e}"
