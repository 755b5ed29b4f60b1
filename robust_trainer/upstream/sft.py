"""What `SFTTrainer._prepare_dataset` does to a dataset, observed without changing it.

Upstream keeps no handle on the tokenized rows that it packs or truncates. Two pass-through wrappers, in place for the
length of that one call, note them. Nothing is prepared twice, so the cache holds what stock puts there.
The truncating wrapper relies on TRL mapping a function called `truncate`; if it is not seen, the audit says so.
"""

from __future__ import annotations

import inspect
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import wraps
from typing import Any

from datasets import Dataset

_PARAMETERS = ("dataset", "processing_class", "args", "packing", "formatting_func", "dataset_name")
_PATCHING = threading.RLock()


@dataclass
class Preparation:
    """One call of `_prepare_dataset`.

    Attributes:
        key: `"train"`, `"eval"`, or the key of an evaluation set.
        given: The user's dataset.
        strategy: The packing strategy; `None` without packing.
        source: The tokenized rows that went into packing or truncation; `None` if upstream was not seen doing it.
        packed: What the packer returned.
        prepared: What the call returned.
        released: Whether `release` was called.
    """

    key: str
    given: Any
    strategy: str | None
    max_length: int | None
    source: Any = None
    packed: Any = None
    prepared: Any = None
    released: bool = False

    def release(self) -> None:
        """Lets go of the rows that stock would have freed."""
        self.given = self.source = self.packed = None
        self.released = True


def is_sft(trainer: Any) -> bool:
    return any(cls.__name__ == "SFTTrainer" and cls.__module__.startswith("trl.") for cls in type(trainer).__mro__)


def is_constructed(trainer: Any) -> bool:
    """False while `SFTTrainer.__init__` prepares the trainer's own datasets; `evaluate` prepares others later."""
    return "callback_handler" in vars(trainer)


def describe(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Preparation:
    """The record for a call of `_prepare_dataset` with these arguments."""
    given = dict(zip(_PARAMETERS, args, strict=False)) | kwargs
    strategy = given["args"].packing_strategy if given["packing"] else None
    return Preparation(str(given["dataset_name"]), given["dataset"], strategy, given["args"].max_length)


@contextmanager
def observing(trainer: Any, record: Preparation) -> Iterator[None]:
    """Fills in `record.source` and `record.packed` as this thread prepares a dataset."""
    thread = threading.get_ident()

    def note_packing(pack: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(pack)
        def wrapper(dataset: Any, *args: Any, **kwargs: Any) -> Any:
            packed = pack(dataset, *args, **kwargs)
            if threading.get_ident() == thread:
                record.source, record.packed = dataset, packed
            return packed

        return wrapper

    def note_truncation(map_: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(map_)
        def wrapper(dataset: Any, *args: Any, **kwargs: Any) -> Any:
            function = args[0] if args else kwargs.get("function")
            if threading.get_ident() == thread and _is_truncation(function):
                record.source = dataset
            return map_(dataset, *args, **kwargs)

        return wrapper

    targets: list[tuple[Any, str, Callable[..., Any]]]
    with _PATCHING, ExitStack() as undo:
        if record.strategy is None:
            targets = [(Dataset, "map", note_truncation)] if record.max_length is not None else []
        else:
            modules = {
                sys.modules.get(cls.__module__) for cls in type(trainer).__mro__ if "_prepare_dataset" in vars(cls)
            }
            targets = [(module, "pack_dataset", note_packing) for module in modules if hasattr(module, "pack_dataset")]
        for owner, name, wrap in targets:
            original = getattr(owner, name)
            setattr(owner, name, wrap(original))
            undo.callback(setattr, owner, name, original)
        yield


def _is_truncation(function: Any) -> bool:
    return inspect.isfunction(function) and function.__name__ == "truncate" and function.__module__.startswith("trl.")
