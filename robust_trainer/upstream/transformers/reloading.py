"""Loads a saved model as a user would, on the devices and at the precision of the live one. It downloads nothing."""

import copy
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

import torch
import transformers
from peft import PeftConfig, PeftModel
from safetensors.torch import load_file
from torch import nn

from ...messages.check_skipped import CannotCheck
from .. import peft
from ..torch.tensors import plain_name
from . import language_model

# Whoever loads a base model for an adapter's head has to give these again.
_HEAD_SETTINGS = ("id2label", "label2id", "problem_type", "pad_token_id")


def origin_of_base(model: Any) -> str | None:
    """The name or the folder from which a user would load the model under an adapter."""
    named = (config.base_model_name_or_path for config in peft.configs(model).values())
    config = getattr(language_model.base_model(model), "config", None)
    return next(filter(None, named), None) or getattr(config, "name_or_path", None) or None


def load(live: Any, folder: Path, kept_base: Path | None) -> nn.Module:
    """The model in `folder`, or its adapter on a base that is loaded afresh. `live` is the one that was saved.

    `kept_base` is the extra file with the weights of a changed base, which is loaded as the guard's note says.
    """
    loaded: nn.Module
    with _quietly():
        if not peft.configs(live):
            loaded = _from_pretrained(live, folder, dtype="auto")
        elif (folder / transformers.CONFIG_NAME).exists():  # the script has merged the adapter
            loaded = _from_pretrained(language_model.base_model(live), folder, dtype="auto")
        else:
            loaded = _with_adapter(live, _fresh_base(live), folder, skips_init=kept_base is not None)
    _match_dtypes(loaded, live)
    if kept_base:
        loaded.load_state_dict(load_file(kept_base), strict=False)
    return cast(nn.Module, loaded.eval())


def stored_state(folder: Path) -> dict[str, torch.Tensor]:
    """The state dict that upstream saves of a model without `save_pretrained`."""
    if (file := folder / transformers.utils.SAFE_WEIGHTS_NAME).exists():
        return load_file(file)
    return dict(torch.load(folder / transformers.utils.WEIGHTS_NAME, map_location="cpu", weights_only=True))


def tensors(model: nn.Module) -> dict[str, torch.Tensor]:
    """The parameters and all buffers, also those that no save holds, by the names that a loaded model has."""
    named = [*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)]
    return {plain_name(name): tensor for name, tensor in named}


def _fresh_base(live: Any) -> Any:
    base = language_model.base_model(live)
    origin = origin_of_base(live)
    revision = getattr(base.config, "_commit_hash", None)
    config = type(base.config).from_pretrained(origin, revision=revision, local_files_only=True)
    for name in _HEAD_SETTINGS:
        if hasattr(base.config, name):
            setattr(config, name, getattr(base.config, name))
    settings = {"config": config, "revision": revision, "dtype": base.config.dtype or base.dtype}
    if getattr(base, "is_quantized", False) and not getattr(config, "quantization_config", None):
        settings["quantization_config"] = copy.deepcopy(base.config.quantization_config)
    fresh = _from_pretrained(base, origin, **settings)
    rows = _embedding_rows(base)
    if rows != _embedding_rows(fresh):  # as `AutoPeftModel` does for a tokenizer that has grown
        fresh.resize_token_embeddings(rows, mean_resizing=False)
    return fresh


def _embedding_rows(model: Any) -> int | None:
    return getattr(peft.original(language_model.embedding(model)), "num_embeddings", None)


def _with_adapter(live: Any, base: Any, folder: Path, skips_init: bool) -> Any:
    active = live.active_adapters() if callable(live.active_adapters) else live.active_adapters
    if len(active) != 1:
        raise CannotCheck("several adapters are active, and only the script knows how they are loaded")
    path = str(peft.folders(live, folder)[active[0]])
    config: Any = PeftConfig.from_pretrained(path)
    if skips_init and peft.rewritten_weights(live):
        config.init_lora_weights = True
    if isinstance(live, PeftModel):
        return PeftModel.from_pretrained(base, path, adapter_name=active[0], config=config, torch_device="cpu")
    base.load_adapter(path, adapter_name=active[0], peft_config=config)
    return base


def _from_pretrained(like: Any, origin: Path | str | None, **settings: Any) -> Any:
    """A weight of another shape does not stop the load, so that the comparison can name it."""
    return type(like).from_pretrained(
        origin,
        device_map=getattr(like, "hf_device_map", None) or {"": like.device},
        attn_implementation=language_model.attention(like),
        ignore_mismatched_sizes=True,
        local_files_only=True,
        **settings,
    )


def _match_dtypes(loaded: nn.Module, live: nn.Module) -> None:
    """Casts as the script, PEFT or TRL did. The precision is the choice of whoever loads a model."""
    wanted = tensors(live)
    for name, tensor in tensors(loaded).items():
        if name in wanted and tensor.is_floating_point() and wanted[name].is_floating_point():
            tensor.data = tensor.data.to(wanted[name].dtype)


@contextmanager
def _quietly() -> Iterator[None]:
    """Upstream's report on a load would read as if it were about the model that is trained."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        transformers.logging.set_verbosity(verbosity)
