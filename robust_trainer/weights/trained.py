"""Which of a model's weights a save must hold, because nothing else can bring them back."""

from collections.abc import Mapping

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from ..upstream import peft
from ..upstream.engines import engine_of
from ..upstream.kinds import Trainer
from ..upstream.torch import optimizer
from ..upstream.torch.tensors import plain_name
from ..upstream.transformers import loading


def irreplaceable(trainer: Trainer, weights: Mapping[str, torch.Tensor]) -> list[str]:
    """The names of those that are or were trained, and of a new head that an adapter has learnt to work with."""
    held = set() if engine_of(trainer).takes_model_apart else set(map(id, optimizer.held_weights(trainer)))
    left_out = held and any(each.requires_grad and id(each) not in held for each in weights.values())
    held = held if left_out and not optimizer.may_act_at_a_distance(trainer) else set()
    new = loading.newly_initialised(trainer.model) if peft.configs(trainer.model) else []
    in_use = {id(each) for name, each in weights.items() if not peft.is_replaced(name)}
    others = set(map(id, (*optimizer.stepped_weights(trainer), *new))) & in_use
    return [
        name
        for name, each in weights.items()
        if id(each) in others or (each.requires_grad and id(each) in in_use and (not held or id(each) in held))
    ]


def batches_tracked(model: nn.Module) -> dict[str, int]:
    """How many batches have gone into the statistics of each BatchNorm layer. Those learn without a gradient."""
    counts = {
        plain_name(name): each.num_batches_tracked
        for name, each in model.named_modules()
        if isinstance(each, _BatchNorm) and each.num_batches_tracked is not None
    }
    return {name: int(count) for name, count in counts.items() if not count.is_meta}


def moved_statistics(model: nn.Module, before: Mapping[str, int]) -> list[str]:
    moved = [
        name for name, count in (batches_tracked(model) if before else {}).items() if count != before.get(name, count)
    ]
    return [f"{name}.{buffer}" for name in moved for buffer in ("running_mean", "running_var")]
