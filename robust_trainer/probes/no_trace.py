"""Lets a check run a user's collator, model or trainer, and leaves no trace that training could notice."""

import copy
import inspect
import random
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from ..runtime.randomness import undisturbed
from ..upstream import probing
from ..upstream.kinds import Trainer

_SEARCH_DEPTH = 3  # how many references away from its owner a generator is still found


@contextmanager
def no_trace(
    device: torch.device,
    *,
    generators_of: Iterable[Any] = (),
    model: nn.Module | None = None,
    trainer: Trainer | None = None,
) -> Iterator[None]:
    """Puts back, when the block ends, the global random generators and whatever else it is told to keep.

    Args:
        device: The device whose generator is kept, beside those of Python, NumPy and the CPU.
        generators_of: Objects or functions, such as a collator, that may hold or name generators of their own.
        model: A model whose modules get copies of their attributes and buffers for the length of the block.
        trainer: A trainer that is kept with its model and gradients. In the block it is set up as for training, but
            has no callbacks and no optimizer, and logs to no file.
    """
    with ExitStack() as undo:
        undo.enter_context(undisturbed(device))
        _keep_generators(undo, generators_of)
        if model is not None:
            _keep_model(undo, model)
        if trainer is not None:
            _keep_trainer(undo, trainer)
            probing.set_up_as_in_training(trainer)
        yield


def _keep_generators(undo: ExitStack, owners: Iterable[Any]) -> None:
    reachable = {id(owner): owner for owner in owners}
    for _ in range(_SEARCH_DEPTH):
        for owner in list(reachable.values()):
            reachable |= {id(value): value for value in _held_by(owner)}
    for value in reachable.values():
        if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
            undo.callback(value.setstate, value.getstate())
        elif isinstance(value, np.random.Generator):
            undo.callback(setattr, value.bit_generator, "state", value.bit_generator.state)
        elif isinstance(value, np.random.RandomState | torch.Generator):
            generator: Any = value
            undo.callback(generator.set_state, generator.get_state())


def _held_by(owner: Any) -> list[Any]:
    """The objects that `owner` can use when it is called or indexed."""
    if isinstance(owner, partial):
        return [owner.func, *owner.args, *owner.keywords.values()]
    if inspect.ismethod(owner):
        return [owner.__self__, owner.__func__]
    if inspect.isfunction(owner):
        used = inspect.getclosurevars(owner)
        return [*used.nonlocals.values(), *used.globals.values(), *(owner.__defaults__ or ())]
    if inspect.ismodule(owner) or inspect.isclass(owner):
        return []
    methods = (getattr(type(owner), name, None) for name in ("__call__", "__getitem__"))
    return [*getattr(owner, "__dict__", {}).values(), *filter(inspect.isfunction, methods)]


def _keep_model(undo: ExitStack, model: nn.Module) -> None:
    for module in list(model.modules()):
        undo.enter_context(_copied_attributes(module))
        undo.enter_context(probing.copied_buffers(module))
        probing.keep_packing(module)


def _keep_trainer(undo: ExitStack, trainer: Trainer) -> None:
    model = trainer.model
    configs = [getattr(module, name, None) for module in model.modules() for name in ("config", "generation_config")]
    owners = {id(owner): owner for owner in (trainer, *probing.stateful_parts(trainer), *configs)}
    _keep_model(undo, model)
    for owner in owners.values():
        if hasattr(owner, "__dict__"):
            undo.enter_context(_copied_attributes(owner))
    for weight in model.parameters():
        undo.callback(setattr, weight, "grad", weight.grad)
        weight.grad = None


@contextmanager
def _copied_attributes(owner: Any) -> Iterator[None]:
    """Gives `owner` copies of its containers for the length of the block, and then its own attributes back."""
    attributes = vars(owner)
    before = dict(attributes)
    attributes.update({name: _copied(value) for name, value in before.items() if not name.endswith("dataset")})
    try:
        yield
    finally:
        attributes.clear()
        attributes.update(before)


def _copied(value: Any) -> Any:
    """A copy of a container, and of those within a dict. Anything else is shared."""
    if not isinstance(value, dict | list | deque | set):
        return value
    duplicate = copy.copy(value)
    if isinstance(duplicate, dict):
        duplicate.update({key: _copied(item) for key, item in duplicate.items()})
    return duplicate
