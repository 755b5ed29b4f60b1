"""How many bytes the weights, the optimizer's state and a checkpoint take. In doubt, the figure is low."""

import peft
import torch

from ..kinds import Trainer
from ..transformers.language_model import without_wrappers
from ..trl import synced_reference
from . import optimizer

# Each is keyed by a word in the optimizer's name.
_STATES_PER_VALUE = {"ademamix": 3, "adam": 2, "lion": 1, "rmsprop": 1, "adagrad": 1}
_BYTES_PER_STATE = {"4bit": 0.5, "8bit": 1}  # the others take as many as the weight
_WITH_LITTLE_STATE = ("galore", "apollo", "lomo")


def element_count(weight: torch.Tensor, gathered: torch.Tensor | None = None) -> int:
    """The number of values over all ranks. ZeRO-3 tells it; otherwise it is that of the `gathered` weight, if any."""
    whole = weight if gathered is None else gathered
    return int(getattr(weight, "ds_numel", whole.numel()))


def bytes_of(weights: list[torch.Tensor]) -> int:
    """The size of these weights over all ranks."""
    return sum(element_count(weight) * weight.element_size() for weight in weights)


def trained(trainer: Trainer) -> list[torch.Tensor]:
    """The model's weights that require a gradient."""
    return [weight for weight in trainer.model.parameters() if weight.requires_grad]


def optimizer_bytes(trainer: Trainer) -> int:
    """The size of the optimizer's state over all ranks, once every trained weight has had a step."""
    setting = str(getattr(trainer.args.optim, "value", trainer.args.optim))
    name = setting
    if trainer.optimizer is not None and not trainer.is_deepspeed_enabled:
        name = type(optimizer.unwrapped(trainer.optimizer)).__name__.lower()
    both_names = name + setting
    if any(word in both_names for word in _WITH_LITTLE_STATE):
        return 0
    states = next((count for word, count in _STATES_PER_VALUE.items() if word in name), 0)
    for word, size in _BYTES_PER_STATE.items():
        if word in both_names:
            return int(states * size * sum(map(element_count, trained(trainer))))
    return states * bytes_of(trained(trainer))


def checkpoint_bytes(trainer: Trainer) -> int:
    """The size of one checkpoint."""
    if isinstance(without_wrappers(trainer.model), peft.PeftModel):
        size = bytes_of(trained(trainer))
    else:
        size = bytes_of(list(trainer.model.parameters()))
    if not trainer.args.save_only_model:
        size += optimizer_bytes(trainer) + bytes_of(list(synced_reference.weights(trainer).values()))
    return size


def in_words(size: float) -> str:
    """A number of bytes for a message, such as "1.5 GB"."""
    for unit, factor in (("GB", 1e9), ("MB", 1e6)):
        if size >= factor:
            return f"{size / factor:,.1f} {unit}"
    return f"{size / 1e3:,.1f} kB"
