"""What happens to a stored row on its way to the loss, where upstream's own code decides it.

Classes are recognised by name, so that a plain `Trainer` never imports trl, and by exact type: a subclass may do
anything.
"""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from datasets import Dataset
from torch.utils.data import DataLoader

from .. import unsloth, user_code
from ..kinds import Trainer, is_sft
from ..versions import at_least
from .seams import Seam, Seams

_LOSS_OWNERS = ("transformers.trainer", "trl.trainer.sft_trainer")
_EVERY_COLUMN = frozenset({"input_ids", "labels", "attention_mask", "position_ids", "token_type_ids"})
_PADDING_COLLATORS = (
    "default_data_collator",
    "torch_default_data_collator",
    "DefaultDataCollator",
    "DataCollatorWithPadding",
    "DataCollatorForSeq2Seq",
    "DataCollatorForTokenClassification",
)


class Cut(NamedTuple):
    """A truncation to `length` tokens, which are the last ones if it `keeps_end`."""

    length: int
    keeps_end: bool


@dataclass(frozen=True)
class Collation:
    """What a known collator does.

    Attributes:
        reads: The stored columns that reach the model through it.
        masks: Those of them whose zeros take a token out of the loss.
        joins_rows: Whether it lays the rows of a batch end to end, as documents that are meant to stay apart.
        labels_from_ids: Whether it labels a row that has no labels with the row's own tokens.
        cut: The part of a row that it keeps, in the releases of trl that truncate in the collator.
    """

    reads: frozenset[str]
    masks: tuple[str, ...] = ()
    joins_rows: bool = False
    labels_from_ids: bool = False
    cut: Cut | None = None


def collation(collator: Any) -> Collation | None:
    """What this collator does; `None` for one that is not known to pass rows through."""
    kind = collator if inspect.isfunction(collator) else type(collator)
    if (kind.__module__, kind.__name__) == ("trl.trainer.sft_trainer", "DataCollatorForLanguageModeling"):
        return _trl_collation(collator)
    if kind.__module__ != "transformers.data.data_collator":
        return None
    if kind.__name__ == "DataCollatorWithFlattening":
        return Collation(reads=frozenset({"input_ids", "labels"}), joins_rows=True, labels_from_ids=True)
    if kind.__name__ == "DataCollatorForLanguageModeling":
        return Collation(reads=_EVERY_COLUMN - {"labels"}, labels_from_ids=True)
    if kind.__name__ not in _PADDING_COLLATORS:
        return None
    return Collation(reads=_EVERY_COLUMN)


def _trl_collation(collator: Any) -> Collation:
    # Releases that build the labels during preparation took this field, and the masks, out of the collator.
    masks: tuple[str, ...] = ()
    if "completion_only_loss" in vars(collator):
        masks = ("completion_mask", "assistant_masks") if collator.completion_only_loss else ("assistant_masks",)
    reads = {"input_ids", "labels", *masks}
    if collator.padding_free or at_least("trl", "1.20"):
        reads.add("seq_lengths")
    cut = None
    if not collator.padding_free and getattr(collator, "max_length", None):
        cut = Cut(length=collator.max_length, keeps_end=collator.truncation_mode == "keep_end")
    return Collation(
        reads=frozenset(reads), masks=masks, joins_rows=collator.padding_free, labels_from_ids=True, cut=cut
    )


def loss_masks(trainer: Trainer) -> tuple[str, ...]:
    """The stored columns whose zeros are known to take a token out of the loss."""
    if has_own_loader(trainer):
        return ()
    known = collation(trainer.data_collator)
    if known is None:
        return ()
    return known.masks


def named_columns(trainer: Trainer) -> frozenset[str]:
    """The columns that the model asks for. Under `remove_unused_columns`, the collator gets no others."""
    before = trainer._signature_columns
    try:
        trainer._set_signature_columns_if_needed()
        return frozenset(trainer._signature_columns)
    finally:
        trainer._signature_columns = before


