"""`run --checks FILE`: gives each trainer of an unedited script the checks of a file.

The file imports torch through `Check`, so it runs only when the script builds its first trainer.
"""

from __future__ import annotations

import importlib.util
import inspect
import sys
from collections.abc import Sequence
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, NoReturn

from ..runtime.text import printable

if TYPE_CHECKING:
    from ..checks.base import Check


class ChecksFiles:
    """The files that the command line names. The script may change the working directory, so they are resolved now."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self._paths = list(dict.fromkeys(path.resolve() for path in paths))
        self._classes: list[type[Check]] = []

    def problem(self) -> str | None:
        """What can be seen to be wrong with a file without running it."""
        for path in self._paths:
            try:
                compile(path.read_bytes(), str(path), "exec", dont_inherit=True)
            except OSError as error:
                return f"cannot read {path}: {error.strerror}. Give --checks the path of a Python file."
            except (SyntaxError, ValueError) as error:
                return f"{path} is not valid Python: {error}."
        return None

    def new_checks(self) -> list[Check]:
        """An instance of each class, for one trainer."""
        if not self._classes:
            found = [cls for number, path in enumerate(self._paths) for cls in _classes_of(path, number)]
            self._classes = list(dict.fromkeys(found))
        return [cls() for cls in self._classes]


def _classes_of(path: Path, number: int) -> list[type[Check]]:
    """The checks that a file defines or imports, without those that only serve another as its base."""
    from ..checks.base import Check

    module = _executed(path, f"_robust_trainer_checks_{number}")
    classes = [each for each in vars(module).values() if isinstance(each, type) and issubclass(each, Check)]
    classes = [cls for cls in classes if not cls.__module__.startswith("robust_trainer.")]
    wanted = []
    for cls in classes:
        is_base = any(other is not cls and issubclass(other, cls) for other in classes)
        can_be_made = not inspect.isabstract(cls) and not _needs_arguments(cls)
        if is_base and not (can_be_made and cls.codes and cls.__module__ == module.__name__):
            continue
        if not can_be_made:
            _refuse(f"{cls.__name__} in {path} cannot be made without arguments. Give each of them a default.")
        wanted.append(cls)
    if not wanted:
        _refuse(f"{path} has no subclass of robust_trainer.Check. Define one in it, or leave --checks out.")
    return wanted


def _executed(path: Path, name: str) -> ModuleType:
    """Runs the file as a module. While it runs, it can import the files beside it."""
    loader = SourceFileLoader(name, str(path))
    spec = importlib.util.spec_from_file_location(name, path, loader=loader)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(path.parent))
    try:
        loader.exec_module(module)
    finally:
        sys.path.remove(str(path.parent))
    return module


def _needs_arguments(cls: type) -> bool:
    try:
        inspect.signature(cls).bind()
    except TypeError:
        return True
    return False


def _refuse(reason: str) -> NoReturn:
    print(f"robust-trainer run: {printable(reason)}", file=sys.stderr)
    raise SystemExit(2)
