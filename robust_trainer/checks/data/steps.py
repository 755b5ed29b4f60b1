"""Checks that the training data holds one batch. In `train()`, `step/data_supply.py` calls these functions."""

from collections.abc import Iterator, Sized
from typing import Any

from transformers import TrainingArguments
from transformers.trainer_utils import has_length

from ...incidents import Incident, defaults
from ...messages import data as data_messages
from ...messages.check_skipped import step_aside_on_error
from ...upstream.kinds import Trainer, is_rl
from ...upstream.transformers import training_loop
from ..base import Check, Run


class Steps(Check):
    """Makes the training loader in `check()`, and asks for its length."""

    name = "The count of training steps"
    codes = defaults("no_training_steps")

    def on_preview(self, run: Run) -> Iterator[Incident]:
        dataset = run.trainer.train_dataset
        if dataset is None or not asks_for_steps(run.args):
            return
        with step_aside_on_error("the dataloader could not be made outside training"):
            has_no_batch = is_empty(dataset) or is_empty(run.trainer.get_train_dataloader())
        if has_no_batch:
            yield run.finding_from(no_training_steps(run.trainer))


def asks_for_steps(args: TrainingArguments) -> bool:
    """Whether the arguments ask for any step at all. If not, an empty training set is no fault."""
    return bool(args.max_steps > 0 or (args.max_steps < 0 and args.num_train_epochs > 0))


def is_empty(sized: Any) -> bool:
    """Whether a dataset or loader has a length, and that is 0."""
    return has_length(sized) and len(sized) == 0


def no_training_steps(trainer: Trainer) -> Incident:
    """Says why the training data holds no batch, with the counts."""
    args = trainer.args
    data = trainer.train_dataset
    rows = len(data) if isinstance(data, Sized) and has_length(data) else None
    if rows == 0:
        return data_messages.no_rows()
    if is_rl(trainer):
        return data_messages.too_few_prompts(
            rows, generation_batch_size=trainer.args.generation_batch_size or 0, num_generations=trainer.num_generations
        )
    if args.dataloader_drop_last:
        needed = training_loop.batch_size(trainer) * args.world_size
        return data_messages.only_batch_dropped(rows, rows_needed=needed, is_packed=getattr(args, "packing", False))
    return data_messages.loader_is_empty(rows)
