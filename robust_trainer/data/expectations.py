"""What a trainer's model, collator and loss imply about its data. The checks assume nothing else."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from datasets import Dataset
from torch.utils.data import IterableDataset

from ..incidents import TRAINING_SET, Incident
from ..upstream.kinds import Trainer
from ..upstream.transformers import collation, language_model
from ..upstream.transformers.collation import Collation, Cut
from ..upstream.trl.preparing import Preparation
from ..upstream.versions import EVALUATES_LAST_STEP
from .table import Table


@dataclass(frozen=True)
class Expectations:
    """The facts that the checks go by.

    Attributes:
        target: What the labels are; `None` for a model of an unknown kind.
        vocabulary: The number of token ids; `None` where ids may mean something else, as image tokens do.
        classes: The number of labels; `None` unless upstream's loss reads them.
        upstream_loss: Whether the labels go, as they are, to a loss of upstream's, which skips -100.
        certain: Whether a row that breaks these expectations provably cannot train. If not, checks only warn.
        collation: What the collator does; `None` if stored rows may be rewritten on their way to the model.
        kept: The columns that reach the collator; `None` for all.
        named: Those that the model asks for by name. It may ignore others.
    """

    target: language_model.Target | None
    vocabulary: int | None
    classes: int | None
    upstream_loss: bool
    certain: bool
    collation: Collation | None
    kept: frozenset[str] | None
    named: frozenset[str]

    @property
    def causal(self) -> bool:
        """Whether the model predicts each token from those before it."""
        return self.target == "next token"

    @property
    def labels_are_classes(self) -> bool:
        """Whether the model is a classifier, of rows or of tokens."""
        return self.target in ("class", "class of each token")

    @property
    def cut(self) -> Cut | None:
        """The part of a row that the collator keeps; `None` unless it is known to truncate."""
        if not self.collation:
            return None
        return self.collation.cut

    def model_columns(self, dataset: Any) -> frozenset[str]:
        """The columns of `dataset` that the model will see, if it has them."""
        if self.collation is None:
            return frozenset()
        names = self.collation.reads
        if isinstance(dataset, Dataset) and not dataset.format["output_all_columns"]:
            names &= frozenset(dataset.format["columns"])
        passed_on = self.kept is None or "shift_labels" in self.kept
        if passed_on and "shift_labels" in (getattr(dataset, "column_names", None) or ()):
            names -= {"labels"}  # the loss takes those instead
        if self.kept is None:
            return names
        return names & self.kept


def expectations(trainer: Trainer) -> Expectations:
    """Reads the facts off the trainer as it is now."""
    model = trainer.model
    target = language_model.target(model)
    text_only = language_model.is_text_only(model)
    upstream_forward = language_model.has_upstream_forward(model)
    named = collation.named_columns(trainer)
    upstream_loss = upstream_forward and collation.has_upstream_loss(trainer) and not language_model.has_own_loss(model)
    if not upstream_loss or target is None or (target == "next token" and not text_only):
        classes = None
    elif "class" in target:
        classes = language_model.label_count(model)
    else:
        classes = language_model.classes(model)
    vocabulary = None
    if text_only and upstream_forward:
        vocabulary = language_model.vocabulary(model)
    return Expectations(
        target=target,
        vocabulary=vocabulary,
        classes=classes,
        upstream_loss=upstream_loss,
        certain=text_only and upstream_loss and collation.upstream_picks_rows_and_labels(trainer),
        collation=None if collation.has_own_loader(trainer) else collation.collation(trainer.data_collator),
        kept=named if trainer.args.remove_unused_columns else None,
        named=named,
    )


def is_stream(dataset: Any) -> bool:
    """Whether the rows can only be read in order, and perhaps only once."""
    return isinstance(dataset, IterableDataset) or (dataset is not None and not hasattr(dataset, "__getitem__"))


def is_stored(dataset: Any) -> bool:
    """Whether the rows can be read without running a user's code."""
    return type(dataset) in (list, tuple) or (isinstance(dataset, Dataset) and not collation.is_transformed(dataset))


def token_table(dataset: Any) -> Table | None:
    """The table of a dataset that has `input_ids` stored; `None` for any other."""
    if not is_stored(dataset):
        return None
    table = Table(dataset)
    if "input_ids" not in table.types:
        return None
    return table


def evaluation_name(key: str | None) -> str:
    """What messages call the evaluation set with this key; `None` is for a lone one."""
    if key is None:
        return "the evaluation set"
    return f"the evaluation set {key!r}"


def datasets_of(trainer: Trainer) -> dict[str, Any]:
    """The trainer's datasets, by the names that messages give them."""
    named = {TRAINING_SET: trainer.train_dataset}
    if isinstance(trainer.eval_dataset, Mapping):
        named |= {evaluation_name(str(key)): dataset for key, dataset in trainer.eval_dataset.items()}
    else:
        named[evaluation_name(None)] = trainer.eval_dataset
    return {name: dataset for name, dataset in named.items() if dataset is not None}


def preparations_of(trainer: Trainer, records: Sequence[Preparation]) -> dict[str, Preparation]:
    """The records by dataset name. Upstream prepares the training set first, and calls a lone evaluation set "eval"."""
    names = datasets_of(trainer)
    named = {}
    for number, record in enumerate(records):
        if number == 0 and record.key == "train":
            named[TRAINING_SET] = record
        elif evaluation_name(record.key) in names:
            named[evaluation_name(record.key)] = record
        else:
            named[evaluation_name(None)] = record
    return named


def is_used(trainer: Trainer, name: str) -> bool:
    """Whether `train()` is set to read the dataset of this name."""
    args = trainer.args
    is_short = args.eval_strategy == "steps" and 0 < args.max_steps < (args.eval_steps or 0)
    ends_too_early = is_short and not EVALUATES_LAST_STEP
    return name == TRAINING_SET or args.eval_on_start or (args.eval_strategy != "no" and not ends_too_early)


def as_info_if_unused(trainer: Trainer, name: str, findings: Iterable[Incident]) -> list[Incident]:
    """The findings about a dataset, as mere notes if it is not used."""
    if is_used(trainer, name):
        return list(findings)
    return [found.with_severity("info") for found in findings]
