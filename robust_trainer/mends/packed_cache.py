"""Keeps the documents of a flattened batch apart, where transformers 4 would let a cache join them.

A model that builds a key-value cache ignores the boundaries in `position_ids`. Later releases train without one.
"""

from collections.abc import Callable
from typing import Any

from ..guard.context import Context
from ..upstream.transformers import cache
from ..upstream.transformers.seams import Seams


def attach(seams: Seams, context: Context) -> None:
    """Has each loss computed without a cache. The model's configuration is as it was whenever it can be saved."""
    trainer = context.trainer

    def compute_loss(call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with cache.turned_off(trainer.model):
            return call(*args, **kwargs)

    if context.config.mend and cache.may_join_documents(trainer):
        seams.wrap(trainer, "compute_loss", compute_loss)
