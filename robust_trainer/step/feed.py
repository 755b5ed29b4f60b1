"""Whether the data can supply the steps that were asked for, and whether it did."""

from collections.abc import Callable
from typing import Any

import torch

from ..checks.data.steps import asks_for_steps, is_empty, no_training_steps
from ..guard.context import Context
from ..incidents import Incident, finding
from ..upstream.transformers import training_loop
from ..upstream.transformers.seams import Args, Argument, Kwargs


class NoSteps(Exception):
    """Leaves upstream's loop before it has begun, where it would fail on data that holds no batch."""


class Feed:
    """Watches the batches that the loop fetches."""

    def __init__(self, context: Context, resumed: bool) -> None:
        self._context, self._trainer = context, context.trainer
        self._resumed = resumed
        self._pass: Any = None
        self._passes = 0
        self._fetched = self._fetched_by_all = 0  # batches in the latest window
        self._had_a_batch = self._ran_dry = self._cut_short = self._reported = False

    def note_control(self) -> None:
        """Call after each step and epoch: a callback that ends an epoch early has asked for fewer steps."""
        self._cut_short |= self._trainer.control.should_epoch_stop

    def finish(self) -> list[Incident]:
        """`steps_missing`, unless the run did its steps or was asked to stop."""
        taken, planned = self._trainer.state.global_step, self._trainer.state.max_steps
        asked = self._cut_short or (self._trainer.control.should_training_stop and not self._ran_dry)
        if taken >= planned or asked or self._reported:
            return []
        message = (
            f"the run ended after {taken} of {planned} planned steps, because the data ran out, "
            "and the learning-rate schedule did not finish.\nUse a stream that can be read again, check the length "
            "that the dataset reports, or lower max_steps."
        )
        return [finding("steps_missing", message, step=taken, taken=taken, planned=planned)]

    def loader(self, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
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

    def opens_pass(self, args: Args, kwargs: Kwargs) -> bool:
        return Argument.ITERATOR.of(args, kwargs) is not self._pass

    def window(self, call: Callable[..., Any], *args: Any, **kwargs: Any) -> tuple[list[Any], Any]:
        iterator, wanted = Argument.ITERATOR.of(args, kwargs), Argument.NUM_BATCHES.of(args, kwargs)
        opens_pass = iterator is not self._pass
        self._pass = iterator
        self._passes += opens_pass
        try:
            batches, num_items = call(*args, **kwargs)
        except Exception as error:
            if not opens_pass or not training_loop.ran_dry(self._trainer, error):
                raise
            batches, num_items = [], None
        if opens_pass and not (self._resumed and self._passes == 1):  # a resumed pass starts in the middle
            self._ran_dry = not batches
            if self._ran_dry and not self._had_a_batch and not self._resumed:
                self._report()
            if 0 < len(batches) < wanted:
                batches = training_loop.step_after(self._trainer, batches)
        self._had_a_batch |= bool(batches)
        self._fetched = len(batches)
        return batches, num_items

    def meet_before_batch(self, begun: int) -> None:
        """Lets the ranks hear of a malformed row before it crashes one. `begun` counts the step's earlier batches."""
        ranks, checks = self._context.ranks, self._context.checks
        if not begun:  # the ranks' windows can differ in length
            self._fetched_by_all = int(ranks.table(torch.tensor([self._fetched], device=ranks.device)).min())
        if begun < self._fetched_by_all and ranks.any(checks.pending):
            checks.exchange()

    def _report(self) -> None:
        self._reported = True
        if not asks_for_steps(self._trainer.args):
            return
        self._context.checks.call_once("before_training")
        if not self._context.journal.has("no_supervised_tokens"):  # preparation emptied the set, and that is the cause
            self._context.journal.record(no_training_steps(self._trainer))
