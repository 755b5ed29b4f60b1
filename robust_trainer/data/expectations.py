"""What a trainer's model, collator and loss imply about its data. The checks assume nothing else."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from datasets import Dataset
from torch.utils.data import IterableDataset
from transformers import PreTrainedTokenizerBase

from ..upstream import collation, language_model
from ..upstream.collation import Collation

TRAINING_SET = "the training set"


@dataclass(frozen=True)
class Expectations:
    """The facts that the checks go by.

    Attributes:
        causal: Whether the model predicts each token from those before it.
        vocabulary: The number of token ids; `None` where ids may mean something else, as image tokens do.
        classes: The number of labels; `None` unless upstream's causal loss reads them.
        upstream_loss: Whether the labels go, as they are, to a loss that shifts them and skips -100.
        certain: Whether a row that breaks these expectations provably cannot train. If not, checks only warn.
        collation: What the collator does; `None` if stored rows may be rewritten on their way to the model.
        kept: The columns that reach the collator; `None` for all.
    """

    causal: bool
    vocabulary: int | None
    classes: int | None
    upstream_loss: bool
    certain: bool
    collation: Collation | None
    kept: frozenset[str] | None

    def reaching(self, dataset: Any) -> frozenset[str]:
        """The columns of `dataset` that the model will see, if it has them."""
        names = frozenset() if self.collation is None else self.collation.reads
        if isinstance(dataset, Dataset) and not dataset.format["output_all_columns"]:
            names &= frozenset(dataset.format["columns"])
        return names if self.kept is None else names & self.kept


def expectations(trainer: Any) -> Expectations:
    model = trainer.model
    causal, text_only = language_model.is_causal(model), language_model.is_text_only(model)
    upstream_loss = collation.has_upstream_loss(trainer) and language_model.has_upstream_forward(model)
    return Expectations(
        causal=causal,
        vocabulary=language_model.vocabulary(model)
        if text_only and language_model.has_upstream_forward(model)
        else None,
        classes=language_model.classes(model) if causal and text_only and upstream_loss else None,
        upstream_loss=upstream_loss,
        certain=text_only and upstream_loss and not collation.overrides(trainer, "training_step"),
        collation=None if collation.has_own_loader(trainer) else collation.collation(trainer.data_collator),
        kept=collation.kept_columns(trainer),
    )


def tokenizer_of(trainer: Any) -> Any:
    """The trainer's tokenizer, its processor's or its collator's; `None` if there is none."""
    owners = trainer.processing_class, trainer.data_collator
    candidates = trainer.processing_class, *(getattr(owner, "tokenizer", None) for owner in owners)
    return next((each for each in candidates if isinstance(each, PreTrainedTokenizerBase)), None)


def is_stream(dataset: Any) -> bool:
    return isinstance(dataset, IterableDataset) or (dataset is not None and not hasattr(dataset, "__getitem__"))


def is_stored(dataset: Any) -> bool:
    """Whether the rows can be read without running a user's code."""
    return type(dataset) in (list, tuple) or (isinstance(dataset, Dataset) and not collation.is_transformed(dataset))


def evaluation_name(key: str | None) -> str:
    return "the evaluation set" if key is None else f"the evaluation set {key!r}"


def datasets_of(trainer: Any) -> dict[str, Any]:
    """The trainer's datasets, by the names that messages give them."""
    others = trainer.eval_dataset
    keyed = {str(key): each for key, each in others.items()} if isinstance(others, Mapping) else {None: others}
    named = {TRAINING_SET: trainer.train_dataset} | {evaluation_name(key): each for key, each in keyed.items()}
    return {name: dataset for name, dataset in named.items() if dataset is not None}


def evaluates(args: Any) -> bool:
    """Whether `train()` is set to run the evaluation sets."""
    out_of_reach = args.eval_strategy == "steps" and 0 < args.max_steps < args.eval_steps
    return bool(args.eval_on_start or (args.eval_strategy != "no" and not out_of_reach))
