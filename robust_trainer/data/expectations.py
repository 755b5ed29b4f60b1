"""What a trainer's model, collator and loss imply about its data. The checks assume nothing else."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from datasets import Dataset
from torch.utils.data import IterableDataset

from ..incidents import TRAINING_SET, Incident
from ..upstream.kinds import Trainer
from ..upstream.transformers import collation, language_model
from ..upstream.transformers.collation import Collation, Cut
from ..upstream.trl.preparing import Preparation
from ..upstream.versions import EVALUATES_LAST_STEP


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
        return self.target in ("class", "class of each token")

    @property
    def cut(self) -> Cut | None:
        return self.collation.cut if self.collation else None

    def reaching(self, dataset: Any) -> frozenset[str]:
        """The columns of `dataset` that the model will see, if it has them."""
        names = frozenset() if self.collation is None else self.collation.reads
        if isinstance(dataset, Dataset) and not dataset.format["output_all_columns"]:
            names &= frozenset(dataset.format["columns"])
        passed_on = self.kept is None or "shift_labels" in self.kept
        if passed_on and "shift_labels" in (getattr(dataset, "column_names", None) or ()):
            names -= {"labels"}  # the loss takes those instead
        return names if self.kept is None else names & self.kept


def expectations(trainer: Trainer) -> Expectations:
    model = trainer.model
    target, text_only = language_model.target(model), language_model.is_text_only(model)
    upstream_forward, named = language_model.has_upstream_forward(model), collation.named_columns(trainer)
    upstream_loss = upstream_forward and collation.has_upstream_loss(trainer) and not language_model.has_own_loss(model)
    if not upstream_loss or target is None or (target == "next token" and not text_only):
        classes = None
    else:
        classes = language_model.label_count(model) if "class" in target else language_model.classes(model)
    return Expectations(
        target=target,
        vocabulary=language_model.vocabulary(model) if text_only and upstream_forward else None,
        classes=classes,
        upstream_loss=upstream_loss,
        certain=text_only and upstream_loss and collation.reads_every_row(trainer),
        collation=None if collation.has_own_loader(trainer) else collation.collation(trainer.data_collator),
        kept=named if trainer.args.remove_unused_columns else None,
        named=named,
    )


def is_stream(dataset: Any) -> bool:
    return isinstance(dataset, IterableDataset) or (dataset is not None and not hasattr(dataset, "__getitem__"))


def is_stored(dataset: Any) -> bool:
    """Whether the rows can be read without running a user's code."""
    return type(dataset) in (list, tuple) or (isinstance(dataset, Dataset) and not collation.is_transformed(dataset))


def evaluation_name(key: str | None) -> str:
    return "the evaluation set" if key is None else f"the evaluation set {key!r}"


def datasets_of(trainer: Trainer) -> dict[str, Any]:
    """The trainer's datasets, by the names that messages give them."""
    others = trainer.eval_dataset
    keyed = {str(key): each for key, each in others.items()} if isinstance(others, Mapping) else {None: others}
    named = {TRAINING_SET: trainer.train_dataset} | {evaluation_name(key): each for key, each in keyed.items()}
    return {name: dataset for name, dataset in named.items() if dataset is not None}


def preparations_of(trainer: Trainer, records: Sequence[Preparation]) -> dict[str, Preparation]:
    """The records by dataset name. Upstream prepares the training set first, and calls a lone evaluation set "eval"."""
    names, named = datasets_of(trainer), {}
    for number, record in enumerate(records):
        name = evaluation_name(record.key if evaluation_name(record.key) in names else None)
        named[TRAINING_SET if (number, record.key) == (0, "train") else name] = record
    return named


def is_used(trainer: Trainer, name: str) -> bool:
    """False for an evaluation set that `train()` is not set to run."""
    args = trainer.args
    is_short = args.eval_strategy == "steps" and 0 < args.max_steps < (args.eval_steps or 0)
    out_of_reach = is_short and not EVALUATES_LAST_STEP
    return name == TRAINING_SET or args.eval_on_start or (args.eval_strategy != "no" and not out_of_reach)


def if_used(trainer: Trainer, name: str, findings: Iterable[Incident]) -> list[Incident]:
    """The findings about a dataset, as mere notes if it is not used."""
    return [each if is_used(trainer, name) else replace(each, severity="info") for each in findings]
