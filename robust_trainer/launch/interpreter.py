"""Makes a script this process's main program, so that it cannot tell that `python` did not start it.

`runpy`'s public functions will not do: they put the old `__main__` back when the script's last line has run, which
breaks pickling in its threads and exit handlers, and their frames show in its tracebacks.
"""

import builtins
import os
import pkgutil
import runpy
import sys
from collections.abc import Sequence
from importlib.machinery import SourceFileLoader
from types import ModuleType, TracebackType


def execute(target: str, arguments: Sequence[str], *, module: bool) -> None:
    """Does what `python target arguments` or `python -m target arguments` does. The script's exceptions propagate."""
    main = ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __annotations__={})
    sys.modules["__main__"] = main
    sys.argv[:] = ["-m" if module else target, *arguments]
    if not sys.flags.safe_path:
        del sys.path[0]  # the interpreter put it there for our own entry point
    path = os.path.join(os.getcwd(), target)
    run_module = runpy._run_module_as_main  # type: ignore[attr-defined]  # what the interpreter itself calls
    try:
        if module:
            _search_first(os.getcwd())
            run_module(target)
        elif pkgutil.get_importer(path) is not None:  # a folder or a zip archive with a `__main__.py`
            sys.path.insert(0, path)
            run_module("__main__", alter_argv=False)
        else:
            _search_first(os.path.dirname(os.path.realpath(path)))
            vars(main).update(__file__=path, __cached__=None, __loader__=SourceFileLoader("__main__", path))
            with open(path, "rb") as file:
                source = file.read()
            exec(compile(source, path, "exec", dont_inherit=True), vars(main))
    except SystemExit:
        raise
    except BaseException as error:
        if error.__traceback__ is not None:
            _start_traceback_at(error, error.__traceback__.tb_next)
        raise


def _search_first(folder: str) -> None:
    if not sys.flags.safe_path:
        sys.path.insert(0, folder)


def _start_traceback_at(error: BaseException, first_frame: TracebackType | None) -> None:
    """Has the traceback of `error` start at `first_frame`, if it ends the process.

    The interpreter still does the ending, so the script's own `excepthook` runs and Ctrl-C kills by SIGINT.
    """
    hook = sys.excepthook

    def trimmed(kind: type[BaseException], value: BaseException, frames: TracebackType | None) -> None:
        if value is error:
            frames = first_frame
        hook(kind, value.with_traceback(frames), frames)

    sys.excepthook = trimmed
