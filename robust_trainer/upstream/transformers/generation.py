"""How to have `generate` write greedily and silently, and otherwise as the model's own generation config says."""

import copy
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from .. import peft, user_code
from .language_model import base_model, is_causal, is_seq2seq, is_text_only

_GREEDY = {
    "do_sample": False,
    "num_beams": 1,
    "num_beam_groups": 1,
    "num_return_sequences": 1,
    "length_penalty": 1.0,
    "early_stopping": False,
    "return_dict_in_generate": False,
    "output_scores": False,
    "output_logits": False,
    "output_attentions": False,
    "output_hidden_states": False,
    "disable_compile": True,
    "use_cache": True,
}
_UNSET = (
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "typical_p",
    "penalty_alpha",
    "prompt_lookup_num_tokens",
    "cache_implementation",
    "max_length",
    "forced_eos_token_id",  # it would make the guard's limit look like the model's own stop
)


def writes_text(model: Any) -> bool:
    """Whether it is one of transformers' models that generate text from text alone."""
    if not (is_causal(model) or is_seq2seq(model)) or not is_text_only(model):
        return False
    return hasattr(model, "generate") and getattr(base_model(model), "generation_config", None) is not None


def has_own_generate(model: Any) -> bool:
    """Whether generating would run a script's code."""
    return user_code.overrides(base_model(model), "generate")


def stop_strings(model: Any) -> list[str]:
    """The texts at which generation stops."""
    strings = getattr(base_model(model).generation_config, "stop_strings", None) or []
    return [strings] if isinstance(strings, str) else list(strings)


def virtual_tokens(model: Any) -> int:
    """How many positions a soft prompt takes."""
    return max((getattr(each, "num_virtual_tokens", None) or 0 for each in peft.configs(model).values()), default=0)


def cached_numbers(model: Any) -> int:
    """At most how many numbers the key-value cache holds for one token."""
    config = base_model(model).config
    return 2 * int(getattr(config, "num_hidden_layers", 1) * getattr(config, "hidden_size", 1))


@contextmanager
def greedy_settings(model: Any) -> Iterator[dict[str, Any]]:
    """Yields arguments for `generate`. In the block it gets a copy of the model's config, and prints no warning."""
    base = base_model(model)
    config = base.generation_config
    logger = logging.getLogger("transformers")
    level = logger.level
    settings = _GREEDY | dict.fromkeys(_UNSET)
    base.generation_config = copy.deepcopy(config)  # older releases edit it
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield {name: value for name, value in settings.items() if hasattr(config, name)} | {"synced_gpus": False}
    finally:
        logger.setLevel(level)
        base.generation_config = config
