"""Whether the data can supply the steps that were asked for, and whether it did."""

from __future__ import annotations

from collections.abc import Callable, Sized
from typing import Any

from transformers.trainer_utils import has_length

from ..context import Context
from ..incidents import Incident, finding
from ..upstream import loop, rl
from ..upstream.seams import Seams


class NoSteps(Exception):
    """Leaves upstream's loop before it has begun, where it would fail on data that holds no batch."""


def asks_for_steps(args: Any) -> bool:
    return bool(args.max_steps > 0 or (args.max_steps < 0 and args.num_train_epochs > 0))


def is_empty(sized: Any) -> bool:
    return has_length(sized) and len(sized) == 0


def no_training_steps(trainer: Any) -> Incident:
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
    elif rl.is_rl(trainer):
        needed = args.generation_batch_size // args.num_generations
        why = (
            f", and one generation batch needs {needed} prompts (generation_batch_size {args.generation_batch_size} / "
            f"num_generations {args.num_generations}).\nAdd prompts, or lower per_device_train_batch_size, "
            "gradient_accumulation_steps or generation_batch_size"
        )
    elif args.dataloader_drop_last:
        needed = loop.batch_size(trainer) * args.world_size
        why = (
            f"{' after packing' * bool(getattr(args, 'packing', False))}, and dataloader_drop_last=True drops a batch "
            f"of fewer than {needed} rows.\nSet dataloader_drop_last=False, lower per_device_train_batch_size, "
            "or add data"
        )
    else:
        needed, why = (
            1,
            ", with 0 batches in the loader. Check its filters and sampler, and that nothing has used it up",
        )
    return finding(
        "no_training_steps", f"not one training step can be taken: {has}{why}.", rows=rows, rows_needed=needed
    )


class Plan:
    """Watches the batches that the loop fetches.

    Attributes:
        finished: The run that was resumed had no step left, so the loop is given no batch.
        on_window: Called with the batches of each accumulation window.
    """

    def __init__(self, context: Context, seams: Seams, resumed: bool) -> None:
        self.finished = False
        self.on_window: Callable[[list[Any]], None] = lambda _: None
        self._context, self._trainer = context, context.trainer
        self._resumed = resumed
        self._pass: Any = None
        self._passes = 0
        self._had_a_batch = self._ran_dry = self._cut_short = self._reported = False
        seams.around("loader", self._loader)
        seams.around("window", self._window)

    def note_control(self) -> None:
        """Call after each step and epoch: a callback that ends an epoch early has asked for fewer steps."""
        self._cut_short |= self._trainer.control.should_epoch_stop

    def finish(self) -> list[Incident]:
        """`steps_missing`, unless the run did its steps or was asked to stop."""
        state = self._trainer.state
        asked = self._cut_short or (self._trainer.control.should_training_stop and not self._ran_dry)
        if state.global_step >= state.max_steps or asked or self._reported:
            return []
        message = (
            f"the run ended after {state.global_step} of {state.max_steps} planned steps, because the data ran out, "
            "and the learning-rate schedule did not finish.\nUse a stream that can be read again, check the length "
            "that the dataset reports, or lower max_steps."
        )
        return [
            finding("steps_missing", message, step=state.global_step, taken=state.global_step, planned=state.max_steps)
        ]

    def _loader(self, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            loader = call(*args, **kwargs)
        except ValueError:  # a sampler refuses an empty set
            if not is_empty(self._trainer.train_dataset):
                raise
            loader = []
        if is_empty(loader) and self._pass is None:
            self._report()
            raise NoSteps
        return loader

    def _window(self, call: Callable[..., Any], iterator: Any, wanted: int, *args: Any, **kwargs: Any) -> Any:
        if self.finished:
            return [], None
        opens_pass = iterator is not self._pass
        self._pass = iterator
        self._passes += opens_pass
        try:
            batches, num_items = call(iterator, wanted, *args, **kwargs)
        except Exception as error:
            if not opens_pass or not loop.ran_dry(self._trainer, error):
                raise
            batches, num_items = [], None
        self.on_window(batches)
        if opens_pass and not (self._resumed and self._passes == 1):  # a resumed pass starts in the middle
            self._ran_dry = not batches
            if self._ran_dry and not self._had_a_batch and not self._resumed:
                self._report()
            if 0 < len(batches) < wanted:
                batches = loop.step_after(self._trainer, batches)
        self._had_a_batch |= bool(batches)
        return batches, num_items

    def _report(self) -> None:
        self._reported = True
        # Preparation that emptied the set has been reported with its cause.
        explained = self._context.journal.has("no_supervised_tokens")
        if asks_for_steps(self._trainer.args) and not explained:
            self._context.journal.record(no_training_steps(self._trainer))
