"""What PEFT does to a model, and which of its weights it saves."""

import re
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import peft
import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.other import AuxiliaryTrainingWrapper
from torch import nn
from torch.distributed.tensor import DTensor

from . import user_code
from .torch.tensors import local, plain_name, saved_adapter_name
from .transformers import pretrained
from .transformers.language_model import base_model, embedding, output_layer, without_wrappers

PREFIX = "base_model.model."
_PREFIXES = re.compile(rf"^({re.escape(PREFIX)})+")
_WRAPPER_PARTS = re.compile(r"\.(base_layer|original_module|token_adapter)(?=\.|$)")
_CONVERTIBLE_INITS = ("pissa", "olora", "corda", "astra", "lora_ga")  # a save can turn these into a plain LoRA
_REWRITING_INITS = (*_CONVERTIBLE_INITS, "loftq")  # these change the layers that they adapt
_REPEATABLE_INITS = ("pissa", "olora")  # these need no data and no random numbers, so a load does the same again
_MOST_CACHED_ADAPTERS = 8
_RENAMINGS: dict[tuple[Any, ...], dict[str, str]] = {}  # a cache: for each adapter, the live name of each stored one


def configs(model: Any) -> Mapping[str, Any]:
    """The adapters that a save writes in place of the model, by name. A merged model may still have old ones."""
    model = without_wrappers(model)
    saves_adapters = isinstance(model, peft.PeftModel) or getattr(model, "_hf_peft_config_loaded", False)
    return model.peft_config if saves_adapters else {}


def is_layer(module: nn.Module) -> bool:
    """Whether this is a layer together with its adapters."""
    return isinstance(module, BaseTunerLayer)


def is_prefix(model: nn.Module, name: str) -> bool:
    """Whether this module is part of a learnt prefix, which reaches the model through its cache of keys and values."""
    encoders = (path for path, module in model.named_modules() if isinstance(module, peft.PrefixEncoder))
    return any(name.startswith(f"{path}.") for path in encoders)


def is_wrapper(module: nn.Module | None) -> bool:
    """Whether PEFT has put this around a layer: for an adapter, a trained copy, or trained rows."""
    return isinstance(module, BaseTunerLayer | AuxiliaryTrainingWrapper)


def original(module: Any) -> Any:
    """The layer that was there before PEFT."""
    while is_wrapper(module):
        module = module.get_base_layer() if is_layer(module) else module.original_module
    return module


def is_replaced(name: str) -> bool:
    """Whether this weight lies idle beside the copy that `modules_to_save` trains."""
    return ".original_module." in name


def is_adapted(name: str) -> bool:
    """Whether this is a weight of the base to which an adapter adds, and into which it can be merged."""
    return ".base_layer." in name


def trained_rows(module: nn.Module) -> set[int] | None:
    """The rows of an embedding or a head that `trainable_token_indices` trains; `None` if it is not in use."""
    tables = [vars(part)["token_indices"] for part in module.modules() if "token_indices" in vars(part)]
    if not tables:
        return None
    return {int(row) for table in tables for rows in table.values() for row in rows}


def short_name(name: str) -> str:
    """A name as the model had it before PEFT."""
    return _WRAPPER_PARTS.sub("", _PREFIXES.sub("", plain_name(name)))


def module_names(model: Any) -> dict[str, bool]:
    """The names that a PEFT config can refer to, and whether each has been wrapped."""
    names = {}
    wrapper = None  # the latest, whose own parts are left out
    for name, module in base_model(model).named_modules():
        if wrapper is not None and name.startswith(f"{wrapper}."):
            continue
        names[short_name(name)] = is_wrapper(module)
        if is_wrapper(module):
            wrapper = name
    return names


def is_wrapped_twice(model: Any) -> bool:
    """Whether a `PeftModel` holds another. A soft prompt on top of an adapter is a way to use both, and is none."""
    model = without_wrappers(model)
    if not isinstance(model, peft.PeftModel) or model.active_peft_config.is_prompt_learning:
        return False
    return isinstance(without_wrappers(model.get_base_model()), peft.PeftModel)


