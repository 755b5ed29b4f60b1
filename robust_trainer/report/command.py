"""The command `robust-trainer report`: its arguments, its output and its exit code."""

import argparse
import sys
from importlib.util import find_spec
from pathlib import Path

from ..runtime.files import replacing
from ..runtime.text import print_output, printable
from ..upstream.transformers.layout import TRAINER_STATE
from . import runs, text
from .diagnosis import Diagnosis, diagnose
from .files import RECORD_FILES, UnusableInput

_HEALTHY = 0
_UNHEALTHY = 1
_UNUSABLE_INPUT = 2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares the command's arguments."""
    parser.description = (
        "Give a verdict on a run, guarded or stock, with its findings and the checkpoint to resume from. "
        "Exits 0 for a healthy run, 1 for a warning, an error or a run that died, and 2 for unusable input."
    )
    parser.add_argument("path", type=Path, metavar="PATH", help=f"an output folder, a checkpoint or a {TRAINER_STATE}")
    parser.add_argument("--json", action="store_true", help="print JSON instead of text")
    parser.add_argument("--html", type=Path, metavar="FILE", help="also write one self-contained page with plots")


def run(args: argparse.Namespace) -> int:
    """Prints the report and returns the exit code."""
    try:
        diagnosis = diagnose(runs.load(args.path))
        if args.html:
            _write_page(diagnosis, args.html)
    except UnusableInput as error:
        return _refuse(str(error))
    except MemoryError:
        return _refuse(f"{args.path} does not fit in memory. Give the {TRAINER_STATE} of an earlier checkpoint.")
    except OSError as error:
        name = error.filename or args.path
        return _refuse(f"cannot use {name}: {error.strerror}. Check the path and its permissions.")
    print_output(text.json_report(diagnosis) if args.json else text.terminal(diagnosis))
    return _HEALTHY if diagnosis.verdict == "healthy" else _UNHEALTHY


def _write_page(diagnosis: Diagnosis, target: Path) -> None:
    if missing := [name for name in ("matplotlib", "jinja2") if find_spec(name) is None]:
        raise UnusableInput(f"--html needs {' and '.join(missing)}. Run: pip install 'robust-trainer[report]'")
    is_source = diagnosis.run.source is not None and target.resolve() == diagnosis.run.source.resolve()
    if is_source or target.name in RECORD_FILES:
        raise UnusableInput(f"--html would overwrite {target}, a record of the run. Give a name such as report.html.")
    from . import page  # not at the top: it needs the two libraries

    target.parent.mkdir(parents=True, exist_ok=True)
    _write_in_one_move(target, page.render(diagnosis))


def _write_in_one_move(target: Path, html: str) -> None:
    """Writes the page so that a reader sees the old one or the new one. A link stays a link."""
    if target.exists() and not target.is_file():  # a pipe or a device must not be replaced
        target.write_text(html, encoding="utf-8")
        return
    try:
        with replacing(target.resolve()) as draft:
            draft.write_text(html, encoding="utf-8")
    except OSError as error:
        error.filename = str(target)  # the user knows nothing of the draft
        raise


def _refuse(reason: str) -> int:
    print(f"robust-trainer report: {printable(reason)}", file=sys.stderr)
    return _UNUSABLE_INPUT
