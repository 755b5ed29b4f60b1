"""Observes what TRL's constructors do to a dataset, without changing it.

Upstream keeps no handle on the tokenized rows that it packs, truncates or filters, nor on where a row came from.
Pass-through wrappers, in place for the length of one call of `_prepare_dataset`, note both. Nothing is prepared twice,
so the cache holds what stock puts there. SFT is expected to map a function called `truncate`; if it is not seen, the
audit says so.

`construct` also lets a TRL trainer be built on an empty training set, so that `check()` and `train()` can say what is
wrong.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from datasets import Dataset
from numpy.typing import NDArray

from ...incidents import fault
from ...messages import data as data_messages
from ...messages.check_skipped import CannotCheck
from .. import unsloth, user_code
from ..datasets import row_order, stored_places
from ..kinds import Trainer, is_kto, is_rl, is_sft
from ..transformers.collation import Cut
from ..transformers.seams import Seams

Indices = NDArray[np.int64]
_UNPAIRED_AT_ONCE = 1000  # KTO makes two rows of each pair: first all the chosen of so many pairs, then the rejected


@dataclass
class Preparation:
    """The record of one call of `_prepare_dataset`.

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
        kept_labels: The guard has kept a `labels` column from being discarded.
        released: Whether `release` was called.
    """

    key: str
    given: Any = None
    strategy: str | None = None
    max_length: int | None = None
    source: Any = None
    packed: Any = None
    prepared: Any = None
    origins: Indices | None = None
    source_origins: Indices | None = None
    pieces: Any = None
    unseen_cut: unsloth.UnseenCut | None = None
    kept_labels: bool = False
    released: bool = False

    def release(self) -> None:
        """Lets go of the rows that stock would have freed."""
        self.given = self.source = self.packed = None
        if self.unseen_cut:
            self.unseen_cut = self.unseen_cut._replace(uncut=None)
        self.released = True

    def cut_later(self, cut: Cut | None) -> "Preparation":
        """The record of rows that the collator will truncate, so that the stored ones are the source."""
        if cut is None or self.source is not None or self.strategy:
            return self
        return replace(self, source=self.prepared, source_origins=self.origins, max_length=cut.length)

    def require_sources(self) -> None:
        """Raises `CannotCheck` after `release`."""
        if self.released:
            raise CannotCheck("the unprepared rows were let go when training began")


class _Lineage:
    """Follows the rows through a chain of calls. Only `map` stores them anew; the others reorder an index."""

    def __init__(self, given: Any, is_known: bool) -> None:
        self._given = given
        self._stored: Indices | None = None  # the origin of each row that the last `map` stored
        self._is_known = is_known and isinstance(given, Dataset)

    def of(self, dataset: Any) -> Indices | None:
        """For each row of `dataset`, its index in the user's; `None` if that is not known."""
        if not self._is_known or not isinstance(dataset, Dataset):
            return None
        order = stored_places(dataset)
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
        """Notes that `map` has made `after` of `before`."""
        if (origins := self.of(before)) is None or row_order(after) is not None:
            return
        if is_unpairing:
            parts = np.split(origins, range(_UNPAIRED_AT_ONCE, len(origins), _UNPAIRED_AT_ONCE))
            origins = np.concatenate([np.tile(part, 2) for part in parts])
        self._stored = origins
        self._is_known = len(origins) == len(after)


