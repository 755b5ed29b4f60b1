"""The command line. Torch is imported only by the commands that need it, and under `run` only by the script."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from .report import command as report


class _Parser(argparse.ArgumentParser):
    """Reports a wrong command line in one line, without the usage."""

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}. See `{self.prog} --help`.\n")


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command in `argv`, by default this process's, and returns the exit code."""
    if argv is None:
        argv = sys.argv[1:]
    own_arguments, script_arguments = _split(list(argv))
    parser = _parser()
    args = parser.parse_args(own_arguments)
    if args.command == "run":
        if args.rehearse and not args.check:
            parser.error("--rehearse needs --check")
        from .launch import script

        options = {name: getattr(args, name) for name in ("module", "check", "rehearse", "checks")}
        return script.run(args.target, script_arguments, **options)
    if args.command == "explain":
        from . import explain

        return explain.run(args.code)
    if args.command == "doctor":
        from .hardware import doctor

        return doctor.run(args.device, args.repeats, args.json)
    return report.run(args)


def _split(argv: list[str]) -> tuple[list[str], list[str]]:
    """Our arguments and the script's, which argparse must not see: it would act on `--help` and swallow `--`."""
    # The deepspeed launcher puts this option first, and means it for the script.
    rank_option = []
    if argv and argv[0].startswith(("--local_rank=", "--local-rank=")):
        rank_option = argv[:1]
        argv = argv[1:]
    if argv[:1] != ["run"]:
        return argv, []
    for position in range(1, len(argv)):
        is_value = argv[position - 1] == "--checks"
        if not argv[position].startswith("-") and not is_value:  # the script or the module
            return argv[: position + 1], rank_option + argv[position + 1 :]
    return argv, rank_option


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be an integer of 1 or more, not {text!r}")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="robust-trainer", description="Guard a fine-tuning run, read its health, or test a machine.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="{run,report,explain,doctor}")

    run = commands.add_parser(
        "run",
        help="run an unedited script with its trainers guarded",
        usage="%(prog)s [--check [--rehearse]] [--checks FILE] (SCRIPT | -m MODULE) [ARGS ...]",
        description="Run a script as python would, with every transformers or TRL trainer in it guarded. "
        "Whatever follows SCRIPT is passed on to it.",
    )
    run.add_argument("target", metavar="SCRIPT", help="the script's path or, with -m, the module's name")
    run.add_argument("-m", dest="module", action="store_true", help="run a module, as python -m does")
    run.add_argument(
        "--check",
        action="store_true",
        help="stop at the first train(), show the data and the findings, and exit 1 if there is a warning or an error",
    )
    run.add_argument(
        "--rehearse",
        action="store_true",
        help="with --check: also run the longest batch, one evaluation batch and the reward functions, on junk too",
    )
    run.add_argument(
        "--checks",
        action="append",
        default=[],
        type=Path,
        metavar="FILE",
        help="add the subclasses of robust_trainer.Check in this Python file to each trainer; repeatable",
    )

    report.add_arguments(commands.add_parser("report", help="diagnose a run from its logs, guarded or not"))

    explainer = commands.add_parser("explain", help="say what an incident's code means, and what to do about it")
    explainer.add_argument("code", nargs="?", metavar="CODE", help="such as data_truncated; without one, list them all")

    doctor = commands.add_parser(
        "doctor",
        help="test this machine's devices and libraries",
        description="Compare every visible device with a float64 reference, and look up the installed libraries. "
        "Exits 1 if a device fails.",
    )
    doctor.add_argument("--device", action="append", default=[], help="test only this one, such as cuda:0; repeatable")
    doctor.add_argument(
        "--repeats", type=_positive, default=50, metavar="N", help="runs of each computation (default: %(default)s)"
    )
    doctor.add_argument("--json", action="store_true", help="print JSON instead of a table")
    return parser
