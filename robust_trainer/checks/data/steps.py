"""Whether the training data holds one batch. In `train()`, the loop itself finds that out, and uses these words."""

from collections.abc import Iterator, Sized
from typing import Any

from transformers import TrainingArguments
from transformers.trainer_utils import has_length

from ...incidents import Incident, defaults, finding, step_aside_on_error
from ...upstream.kinds import Trainer, is_rl
from ...upstream.transformers import training_loop
from ..base import Check, Run


class Steps(Check):
    name = "The count of training steps"
    codes = defaults("no_training_steps")

    def on_preview(self, run: Run) -> Iterator[Incident]:
        dataset = run.trainer.train_dataset
        if dataset is None or not asks_for_steps(run.args):
            return
        with step_aside_on_error("the dataloader could not be made outside training"):
            has_no_batch = is_empty(dataset) or is_empty(run.trainer.get_train_dataloader())
        if has_no_batch:
            yield no_training_steps(run.trainer)


def asks_for_steps(args: TrainingArguments) -> bool:
    return bool(args.max_steps > 0 or (args.max_steps < 0 and args.num_train_epochs > 0))


def is_empty(sized: Any) -> bool:
    return has_length(sized) and len(sized) == 0


def no_training_steps(trainer: Trainer) -> Incident:
    """Says why the training data holds no batch, with the counts."""
    args, data = trainer.args, trainer.train_dataset
    rows = len(data) if isinstance(data, Sized) and has_length(data) else None
    has = (
        "the training stream ended before its first batch"
        if rows is None
        else f"the training set has {rows} row{'s' * (rows != 1)}"
    )
    if rows == 0:
        needed, why = 1, ". Check the filters and the split that produced it"
    elif is_rl(trainer):
        size, group = trainer.args.generation_batch_size or 0, trainer.num_generations
        needed = size // group
        why = (
            f", and one generation batch needs {needed} prompts (generation_batch_size {size} / "
            f"num_generations {group}).\nAdd prompts, or lower per_device_train_batch_size, "
            "gradient_accumulation_steps or generation_batch_size"
        )
    elif args.dataloader_drop_last:
        needed = training_loop.batch_size(trainer) * args.world_size
        why = (
            f"{' after packing' * bool(getattr(args, 'packing', False))}, and dataloader_drop_last=True drops a batch "
            f"of fewer than {needed} rows.\nSet dataloader_drop_last=False, lower per_device_train_batch_size, "
            "or add data"
        )
    else:
        needed = 1
        why = ", with 0 batches in the loader. Check its filters and sampler, and that nothing has used it up"
    message = f"not one training step can be taken: {has}{why}."
    return finding("no_training_steps", message, rows=rows, rows_needed=needed)