class _Observer:
    """The wrappers that fill in one `Preparation`. Each gets the wrapped call, and then that call's arguments."""

    def __init__(self, trainer: Trainer, record: Preparation) -> None:
        self._trainer = trainer
        self._record = record
        self._depth = 0  # a step's own calls of `map` say nothing about the rows
        self.lineage = _Lineage(record.given, is_known=not has_own_preparation(trainer))

    def on_pack(self, call: Callable[..., Any], dataset: Any, *args: Any, **kwargs: Any) -> Any:
        self._note_source(dataset)
        self._record.packed = self._run(call, dataset, *args, **kwargs)
        return self._record.packed

    def on_filter(self, call: Callable[..., Any], dataset: Any, *args: Any, **kwargs: Any) -> Any:
        if not self._depth and not is_sft(self._trainer):
            self._note_source(dataset)
        return self._run(call, dataset, *args, **kwargs)

    def on_map(self, call: Callable[..., Any], dataset: Any, *args: Any, **kwargs: Any) -> Any:
        function = args[0] if args else kwargs.get("function")
        if _is_trl_function(function, "truncate") and self._record.strategy is None:
            self._note_source(dataset)
        result = self._run(call, dataset, *args, **kwargs)
        if not self._depth:
            doubles = len(result) == 2 * len(dataset)
            is_unpairing = is_kto(self._trainer) and doubles and (kwargs.get("num_proc") or 1) == 1
            self.lineage.mapped(dataset, result, is_unpairing)
        return result

    def _note_source(self, dataset: Any) -> None:
        self._record.source = dataset
        self._record.source_origins = self.lineage.of(dataset)

    def _run(self, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._depth += 1
        try:
            return call(*args, **kwargs)
        finally:
            self._depth -= 1


def _is_trl_function(function: Any, name: str) -> bool:
    return inspect.isfunction(function) and function.__module__.startswith("trl.") and function.__name__ == name


def prepare(trainer: Trainer, records: list[Preparation], call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Calls `_prepare_dataset`. `records` gets what the constructor prepares, not what `evaluate` does later."""
    if "callback_handler" in vars(trainer):  # the constructor is done
        return call(*args, **kwargs)
    arguments = dict(zip(inspect.signature(call).parameters, args, strict=False)) | kwargs
    record = _new_record(trainer, args[0], arguments)
    observer = _Observer(trainer, record)
    # These wrap the class and the module, for this thread and this call only. No object of the trainer's can carry
    # them: each step returns a new plain `Dataset`, so a subclass is lost after the first `map`; a wrapper on the
    # instance would be copied, hashed into fingerprints and pickled for `num_proc` with the dataset; and
    # `pack_dataset` is a global of TRL's module.
    with Seams(trainer) as seams:
        seams.wrap_shared(Dataset, "map", observer.on_map)
        seams.wrap_shared(Dataset, "filter", observer.on_filter)
        for module in {inspect.getmodule(cls) for cls in type(trainer).__mro__ if "_prepare_dataset" in vars(cls)}:
            if record.strategy is not None and hasattr(module, "pack_dataset"):
                seams.wrap_shared(module, "pack_dataset", observer.on_pack)
        record.prepared = call(*args, **kwargs)
    if not record.strategy:
        record.origins = observer.lineage.of(record.prepared)
    records.append(record)
    return record.prepared


def packs(call: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether this call of `_prepare_dataset` is asked to pack."""
    arguments = dict(zip(inspect.signature(call).parameters, args, strict=False)) | kwargs
    return bool(arguments.get("packing"))


def has_own_preparation(trainer: Trainer) -> bool:
    """Whether a user's code prepares the datasets."""
    return user_code.overrides(trainer, "_prepare_dataset")


def _new_record(trainer: Trainer, dataset: Any, arguments: dict[str, Any]) -> Preparation:
    config = arguments.get("args")
    strategy = getattr(config, "packing_strategy", None) if arguments.get("packing") else None
    max_length = getattr(config, "max_length", None)
    if is_sft(trainer) and unsloth.has_rewritten(trainer):  # without packing, its cut is an `unseen_cut`
        max_length = unsloth.length_limit(config) if strategy else None
    return Preparation(key=str(arguments.get("dataset_name")), given=dataset, strategy=strategy, max_length=max_length)


class StandIn(Dataset):  # type: ignore[misc]
    """A dataset of one row, which a constructor is shown in place of an empty one."""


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
            raise fault(data_messages.no_rows_for_constructor()) from None
        row = {"prompt": ""} if is_rl(trainer) else {"messages": [{"role": "user", "content": ""}]}
        call.arguments["train_dataset"] = StandIn.from_list([row])
        init(*call.args, **call.kwargs)
        trainer.train_dataset = empty
