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

_LIBRARIES = {"torch", "transformers", "trl", "peft", "accelerate", "deepspeed", "bitsandbytes", "liger_kernel"}
_LIBRARIES |= {"huggingface_hub", "typing_extensions", "robust_trainer", *sys.stdlib_module_names} - {"unittest"}
_PASS_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_READING_HOOKS = ("_state_dict_pre_hooks", "_state_dict_hooks")
_READING_METHODS = ("state_dict", "_save_to_state_dict")
_LOADING_HOOKS = ("_load_state_dict_pre_hooks", "_load_state_dict_post_hooks")
_LOADING_METHODS = ("load_state_dict", "_load_from_state_dict", "load_adapter")
_DEEPEST = 32  # wrappers; a mock has no end of them


def is_users(function: Any) -> bool:
    """Whether a user wrote this callable, or one that it wraps."""
    for _ in range(_DEEPEST):
        if function is None:
            return False
        function = getattr(function, "__func__", function)
        module = getattr(function, "__globals__", {}).get("__name__") or type(function).__module__
        if module.partition(".")[0] not in _LIBRARIES and not unsloth.owns(module):
            return True
        function = function.func if isinstance(function, partial) else getattr(function, "__wrapped__", None)
    return True


def definitions(owner: Any, method: str) -> Iterator[Any]:
    """What is defined under this name, on the instance and in each of its classes."""
    return (names[method] for names in (vars(owner), *map(vars, type(owner).__mro__)) if method in names)


def overrides(owner: Any, *methods: str) -> bool:
    """Whether a user's code takes the place of one of these methods."""
    return any(is_users(each) for method in methods for each in definitions(owner, method))


def has_callback(trainer: Trainer, *events: str) -> bool:
    """Whether a callback of the user's listens to one of these events; without any, to some event."""
    events = events or tuple(name for name in vars(transformers.TrainerCallback) if name.startswith("on_"))
    return any(is_users(getattr(each, event, None)) for each in trainer.callback_handler.callbacks for event in events)


def has_code_in_loop(trainer: Trainer) -> bool:
    """Whether a user's code runs between two updates, where it can reach the model."""
    in_step = ("get_batch_samples", "training_step", "compute_loss")
    after_step = ("_maybe_log_save_evaluate", "log", "_evaluate", "evaluate", "evaluation_loop", "prediction_step")
    return has_callback(trainer) or overrides(trainer, *in_step, *after_step) or is_users(trainer.compute_loss_func)


def intercepts_passes(modules: Iterable[nn.Module]) -> bool:
    """Whether a user has hooked the forward or backward pass of one of these modules, or replaced its `forward`."""
    everywhere = [hook for kind in _PASS_HOOKS for hook in getattr(nn.modules.module, f"_global{kind}").values()]
    attached = (hook for module in modules for hook in (*_hooks(module, _PASS_HOOKS), vars(module).get("forward")))
    return any(map(is_users, everywhere)) or any(map(is_users, attached))


def makes_the_output(module: nn.Module) -> bool:
    """Whether a user's code has the last word on what this module returns."""
    return any(map(is_users, (type(module).forward, vars(module).get("forward"), *module._forward_hooks.values())))


def intercepts_state(model: nn.Module) -> bool:
    """Whether a user's code has a say in how the weights of `model` are read out or loaded."""
    return _intercepts(model, _READING_HOOKS + _LOADING_HOOKS, _READING_METHODS + _LOADING_METHODS)


def intercepts_loading(model: nn.Module) -> bool:
    return _intercepts(model, _LOADING_HOOKS, _LOADING_METHODS)


def _intercepts(model: nn.Module, hooks: tuple[str, ...], methods: tuple[str, ...]) -> bool:
    modules = list(model.modules())
    in_classes = (getattr(kind, name, None) for kind in set(map(type, modules)) for name in methods)
    attached = (
        each for module in modules for each in (*_hooks(module, hooks), *map(vars(module).get, methods)) if each
    )
    return any(map(is_users, in_classes)) or any(map(is_users, attached))


def _hooks(module: nn.Module, kinds: tuple[str, ...]) -> Iterator[Any]:
    return (getattr(hook, "hook", hook) for kind in kinds for hook in getattr(module, kind).values())
