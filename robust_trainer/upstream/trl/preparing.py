"""What TRL's `_prepare_dataset` does to a dataset, observed without changing it.

Upstream keeps no handle on the tokenized rows that it packs, truncates or filters, nor on where a row came from.
Pass-through wrappers, in place for the length of that one call, note both. Nothing is prepared twice, so the cache
holds what stock puts there. SFT is expected to map a function called `truncate`; if it is not seen, the audit says so.

Lets a TRL trainer be built on an empty training set, so that `check()` and `train()` can say what is wrong.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from datasets import Dataset
from numpy.typing import NDArray

from ...incidents import CannotCheck, fault, finding
from .. import unsloth, user_code
from ..datasets import row_order
from ..kinds import Trainer, is_rl, is_sft
from ..transformers.collation import Cut
from ..transformers.seams import Seams

Indices = NDArray[np.int64]
_UNPAIRED_AT_ONCE = 1000  # KTO makes two rows of each pair: first all the chosen of so many pairs, then the rejected


@dataclass
class Preparation:
    """One call of `_prepare_dataset`.

    Attributes:
        key: `"train"`, `"eval"`, or the key of an evaluation set.
        given: The user's dataset.
        strategy: The packing strategy; `None` without packing.
        source: The tokenized rows that were packed, truncated or filtered; `None` if upstream was not seen doing it.
        packed: What the packer returned.
        prepared: What the call returned.
        origins: For each row of `prepared`, its index in `given`; `None` if it is packed, or if that is not known.
        source_origins: The same for each row of `source`.
        pieces: What the proof of the packing learnt about which source row each packed token is from.
        unseen_cut: Under Unsloth, what is known of the truncation.
        released: Whether `release` was called.
    """

    key: str
    given: Any
    strategy: str | None
    max_length: int | None
    source: Any = None
    packed: Any = None
    prepared: Any = None
    origins: Indices | None = None
    source_origins: Indices | None = None
    pieces: Any = None
    unseen_cut: unsloth.UnseenCut | None = None
    released: bool = False

    def release(self) -> None:
        """Lets go of the rows that stock would have freed."""
        self.given = self.source = self.packed = None
        self.released = True

    def cut_later(self, cut: Cut | None) -> "Preparation":
        """The record of rows that the collator will truncate, so that the stored ones are the source."""
        if cut is None or self.source is not None or self.strategy:
            return self
        return replace(self, source=self.prepared, source_origins=self.origins, max_length=cut.length)

    def require_sources(self) -> None:
        if self.released:
            raise CannotCheck("the unprepared rows were let go when training began")


class _Lineage:
    """Follows the rows through a chain of calls. Only `map` stores them anew; the others reorder an index."""

    def __init__(self, given: Any, is_known: bool) -> None:
        self._given = given
        self._stored: Indices | None = None
        self._is_known = is_known and isinstance(given, Dataset)

    def of(self, dataset: Any) -> Indices | None:
        if not self._is_known or not isinstance(dataset, Dataset):
            return None
        order = np.arange(len(dataset)) if (moved := row_order(dataset)) is None else moved
        if self._stored is not None:
            return self._stored[order]
        if (given := row_order(self._given)) is None:
            return order
        if np.array_equal(order, given):
            return np.arange(len(order))
        inverse = np.zeros(len(self._given.data), np.int64)
        inverse[given] = np.arange(len(given))
        return inverse[order]

    def mapped(self, before: Any, after: Any, is_unpairing: bool) -> None:
        if (origins := self.of(before)) is None or row_order(after) is not None:
            return
        if is_unpairing:
            parts = np.split(origins, range(_UNPAIRED_AT_ONCE, len(origins), _UNPAIRED_AT_ONCE))
            origins = np.concatenate([np.tile(part, 2) for part in parts])
        self._stored, self._is_known = origins, len(origins) == len(after)


def prepare(trainer: Trainer, records: list[Preparation], call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Calls `_prepare_dataset`. `records` gets what the constructor prepares, not what `evaluate` does later."""
    if "callback_handler" in vars(trainer):
        return call(*args, **kwargs)
    given = dict(zip(inspect.signature(call).parameters, args, strict=False)) | kwargs
    strategy = getattr(given.get("args"), "packing_strategy", None) if given.get("packing") else None
    max_length = getattr(given.get("args"), "max_length", None)
    if is_sft(trainer) and unsloth.has_rewritten(trainer):  # without packing, its cut is an `unseen_cut`
        max_length = unsloth.length_limit(given.get("args")) if strategy else None
    record = Preparation(str(given.get("dataset_name")), args[0], strategy, max_length)
    lineage, depth = _Lineage(record.given, not user_code.overrides(trainer, "_prepare_dataset")), 0

    def inner(step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Runs a step whose own calls of `map` say nothing about the rows."""
        nonlocal depth
        depth += 1
        try:
            return step(*args, **kwargs)
        finally:
            depth -= 1

    def note_source(dataset: Any) -> None:
        record.source, record.source_origins = dataset, lineage.of(dataset)

    def pack(step: Callable[..., Any], dataset: Any, *args: Any, **kwargs: Any) -> Any:
        note_source(dataset)
        record.packed = inner(step, dataset, *args, **kwargs)
        return record.packed

    def filter_(step: Callable[..., Any], dataset: Any, *args: Any, **kwargs: Any) -> Any:
        if not depth and not is_sft(trainer):
            note_source(dataset)
        return inner(step, dataset, *args, **kwargs)

    def map_(step: Callable[..., Any], dataset: Any, *args: Any, **kwargs: Any) -> Any:
        function = args[0] if args else kwargs.get("function")
        name = function.__name__ if inspect.isfunction(function) and function.__module__.startswith("trl.") else None
        if name == "truncate" and strategy is None:
            note_source(dataset)
        result = inner(step, dataset, *args, **kwargs)
        if not depth:
            lineage.mapped(dataset, result, name == "_unpair_row" and (kwargs.get("num_proc") or 1) == 1)
        return result

    with Seams(trainer) as seams:
        seams.wrap_shared(Dataset, "map", map_)
        seams.wrap_shared(Dataset, "filter", filter_)
        for module in {inspect.getmodule(cls) for cls in type(trainer).__mro__ if "_prepare_dataset" in vars(cls)}:
            if strategy is not None and hasattr(module, "pack_dataset"):
                seams.wrap_shared(module, "pack_dataset", pack)
        record.prepared = call(*args, **kwargs)
    record.origins = None if strategy else lineage.of(record.prepared)
    records.append(record)
    return record.prepared


class StandIn(Dataset):  # type: ignore[misc]
    """The row that a constructor is shown in place of the first of none."""


def construct(trainer: Trainer, init: Callable[..., None], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Calls upstream's constructor, which may take the first training row with a bare `next`."""
    try:
        init(*args, **kwargs)
    except StopIteration:
        call = inspect.signature(init).bind(*args, **kwargs)
        empty = call.arguments.get("train_dataset")
        if empty is None:
            raise
        if not is_sft(trainer) and not is_rl(trainer):
            message = "the training set has 0 rows. Check the filters and the split that produced it."
            raise fault(finding("no_training_steps", message, rows=0, rows_needed=1)) from None
        row = {"prompt": ""} if is_rl(trainer) else {"messages": [{"role": "user", "content": ""}]}
        call.arguments["train_dataset"] = StandIn.from_list([row])
        init(*call.args, **call.kwargs)
        trainer.train_dataset = empty
