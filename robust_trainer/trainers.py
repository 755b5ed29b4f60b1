"""The guarded twin of each upstream trainer.

Twins are made on demand from whatever class upstream exports at that moment, because Unsloth and others rebind them.
"""

from __future__ import annotations

import functools
from abc import ABCMeta
from typing import TYPE_CHECKING, Any

import transformers

from .guard.mixin import GuardMixin

if TYPE_CHECKING:
    from trl.trainer import dpo_trainer, grpo_trainer, kto_trainer, reward_trainer, rloo_trainer, sft_trainer

    class Trainer(GuardMixin, transformers.Trainer): ...

    class Seq2SeqTrainer(GuardMixin, transformers.Seq2SeqTrainer): ...

    class SFTTrainer(GuardMixin, sft_trainer.SFTTrainer): ...

    class GRPOTrainer(GuardMixin, grpo_trainer.GRPOTrainer): ...

    class RLOOTrainer(GuardMixin, rloo_trainer.RLOOTrainer): ...

    class DPOTrainer(GuardMixin, dpo_trainer.DPOTrainer): ...

    class KTOTrainer(GuardMixin, kto_trainer.KTOTrainer): ...

    class RewardTrainer(GuardMixin, reward_trainer.RewardTrainer): ...


def is_trainer(candidate: Any) -> bool:
    return isinstance(candidate, type) and issubclass(candidate, transformers.trainer.Trainer)


@functools.cache
def guarded(cls: type) -> type:
    """The guarded subclass of a trainer class, under the same name; the class itself if it is guarded already."""
    if issubclass(cls, GuardMixin):
        return cls
    namespace = {"__module__": __package__, "__doc__": cls.__doc__}
    if cls.__bases__ == (object,):
        # As upstream, every trainer is to be an instance of `Trainer`; the order of the bases rules out inheriting it.
        return ABCMeta(cls.__name__, (GuardMixin, cls), namespace)
    twin: type = type(cls)(cls.__name__, (GuardMixin, cls), namespace)  # type: ignore[misc]
    root = guarded(cls.__mro__[[base.__module__ for base in cls.__mro__].index("transformers.trainer")])
    if isinstance(root, ABCMeta):
        root.register(twin)
    return twin
