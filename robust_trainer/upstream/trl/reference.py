"""Which model TRL takes as the reference of GRPO, RLOO, DPO and KTO."""

import importlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import peft as peft_library
from torch import nn

from .. import peft
from ..kinds import Trainer, is_preference, is_reward_model, is_rl
from ..transformers.language_model import without_wrappers


class Reference(NamedTuple):
    """A `model` of its own, or else the policy with another `adapter`, or else the policy without its adapters.

    `is_named` says that the script has chosen that adapter.
    """

    model: nn.Module | None = None
    adapter: str | None = None
    is_named: bool = False


def reference_of(trainer: Trainer) -> Reference | None:
    """The trainer's reference; `None` if it uses none, or one that is the starting policy by construction."""
    settings = vars(trainer)
    compares = is_rl(trainer) or (is_preference(trainer) and not is_reward_model(trainer))
    if not compares or not settings.get("beta") or settings.get("reference_free"):
        return None
    if settings.get("ref_model") is not None:
        return Reference(model=settings["ref_model"])
    policy = without_wrappers(trainer.model)
    if not isinstance(policy, peft_library.PeftModel) or policy.active_peft_config.is_prompt_learning:
        return None
    if settings.get("ref_adapter_name"):
        return Reference(adapter=settings["ref_adapter_name"], is_named=True)
    if "ref" in policy.peft_config and _copies_adapters():
        return Reference(adapter="ref")
    return Reference()


def _copies_adapters() -> bool:
    """Whether this release keeps a copy of a trained adapter as the reference. The oldest only turn it off."""
    return hasattr(importlib.import_module("trl.trainer.utils"), "use_adapter")


def has_merged_adapters(model: nn.Module) -> bool:
    """Whether switching the adapters would rewrite the base weights."""
    return any(peft.is_layer(module) and module.merged for module in model.modules())


@contextmanager
def switched_to(policy: Any, adapter: str | None) -> Iterator[None]:
    """Runs the policy with this adapter, or with none. PEFT changes which weights are trained, so that is put back."""
    with ExitStack() as undo:
        for weight in policy.parameters():
            undo.callback(weight.requires_grad_, weight.requires_grad)
        if adapter is None:
            undo.enter_context(policy.disable_adapter())
        else:
            undo.callback(policy.set_adapter, policy.active_adapter)
            policy.set_adapter(adapter)
        yield
