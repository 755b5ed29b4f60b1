"""The layouts in which TRL's RL and preference trainers collate a batch, translated for reading one."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.nn.functional import pad

IGNORED = -100  # the label that upstream's losses skip


def prompts(batch: Any) -> list[Any] | None:
    """The prompts of an online trainer's batch, which is a list of uncollated rows; `None` for another batch."""
    is_rows = isinstance(batch, list) and all(isinstance(row, Mapping) and "prompt" in row for row in batch)
    if not is_rows:
        return None
    return [row["prompt"] for row in batch]


def labelled(batch: Any) -> list[Any]:
    """A preference batch as one or two with `input_ids`, `attention_mask` and `labels`; any other batch as it is."""
    keys = set(batch) if isinstance(batch, Mapping) else set()
    if {"input_ids", "attention_mask", "completion_mask"} <= keys and "labels" not in keys:
        return [_rows(batch["input_ids"], batch["attention_mask"], batch["completion_mask"])]
    if {"completion_input_ids", "completion_attention_mask", "completion_labels"} <= keys:  # the oldest KTO
        return [{name: batch[f"completion_{name}"] for name in ("input_ids", "attention_mask", "labels")}]
    if {"prompt_input_ids", "chosen_input_ids", "rejected_input_ids"} <= keys and "chosen_labels" not in keys:
        return [_after_prompt(batch, side) for side in ("chosen", "rejected")]  # the oldest DPO
    return [batch]


def token_rows(batch: Any) -> tuple[torch.Tensor, torch.Tensor] | None:
    """The ids that the model gets, a row for each sequence, and which of them are no padding."""
    if not isinstance(batch, Mapping):
        return None
    if "input_ids" not in batch and {"prompt_ids", "completion_ids"} <= batch.keys():
        batch = {
            name: torch.cat([batch[f"prompt_{part}"], batch[f"completion_{part}"]], dim=1)
            for name, part in (("input_ids", "ids"), ("attention_mask", "mask"))
        }
    all_ids = []
    masks = []
    for part in labelled(batch):
        ids = part.get("input_ids")
        mask = part.get("attention_mask")
        if not isinstance(ids, torch.Tensor) or ids.dim() != 2:
            return None
        all_ids.append(ids)
        if isinstance(mask, torch.Tensor) and mask.shape == ids.shape:
            masks.append(mask != 0)
        else:
            masks.append(torch.ones_like(ids, dtype=torch.bool))
    return _stacked(all_ids), _stacked(masks)


def _stacked(parts: list[torch.Tensor]) -> torch.Tensor:
    """The rows of all parts, padded with zeros to the widest."""
    width = max(part.shape[1] for part in parts)
    return torch.cat([pad(part, (0, width - part.shape[1])) for part in parts])


def shape(batch: Any) -> tuple[int, int]:
    """The rows of a batch and the tokens in each; 0 for what it does not tell."""
    if (rows := token_rows(batch)) is not None:
        ids, _ = rows
        return len(ids), ids.shape[1]
    if isinstance(batch, Mapping):
        for value in batch.values():
            if isinstance(value, torch.Tensor) and value.dim():
                return len(value), 0
    return 0, 0


def prompt_part(batch: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """The prompts of a batch that GRPO or RLOO has generated."""
    return {"input_ids": batch["prompt_ids"], "attention_mask": batch["prompt_mask"]}


def at_full_length(batch: dict[str, Any], length: int | None) -> dict[str, Any]:
    """A micro-batch of GRPO or RLOO, as if every completion had run to the limit."""
    old_shape = batch["completion_ids"].shape
    missing = (length or 0) - old_shape[1]
    if missing <= 0 or any(name.endswith("token_type_ids") for name in batch):
        return batch

    def grown(name: str, value: Any) -> Any:
        if not isinstance(value, torch.Tensor) or value.shape != old_shape or name.startswith("prompt_"):
            return value
        value = torch.cat([value, value[:, :1].expand(-1, missing)], dim=1)
        if name == "completion_mask":
            return torch.ones_like(value)
        return value

    return {name: grown(name, value) for name, value in batch.items()}


def _after_prompt(batch: Mapping[str, torch.Tensor], side: str) -> dict[str, torch.Tensor]:
    prompt_mask = batch["prompt_attention_mask"]
    answer_mask = batch[f"{side}_attention_mask"]
    ids = torch.cat([batch["prompt_input_ids"], batch[f"{side}_input_ids"]], dim=1)
    attended = torch.cat([prompt_mask, answer_mask], dim=1)
    supervised = torch.cat([torch.zeros_like(prompt_mask), answer_mask], dim=1)
    return _rows(ids, attended, supervised)


def _rows(ids: torch.Tensor, attended: torch.Tensor, supervised: torch.Tensor) -> dict[str, torch.Tensor]:
    return {"input_ids": ids, "attention_mask": attended, "labels": ids.masked_fill(supervised == 0, IGNORED)}
