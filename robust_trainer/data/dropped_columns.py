"""Finds out whether a batch lacks what its loss needs because a column has another name, and not because of its rows.

Under `remove_unused_columns`, upstream drops each column that the model's `forward` does not name, without a word.
"""

from collections.abc import Mapping
from typing import Any

from ..runtime.text import listed
from ..upstream.kinds import Trainer
from ..upstream.transformers import collation
from .expectations import expectations, is_stored
from .table import Table

_LABEL_COLUMNS = ("label", "label_ids", "labels")  # upstream's collators rename the first two


def dropped(trainer: Trainer) -> list[str]:
    """The columns of a stored training set that never reach the collator."""
    kept = expectations(trainer).kept
    if kept is None or not is_stored(trainer.train_dataset):
        return []
    return sorted(Table(trainer.train_dataset).names - kept)


def has_no_labels(trainer: Trainer) -> bool:
    """Whether upstream's loss will get no labels, because no column is named so and the collator makes none."""
    expected = expectations(trainer)
    if not expected.certain or expected.collation is None or expected.collation.labels_from_ids:
        return False
    if trainer.label_names != ["labels"] or not is_stored(trainer.train_dataset):
        return False
    table = Table(trainer.train_dataset)
    kept = table.names.difference(dropped(trainer))
    return len(table) > 0 and not any("label" in name for name in kept)


def advice_on_labels(trainer: Trainer) -> str:
    """What to do about batches without labels."""
    if expectations(trainer).causal:
        return "Collate with DataCollatorForLanguageModeling(tokenizer, mlm=False), or add a column named 'labels'."
    if columns := dropped(trainer):
        return (
            f"The trainer drops {listed([repr(name) for name in columns])}, which the model does not ask for by name. "
            "Give the column with the labels that name: dataset.rename_column(name, 'labels')."
        )
    return "Add a column named 'labels' to the dataset."


def cause_of(error: BaseException, trainer: Trainer, batch: Any) -> str:
    """How a column's name explains an exception in the first step, with the remedy; empty if it does not."""
    key = error.args[0] if isinstance(error, KeyError) and error.args else None
    if isinstance(key, str) and key in dropped(trainer):
        return (
            f"The trainer has dropped the column {key!r}, because the model does not ask for it by name. "
            "Set remove_unused_columns=False, and remove the columns that the collator cannot take yourself."
        )
    if not isinstance(batch, Mapping) or not collation.collates_labels(trainer) or not trainer.label_names:
        return ""
    needs_labels = collation.has_upstream_loss(trainer) or key in _LABEL_COLUMNS
    has_labels = any(name in batch for name in (*trainer.label_names, "shift_labels"))
    if needs_labels and not has_labels and isinstance(error, KeyError | ValueError):
        return f"The batch has no labels. {advice_on_labels(trainer)}"
    return ""
