"""Runs the short form of the self-check on each rank's device."""

from ...hardware.selfcheck import quick_check
from ...incidents import Incident, defaults
from ...messages.check_skipped import step_aside_on_error
from ..base import Check, Run


class Device(Check):
    """Compares a few small computations on the device with their known results."""

    name = "The self-check"
    codes = defaults("device_mismatch")

    def before_wrapping(self, run: Run) -> list[Incident]:
        with step_aside_on_error("the device cannot run its operations"):
            return quick_check(run.args.device, run.rank)
