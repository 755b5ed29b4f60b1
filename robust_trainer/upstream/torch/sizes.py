"""How many bytes the weights, the optimizer's state and a checkpoint take. In doubt, the figure is low."""

import peft
import torch

from ..kinds import Trainer
from ..transformers.language_model import without_wrappers
from . import optimizer

_MOMENTS = {"ademamix": 3, "adam": 2, "lion": 1, "rmsprop": 1, "adagrad": 1}
_COMPACT = ("galore", "apollo", "lomo")


def bytes_of(weights: list[torch.Tensor]) -> int:
    return sum(_count(each) * each.element_size() for each in weights)


def trained(trainer: Trainer) -> list[torch.Tensor]:
    return [each for each in trainer.model.parameters() if each.requires_grad]


def optimizer_bytes(trainer: Trainer) -> int:
    """Over all ranks, once every trained weight has had a step."""
    chosen = str(getattr(trainer.args.optim, "value", trainer.args.optim))
    name = chosen if trainer.optimizer is None else type(optimizer.unwrapped(trainer.optimizer)).__name__.lower()
    name = chosen if trainer.is_deepspeed_enabled else name
    if any(word in name + chosen for word in _COMPACT):
        return 0
    moments = next((count for word, count in _MOMENTS.items() if word in name), 0)
    width = 0.5 if "4bit" in name + chosen else 1 if "8bit" in name + chosen else None
    return int(moments * (width * sum(map(_count, trained(trainer))) if width else bytes_of(trained(trainer))))


def checkpoint_bytes(trainer: Trainer) -> int:
    is_adapter = isinstance(without_wrappers(trainer.model), peft.PeftModel)
    model = bytes_of(trained(trainer) if is_adapter else list(trainer.model.parameters()))
    return model + (0 if trainer.args.save_only_model else optimizer_bytes(trainer))


def in_words(size: float) -> str:
    unit, factor = next((each for each in (("GB", 1e9), ("MB", 1e6)) if size >= each[1]), ("kB", 1e3))
    return f"{size / factor:,.1f} {unit}"


def _count(weight: torch.Tensor) -> int:
    return int(getattr(weight, "ds_numel", weight.numel()))
