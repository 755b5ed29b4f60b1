"""Runs a user's collator or dataset for a check, and leaves no trace that training could notice.

Lets a trainer run its model, and puts everything back afterwards.
"""

import copy
import inspect
import random
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from torch import nn

from ..data.expectations import expectations, is_stored, is_stream
from ..incidents import step_aside_on_error
from ..runtime.randomness import undisturbed
from ..upstream.kinds import Trainer, is_rl
from ..upstream.transformers.collation import has_own_loader
from ..upstream.versions import TRANSFORMERS_5


def detached(owner: Any) -> Any:
    """A shallow copy of a collator or dataset, on which counters and lazily made generators come and go."""
    return owner if inspect.isroutine(owner) else copy.copy(owner)


def _held_by(owner: Any) -> list[Any]:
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


@contextmanager
def generators_kept(device: torch.device, *owners: Any) -> Iterator[None]:
    """Restores the global random generators, and those that `owners` hold or name, up to three steps away."""
    reachable = {id(each): each for each in owners}
    for _ in range(3):
        reachable |= {id(each): each for owner in list(reachable.values()) for each in _held_by(owner)}
    with ExitStack() as undo:
        undo.enter_context(undisturbed(device))
        for each in reachable.values():
            if isinstance(each, random.Random) and not isinstance(each, random.SystemRandom):
                undo.callback(each.setstate, each.getstate())
            elif isinstance(each, np.random.Generator):
                undo.callback(setattr, each.bit_generator, "state", each.bit_generator.state)
            elif isinstance(each, np.random.RandomState | torch.Generator):
                generator: Any = each
                undo.callback(generator.set_state, generator.get_state())
        yield


@contextmanager
def collating(trainer: Trainer) -> Iterator[Callable[[list[int]], Any]]:
    """A function from row numbers of the training set to a batch, as upstream's loader would make it."""
    dataset, collator, kept = trainer.train_dataset, detached(trainer.data_collator), expectations(trainer).kept
    transform = dataset.format["format_kwargs"].get("transform") if isinstance(dataset, Dataset) else dataset
    if not isinstance(dataset, Dataset):
        dataset = dataset if is_stored(dataset) else detached(dataset)
    elif kept is not None:
        dataset, kept = dataset.remove_columns([name for name in dataset.column_names if name not in kept]), None
    with generators_kept(trainer.args.device, trainer.data_collator, transform):
        yield lambda numbers: collator([_only(dataset[number], kept) for number in numbers])


def _only(row: Any, kept: frozenset[str] | None) -> Any:
    """A copy of `row`, which a collator may edit in place, with the columns that the trainer would pass."""
    if not isinstance(row, dict):
        return copy.deepcopy(row)
    return copy.deepcopy({name: cell for name, cell in row.items() if kept is None or name in kept})


def preview_batches(trainer: Trainer, spread_over: int, most: int = 0) -> Iterator[Any]:
    """Batches of which the first few cover the training set. There are none where only training can make them."""
    dataset, size = trainer.train_dataset, trainer.args.train_batch_size
    if dataset is None or is_stream(dataset) or has_own_loader(trainer):
        return
    stride = max(len(dataset) // (spread_over * size), 1)
    order = chain.from_iterable(range(start, len(dataset), stride) for start in range(stride))
    for _ in range(max(spread_over, most)):
        if numbers := list(islice(order, size)):
            with step_aside_on_error("no batch could be made outside training"), collating(trainer) as collate:
                batch = collate(numbers)
            yield batch


_LARGEST_BUFFER = 1 << 20  # elements; larger ones are tables, which a pass does not write to


def _copied(value: Any) -> Any:
    if not isinstance(value, dict | list | deque | set):
        return value
    twin = copy.copy(value)
    if isinstance(twin, dict):
        twin.update({key: _copied(each) for key, each in twin.items()})
    return twin


@contextmanager
def _attributes_kept(owner: Any) -> Iterator[None]:
    """Gives `owner` copies of its containers for the length of the block, and then its own attributes back."""
    attributes, before = vars(owner), dict(vars(owner))
    attributes.update({name: _copied(each) for name, each in before.items() if not name.endswith("dataset")})
    try:
        yield
    finally:
        attributes.clear()
        attributes.update(before)


@contextmanager
def model_on_loan(model: nn.Module) -> Iterator[None]:
    """In the block each module has copies of its attributes and buffers, so that a pass leaves no trace in it."""
    with ExitStack() as undo:
        for module in list(model.modules()):
            undo.enter_context(_attributes_kept(module))
            for name, buffer in list(module._buffers.items()):
                if buffer is not None and not nn.parameter.is_lazy(buffer) and buffer.numel() <= _LARGEST_BUFFER:
                    undo.callback(module._buffers.__setitem__, name, buffer)  # a scripted module keeps them elsewhere
                    module._buffers[name] = buffer.clone()
        yield


@contextmanager
def on_loan(trainer: Trainer) -> Iterator[None]:
    """In the block the trainer is set up as for training, has no callbacks and no optimizer, and logs to no file."""
    model = trainer.model
    settings = [getattr(each, name, None) for each in model.modules() for name in ("config", "generation_config")]
    owners = {id(each): each for each in (trainer, trainer.accelerator, trainer.callback_handler, *settings)}
    with model_on_loan(model), ExitStack() as undo:
        for owner in filter(lambda each: hasattr(each, "__dict__"), owners.values()):
            undo.enter_context(_attributes_kept(owner))
        for weight in model.parameters():
            undo.callback(setattr, weight, "grad", weight.grad)
            weight.grad = None
        vars(trainer).update(state=copy.deepcopy(trainer.state), control=copy.copy(trainer.control), optimizer=None)
        vars(trainer).update(is_in_train=True, log_completions=False, _eval_dataloaders={})
        trainer.callback_handler.callbacks = []
        trainer.current_gradient_accumulation_steps = trainer.args.gradient_accumulation_steps
        _recompute_activations(trainer)
        if is_rl(trainer):
            vars(trainer).update(_buffered_inputs=None, _step=0)
        yield


def _recompute_activations(trainer: Trainer) -> None:
    """`train()` turns this on, and it decides the peak memory."""
    name = "activation_checkpointing" if hasattr(trainer.args, "activation_checkpointing") else "gradient_checkpointing"
    if getattr(trainer.args, name):
        settings = dict(getattr(trainer.args, f"{name}_kwargs") or {})
        more = {key: settings.pop(key) for key in ("every_n_layers", "offload") if key in settings and TRANSFORMERS_5}
        getattr(trainer.model, f"{name}_enable")(settings or None, **more)


def at_full_length(batch: dict[str, Any], length: int | None) -> dict[str, Any]:
    """A micro-batch of GRPO or RLOO, as if every completion had run to the limit."""
    shape = batch["completion_ids"].shape

    def grown(name: str, value: Any) -> Any:
        if not isinstance(value, torch.Tensor) or value.shape != shape or name.startswith("prompt_"):
            return value
        value = torch.cat([value, value[:, :1].expand(-1, (length or 0) - shape[1])], dim=1)
        return torch.ones_like(value) if name == "completion_mask" else value

    can_grow = length and length > shape[1] and not any(name.endswith("token_type_ids") for name in batch)
    return {name: grown(name, value) for name, value in batch.items()} if can_grow else batch
