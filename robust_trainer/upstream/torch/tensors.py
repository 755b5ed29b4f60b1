"""A model's tensors as this rank holds them, whether an engine has sharded, quantized, wrapped or offloaded them."""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import nn
from torch.distributed.tensor import DTensor

_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_WRAPPER_ATTRIBUTES = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")
_WRAPPERS = re.compile("|".join(rf"{attribute}\." for attribute in _WRAPPER_ATTRIBUTES))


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
    if type(values) not in (nn.Parameter, torch.Tensor):
        values = values.detach()  # a mere subclass of Parameter gives a plain tensor, and a quantized one does not
        if type(values) is not torch.Tensor:
            return None
    if values.dtype in _FLOATS and values.layout is torch.strided and not values.is_meta and values.numel():
        return values
    return None


def plain_name(name: str) -> str:
    """A module's or tensor's name without the parts that wrappers insert."""
    return _WRAPPERS.sub("", f"{name}.")[:-1]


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
    return any("_orig_mod" in module._modules or module._compiled_call_impl is not None for module in model.modules())


def has_gradient_hooks(model: nn.Module) -> bool:
    """Whether a hook runs when a weight's gradient is complete, as one does that updates during the backward pass."""
    return any(weight._post_accumulate_grad_hooks for weight in model.parameters())


def saved_buffers(model: nn.Module) -> Iterator[tuple[nn.Module, str]]:
    """The owner and the name of each buffer that belongs in a checkpoint."""
    for module in model.modules():
        for name, buffer in module._buffers.items():
            if buffer is not None and name not in module._non_persistent_buffers_set:
                yield module, name


def buffer_of(module: nn.Module, name: str) -> torch.Tensor | None:
    """The module's buffer of this name, if it has one with values."""
    if name not in module._buffers:  # a scripted module's table has no `get`
        return None
    buffer = module._buffers[name]
    if buffer is None or nn.parameter.is_lazy(buffer):
        return None
    return buffer


@torch.no_grad()
def copy_all(sources: list[torch.Tensor], targets: list[torch.Tensor]) -> None:
    """Copies each source into its target, by one fused kernel for each dtype and device."""
    groups = defaultdict(list)
    for index, source in enumerate(sources):
        groups[source.dtype, source.device].append(index)
    for indices in groups.values():
        torch._foreach_copy_([targets[index] for index in indices], [sources[index] for index in indices])


def named_weights(model: nn.Module) -> dict[str, torch.Tensor]:
    """The parameters and saved buffers that hold numbers. Unlike `state_dict`, it gathers nothing and runs no hook."""
    found: dict[int, tuple[str, torch.Tensor]] = {}  # by identity, so that tied weights appear once
    for prefix, module in model.named_modules():
        for name, tensor in _saved_tensors(module):
            if not (name == "weight" and _is_packed(module)):
                found.setdefault(id(tensor), (_full_name(prefix, name), tensor))
    return dict(found.values())


def all_weights(model: nn.Module) -> dict[str, torch.Tensor]:
    """Like `named_weights`, with tied weights under each of their names, and without FSDP's flat ones."""
    return {
        _full_name(prefix, name): tensor
        for prefix, module in model.named_modules(remove_duplicate=False)
        for name, tensor in _saved_tensors(module)
        if name != "_flat_param"
    }


def _saved_tensors(module: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    for name, tensor in (*module._parameters.items(), *module._buffers.items()):
        if tensor is not None and name not in module._non_persistent_buffers_set:
            yield name, tensor


def _full_name(prefix: str, name: str) -> str:
    return plain_name(f"{prefix}.{name}" if prefix else name)


def packed_weights(model: nn.Module) -> set[str]:
    """The names of 4-bit weights."""
    return {plain_name(f"{name}.weight") for name, module in model.named_modules() if _is_packed(module)}


def _is_packed(layer: nn.Module) -> bool:
    """Whether its weight has 4 bits. FSDP stores those as floats, and then only the layer knows what they are."""
    return vars(layer).get("quant_state") is not None


def replicated(model: nn.Module) -> dict[str, torch.Tensor]:
    """The float parameters that data-parallel ranks keep equal. DeepSpeed's experts and what DDP ignores are not."""
    ignored = set(getattr(model, "_ddp_params_and_buffers_to_ignore", ()))
    shared = {
        plain_name(name): readable(weight)
        for name, weight in model.named_parameters()
        if name not in ignored and getattr(weight, "allreduce", True)
    }
    return {name: values for name, values in shared.items() if values is not None}


def state_of(model: nn.Module) -> dict[str, torch.Tensor]:
    """The weights themselves, under the names that the libraries' own hooks give them in a state dict."""
    state = model.state_dict(keep_vars=True)
    return {plain_name(name): value for name, value in state.items() if isinstance(value, torch.Tensor)}


def identity(tensor: torch.Tensor) -> Hashable:
    """A key that is the same for tensors that share their values."""
    values = readable(tensor)
    if values is None or not values.data_ptr():  # XLA gives every tensor the address 0
        return id(tensor)
    return values.device, values.data_ptr(), values.shape, values.stride()


def aliases(weights: Mapping[str, torch.Tensor]) -> dict[str, list[str]]:
    """For each name, all those that share its values."""
    groups = defaultdict(list)
    for name, weight in weights.items():
        groups[identity(weight)].append(name)
    return {name: names for names in groups.values() for name in names}


def leading_values(tensor: torch.Tensor) -> torch.Tensor | None:
    """This rank's shard, if the flattened whole begins with it, as it does on the first rank under FSDP and ZeRO-3."""
    placements = getattr(tensor, "placements", ())
    is_cut_by_rows = all(placement.is_replicate() or placement.is_shard(0) for placement in placements)
    is_first_rank = not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0
    values = readable(tensor)
    if values is None or not is_cut_by_rows or not is_first_rank:
        return None
    return values.flatten()


def edit_counts(values: Iterable[object]) -> list[int]:
    """How often each tensor among `values` was changed in place."""
    return [value._version for value in values if isinstance(value, torch.Tensor) and not value.is_inference()]


class ModelStructure:
    """A snapshot of which modules a model has, and of how many parameters and buffers each of them holds.

    It keeps the modules' own tables, so that every step can afford to ask whether they have changed. A walk through
    the model would cost too much.
    """

    def __init__(self, model: nn.Module) -> None:
        modules = list(model.modules())
        # A scripted module's children are fixed, and are not in a dict.
        child_tables = [module._modules for module in modules if isinstance(module._modules, dict)]
        tensor_tables = [table for module in modules for table in (module._parameters, module._buffers)]
        self._empty_tables = [
            table for table in (*child_tables, *tensor_tables) if isinstance(table, dict) and not table
        ]
        self._child_tables = [table for table in child_tables if len(table)]
        self._tensor_tables = [table for table in tensor_tables if len(table)]
        self._children = [dict(table) for table in self._child_tables]
        self._tensor_counts = [len(table) for table in self._tensor_tables]

    def is_current(self) -> bool:
        """Whether the model still has this structure."""
        if any(self._empty_tables) or self._child_tables != self._children:
            return False
        return [len(table) for table in self._tensor_tables] == self._tensor_counts
