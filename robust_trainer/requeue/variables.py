"""Finds the variables that a script's own functions can read, without calling any of them.

It goes by the names that a function's code uses: its globals, its closure and its defaults, and those attributes and
keys of them that it mentions. The script's functions that it meets on the way are followed in turn.
"""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType, MethodType
from typing import Any

from transformers import TrainingArguments

from ..upstream import user_code
from .source import is_own_module

_DEEPEST = 12  # references from a function to a variable


def read_by(function: Any, label: str) -> dict[str, Any]:
    """The values that a callable can read, each under the path that leads to it from `label`."""
    return dict(_Search().within(function, label, frozenset(), depth=0))


def literals(function: Any) -> list[str]:
    """The strings that are written out in a function."""
    function = getattr(function, "__func__", function)
    if not isinstance(function, FunctionType):
        return []
    return [each for code in _with_nested(function.__code__) for each in code.co_consts if isinstance(each, str)]


class _Search:
    """One walk from a function to its variables. `names` are those that the function on the way uses."""

    def __init__(self) -> None:
        self._seen: dict[tuple[int, frozenset[str]], Any] = {}  # it holds the objects, so that no id is used again

    def within(self, value: Any, label: str, names: frozenset[str], depth: int) -> Iterator[tuple[str, Any]]:
        if isinstance(value, FunctionType | MethodType):
            names = _names_in(value)
        parts = _parts(value, names)
        if parts is None:
            yield label, value
        elif depth < _DEEPEST and (id(value), names) not in self._seen:
            self._seen[id(value), names] = value
            for name, part in parts.items():
                yield from self.within(part, f"{label}.{name}" if name else label, names, depth + 1)


def _parts(value: Any, names: frozenset[str]) -> dict[str, Any] | None:
    """What code with these names can reach through `value`; `None` if that is the value as a whole."""
    if isinstance(value, partial):
        return {"": value.func, **{str(place): each for place, each in enumerate(value.args)}, **value.keywords}
    if isinstance(value, MethodType) and user_code.is_users(value):
        return {"": value.__func__} | _attributes(value.__self__, names)
    if isinstance(value, FunctionType) and user_code.is_users(value):
        return _scope(value)
    if inspect.isroutine(value) or isinstance(value, TrainingArguments):  # the arguments are compared by themselves
        return {}
    if inspect.ismodule(value):
        return _attributes(value, names) if is_own_module(value) else {}
    if isinstance(value, dict):
        return {key: value[key] for key in sorted(names) if key in value} or None
    if _is_data(value):
        return None
    return _attributes(value, names | {"__call__", "forward"})


def _is_data(value: Any) -> bool:
    """Whether it holds values that have no names, as a list, a tensor or a dataset does."""
    has_items = hasattr(type(value), "__getitem__") and not inspect.isclass(value)
    return has_items or isinstance(value, Mapping) or not hasattr(value, "__dict__")


def _scope(function: FunctionType) -> dict[str, Any]:
    code = function.__code__
    used = {name for each in _with_nested(code) for name in each.co_names}
    scope = {name: function.__globals__[name] for name in sorted(used) if name in function.__globals__}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # it has not been assigned yet
            scope[name] = cell.cell_contents
    scope.pop("__class__", None)  # which `super()` needs
    positional = code.co_varnames[: code.co_argcount]
    scope |= dict(zip(reversed(positional), reversed(function.__defaults__ or ()), strict=False))
    return scope | (function.__kwdefaults__ or {})


def _attributes(owner: Any, names: frozenset[str]) -> dict[str, Any]:
    """These attributes as they are stored, so that no property runs."""
    found = {}
    for name in sorted(names):
        with suppress(AttributeError):
            found[name] = inspect.getattr_static(owner, name)
            if isinstance(found[name], property):
                found[name] = found[name].fget
            if isinstance(found[name], FunctionType) and name not in getattr(owner, "__dict__", ()):
                found[name] = MethodType(found[name], owner)
    return found


def _names_in(function: FunctionType | MethodType) -> frozenset[str]:
    code = getattr(function, "__code__", None)
    if code is None:
        return frozenset()
    return frozenset([*(name for each in _with_nested(code) for name in each.co_names), *literals(function)])


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    """A function's code, and that of the comprehensions and functions within it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)
