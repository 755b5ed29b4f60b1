"""Digests of the models as `train()` finds them: their weights, and how they are set up."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from ..upstream import peft
from ..upstream.kinds import Trainer
from ..upstream.torch.tensors import plain_name
from ..upstream.transformers import language_model, pretrained, unloaded
from . import digests
from .digests import Unknown

_RANDOM_HALF_OF_LORA = ("lora_A", "lora_embedding_B")  # the other half starts at 0, so these change no output
_ABOUT_THE_FILES = ("name_or_path", "transformers_version", "peft_version")  # the endings of a config's keys


def models(trainer: Trainer) -> list[nn.Module]:
    """The model that is trained, and then its reference, its teacher and its reward models."""
    held = [trainer.model, *vars(trainer).values(), *getattr(trainer, "reward_funcs", ())]
    return list({id(each): each for each in held if isinstance(each, nn.Module)}.values())


def weights_digest(model: nn.Module, was_seeded: bool) -> str:
    """A script that sets no seed draws a new head or adapter at each launch, so there these do not count."""
    tensors = dict(_tensors(model))
    if any(tensor.is_meta for tensor in tensors.values()):
        raise Unknown("some starting weights are not in memory, so they cannot be compared")
    if not was_seeded:
        tensors = _without_new_ones(model, tensors)
    return digests.of_settings({name: digests.of_tensor(tensor) for name, tensor in tensors.items()})


def settings_digest(model: nn.Module) -> str:
    """Of its configs, of which weights are trained, and of each layer's class and numbers, such as its dropout."""
    configs = list(peft.configs(model).values())
    config = getattr(language_model.base_model(model), "config", None)
    settings = [vars(each) for each in configs]
    if config is not None and hasattr(config, "to_dict"):
        settings.append(config.to_dict())
    return digests.of_settings(
        [
            [{key: value for key, value in each.items() if not key.endswith(_ABOUT_THE_FILES)} for each in settings],
            [weight.requires_grad for weight in model.parameters()],
            [(type(module).__name__, _numbers_of(module)) for module in model.modules()],
        ]
    )


def _numbers_of(module: nn.Module) -> dict[str, Any]:
    return {name: value for name, value in vars(module).items() if type(value) in (int, float)}


def _tensors(model: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if not nn.parameter.is_lazy(tensor):
            yield plain_name(name), tensor


def _without_new_ones(model: nn.Module, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    kept = {name: each for name, each in tensors.items() if not any(half in name for half in _RANDOM_HALF_OF_LORA)}
    if not pretrained.origin(model):
        return kept
    new = set(unloaded.weights_not_loaded(model))
    kept = {name: tensor for name, tensor in kept.items() if peft.short_name(name) not in new}
    published = pretrained.published_vocabulary(model)
    size = language_model.vocabulary(model)
    if published and size and size > published:
        kept |= {name: tensor[:published] for name, tensor in kept.items() if tensor.shape[:1] == (size,)}
    return kept
