"""Where the guard attaches to upstream's loop.

A wrapper is an instance attribute that lives for one `with` block. It therefore sits outside any user subclass, and
works when that subclass never calls `super()`. The price is that a trainer cannot be pickled while it trains.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import ExitStack
from operator import attrgetter
from typing import Any

from .versions import HAS_NORM_METHOD

Handler = Callable[..., Any]  # called with the wrapped callable, then with that callable's arguments

TRAINER_SEAMS = {
    "loader": "get_train_dataloader",
    "window": "get_batch_samples",
    "micro_batch": "training_step",
    "prepare": "_prepare_inputs",
    "norm": "_get_grad_norm" if HAS_NORM_METHOD else "accelerator.clip_grad_norm_",
    "backward": "accelerator.backward",
    "step_end": "_maybe_log_save_evaluate",
    "log": "log",
    "predict": "prediction_step",
    "best": "_determine_best_metric",
    "checkpoint": "_save_checkpoint",
    "save_model": "save_model",
    "write_model": "_save",
    "write_state": "state.save_to_json",
    "load_weights": "_load_from_checkpoint",
    "load_best": "_load_best_model",
    "load_optimizer": "_load_optimizer_and_scheduler",
    "on_train_begin": "callback_handler.on_train_begin",
    "on_step_begin": "callback_handler.on_step_begin",
    "on_pre_optimizer_step": "callback_handler.on_pre_optimizer_step",
    "on_evaluate": "callback_handler.on_evaluate",
    "on_save": "callback_handler.on_save",
}
RL_SEAMS = {"rollout": "_generate_and_score_completions", "rewards": "_calculate_rewards"}
_SEAMS = TRAINER_SEAMS | RL_SEAMS | {"update": "optimizer.step"}  # the optimizer exists only once training begins
_ABSENT = object()


class Seams(ExitStack):
    """The wrappers on one trainer. Leaving the block removes them all."""

    def __init__(self, trainer: Any) -> None:
        super().__init__()
        self._trainer = trainer

    def around(self, seam: str, handler: Handler) -> None:
        """Routes calls of a named seam through `handler`."""
        path, _, name = _SEAMS[seam].rpartition(".")
        self.wrap(attrgetter(path)(self._trainer) if path else self._trainer, name, handler)

    def wrap(self, owner: Any, name: str, handler: Handler) -> None:
        """Routes calls of `owner.name` through `handler`."""
        original, previous = getattr(owner, name), vars(owner).get(name, _ABSENT)
        target: Callable[..., Any] = functools.partial(handler, original)

        @functools.wraps(original)  # carries the mark by which a scheduler recognises `optimizer.step`
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return target(*args, **kwargs)

        def remove() -> None:
            nonlocal target
            target = original  # someone may have wrapped our wrapper since; it stays in their chain, inert
            if vars(owner).get(name) is not wrapper:
                return
            if previous is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, previous)

        setattr(owner, name, wrapper)
        self.callback(remove)
