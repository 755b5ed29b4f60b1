"""The proof of a saved model: whether a user's ordinary load of it gives the live weights.

It finds which weights the save must hold, has `compare` read the files back, and keeps in an extra file what a load
would not give.

A cast to another floating-point type is no difference, unless it overflows. Checkpoints are not compared with
`config.json`, because a resume loads them into the model that the script builds. The proof steps aside where the script
writes a layout of its own, or where the weights are only in an engine's shards.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from torch import nn

from ..runtime.files import replacing
from ..upstream import engines, peft, user_code
from ..upstream.kinds import Trainer
from ..upstream.torch import optimizer, sizes
from ..upstream.torch.norms import BatchNorm
from ..upstream.torch.tensors import all_weights, identity, plain_name, readable, state_of
from ..upstream.transformers import layout, loading, pretrained, saving
from ..upstream.transformers.language_model import without_wrappers
from ..upstream.transformers.seams import Seam
from .changed_base import changed_base
from .compare import Comparer, Comparison, UnreadableFile, Weights
from .tensor_files import write_tensors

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
        changed_base: The frozen weights under an adapter that are not those of the base on which it will be loaded.
        keeps_base: The extra file holds those too.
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
    changed_base: list[str] = field(default_factory=list)
    keeps_base: bool = False

    @property
    def has_failed(self) -> bool:
        """Whether a load is known not to give the live weights."""
        return not self.skipped and bool(self.defect or self.missing or self.altered or self.misfits)


def prove(trainer: Trainer, blank: Proof, gathered: Weights, batches_before: Mapping[str, int], mend: bool) -> Proof:
    """Reads the model in the folder of the `blank` proof back, and returns that proof filled in.

    An engine that shards has `gathered` the weights. `batches_before` is `batches_tracked` from before the training.
    With `mend`, a changed base is kept. Raises `OSError` if a file cannot be read, which says nothing against the file.
    """
    model = without_wrappers(trainer.model)
    is_sharded = engines.engine_of(trainer).sharded
    own_writer = saving.has_own_writer(trainer)
    folder = blank.folder
    saved_part = model
    prefix = ""
    if own_writer and layout.has_config(folder):
        saved_part, prefix = saving.saved_part(model)
    if reason := _why_unprovable(trainer, saved_part, folder, own_writer):
        return replace(blank, skipped=reason)

    whole = {plain_name(name): weight for name, weight in gathered.items()} if is_sharded else {}
    avoids_hooks = is_sharded or (own_writer and user_code.intercepts_state(model))
    live = whole | (all_weights(model) if avoids_hooks else state_of(model))
    comparer = Comparer(live=_below(prefix, live), whole=_below(prefix, whole), is_sharded=is_sharded)
    comparison, defect = _read_back(comparer, saved_part, folder, own_writer)
    compared = comparison.intact | comparison.altered
    if not comparison.tensors and layout.has_engine_shards(folder) and (blank.is_checkpoint or not comparison.files):
        return replace(blank, skipped="the weights are saved in an engine's own shards")
    if own_writer and not saving.saves_itself(saved_part) and not compared:
        return replace(blank, skipped=OWN_LAYOUT)

    trained = irreplaceable(trainer, live)
    required = {*trained, *_moved_statistics(model, batches_before)}
    if not own_writer:
        required.update(_always_saved(model, live))
    # Tied weights are known by one name, a required one if there is any.
    names = {identity(live[name]): name for name in sorted(live, key=lambda name: name in required)}
    missing = [name for key, name in names.items() if name in required and key not in compared]
    altered = [name for key, name in names.items() if key in comparison.altered]
    proof = replace(
        blank,
        defect=defect,
        missing=missing,
        altered=altered,
        strays=comparison.strays,
        missing_values=sum(sizes.element_count(live[name], gathered=whole.get(name)) for name in missing),
    )
    if proof.is_checkpoint:  # a resume loads it into the model that the script builds, and needs no extra file
        return proof

    if not own_writer and not is_sharded:
        proof = replace(proof, misfits=loading.misfits(model, live, trained, comparison.names))
    available = whole if is_sharded else live
    lost = {name: available[name] for name in missing + altered if name in available}
    if peft.configs(model):
        accounted_for = compared | {identity(live[name]) for name in missing}
        frozen = {name: available[name] for name in available if identity(live[name]) not in accounted_for}
        unrepeatable = [name for name, init in peft.rewritten_weights(model).items() if not peft.is_repeatable(init)]
        not_gathered = [name for name in unrepeatable if is_sharded and name not in available]
        proof = replace(proof, changed_base=changed_base(model, frozen) + not_gathered)
    if mend and proof.changed_base and available.keys() >= {*proof.changed_base}:
        base = {name: available[name] for name in proof.changed_base}
        if kept_in := _write_extra_file(folder / UNSAVED_FILE, lost | base):
            return replace(proof, kept_in=kept_in, keeps_base=True)
    return replace(proof, kept_in=_write_extra_file(folder / UNSAVED_FILE, lost))


def irreplaceable(trainer: Trainer, weights: Weights) -> list[str]:
    """The names of the weights that a save must hold, because nothing else can bring them back.

    Those are the weights that are or were trained, and a new head that an adapter has learnt to work with.
    """
    changed = {id(weight) for weight in optimizer.stepped_weights(trainer)}
    if peft.configs(trainer.model):
        changed.update(id(weight) for weight in pretrained.newly_initialised(trainer.model))
    in_use = {id(weight) for name, weight in weights.items() if not peft.is_replaced(name)}
    needed = (changed | _being_trained(trainer, weights)) & in_use
    return [name for name, weight in weights.items() if id(weight) in needed]


def _being_trained(trainer: Trainer, weights: Weights) -> set[int]:
    """The ids of the weights that require a gradient, without those that the optimizer is known to leave alone."""
    trainable = {id(weight) for weight in weights.values() if weight.requires_grad}
    if engines.engine_of(trainer).takes_model_apart:
        return trainable
    held = {id(weight) for weight in optimizer.held_weights(trainer)}
    if not held or trainable <= held or optimizer.may_move_unheld_weights(trainer):
        return trainable
    return trainable & held


def batches_tracked(model: nn.Module) -> dict[str, int]:
    """How many batches have gone into the statistics of each BatchNorm layer. Those learn without a gradient."""
    counts = {
        plain_name(name): module.num_batches_tracked
        for name, module in model.named_modules()
        if isinstance(module, BatchNorm) and module.num_batches_tracked is not None
    }
    return {name: int(count) for name, count in counts.items() if not count.is_meta}


def _moved_statistics(model: nn.Module, batches_before: Mapping[str, int]) -> list[str]:
    """The names of the BatchNorm buffers that have learnt from a batch since."""
    if not batches_before:
        return []
    moved = [name for name, count in batches_tracked(model).items() if count != batches_before.get(name, count)]
    return [f"{name}.{buffer}" for name in moved for buffer in ("running_mean", "running_var")]


def _always_saved(model: nn.Module, live: Weights) -> list[str]:
    """What upstream saves although it is frozen. A writer of the script's own may leave that out."""
    if peft.configs(model):
        return [name for adapter in peft.folders(model, Path()) for name in live if peft.owns(name, adapter)]
    left_out = loading.left_out_of_saves(model)
    return [name for name, weight in live.items() if name not in left_out and readable(weight) is not None]


