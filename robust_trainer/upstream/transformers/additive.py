"""Which of upstream's losses add up over rows, and what each row weighs in them."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from .. import unsloth, user_code
from ..kinds import Trainer, is_rl
from ..torch.norms import BatchNorm
from ..trl.batch_formats import IGNORED
from . import language_model

_KNOWN_TRAINERS = ("Trainer", "SFTTrainer", "GRPOTrainer", "RLOOTrainer")
_LOSS_METHODS = ("compute_loss", "_compute_loss", "_get_per_token_logps_and_entropies")
_MEDIA_PREFIXES = ("pixel_", "image_", "video_", "input_features", "audio_")

# GRPO's loss types, by what they take the mean over.
_BY_ROWS = ("grpo", "sapo", "dr_grpo", "luspo")
_BY_TOKENS = ("bnpo",)
_ALREADY_SCALED = ("dapo", "cispo", "vespo")  # these divide by the tokens of the whole rollout


def obstacle(trainer: Trainer) -> str | None:
    """Why the loss of a batch may not be the weighted sum of its pieces' losses."""
    model = trainer.model
    if unsloth.has_rewritten(trainer) or unsloth.runs_forward(model):
        return "Unsloth's losses and batches are not known to add up over rows"
    if not _trainers_loss_is_known(trainer) or not _models_loss_is_known(model):
        return "the loss is not one that is known to add up over rows"
    if any(_normalises_over_rows(module) for module in model.modules()):
        return "BatchNorm makes the rows of a batch depend on each other"
    config = language_model.base_model(model).config.get_text_config()
    balances = any(getattr(config, name, None) for name in ("output_router_logits", "expert_capacity"))
    if balances or getattr(trainer, "aux_loss_enabled", False):
        return "the experts are balanced over the whole batch"
    if getattr(getattr(model, "active_peft_config", None), "is_prompt_learning", False):
        return "prompt learning changes which labels count"
    return _rl_obstacle(trainer) if is_rl(trainer) else None


def _trainers_loss_is_known(trainer: Trainer) -> bool:
    methods = list(_LOSS_METHODS)
    if trainer.model.training:
        methods.append("training_step")
    if user_code.overrides(trainer, *methods):
        return False
    definers = [cls for cls in type(trainer).__mro__ if any(method in vars(cls) for method in methods)]
    if any(cls.__name__ not in _KNOWN_TRAINERS for cls in definers):
        return False
    function = trainer.compute_loss_func
    if not callable(function):  # the oldest GRPO puts a string here
        return True
    return not user_code.is_users(function) and function.__name__ == "dft_loss"


def _models_loss_is_known(model: nn.Module) -> bool:
    if language_model.target(model) is None or language_model.has_own_loss(model):
        return False
    return not user_code.makes_the_output(language_model.base_model(model))


def _normalises_over_rows(module: nn.Module) -> bool:
    return isinstance(module, BatchNorm) and (module.training or module.running_mean is None)


def _rl_obstacle(trainer: Any) -> str | None:
    kind = getattr(trainer, "loss_type", "grpo")
    if kind not in (*_BY_ROWS, *_BY_TOKENS, *_ALREADY_SCALED):
        return f"the loss type {kind} is not known to add up over rows"
    if getattr(trainer, "top_entropy_quantile", 1.0) < 1 or getattr(trainer, "_entropy_bonus_enabled", False):
        return "the entropy terms of the loss are taken over the whole batch"
    if getattr(trainer, "use_liger_loss", False):
        return "Liger's loss is not known to add up over rows"
    return None


def weight(trainer: Trainer, batch: Mapping[str, Any]) -> int | None:
    """What the loss of this batch is a mean over. `None` where it is a sum that needs no weight."""
    if is_rl(trainer):
        kind = getattr(trainer, "loss_type", "grpo")
        mask = batch["completion_mask"]
        if kind in _ALREADY_SCALED:
            return None
        if kind in _BY_TOKENS:
            return int((mask * batch.get("tool_mask", 1)).sum())
        return len(mask)
    labels = batch.get("shift_labels", batch["labels"])
    if language_model.target(trainer.model) == "next token" and "shift_labels" not in batch:
        labels = labels[..., 1:]
    if labels.is_floating_point():
        return int(labels.numel())
    return int(labels.ne(IGNORED).sum())


def metric_weight(batch: Mapping[str, Any]) -> float:
    """The tokens over which TRL takes a mean, such as the entropy."""
    mask = batch.get("completion_mask" if "completion_ids" in batch else "attention_mask")
    if mask is None:
        return float(batch["input_ids"].numel())
    return float(mask.sum())


def document_starts(batch: Mapping[str, Any]) -> list[int]:
    """Where a single packed row can be cut without losing a label."""
    positions = batch.get("position_ids")
    labels = batch.get("labels")
    if not isinstance(positions, torch.Tensor) or labels is None or positions.shape != labels.shape or len(labels) != 1:
        return []
    if batch.get("attention_mask") is not None:  # then the documents attend to each other
        return []
    is_start = (positions[0] == 0) & (labels[0] == IGNORED)
    return [start for start in is_start.nonzero().flatten().tolist() if start > 0]


def bounds_within(batch: Mapping[str, Any], start: int, end: int) -> dict[str, torch.Tensor]:
    """Flash attention's lists of document ends, which count through all rows, for a span of the tokens."""
    lists = {name: ends for name, ends in batch.items() if name.startswith("cu_seq_lens") and ends is not None}
    return {name: ends[(ends >= start) & (ends <= end)] - start for name, ends in lists.items()}


def has_media(batch: Mapping[str, Any]) -> bool:
    """Whether images or sounds come with the tokens. Their first dimension need not be the rows."""
    has_tokens = "input_ids" in batch or "prompt_ids" in batch
    return has_tokens and any(map(is_media, batch))


def is_media(name: str) -> bool:
    """Whether the input of this name belongs to images or sounds."""
    return name.startswith(_MEDIA_PREFIXES)
