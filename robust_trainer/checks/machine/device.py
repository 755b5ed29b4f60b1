"""Runs the short form of the self-check on each rank's device."""

import math
import socket
from collections.abc import Iterator

from ...hardware.selfcheck import Failure, quick_check
from ...incidents import Incident, defaults
from ...messages.check_skipped import step_aside_on_error
from ..base import Check, Run


class Device(Check):
    """Compares a few small computations on the device with their known results."""

    name = "The self-check"
    codes = defaults("device_mismatch")

    def before_wrapping(self, run: Run) -> Iterator[Incident]:
        with step_aside_on_error("the device cannot run its operations"):
            failures = quick_check(run.args.device)
        if not failures:
            return
        if run.args.device.type in ("cpu", "cuda"):
            yield _mismatch(run, failures)
        else:
            yield _mismatch(run, failures).with_severity("warning")


def _mismatch(run: Run, failures: list[Failure]) -> Incident:
    operation, batch_size, worst = failures[0]
    host = socket.gethostname()
    return run.finding(
        "device_mismatch",
        f"{run.args.device} on host {host} (rank {run.rank}) computes wrong results: {operation} at batch size "
        f"{batch_size} gave {worst}.\n"
        "The inputs were the check's own, so the cause is the device, its driver or a patch to torch, not your data.\n"
        "Run `robust-trainer doctor` on that host, and train on another device until it passes.",
        host=host,
        rank=run.rank,
        device=str(run.args.device),
        operations=list(dict.fromkeys(failure.operation for failure in failures)),
        batch_size=batch_size,
        quantity=worst.quantity,
        found=worst.found if math.isfinite(worst.found) else str(worst.found),
        expected=worst.expected,
    )
