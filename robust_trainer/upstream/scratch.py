"""Lets a trainer run its model, and puts everything back afterwards."""

import copy
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from .kinds import Trainer, is_rl
from .versions import TRANSFORMERS_5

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
