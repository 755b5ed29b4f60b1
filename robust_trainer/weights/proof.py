"""Decides whether a user's ordinary load of a saved model gives the live weights, and keeps those that it would not.

Which of a model's weights a save must hold, because nothing else can bring them back.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from ..runtime.files import replacing
from ..upstream import engines, peft, user_code
from ..upstream.engines import engine_of
from ..upstream.kinds import Trainer
from ..upstream.torch import optimizer
from ..upstream.torch.tensors import all_weights, identity, plain_name, readable, state_of
from ..upstream.transformers import layout, loading, pretrained, saving
from ..upstream.transformers.language_model import without_wrappers
from ..upstream.transformers.seams import Seam
from .compare import Comparer, Comparison, UnreadableFile, Weights

UNSAVED_FILE = "unsaved_weights.safetensors"
OWN_LAYOUT = "the script saves the model in a layout of its own"


@dataclass(frozen=True)
class Proof:
    """What reading a saved model back has shown. Weights go by their names in the model.

    Attributes:
        folder: Where it was saved.
        is_checkpoint: It is a checkpoint, and not the work of a call of `save_model`.
        skipped: Why there is no verdict; empty if there is one.
        error: The exception that is the reason for that, if one is.
        defect: What is wrong with the files as such.
        missing: The weights that the files do not have.
        altered: Those that they have with other values.
        strays: Names in the files for which no load looks.
        misfits: How the model that `from_pretrained` builds differs from the live one, by weight.
        missing_values: How many numbers the missing weights hold.
        kept_in: The extra file that holds the missing and the altered weights.
    """

    folder: Path
    is_checkpoint: bool
    skipped: str = ""
    error: Exception | None = None
    defect: str = ""
    missing: list[str] = field(default_factory=list)
    altered: list[str] = field(default_factory=list)
    strays: list[str] = field(default_factory=list)
    misfits: dict[str, str] = field(default_factory=dict)
    missing_values: int = 0
    kept_in: Path | None = None

    @property
    def has_failed(self) -> bool:
        return not self.skipped and bool(self.defect or self.missing or self.altered or self.misfits)


def prove(trainer: Trainer, start: Proof, gathered: Weights, tracked: Mapping[str, int]) -> Proof:
    """Fills in a proof. An engine that shards has `gathered` the weights; `tracked` is from before the training.

    Raises `OSError` if a file cannot be read, which says nothing against the file.
    """
    model, engine, folder = without_wrappers(trainer.model), engines.engine_of(trainer), start.folder
    own_writer = saving.has_own_writer(trainer)
    subject, prefix = saving.saved_part(model) if own_writer and layout.has_config(folder) else (model, "")
    if obstacle := _obstacle(trainer, subject, folder, own_writer):
        return replace(start, skipped=obstacle)

    whole = {plain_name(name): each for name, each in gathered.items()} if engine.sharded else {}
    without_hooks = engine.sharded or (own_writer and user_code.intercepts_state(model))
    live = whole | (all_weights(model) if without_hooks else state_of(model))
    comparer = Comparer(_below(prefix, live), _below(prefix, whole), engine.sharded)
    try:
        found = (comparer.adapters if peft.configs(subject) else comparer.model)(subject, folder)
        defect = _defect(subject, folder, found, own_writer)
    except UnreadableFile as error:
        found, defect = Comparison(), str(error)
    if not found.tensors and layout.has_engine_shards(folder) and (start.is_checkpoint or not found.files):
        return replace(start, skipped="the weights are saved in an engine's own shards")
    if own_writer and not saving.saves_itself(subject) and not found.given | found.altered:
        return replace(start, skipped=OWN_LAYOUT)

    learnt = irreplaceable(trainer, live)
    wanted = {*learnt, *moved_statistics(model, tracked), *([] if own_writer else _always_saved(model, live))}
    names = {identity(each): name for name, each in sorted(live.items(), key=lambda item: item[0] in wanted)}
    seen = found.given | found.altered
    missing = [name for key, name in names.items() if name in wanted and key not in seen]
    altered = [name for key, name in names.items() if key in found.altered]
    values = sum(getattr(live[name], "ds_numel", whole.get(name, live[name]).numel()) for name in missing)
    proof = replace(start, defect=defect, missing=missing, altered=altered, strays=found.strays, missing_values=values)
    if start.is_checkpoint:  # a resume loads it into the model that the script builds, and needs no extra file
        return proof
    misfits = {} if own_writer or engine.sharded else loading.misfits(model, live, learnt, found.names)
    at_hand = whole if engine.sharded else live
    lost = {name: at_hand[name] for name in missing + altered if name in at_hand}
    return replace(proof, misfits=misfits, kept_in=_keep(folder / UNSAVED_FILE, lost))


def _obstacle(trainer: Trainer, subject: nn.Module, folder: Path, own_writer: bool) -> str | None:
    engine = engines.engine_of(trainer)
    if engines.PROOF not in engine.features:
        return f"it is not available under {engine.name}"
    loaders = (trainer, Seam.LOAD_WEIGHTS.value), (subject, "from_pretrained")
    if own_writer and (
        any(user_code.overrides(*each) for each in loaders) or user_code.intercepts_loading(trainer.model)
    ):
        return "the script has its own way of loading weights"
    is_adapter = bool(peft.configs(subject))
    places = peft.folders(subject, folder).values() if is_adapter else [folder]
    if own_writer and not any(layout.has_model(place, is_adapter) for place in places):
        return OWN_LAYOUT
    return peft.why_unprovable(subject, engine.sharded, own_writer) if is_adapter else None


def _below(prefix: str, weights: Weights) -> Weights:
    return {name.removeprefix(prefix): each for name, each in weights.items() if name.startswith(prefix)}


def _defect(subject: nn.Module, folder: Path, found: Comparison, own_writer: bool) -> str:
    if not found.tensors:
        return f"{found.files[0].name} is empty" if found.files else "it holds no weights"
    is_adapter, has_config = peft.configs(subject), (folder / layout.ADAPTER_CONFIG).is_file()
    if is_adapter and not has_config and any(file.parent == folder for file in found.files):
        return f"{layout.ADAPTER_CONFIG} is missing"
    if has_config and not is_adapter and saving.saves_itself(subject) and not own_writer:
        return f"an earlier {layout.ADAPTER_CONFIG} lies beside it, and from_pretrained loads that adapter"
    return ""


def _always_saved(model: nn.Module, live: Weights) -> list[str]:
    """What upstream saves although it is frozen. A writer of the script's own may leave that out."""
    if peft.configs(model):
        return [name for each in peft.folders(model, Path()) for name in live if peft.owns(name, each)]
    spared = getattr(model, "_keys_to_ignore_on_save", None) or ()
    return [name for name, each in live.items() if name not in spared and readable(each) is not None]


