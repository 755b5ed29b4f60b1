"""`robust-trainer run`: installs the hook, runs the script, and says so if the script made no trainer."""

import atexit
import mmap
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..config import GuardConfig
from ..incidents import TrainingFault
from ..runtime.text import printable
from . import check_only, hook, interpreter
from .checks_file import ChecksFiles

_NO_TRAINER = (
    "robust_trainer: the script ended without making a transformers or TRL trainer, so nothing was guarded.\n"
    "  If it trains in a process that it starts, put `robust-trainer run` in that process's command, or import the "
    "trainer from robust_trainer."
)
_NO_TRAINING = (
    "robust-trainer run: the script ended without calling train(), so nothing was checked. "
    "Give it the arguments with which it trains."
)


def run(
    target: str, arguments: Sequence[str], *, module: bool, check: bool, rehearse: bool, checks: Sequence[Path]
) -> int:
    """Runs the script and returns the exit code, unless the script exits or raises by itself."""
    files = ChecksFiles(checks)
    if problem := _problem(target, module) or files.problem():
        print(f"robust-trainer run: {printable(problem)}", file=sys.stderr)
        return 2
    if check:
        return _check(target, arguments, module, files, rehearse)
    return _train(target, arguments, module, files)


def _problem(target: str, module: bool) -> str | None:
    """What is wrong with the request. A bad setting would otherwise show only after the model has loaded."""
    try:
        GuardConfig()
    except ValueError as error:
        return str(error)
    if not module and not os.access(target, os.R_OK):
        return f"cannot read {target!r}. Give the path of a script, or -m and the name of a module."
    return None


def _train(target: str, arguments: Sequence[str], module: bool, files: ChecksFiles) -> int:
    has_trainer = mmap.mmap(-1, 1)  # one byte, shared with forked children, in which notebook_launcher and others train
    parent = os.getpid()

    def on_trainer(trainer: Any) -> None:
        has_trainer[0] = 1
        trainer._guard_launched_checks = files.new_checks()

    def warn_if_unused() -> None:
        if not has_trainer[0] and os.getpid() == parent:
            print(_NO_TRAINER, file=sys.stderr)

    hook.guard_all(on_trainer)
    atexit.register(warn_if_unused)  # first in, so it runs after the script's own threads and exit handlers
    try:
        interpreter.execute(target, arguments, module=module)
    except BaseException as error:
        if _is_failure(error):
            atexit.unregister(warn_if_unused)
        raise
    return 0


def _check(target: str, arguments: Sequence[str], module: bool, files: ChecksFiles, rehearse: bool) -> int:
    def on_trainer(trainer: Any) -> None:
        trainer._guard_launched_checks = files.new_checks()
        check_only.stop_at_train(trainer, rehearse)

    hook.guard_all(on_trainer)
    try:
        interpreter.execute(target, arguments, module=module)
    except TrainingFault as fault:  # from a constructor, which prepares and audits the data
        print(check_only.findings([fault.incident]))
        return 1
    except SystemExit as error:
        if _is_failure(error):
            raise
    print(_NO_TRAINING, file=sys.stderr)
    return 1


def _is_failure(error: BaseException) -> bool:
    return not isinstance(error, SystemExit) or error.code not in (None, 0)
