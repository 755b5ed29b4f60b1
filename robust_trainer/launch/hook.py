"""Guards every trainer that this process constructs from now on.

No name is rebound and nothing is imported early. Once the script itself has imported `transformers.Trainer`, that
class gets a `__new__` which builds the guarded subclass of whichever class was called. So it does not matter how a
class was reached or who derived it, and `isinstance` and `issubclass` answer as before. The price is that
`type(trainer)` is a subclass of the class that the script named.
"""

import copyreg
import functools
import importlib.util
import inspect
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_TRAINER_MODULE = "transformers.trainer"


def guard_all(on_trainer: Callable[[Any], None]) -> None:
    """Installs the hook. `on_trainer` is given each new trainer, before its `__init__`."""
    if _TRAINER_MODULE in sys.modules:
        _intercept(sys.modules[_TRAINER_MODULE].Trainer, on_trainer)
    sys.meta_path.insert(0, _AfterImport(_TRAINER_MODULE, lambda module: _intercept(module.Trainer, on_trainer)))


def _intercept(base: Any, on_trainer: Callable[[Any], None]) -> None:
    """Gives `base` the `__new__` that builds guarded subclasses."""

    # `inspect.signature(Trainer)` reads `__new__` where there is one.
    @functools.wraps(base.__init__, assigned=(), updated=())
    def new(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
        cls = _guarded_class(cls)
        inherited = super(base, cls).__new__
        takes_arguments = inherited is not object.__new__
        trainer = inherited(cls, *args, **kwargs) if takes_arguments else inherited(cls)
        on_trainer(trainer)
        return trainer

    base.__new__ = staticmethod(new)


def _guarded_class(cls: type) -> type:
    """The guarded subclass of a class whose author did not reckon with one."""
    from ..trainers import guarded

    subclass = guarded(cls)
    if subclass is not cls:
        # Pickle finds a class by its name, and that name still means the original.
        copyreg.pickle(subclass, lambda trainer: (_uninitialised, (cls,), trainer.__getstate__()))
        if hasattr(cls, "check"):  # the script's own, which the guard's must not hide
            subclass.check = inspect.getattr_static(cls, "check")  # type: ignore[attr-defined]
    return subclass


def _uninitialised(cls: type) -> Any:
    """The object into which pickle loads the state of a trainer."""
    return object.__new__(_guarded_class(cls))


class _AfterImport:
    """A finder that lets the others find the module `name`, and calls `action` on it once it has been executed."""

    def __init__(self, name: str, action: Callable[[ModuleType], None]) -> None:
        self._name = name
        self._action = action
        self._searching = False

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != self._name or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is None or spec.loader is None:
            return spec
        execute = spec.loader.exec_module

        def execute_then_act(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == name:  # a zip archive has one loader for a whole folder
                self._action(module)

        spec.loader.exec_module = execute_then_act  # type: ignore[method-assign]
        return spec