def _keep(file: Path, lost: Weights) -> Path | None:
    """Writes the extra file, and removes that of an earlier save, which no longer belongs to this model."""
    with suppress(OSError, RuntimeError, SafetensorError):
        plain = {peft.loaded_name(name): each for name, each in lost.items() if readable(each) is not None}
        if plain:
            file.parent.mkdir(parents=True, exist_ok=True)
            with replacing(file) as draft:
                save_file({name: each.detach().cpu().contiguous() for name, each in plain.items()}, draft)
            return file
    file.unlink(missing_ok=True)
    return None


def irreplaceable(trainer: Trainer, weights: Mapping[str, torch.Tensor]) -> list[str]:
    """The names of those that are or were trained, and of a new head that an adapter has learnt to work with."""
    held = set() if engine_of(trainer).takes_model_apart else set(map(id, optimizer.held_weights(trainer)))
    left_out = held and any(each.requires_grad and id(each) not in held for each in weights.values())
    held = held if left_out and not optimizer.may_act_at_a_distance(trainer) else set()
    new = pretrained.newly_initialised(trainer.model) if peft.configs(trainer.model) else []
    in_use = {id(each) for name, each in weights.items() if not peft.is_replaced(name)}
    others = set(map(id, (*optimizer.stepped_weights(trainer), *new))) & in_use
    return [
        name
        for name, each in weights.items()
        if id(each) in others or (each.requires_grad and id(each) in in_use and (not held or id(each) in held))
    ]


def batches_tracked(model: nn.Module) -> dict[str, int]:
    """How many batches have gone into the statistics of each BatchNorm layer. Those learn without a gradient."""
    counts = {
        plain_name(name): each.num_batches_tracked
        for name, each in model.named_modules()
        if isinstance(each, _BatchNorm) and each.num_batches_tracked is not None
    }
    return {name: int(count) for name, count in counts.items() if not count.is_meta}


def moved_statistics(model: nn.Module, before: Mapping[str, int]) -> list[str]:
    moved = [
        name for name, count in (batches_tracked(model) if before else {}).items() if count != before.get(name, count)
    ]
    return [f"{name}.{buffer}" for name in moved for buffer in ("running_mean", "running_var")]
