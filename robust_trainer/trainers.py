"""The guarded twin of each upstream trainer.

Twins are made on demand from whatever class upstream exports at that moment, because Unsloth and others rebind them.
"""

from __future__ import annotations

import functools
import inspect
from abc import ABCMeta
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import transformers
from datasets import Dataset

from .mixin import GuardMixin
from .upstream import rl

if TYPE_CHECKING:
    import trl

    class Trainer(GuardMixin, transformers.Trainer): ...

    class Seq2SeqTrainer(GuardMixin, transformers.Seq2SeqTrainer): ...

    class SFTTrainer(GuardMixin, trl.SFTTrainer): ...

    class GRPOTrainer(GuardMixin, trl.GRPOTrainer): ...

    class RLOOTrainer(GuardMixin, trl.RLOOTrainer): ...

    class DPOTrainer(GuardMixin, trl.DPOTrainer): ...

    class KTOTrainer(GuardMixin, trl.KTOTrainer): ...

    class RewardTrainer(GuardMixin, trl.RewardTrainer): ...


class _SftGuardMixin(GuardMixin):
    """Adds the audit of SFT's dataset preparation, and lets an empty training set through to `train()`."""

    _guard_stand_in: tuple[Dataset, Any] | None = None

    def _guard_construct(self, init: Callable[..., None], args: Any, kwargs: Any) -> None:
        try:
            init(*args, **kwargs)
        except StopIteration:  # upstream looks at the first row; it is shown one, and the empty set is put back
            call = inspect.signature(init).bind(*args, **kwargs)
            stand_in = Dataset.from_list([{"messages": [{"role": "user", "content": ""}]}])
            self._guard_stand_in = (stand_in, call.arguments["train_dataset"])
            call.arguments["train_dataset"] = stand_in
            init(*call.args, **call.kwargs)
            self.train_dataset = self._guard_stand_in[1]

    def _prepare_dataset(self, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        prepare = super()._prepare_dataset  # type: ignore[misc]
        if self._guard_stand_in is not None and dataset is self._guard_stand_in[0]:
            return self._guard_stand_in[1]
        if not self.guard.enabled:
            return prepare(dataset, *args, **kwargs)
        return self._data_guard.prepare(prepare, dataset, *args, **kwargs)


def is_trainer(candidate: Any) -> bool:
    return isinstance(candidate, type) and issubclass(candidate, transformers.trainer.Trainer)


@functools.cache
def guarded(cls: type) -> type:
    """The guarded subclass of a trainer class, under the same name; the class itself if it is guarded already."""
    if issubclass(cls, GuardMixin):
        return cls
    mixin = _SftGuardMixin if rl.derives_from(cls, "SFTTrainer") else GuardMixin
    namespace = {"__module__": __package__, "__doc__": cls.__doc__}
    if cls.__bases__ == (object,):
        # As upstream, every trainer is to be an instance of `Trainer`; the order of the bases rules out inheriting it.
        return ABCMeta(cls.__name__, (mixin, cls), namespace)
    twin: type = type(cls)(cls.__name__, (mixin, cls), namespace)  # type: ignore[misc]
    root = guarded(cls.__mro__[[base.__module__ for base in cls.__mro__].index("transformers.trainer")])
    if isinstance(root, ABCMeta):
        root.register(twin)
    return twin