def as_saved(model: Any, adapter: str, state: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """One adapter's tensors among `state`, under the names for which PEFT's loader looks. Embeddings are not added.

    Mostly PEFT only renames, and takes as long as a save for that, so such renamings are cached.
    """
    model = without_wrappers(model)
    key = (adapter, type(model), repr(configs(model)[adapter]), frozenset(state))
    if key in _RENAMINGS:
        return {stored: state[name] for stored, name in _RENAMINGS[key].items()}

    # PEFT would gather a DTensor, and wait for ranks that are not there.
    shards = {name: local(tensor) if isinstance(tensor, DTensor) else tensor for name, tensor in state.items()}
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        saved = peft.get_peft_model_state_dict(model, dict(shards), adapter, save_embedding_layers=False)
    is_from_peft = bool(saved)
    if not is_from_peft:  # it does not know its own weights by their plain names, if a part of the model is compiled
        saved = {saved_adapter_name(name, model): tensor for name, tensor in shards.items() if owns(name, adapter)}
    saved = {_stored_name(model, name): tensor for name, tensor in saved.items()}

    names_by_id = {id(tensor): name for name, tensor in shards.items()}
    renaming = {stored: names_by_id[id(tensor)] for stored, tensor in saved.items() if id(tensor) in names_by_id}
    if is_from_peft and len(renaming) == len(saved):
        if len(_RENAMINGS) >= _MOST_CACHED_ADAPTERS:
            _RENAMINGS.clear()
        _RENAMINGS[key] = renaming
    return saved | {stored: state[name] for stored, name in renaming.items()}


def base_names(model: Any, names: Iterable[str]) -> dict[str, str]:
    """The names of the base model's weights, by those under which PEFT's loader takes them from an adapter's file."""
    adapters = set(configs(model))
    return {_stored_name(model, name): name for name in names if adapters.isdisjoint(name.split("."))}


def _stored_name(model: Any, name: str) -> str:
    if isinstance(model, peft.PeftModel):
        return loaded_name(name)
    return PREFIX + loaded_name(name)


def folders(model: Any, folder: Path) -> dict[str, Path]:
    """The adapters that a save writes, and where. Without a `PeftModel`, only the active one is."""
    if not isinstance(model, peft.PeftModel):
        return {model.active_adapters()[0]: folder}
    return {name: folder if name == "default" else folder / name for name in model.peft_config}


def why_unprovable(model: Any, sharded: bool, own_writer: bool) -> str | None:
    """Why what is saved of an adapter cannot be compared with the live one."""
    if encoders := list(getattr(model, "prompt_encoder", nn.Identity()).modules())[1:]:
        has_dropout = any(isinstance(module, nn.RNNBase) and module.dropout for module in encoders)
        if sharded or has_dropout or user_code.intercepts_passes(encoders):
            return "PEFT saves what the prompt encoder computes, and that cannot be computed again here"
    inits = [str(getattr(config, "init_lora_weights", "")) for config in configs(model).values()]
    if own_writer and any(init.startswith(_CONVERTIBLE_INITS) for init in inits):
        return "the script may convert the adapter to a plain LoRA"
    return None


def rewritten_weights(model: Any) -> dict[str, str]:
    """The base's weights that an adapter's initialisation has changed, each with that `init_lora_weights`."""
    inits = {name: str(getattr(config, "init_lora_weights", "")).lower() for name, config in configs(model).items()}
    inits = {name: init for name, init in inits.items() if init.startswith(_REWRITING_INITS)}
    if not inits:
        return {}
    return {
        plain_name(f"{path}.base_layer.weight"): init
        for path, layer in without_wrappers(model).named_modules()
        for adapter, init in inits.items()
        if is_layer(layer) and adapter in getattr(layer, "lora_A", ())
    }


def is_repeatable(init: str) -> bool:
    """Whether PEFT's loader changes a base in the same way as this initialisation has."""
    return init in _REPEATABLE_INITS


def is_merged(model: nn.Module) -> bool:
    """Whether an adapter has been added to the base's weights, and can still be taken out."""
    return any(layer.merged for layer in model.modules() if isinstance(layer, BaseTunerLayer))


def name_in_base(model: Any, name: str) -> str:
    """A weight's name in the base model's own files. A learnt prompt puts one wrapper less around it than LoRA."""
    if isinstance(model, peft.PeftModel) and model.active_peft_config.is_prompt_learning:
        return plain_name(name).removeprefix("base_model.")
    return short_name(name)


def loaded_name(name: str) -> str:
    """A tensor's name in a model that was loaded afresh, and wrapped once."""
    return _PREFIXES.sub(PREFIX, plain_name(name))


def owns(name: str, adapter: str) -> bool:
    """Whether a weight belongs to this adapter."""
    return adapter in name.split(".")


def saved_weights(model: Any, weights: Mapping[str, torch.Tensor]) -> list[torch.Tensor]:
    """Those of `weights` that a save of the adapters will hold, in some form."""
    saved = folders(model, Path())
    found = [weight for name, weight in weights.items() if any(owns(name, adapter) for adapter in saved)]
    for adapter in saved:
        if not configs(model)[adapter].is_prompt_learning:  # it would run the prompt encoder
            found += as_saved(model, adapter, weights).values()
    return found + _embeddings_saved(model)


def _embeddings_saved(model: Any) -> list[torch.Tensor]:
    """PEFT adds the embeddings to an adapter if they are among its targets, or have been resized."""
    layers = [layer for layer in (embedding(model), output_layer(model)) if layer is not None]
    saved = [layer for layer in layers if is_layer(layer)]
    if not saved and _is_resized(model):
        saved = layers
    return [weight for layer in saved for weight in layer.parameters()]


def _is_resized(model: Any) -> bool:
    config = getattr(base_model(model), "config", None)
    if not getattr(config, "name_or_path", None):
        return False
    return pretrained.published_vocabulary(model) not in (None, getattr(config, "vocab_size", None))
