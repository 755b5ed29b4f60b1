"""Proves that every saved weight arrived in the model, and puts back those that upstream's loader dropped.

Saved names need not be the model's: adapters, wrappers and transformers' own conversions all rename. So a tensor has
arrived if the model holds its values, under its name or, where that name is unknown, under any.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel, get_peft_model_state_dict, set_peft_model_state_dict
from torch import nn
from transformers import PreTrainedModel

from ..context import Context
from ..incidents import NAMED, Incident, Severity, check_skipped, finding, listed
from ..randomness import undisturbed
from ..upstream import authors, engines, layout, saving
from ..upstream.language_model import without_wrappers
from ..upstream.seams import Seam
from ..upstream.tensors import plain_name, readable
from .tensor_files import tensors_in


def verified(context: Context, checkpoint: Path, loader: Seam, load: Callable[[], Any]) -> Any:
    """Runs a `loader` on every rank. If it is upstream's, its work is then verified and completed."""
    trainer, result = context.trainer, load()
    if not context.allows(engines.VERIFY_LOAD):
        return result
    findings = []
    if authors.overrides(trainer, loader.value) or authors.intercepts_state(trainer.model):
        findings = [check_skipped(engines.VERIFY_LOAD, "the script has its own way of loading weights")]
    else:
        # Weights that have no place yet may get one from a callback. A finished run is never thrown away for them.
        fatal = loader is Seam.LOAD_WEIGHTS and not authors.has_callback(trainer) and not saving.has_own_writer(trainer)
        with context.checks.optional(engines.VERIFY_LOAD), undisturbed(context.ranks.device):
            findings = _complete(without_wrappers(trainer.model), checkpoint, "error" if fatal else "warning")
    context.checks.post(findings, context.steps_done)
    context.checks.exchange()
    return result


def _complete(model: nn.Module, checkpoint: Path, severity: Severity) -> list[Incident]:
    files, adapters = layout.weight_files(checkpoint), layout.adapter_files(checkpoint)
    if not files and not adapters:
        return [check_skipped(engines.VERIFY_LOAD, f"the layout of {checkpoint} is not a known one")]
    lost = _complete_model(model, checkpoint, files) if files else []
    for name, file in adapters.items():
        lost += _complete_adapter(model, name, file)
    if not lost:
        return [] if files else _never_saved(model, checkpoint, adapters)
    remedy = "Build the model as the run that saved it did, or load it from that folder with from_pretrained"
    if "prompt_embeddings" in lost:
        remedy = "PEFT saves a prompt encoder's output, not the encoder. Load it with PeftModel.from_pretrained"
    message = f"weights saved in {checkpoint} did not arrive in the model, and cannot be restored: {listed(lost)}."
    return [_incomplete(f"{message}\n{remedy}.", checkpoint, lost, severity)]


def _never_saved(model: nn.Module, checkpoint: Path, adapters: Mapping[str, Path]) -> list[Incident]:
    """An adapter's checkpoint leaves out base weights, even those that were unfrozen by hand."""
    saved = {name.replace(".base_layer", "") for file in adapters.values() for name, _ in tensors_in(file)}
    owners = {"prompt_encoder", *getattr(model, "peft_config", ())}
    trained = {name: each for name, each in model.named_parameters(remove_duplicate=False) if each.requires_grad}
    plain = {name: name.replace(".base_layer", "") for name in trained}
    kept = {id(each) for name, each in trained.items() if plain[name] in saved or owners & {*name.split(".")}}
    if not (names := [name for name, each in trained.items() if id(each) not in kept]):
        return []
    message = (
        f"{checkpoint} holds only adapters, so what these weights had learned is lost: {listed(names)}.\n"
        "Name their modules in the PEFT config's modules_to_save."
    )
    return [_incomplete(message, checkpoint, names)]


def _incomplete(message: str, checkpoint: Path, names: list[str], severity: Severity | None = None) -> Incident:
    return finding("resume_incomplete", message, severity=severity, checkpoint=str(checkpoint), tensors=names[:NAMED])


@torch.no_grad()
def _complete_model(model: nn.Module, checkpoint: Path, files: list[Path]) -> list[str]:
    live = {plain_name(name): each for name, each in model.state_dict().items() if isinstance(each, torch.Tensor)}
    absent = _absent(live, files)
    for name, saved in absent.items():
        if name in live and live[name].shape == saved.shape and not live[name].is_meta:
            live[name].copy_(saved)
    lost = [name for name, saved in absent.items() if name not in live or not _holds(live[name], saved)]
    if not lost or not isinstance(model, PreTrainedModel):
        return lost

    # `save_pretrained` converts some weights, such as fused experts, and only `from_pretrained` converts them back.
    dtype = max((absent[name].dtype for name in lost), key=lambda each: each.is_floating_point * each.itemsize)
    model_class: Any = type(model)
    try:
        loaded, info = model_class.from_pretrained(checkpoint, dtype=dtype, output_loading_info=True)
    except Exception:
        return lost
    if info["unexpected_keys"] or info["mismatched_keys"]:
        return sorted(set(info["unexpected_keys"]) & set(lost)) or lost
    saved_names = {name for file in files for name, _ in tensors_in(file)}
    saved_storage = {live[name].data_ptr() for name in saved_names & live.keys()}  # covers tied weights
    converted = {
        name: tensor
        for name, tensor in loaded.state_dict().items()
        if name not in info["missing_keys"] and (name not in live or live[name].data_ptr() not in saved_storage)
    }
    places = {name: each.shape for name, each in live.items() if not each.is_meta}
    if not converted or any(places.get(name) != each.shape for name, each in converted.items()):
        return lost
    for name, tensor in converted.items():
        live[name].copy_(tensor)
    return []


def _complete_adapter(model: Any, name: str, file: Path) -> list[str]:
    def absent() -> dict[str, torch.Tensor]:
        known = isinstance(model, PeftModel) and name in model.peft_config
        as_saved = get_peft_model_state_dict(model, adapter_name=name, save_embedding_layers=False) if known else {}
        return _absent({**model.state_dict(), **as_saved}, [file])

    if absent() and name in getattr(model, "peft_config", {}):
        set_peft_model_state_dict(model, dict(tensors_in(file)), adapter_name=name)
    return list(absent())


def _absent(live: Mapping[str, Any], files: list[Path]) -> dict[str, torch.Tensor]:
    """The saved tensors whose values the model does not hold."""
    by_shape = defaultdict(list)
    for tensor in live.values():
        if isinstance(tensor, torch.Tensor) and readable(tensor) is not None:
            by_shape[tensor.shape].append(tensor)
    absent = {}
    for file in files:
        for name, saved in tensors_in(file):
            name = plain_name(name)
            if name in live:
                arrived = _holds(live[name], saved)
            else:  # integers without a place are stale position buffers or a quantizer's metadata
                arrived = readable(saved) is None or any(_holds(each, saved) for each in by_shape[saved.shape])
            if not arrived:
                absent[name] = saved
    return absent


def _holds(live: torch.Tensor, saved: torch.Tensor) -> bool:
    if readable(live) is None:  # offloaded or quantized: only the name can be compared
        return True
    if live.shape != saved.shape:
        return False
    corner = (slice(4),) * live.dim()  # tells most tensors apart without moving them
    return _equal(live[corner], saved[corner]) and _equal(live, saved)


def _equal(live: torch.Tensor, saved: torch.Tensor) -> bool:
    live, saved = live.detach().cpu(), saved.to(live.dtype)
    return live.equal(saved) or torch.allclose(live, saved, rtol=0, atol=0, equal_nan=True)
