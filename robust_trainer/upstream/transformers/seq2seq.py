"""What the decoder of a seq2seq model is given, in training and when an evaluation generates."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from .. import user_code
from ..kinds import Trainer
from .language_model import base_model

_DEFAULT_MAX_LENGTH = 20


def first_decoder_inputs(model: Any, batch: Mapping[str, Any]) -> list[int] | None:
    """The token with which the decoder begins each row of a training batch; `None` if that is not known."""
    given = batch.get("decoder_input_ids")
    if isinstance(given, torch.Tensor) and given.ndim == 2:
        return given[:, 0].tolist()
    base = base_model(model)
    labels = batch["labels"]
    shift: Any = getattr(type(base), "prepare_decoder_input_ids_from_labels", None)
    if shift is not None and not user_code.is_users(shift):  # mBART begins with the last label, whatever that is
        return list(shift(base, labels=labels.cpu().clone())[:, 0].tolist())
    start = getattr(base.config, "decoder_start_token_id", None)
    if not isinstance(start, int):
        return None
    return [start] * len(labels)


def forced_token(model: Any, name: str) -> Any:
    """The generation config's `forced_bos_token_id` or `forced_eos_token_id`, as named."""
    return getattr(getattr(base_model(model), "generation_config", None), name, None)


class GenerationLimit(NamedTuple):
    """The most `tokens` that an evaluation generates, and the setting that would change it, as a user writes it."""

    tokens: int
    setting: str


def generation_limit(trainer: Trainer) -> GenerationLimit:
    """The limit of the latest evaluation. `max_new_tokens` wins over any `max_length`."""
    passed = getattr(trainer, "_gen_kwargs", None) or {}
    config = getattr(base_model(trainer.model), "generation_config", None)
    if tokens := passed.get("max_new_tokens"):
        return GenerationLimit(tokens=tokens, setting="max_new_tokens")
    if tokens := getattr(config, "max_new_tokens", None):
        return GenerationLimit(tokens=tokens, setting="model.generation_config.max_new_tokens")
    tokens = passed.get("max_length")
    if tokens and tokens != getattr(trainer.args, "generation_max_length", None):
        return GenerationLimit(tokens=tokens, setting="max_length")
    tokens = tokens or getattr(config, "max_length", None) or _DEFAULT_MAX_LENGTH
    return GenerationLimit(tokens=tokens, setting="generation_max_length")