def _why_unprovable(trainer: Trainer, saved_part: nn.Module, folder: Path, own_writer: bool) -> str | None:
    engine = engines.engine_of(trainer)
    if engines.PROOF not in engine.features:
        return f"it is not available under {engine.name}"
    if own_writer and _has_own_loader(trainer, saved_part):
        return "the script has its own way of loading weights"
    is_adapter = bool(peft.configs(saved_part))
    folders = peft.folders(saved_part, folder).values() if is_adapter else [folder]
    if own_writer and not any(layout.has_model(path, is_adapter) for path in folders):
        return OWN_LAYOUT
    if is_adapter:
        return peft.why_unprovable(saved_part, engine.sharded, own_writer)
    return None


def _has_own_loader(trainer: Trainer, saved_part: nn.Module) -> bool:
    return (
        user_code.overrides(trainer, Seam.LOAD_WEIGHTS.value)
        or user_code.overrides(saved_part, "from_pretrained")
        or user_code.intercepts_loading(trainer.model)
    )


def _below(prefix: str, weights: Weights) -> Weights:
    return {name.removeprefix(prefix): weight for name, weight in weights.items() if name.startswith(prefix)}


def _read_back(comparer: Comparer, saved_part: nn.Module, folder: Path, own_writer: bool) -> tuple[Comparison, str]:
    """The comparison of the files with the weights, and what is wrong with the files as such."""
    try:
        if peft.configs(saved_part):
            comparison = comparer.compare_adapters(saved_part, folder)
        else:
            comparison = comparer.compare_model(saved_part, folder)
    except UnreadableFile as error:
        return Comparison(), str(error)
    return comparison, _defect(saved_part, folder, comparison, own_writer)


def _defect(saved_part: nn.Module, folder: Path, comparison: Comparison, own_writer: bool) -> str:
    if not comparison.files:
        return "it holds no weights"
    if not comparison.tensors:
        return f"{comparison.files[0].name} is empty"
    is_adapter = bool(peft.configs(saved_part))
    has_adapter_config = (folder / layout.ADAPTER_CONFIG).is_file()
    if is_adapter and not has_adapter_config and any(file.parent == folder for file in comparison.files):
        return f"{layout.ADAPTER_CONFIG} is missing"
    if has_adapter_config and not is_adapter and saving.saves_itself(saved_part) and not own_writer:
        return f"an earlier {layout.ADAPTER_CONFIG} lies beside it, and from_pretrained loads that adapter"
    return ""


def _write_extra_file(file: Path, lost: Weights) -> Path | None:
    """Returns the file if it was written. If not, that of an earlier save goes, since it belongs to another model."""
    with suppress(OSError, RuntimeError, KeyError, TypeError):
        plain = {peft.loaded_name(name): weight for name, weight in lost.items() if readable(weight) is not None}
        if plain:
            file.parent.mkdir(parents=True, exist_ok=True)
            with replacing(file) as draft:
                write_tensors(plain, draft)
            return file
    file.unlink(missing_ok=True)
    return None
