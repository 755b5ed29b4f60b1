"""Wraps upstream's methods: the places at which the guard attaches, the wrappers, and the arguments that they read.

A wrapper is an instance attribute that lives for one `with` block. It therefore sits outside any user subclass, and
works when that subclass never calls `super()`. The price is that a trainer cannot be pickled while it trains.
"""

from __future__ import annotations

import functools
import inspect
import operator
import threading
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

from ..versions import HAS_NORM_METHOD

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
Handler = Callable[..., Any]  # called with the wrapped callable, then with that callable's arguments


class Seam(Enum):
    """A place at which the guard attaches. Its value is the method's path from the trainer."""

    LOADER = "get_train_dataloader"
    COLLATOR = "_get_collator_with_removed_columns"
    WINDOW = "get_batch_samples"
    MICRO_BATCH = "training_step"
    PREPARE = "_prepare_inputs"
    LOSS = "compute_loss"
    BACKWARD = "accelerator.backward"
    FLOPS = "floating_point_ops"
    NORM = "_get_grad_norm" if HAS_NORM_METHOD else "accelerator.clip_grad_norm_"
    UPDATE = "optimizer.step"
    EVALUATE = "_evaluate"
    STEP_END = "_maybe_log_save_evaluate"
    LOG = "log"
    PREDICT = "prediction_step"
    BEST = "_determine_best_metric"
    CHECKPOINT = "_save_checkpoint"
    WRITE_MODEL = "_save"
    WRITE_STATE = "state.save_to_json"
    LOAD_WEIGHTS = "_load_from_checkpoint"
    LOAD_BEST = "_load_best_model"
    LOAD_OPTIMIZER = "_load_optimizer_and_scheduler"
    LOAD_RANDOM_STATE = "_load_rng_state"
    CALLBACKS = "callback_handler.call_event"
    ON_TRAIN_BEGIN = "callback_handler.on_train_begin"
    ON_PRE_OPTIMIZER_STEP = "callback_handler.on_pre_optimizer_step"
    ON_STEP_END = "callback_handler.on_step_end"
    ON_LOG = "callback_handler.on_log"
    ON_EVALUATE = "callback_handler.on_evaluate"
    ON_SAVE = "callback_handler.on_save"
    ON_TRAIN_END = "callback_handler.on_train_end"
    ROLLOUT = "_generate_and_score_completions"
    REWARDS = "_calculate_rewards"


RL_SEAMS = (Seam.ROLLOUT, Seam.REWARDS)
_ABSENT = object()


class Seams(ExitStack):
    """The wrappers on one trainer. Leaving the block removes them all."""

    def __init__(self, trainer: object) -> None:
        super().__init__()
        self._trainer = trainer

    def current(self, seam: Seam) -> Any:
        """What a call of the seam reaches now."""
        return operator.attrgetter(seam.value)(self._trainer)

    def around(self, seam: Seam, handler: Handler) -> None:
        """Routes calls of a seam through `handler`."""
        path, _, name = seam.value.rpartition(".")
        owner = operator.attrgetter(path)(self._trainer) if path else self._trainer
        self.wrap(owner, name, handler)

    def wrap(self, owner: Any, name: str, handler: Handler) -> None:
        """Routes calls of `owner.name` through `handler`."""
        original = getattr(owner, name)
        previous = vars(owner).get(name, _ABSENT)

        @functools.wraps(original)  # carries the mark by which a scheduler recognises `optimizer.step`
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return handler(original, *args, **kwargs)

        def remove() -> None:
            nonlocal handler
            handler = operator.call  # someone may have wrapped our wrapper since; it stays in their chain, inert
            if vars(owner).get(name) is not wrapper:
                return
            if previous is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, previous)

        setattr(owner, name, wrapper)
        self.callback(remove)

    def wrap_shared(self, owner: Any, name: str, handler: Handler) -> None:
        """Like `wrap`, for a module or a class, which the whole process shares. Only this thread's calls are routed.

        It is the last resort, for where upstream calls nothing that belongs to this trainer alone.
        """
        key = (id(owner), name)
        entry = (threading.get_ident(), handler)
        with _SHARING:
            if key not in _SHARED:
                new = _SharedWrapper()
                new.seams.wrap(owner, name, new.dispatch)
                _SHARED[key] = new
            shared = _SHARED[key]
            shared.handlers.append(entry)

        def remove() -> None:
            with _SHARING:
                shared.handlers.remove(entry)
                if not shared.handlers:
                    del _SHARED[key]
                    shared.seams.close()

        self.callback(remove)


