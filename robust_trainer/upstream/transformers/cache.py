"""The key-value cache that a model builds by default, also in a pass that only computes a loss."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ..kinds import Trainer, is_sft
from ..versions import TRANSFORMERS_5
from . import collation, language_model


def may_join_documents(trainer: Trainer) -> bool:
    """Whether the collator joins rows, and a cache that nobody asked for would hide their boundaries.

    Transformers 5 and `SFTTrainer` turn the cache off themselves, and flash attention finds the boundaries anyway.
    """
    if TRANSFORMERS_5 or is_sft(trainer):
        return False
    config = getattr(language_model.base_model(trainer.model), "config", None)
    if not getattr(config, "use_cache", False) or "flash" in str(language_model.attention(trainer.model)):
        return False
    known = collation.collation(trainer.data_collator)
    return known is not None and known.joins_rows and trainer.args.train_batch_size > 1


@contextmanager
def turned_off(model: Any) -> Iterator[None]:
    """A block in which the model builds a cache only if a call asks for one."""
    config = language_model.base_model(model).config
    before = config.use_cache
    config.use_cache = False
    try:
        yield
    finally:
        config.use_cache = before