def is_transformed(dataset: Any) -> bool:
    """Whether reading a row runs a user's function. The oldest trl sets one of its own, which only drops `None`."""
    if not isinstance(dataset, Dataset) or dataset.format["type"] != "custom":
        return False
    return not str(getattr(dataset.format["format_kwargs"]["transform"], "__module__", "")).startswith("trl.")


def _modules(trainer: Trainer, method: str) -> list[str]:
    """The modules that define `method` for this trainer, on the instance or anywhere in its classes."""
    definitions = user_code.definitions(trainer, method)
    return [unsloth.original(str(getattr(definition, "__module__", ""))) for definition in definitions]


def has_own_loader(trainer: Trainer) -> bool:
    """Whether a user's code may rewrite the rows on their way to the model."""
    loaders = "get_train_dataloader", "_get_dataloader", "_get_collator_with_removed_columns", "_remove_unused_columns"
    return user_code.overrides(trainer, *loaders, "_prepare_inputs")


def upstream_picks_rows_and_labels(trainer: Trainer) -> bool:
    """Whether upstream's own code picks the rows, and hands them to a loss that fails on a label that it lacks."""
    picking = "_get_train_sampler", "_get_eval_sampler", "get_eval_dataloader", "evaluate", "evaluation_loop"
    passing = "get_batch_samples", "_prepare_input", "training_step", "prediction_step"
    return not trainer.args.label_smoothing_factor and not user_code.overrides(trainer, *picking, *passing)


def has_upstream_loss(trainer: Trainer) -> bool:
    """Whether the loss is the model's own or SFT's, which both skip the label -100 and no other."""
    function = trainer.compute_loss_func
    if function is not None and getattr(function, "__module__", None) not in _LOSS_OWNERS:
        return False
    theirs = [module for module in _modules(trainer, "compute_loss") if not module.startswith("robust_trainer.")]
    return all(module in _LOSS_OWNERS for module in theirs) and not user_code.overrides(trainer, "compute_loss")


def passes_batch_to_model(trainer: Trainer) -> bool:
    """Whether a step hands the batch to the model as it is, with no code of the user's between them."""
    on_the_way = ("training_step", "_prepare_inputs", "compute_loss")
    return collates_labels(trainer) and not user_code.overrides(trainer, *on_the_way)


def collates_labels(trainer: Trainer) -> bool:
    """Whether a batch has labels. Not so in TRL's trainers other than SFT, whose rows are prompts or pairs."""
    return is_sft(trainer) or not any(module.startswith("trl.") for module in _modules(trainer, "compute_loss"))


def packing_strategy(trainer: Trainer) -> str | None:
    """How the trainer's arguments ask for the training set to be packed."""
    if is_sft(trainer) and trainer.args.packing:
        return str(trainer.args.packing_strategy)
    return None


def forward_settings(trainer: Trainer) -> Mapping[str, Any]:
    """What a training step adds to the batch. A key-value cache turns off the detection of packed documents."""
    flags = "activation_checkpointing", "gradient_checkpointing"  # asking the model itself may print a warning
    checkpointing = any(vars(owner).get(flag) for owner in (trainer.args, *trainer.model.modules()) for flag in flags)
    if is_sft(trainer) or checkpointing or not has_upstream_loss(trainer):
        return {"use_cache": False}
    return {}


def wrap_training_collator(trainer: Trainer, wrap: Callable[[Any], Any]) -> bool:
    """Has the loader that the loop has just made collate with `wrap(collator)`. False if it is no torch loader."""
    loader = trainer.callback_handler.train_dataloader
    loader = getattr(loader, "base_dataloader", loader)
    if not isinstance(loader, DataLoader):
        return False
    loader.collate_fn = wrap(loader.collate_fn)
    return True


def wrap_evaluation_collators(seams: Seams, wrap: Callable[[Any], Any]) -> None:
    """Has each new evaluation loader over anything but a `Dataset` collate with `wrap(collator)`."""

    def wrapped(call: Callable[..., Any], data_collator: Any, description: str | None = None) -> Any:
        collator = call(data_collator, description=description)
        if str(description).lower() == "evaluation":
            return wrap(collator)
        return collator

    seams.around(Seam.COLLATOR, wrapped)
