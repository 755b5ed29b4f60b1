"""Proves that every saved weight arrived in the model, and puts back those that upstream's loader dropped.

Saved names need not be the model's: adapters, wrappers and transformers' own conversions all rename. So a tensor has
arrived if the model holds its values, under its name or, where that name is unknown, under any.
"""

from collections.abc import Callable, Mapping
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel, get_peft_model_state_dict, set_peft_model_state_dict
from torch import nn

from ..guard.context import Context
from ..incidents import Incident, Severity
from ..messages.check_skipped import check_skipped
from ..messages.resume import weights_did_not_arrive, weights_were_not_saved
from ..runtime.randomness import undisturbed
from ..upstream import engines, user_code
from ..upstream.torch.tensors import plain_name, readable, state_of
from ..upstream.transformers import layout, loading, saving
from ..upstream.transformers.language_model import without_wrappers
from ..upstream.transformers.seams import Seam
from ..weights.compare import Weights, equal
from ..weights.tensor_files import readers, tensors_in


def load_and_verify(context: Context, checkpoint: Path, loader: Seam, load: Callable[[], Any]) -> Any:
    """Runs a `loader`. If it is upstream's, its work is then verified and completed. Every rank must call this."""
    with context.progress.doing("loading of a checkpoint"):
        result = load()
        if context.allows(engines.VERIFY_LOAD):
            found = [each.at_step(context.steps_done) for each in _verify(context, checkpoint, loader)]
            context.journal.record(*found, local=True)
            context.checks.exchange()
    return result


def _verify(context: Context, checkpoint: Path, loader: Seam) -> list[Incident]:
    trainer = context.trainer
    if user_code.overrides(trainer, loader.value) or user_code.intercepts_state(trainer.model):
        return [check_skipped(engines.VERIFY_LOAD, "the script has its own way of loading weights")]
    # Weights that have no place yet may get one from a callback. A finished run is never thrown away for them.
    may_be_meant = user_code.has_callback(trainer) or saving.has_own_writer(trainer)
    is_fatal = loader is Seam.LOAD_WEIGHTS and not may_be_meant
    with context.optional(engines.VERIFY_LOAD), undisturbed(context.ranks.device):
        return _complete(without_wrappers(trainer.model), checkpoint, "error" if is_fatal else "warning")
    return []


def _complete(model: nn.Module, checkpoint: Path, severity: Severity) -> list[Incident]:
    """Restores what the loader has dropped, and reports what cannot be restored."""
    files = layout.weight_files(checkpoint)
    adapters = layout.adapter_files(checkpoint)
    if not files and not adapters:
        return [check_skipped(engines.VERIFY_LOAD, f"the layout of {checkpoint} is not a known one")]
    lost = _complete_model(model, files) if files else []
    for name, file in adapters.items():
        lost += _complete_adapter(model, name, file)
    if lost:
        return [weights_did_not_arrive(checkpoint, lost).with_severity(severity)]
    if not files and (unsaved := _trained_beside_adapters(model, adapters)):
        return [weights_were_not_saved(checkpoint, unsaved)]
    return []


def _trained_beside_adapters(model: nn.Module, adapters: Mapping[str, Path]) -> list[str]:
    """The trained weights that the adapters' files leave out, such as base weights that were unfrozen by hand."""
    saved = {name.replace(".base_layer", "") for file in adapters.values() for name, _ in readers(file)}
    owners = {"prompt_encoder", *getattr(model, "peft_config", ())}

    def is_saved(name: str) -> bool:
        return name.replace(".base_layer", "") in saved or not owners.isdisjoint(name.split("."))

    trained = {name: weight for name, weight in model.named_parameters(remove_duplicate=False) if weight.requires_grad}
    kept = {id(weight) for name, weight in trained.items() if is_saved(name)}
    return [name for name, weight in trained.items() if id(weight) not in kept]


@torch.no_grad()
def _complete_model(model: nn.Module, files: list[Path]) -> list[str]:
    """Copies into the model each stored weight that it lacks. Returns the names of those that have no place."""
    live = state_of(model)
    lost = []
    stored = {plain_name(name): read for file in files for name, read in readers(file)}
    named = {name: stored.pop(name) for name in live if name in stored}
    # `save_pretrained` converts some weights, such as fused experts, and upstream's loader does not convert them back.
    for name, read in chain(named.items(), loading.as_loaded(model, stored, live) if stored else ()):
        saved = read()
        if _has_arrived(live, name, saved):
            continue
        if name in live and live[name].shape == saved.shape and not live[name].is_meta:
            live[name].copy_(saved)
        else:
            lost.append(name)
    return lost


def _complete_adapter(model: Any, adapter: str, file: Path) -> list[str]:
    """Loads an adapter again if some of its weights are absent. Returns the names of those that still are."""

    def absent() -> list[str]:
        as_saved = {}
        if isinstance(model, PeftModel) and adapter in model.peft_config:
            as_saved = get_peft_model_state_dict(model, adapter_name=adapter, save_embedding_layers=False)
        live = state_of(model) | as_saved
        return [name for name, saved in tensors_in(file) if not _has_arrived(live, plain_name(name), saved)]

    if not (lost := absent()) or adapter not in getattr(model, "peft_config", {}):
        return lost
    set_peft_model_state_dict(model, dict(tensors_in(file)), adapter_name=adapter)
    return absent()


def _has_arrived(live: Weights, name: str, saved: torch.Tensor) -> bool:
    if name in live:
        return equal(saved, live[name])
    if readable(saved) is None:  # integers without a place are stale position buffers or a quantizer's metadata
        return True
    corner = (slice(4),) * saved.dim()  # tells most tensors apart without moving them
    alike = (each for each in live.values() if each.shape == saved.shape and readable(each) is not None)
    return any(equal(saved[corner], each[corner]) and equal(saved, each) for each in alike)
