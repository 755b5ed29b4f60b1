"""This rank's plain view of tensors that an engine has sharded, quantized or offloaded.

Notices edits of a model's structure at a cost that every step can bear, which a walk through the model is not.
"""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import nn
from torch.distributed.tensor import DTensor

_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_WRAPPERS = re.compile(r"(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")


def local(tensor: torch.Tensor) -> torch.Tensor:
    """The shard that this rank holds."""
    if isinstance(tensor, DTensor):
        with torch.no_grad():
            return tensor.to_local()
    shard = getattr(tensor, "ds_tensor", None)
    return tensor if shard is None else shard


def as_real(tensor: torch.Tensor) -> torch.Tensor:
    """A complex tensor as pairs of floats; any other as it is."""
    return torch.view_as_real(tensor.detach().resolve_conj()) if tensor.is_complex() else tensor


def readable(tensor: torch.Tensor) -> torch.Tensor | None:
    """This rank's values as plain floats, without a copy; `None` for integer, quantized, empty and meta tensors."""
    if getattr(tensor, "quant_state", None) is not None:  # bitsandbytes may store packed bits in a float dtype
        return None
    values = as_real(local(tensor))
    plain = type(values) in (nn.Parameter, torch.Tensor) or type(values := values.detach()) is torch.Tensor
    if plain and values.dtype in _FLOATS and values.layout is torch.strided and not values.is_meta and values.numel():
        return values
    return None


def plain_name(name: str) -> str:
    """A module's or tensor's name without the parts that wrappers insert."""
    return _WRAPPERS.sub("", name + ".")[:-1] if "_mod" in name else name


def saved_adapter_name(name: str, model: nn.Module) -> str:
    """The name under which PEFT saves a weight: without that of its adapter."""
    left_out = {"modules_to_save", *getattr(model, "peft_config", ())}
    return ".".join(part for part in name.split(".") if part not in left_out)


@contextmanager
def parameters_kept(model: nn.Module) -> Iterator[None]:
    """Lets a loader change values only. PEFT's also replaces parameters, casts them, and decides which are trained."""
    before = [
        (module, name, weight, weight.dtype, weight.requires_grad)
        for module in model.modules()
        for name, weight in module._parameters.items()
        if weight is not None
    ]
    yield
    for module, name, weight, dtype, trained in before:
        loaded = module._parameters.get(name)
        if loaded is not None and (loaded is not weight or loaded.dtype != dtype) and loaded.shape == weight.shape:
            weight.data = loaded.data.to(weight.device, dtype)
            module._parameters[name] = weight
        weight.requires_grad_(trained)


def is_compiled(model: nn.Module) -> bool:
    """Whether any part of the model runs through `torch.compile`."""
    return any("_orig_mod" in each._modules or each._compiled_call_impl is not None for each in model.modules())


def saved_buffers(model: nn.Module) -> Iterator[tuple[nn.Module, str]]:
    """The owner and the name of each buffer that belongs in a checkpoint."""
    for module in model.modules():
        for name, buffer in module._buffers.items():
            if buffer is not None and name not in module._non_persistent_buffers_set:
                yield module, name


def named_weights(model: nn.Module) -> dict[str, torch.Tensor]:
    """The parameters and saved buffers that hold numbers. Unlike `state_dict`, it gathers nothing and runs no hook."""
    found: dict[int, tuple[str, torch.Tensor]] = {}  # by identity, so that tied weights appear once
    for prefix, module in model.named_modules():
        for name, tensor in (*module._parameters.items(), *module._buffers.items()):
            is_left_out = name in module._non_persistent_buffers_set or (name == "weight" and _is_packed(module))
            if tensor is not None and not is_left_out:
                found.setdefault(id(tensor), (plain_name(f"{prefix}.{name}" if prefix else name), tensor))
    return dict(found.values())


def packed_weights(model: nn.Module) -> set[str]:
    """The names of 4-bit weights."""
    return {plain_name(f"{name}.weight") for name, each in model.named_modules() if _is_packed(each)}


def _is_packed(layer: nn.Module) -> bool:
    """FSDP stores the bits of a 4-bit weight as floats, and then only the layer knows what they are."""
    return vars(layer).get("quant_state") is not None


def replicated(model: nn.Module) -> dict[str, torch.Tensor]:
    """The float parameters that data-parallel ranks keep equal. DeepSpeed's experts and what DDP ignores are not."""
    ignored = set(getattr(model, "_ddp_params_and_buffers_to_ignore", ()))
    shared = (
        (plain_name(name), readable(each))
        for name, each in model.named_parameters()
        if name not in ignored and getattr(each, "allreduce", True)
    )
    return {name: values for name, values in shared if values is not None}


def all_weights(model: nn.Module) -> dict[str, torch.Tensor]:
    """Like `named_weights`, with tied weights under each of their names, and without FSDP's flat ones."""
    return {
        plain_name(f"{prefix}.{name}" if prefix else name): tensor
        for prefix, module in model.named_modules(remove_duplicate=False)
        for name, tensor in (*module._parameters.items(), *module._buffers.items())
        if tensor is not None and name not in module._non_persistent_buffers_set and name != "_flat_param"
    }


def state_of(model: nn.Module) -> dict[str, torch.Tensor]:
    """The weights themselves, under the names that the libraries' own hooks give them in a state dict."""
    state = model.state_dict(keep_vars=True)
    return {plain_name(name): each for name, each in state.items() if isinstance(each, torch.Tensor)}


def identity(tensor: torch.Tensor) -> Hashable:
    """The same for tensors that share their values."""
    values = readable(tensor)
    if values is None or not values.data_ptr():  # XLA gives every tensor the address 0
        return id(tensor)
    return values.device, values.data_ptr(), values.shape, values.stride()


def aliases(weights: Mapping[str, torch.Tensor]) -> dict[str, list[str]]:
    """For each name, all those that share its values."""
    groups = defaultdict(list)
    for name, each in weights.items():
        groups[identity(each)].append(name)
    return {name: names for names in groups.values() for name in names}


def leading_values(tensor: torch.Tensor) -> torch.Tensor | None:
    """This rank's shard, if the flattened whole begins with it, as it does on the first rank under FSDP and ZeRO-3."""
    by_rows = all(each.is_replicate() or each.is_shard(0) for each in getattr(tensor, "placements", ()))
    is_first = not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0
    values = readable(tensor)
    return values.flatten() if values is not None and by_rows and is_first else None


def edit_counts(values: Iterable[object]) -> list[int]:
    """How often each tensor among `values` was changed in place."""
    return [each._version for each in values if isinstance(each, torch.Tensor) and not each.is_inference()]


class Outline:
    """Which modules a model had, and how many parameters and buffers each of them held."""

    def __init__(self, model: nn.Module) -> None:
        modules = list(model.modules())
        children = [each._modules for each in modules if isinstance(each._modules, dict)]  # a scripted one's are fixed
        tensors = [table for each in modules for table in (each._parameters, each._buffers)]
        self._empty = [each for each in (*children, *tensors) if isinstance(each, dict) and not each]
        self._children, self._tensors = list(filter(len, children)), list(filter(len, tensors))
        self._children_then, self._counts = [dict(each) for each in self._children], [*map(len, self._tensors)]
        self._parameters = [each._parameters for each in modules if len(each._parameters)]

    def is_current(self) -> bool:
        return (
            not any(self._empty)
            and self._children == self._children_then
            and [*map(len, self._tensors)] == self._counts
        )

    def parameters(self) -> list[nn.Parameter]:
        """Those that the modules hold now. A tied one appears in each of its places."""
        return [each for table in self._parameters for each in table.values() if each is not None]
