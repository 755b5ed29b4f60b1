"""Tells a user's code from that of the libraries underneath. Where it is the user's, the guard follows or steps aside.

A function is judged by the module that it runs in, because `functools.wraps` lets it carry any name.
"""

import sys
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import transformers
from torch import nn

from . import unsloth
from .kinds import Trainer

_LIBRARIES = {
    "accelerate",
    "bitsandbytes",
    "deepspeed",
    "huggingface_hub",
    "kernels",
    "liger_kernel",
    "peft",
    "robust_trainer",
    "torch",
    "transformers",
    "trl",
    "typing_extensions",
    *(sys.stdlib_module_names - {"unittest"}),  # a mock is the user's
}
_HUB_CODE = "transformers_modules."  # where `trust_remote_code` imports it
_MOST_WRAPPERS = 32  # an object may answer `__wrapped__` without end

# Where torch keeps hooks, and the methods that do the same job.
_PASS_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_GLOBAL_PASS_HOOKS = ("_global_forward_pre_hooks", "_global_forward_hooks")
_READING_HOOKS = ("_state_dict_pre_hooks", "_state_dict_hooks")
_READING_METHODS = ("state_dict", "_save_to_state_dict")
_LOADING_HOOKS = ("_load_state_dict_pre_hooks", "_load_state_dict_post_hooks")
_LOADING_METHODS = ("load_state_dict", "_load_from_state_dict", "load_adapter")


def is_users(function: Any) -> bool:
    """Whether a user wrote this callable, or one that it wraps."""
    for _ in range(_MOST_WRAPPERS):
        if function is None:
            return False
        function = getattr(function, "__func__", function)
        module = getattr(function, "__globals__", {}).get("__name__") or type(function).__module__
        if module.partition(".")[0] not in _LIBRARIES and not unsloth.owns(module):
            return True
        function = _wrapped_by(function)
    return True


def definitions(owner: Any, method: str) -> Iterator[Any]:
    """What is defined under this name, on the instance and in each of its classes."""
    for definer in (owner, *type(owner).__mro__):
        if method in vars(definer):
            yield vars(definer)[method]


def overrides(owner: Any, *methods: str) -> bool:
    """Whether a user's code takes the place of one of these methods."""
    return any(is_users(function) for method in methods for function in definitions(owner, method))


def has_callback(trainer: Trainer, *events: str) -> bool:
    """Whether a callback of the user's listens to one of these events; without any, to some event."""
    events = events or tuple(name for name in vars(transformers.TrainerCallback) if name.startswith("on_"))
    callbacks = trainer.callback_handler.callbacks
    return any(is_users(getattr(callback, event, None)) for callback in callbacks for event in events)


def has_code_in_loop(trainer: Trainer) -> bool:
    """Whether a user's code runs between two updates, where it can reach the model."""
    in_step = ("get_batch_samples", "training_step", "compute_loss")
    after_step = ("_maybe_log_save_evaluate", "log", "_evaluate", "evaluate", "evaluation_loop", "prediction_step")
    return has_callback(trainer) or overrides(trainer, *in_step, *after_step) or is_users(trainer.compute_loss_func)


def makes_the_dataloader(trainer: Trainer) -> bool:
    """Whether a user's code builds the training dataloader, and so decides which rank gets which rows."""
    return overrides(trainer, "get_train_dataloader", "_get_dataloader")


def intercepts_passes(modules: Iterable[nn.Module]) -> bool:
    """Whether a user has hooked the forward or backward pass of one of these modules, or replaced its `forward`."""
    if any(is_users(hook) for hook in _hooks(nn.modules.module, _GLOBAL_PASS_HOOKS)):
        return True
    return any(_has_users_attachment(module, _PASS_HOOKS, ("forward",)) for module in modules)


def runs_in_forward(model: nn.Module) -> bool:
    """Whether a forward pass runs a script's code. The code that comes with a model from the Hub is no script's."""
    modules = list(model.modules())
    classes = {type(module) for module in modules if not type(module).__module__.startswith(_HUB_CODE)}
    return intercepts_passes(modules) or any(is_users(cls.forward) for cls in classes)


def makes_the_output(module: nn.Module) -> bool:
    """Whether a user's code has the last word on what this module returns."""
    return is_users(type(module).forward) or _has_users_attachment(module, ("_forward_hooks",), ("forward",))


def intercepts_state(model: nn.Module) -> bool:
    """Whether a user's code has a say in how the weights of `model` are read out or loaded."""
    return _intercepts(model, _READING_HOOKS + _LOADING_HOOKS, _READING_METHODS + _LOADING_METHODS)


def intercepts_loading(model: nn.Module) -> bool:
    """Whether a user's code has a say in how the weights of `model` are loaded."""
    return _intercepts(model, _LOADING_HOOKS, _LOADING_METHODS)


def _wrapped_by(function: Any) -> Any:
    if isinstance(function, partial):
        return function.func
    return getattr(function, "__wrapped__", None)


def _intercepts(model: nn.Module, hooks: tuple[str, ...], methods: tuple[str, ...]) -> bool:
    modules = list(model.modules())
    classes = {type(module) for module in modules}
    if any(is_users(getattr(cls, method, None)) for cls in classes for method in methods):
        return True
    return any(_has_users_attachment(module, hooks, methods) for module in modules)


def _has_users_attachment(module: nn.Module, hooks: tuple[str, ...], methods: tuple[str, ...]) -> bool:
    """Whether a user has put one of these hooks or methods on the module itself, as opposed to its class."""
    attached = [*_hooks(module, hooks), *(vars(module).get(method) for method in methods)]
    return any(is_users(function) for function in attached)


def _hooks(owner: Any, tables: tuple[str, ...]) -> Iterator[Any]:
    for table in tables:
        for hook in getattr(owner, table).values():
            yield getattr(hook, "hook", hook)  # torch wraps some in an object of its own
