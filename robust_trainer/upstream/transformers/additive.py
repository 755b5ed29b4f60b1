"""Which of upstream's losses add up over rows, and what each row weighs in them."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from .. import unsloth, user_code
from ..kinds import Trainer, is_rl
from ..trl.batch_formats import IGNORED
from . import language_model

_KNOWN = ("Trainer", "SFTTrainer", "GRPOTrainer", "RLOOTrainer")
_LOSS_METHODS = ("compute_loss", "_compute_loss", "_get_per_token_logps_and_entropies")
_BY_ROWS, _BY_TOKENS = ("grpo", "sapo", "dr_grpo", "luspo"), ("bnpo",)
_ALREADY_SCALED = ("dapo", "cispo", "vespo")  # these divide by the tokens of the whole rollout


def obstacle(trainer: Trainer) -> str | None:
    """Why the loss of a batch may not be the weighted sum of its pieces' losses."""
    model, base = trainer.model, language_model.base_model(trainer.model)
    methods = (*_LOSS_METHODS, *(["training_step"] if model.training else []))
    owners = [cls for cls in type(trainer).__mro__ if not vars(cls).keys().isdisjoint(methods)]
    function = trainer.compute_loss_func  # the oldest GRPO puts a string here
    if unsloth.has_rewritten(trainer) or unsloth.runs_forward(model):
        return "Unsloth's losses and batches are not known to add up over rows"
    if (
        user_code.overrides(trainer, *methods)
        or any(cls.__name__ not in _KNOWN for cls in owners)
        or (callable(function) and (user_code.is_users(function) or function.__name__ != "dft_loss"))
        or language_model.target(model) is None
        or language_model.has_own_loss(model)
        or user_code.makes_the_output(base)
    ):
        return "the loss is not one that is known to add up over rows"
    if any(_normalises_over_rows(each) for each in model.modules()):
        return "BatchNorm makes the rows of a batch depend on each other"
    config = base.config.get_text_config()
    balances = any(getattr(config, name, None) for name in ("output_router_logits", "expert_capacity"))
    if balances or getattr(trainer, "aux_loss_enabled", False):
        return "the experts are balanced over the whole batch"
    if getattr(getattr(model, "active_peft_config", None), "is_prompt_learning", False):
        return "prompt learning changes which labels count"
    return _rl_obstacle(trainer) if is_rl(trainer) else None


def _normalises_over_rows(module: nn.Module) -> bool:
    return isinstance(module, nn.modules.batchnorm._BatchNorm) and (module.training or module.running_mean is None)


def _rl_obstacle(trainer: Any) -> str | None:
    kind = getattr(trainer, "loss_type", "grpo")
    if kind not in (*_BY_ROWS, *_BY_TOKENS, *_ALREADY_SCALED):
        return f"the loss type {kind} is not known to add up over rows"
    if getattr(trainer, "top_entropy_quantile", 1.0) < 1 or getattr(trainer, "_entropy_bonus_enabled", False):
        return "the entropy terms of the loss are taken over the whole batch"
    return "Liger's loss is not known to add up over rows" if getattr(trainer, "use_liger_loss", False) else None


def weight(trainer: Trainer, batch: Mapping[str, Any]) -> int | None:
    """What the loss of this batch is a mean over. `None` where it is a sum that needs no weight."""
    if is_rl(trainer):
        kind, mask = getattr(trainer, "loss_type", "grpo"), batch["completion_mask"]
        tokens = int((mask * batch.get("tool_mask", 1)).sum())
        return None if kind in _ALREADY_SCALED else tokens if kind in _BY_TOKENS else len(mask)
    labels = batch.get("shift_labels", batch["labels"])
    if language_model.target(trainer.model) == "next token" and "shift_labels" not in batch:
        labels = labels[..., 1:]
    return labels.numel() if labels.is_floating_point() else int(labels.ne(IGNORED).sum())


def metric_weight(batch: Mapping[str, Any]) -> float:
    """The tokens over which TRL takes a mean, such as the entropy."""
    mask = batch.get("completion_mask" if "completion_ids" in batch else "attention_mask")
    return float(batch["input_ids"].numel() if mask is None else mask.sum())


def document_starts(batch: Mapping[str, Any]) -> list[int]:
    """Where a single packed row can be cut without losing a label."""
    numbers, labels = batch.get("position_ids"), batch.get("labels")
    if not isinstance(numbers, torch.Tensor) or labels is None or numbers.shape != labels.shape or len(labels) != 1:
        return []
    if batch.get("attention_mask") is not None:  # then the documents attend to each other
        return []
    return [at for at in ((numbers[0] == 0) & (labels[0] == IGNORED)).nonzero().flatten().tolist() if at]


def bounds_within(batch: Mapping[str, Any], start: int, end: int) -> dict[str, torch.Tensor]:
    """Flash attention's lists of document ends, which count through all rows, for a span of the tokens."""
    lists = {name: each for name, each in batch.items() if name.startswith("cu_seq_lens") and each is not None}
    return {name: each[(each >= start) & (each <= end)] - start for name, each in lists.items()}


def has_media(batch: Mapping[str, Any]) -> bool:
    """Whether images or sounds come with the tokens. Their first dimension need not be the rows."""
    has_tokens = "input_ids" in batch or "prompt_ids" in batch
    return has_tokens and any(name.startswith(("pixel_", "image_", "input_features", "audio_")) for name in batch)