@dataclass
class _SharedWrapper:
    """The one wrapper on a shared owner, so that threads can leave in any order. `handlers` go with their threads."""

    seams: Seams = field(default_factory=lambda: Seams(None))
    handlers: list[tuple[int, Handler]] = field(default_factory=list)

    def dispatch(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Calls the newest handler of the calling thread, if it has one."""
        for thread, handler in reversed(self.handlers.copy()):
            if thread == threading.get_ident():
                return handler(call, *args, **kwargs)
        return call(*args, **kwargs)


_SHARED: dict[tuple[int, str], _SharedWrapper] = {}  # by the owner's id and the name
_SHARING = threading.Lock()


class Argument(Enum):
    """An argument that the guard reads in a wrapped call: its method, its name and its position."""

    RESUME = "train", "resume_from_checkpoint", 0
    SEARCH_TRIAL = "train", "trial", 1
    RESUMED = "_inner_training_loop", "resume_from_checkpoint", 2
    TRIAL = "_inner_training_loop", "trial", 3
    IGNORED_KEYS = "_inner_training_loop", "ignore_keys_for_eval", 4
    CHECKPOINT = "_load_from_checkpoint", "resume_from_checkpoint", 0
    PREFIX = "evaluation_loop", "metric_key_prefix", 4
    MODEL = "training_step", "model", 0
    INPUTS = "training_step", "inputs", 1
    NUM_ITEMS = "training_step", "num_items_in_batch", 2
    LOSS_INPUTS = "compute_loss", "inputs", 1
    LOSS_ITEMS = "compute_loss", "num_items_in_batch", 3
    LOSS_ONLY = "prediction_step", "prediction_loss_only", 2
    ITERATOR = "get_batch_samples", "epoch_iterator", 0
    NUM_BATCHES = "get_batch_samples", "num_batches", 1
    RUNNING_LOSS = "_maybe_log_save_evaluate", "tr_loss", 0
    LOGS = "on_log", "logs", 3
    EVALUATED = "on_evaluate", "metrics", 3
    CONTENDER = "_determine_best_metric", "metrics", 0
    SCORED_ROWS = "_calculate_rewards", "inputs", 0
    COMPLETIONS = "_calculate_rewards", "completions", 2
    OUTPUT_DIR = "save_model", "output_dir", 0
    STATE_DICT = "_save", "state_dict", 1

    def __init__(self, method: str, parameter: str, position: int) -> None:
        self.parameter = parameter
        self.position = position

    def of(self, args: Args, kwargs: Kwargs) -> Any:
        """Its value in a call; `None` if it was left out."""
        if self.position < len(args):
            return args[self.position]
        return kwargs.get(self.parameter)

    def is_taken_by(self, method: Callable[..., Any]) -> bool:
        """Whether `method` has it where upstream does. It need not, if a subclass has parameters of its own."""
        variadic = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
        parameters = inspect.signature(method).parameters
        names = [name for name, parameter in parameters.items() if parameter.kind not in variadic]
        return self.position >= len(names) or names[self.position] == self.parameter

    def replaced(self, value: Any, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        """The same call with another value for it."""
        if self.position < len(args):
            return (*args[: self.position], value, *args[self.position + 1 :]), kwargs
        return args, kwargs | {self.parameter: value}
