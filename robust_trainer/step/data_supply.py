"""Watches whether the data can supply the steps that were asked for, and whether it did."""

from collections.abc import Callable
from typing import Any

import torch

from ..checks.data.steps import asks_for_steps, is_empty, no_training_steps
from ..guard.context import Context
from ..incidents import Incident, finding
from ..upstream import user_code
from ..upstream.torch.dataloader import LatestRows
from ..upstream.transformers import training_loop
from ..upstream.transformers.seams import Argument


class NoSteps(Exception):
    """Leaves upstream's loop before it has begun, where it would fail on data that holds no batch."""


class DataSupply:
    """Follows the batches that one loop fetches.

    A *pass* is one reading of the dataloader, and a *window* the micro-batches that are fetched for one step.
    """

    def __init__(self, context: Context, resumed: bool) -> None:
        self._context = context
        self._trainer = context.trainer
        self._resumed = resumed
        self._iterator: Any = None  # of the pass under way
        self._latest_rows = LatestRows()
        self._passes = 0
        self._window_length = 0
        self._shortest_window = 0  # over the ranks
        self._has_had_batch = False
        self._has_run_dry = False  # the latest pass was empty
        self._was_cut_short = False
        self._has_reported = False

    def loader(self, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Makes the dataloader, and raises `NoSteps` if it is empty."""
        try:
            loader = call(*args, **kwargs)
        except ValueError:  # a sampler refuses an empty set
            if not is_empty(self._trainer.train_dataset):
                raise
            loader = []
        if is_empty(loader) and self._iterator is None:
            self._report_no_steps()
            raise NoSteps
        if not user_code.makes_the_dataloader(self._trainer):  # its own may number other rows than the set's
            self._latest_rows.follow(loader)
        return loader

    def window(self, call: Callable[..., Any], *args: Any, **kwargs: Any) -> tuple[list[Any], Any]:
        """Fetches a window. If a whole pass is shorter than one, the loop still takes a step on it."""
        opens_pass = Argument.ITERATOR.of(args, kwargs) is not self._iterator
        if opens_pass:
            self._iterator = Argument.ITERATOR.of(args, kwargs)
            self._passes += 1
        try:
            batches, num_items = call(*args, **kwargs)
        except Exception as error:
            if not opens_pass or not training_loop.ran_dry(self._trainer, error):
                self._context.progress.unfetched_rows = self._latest_rows.of_failure(self._iterator)
                raise
            batches = []
            num_items = None

        starts_in_the_middle = self._resumed and self._passes == 1
        if opens_pass and not starts_in_the_middle:
            self._has_run_dry = not batches
            if self._has_run_dry and not self._has_had_batch and not self._resumed:
                self._report_no_steps()
            if 0 < len(batches) < Argument.NUM_BATCHES.of(args, kwargs):
                batches = training_loop.as_full_window(self._trainer, batches)
        self._has_had_batch |= bool(batches)
        self._window_length = len(batches)
        return batches, num_items

    def meet_before_batch(self, begun: int) -> None:
        """Lets the ranks hear of a malformed row before it crashes one. `begun` counts the step's earlier batches."""
        ranks = self._context.ranks
        checks = self._context.checks
        if not begun:  # the ranks' windows can differ in length
            self._shortest_window = int(ranks.table(torch.tensor([self._window_length], device=ranks.device)).min())
        if begun < self._shortest_window and ranks.any(checks.pending):
            checks.exchange()

    def note_control(self) -> None:
        """Notes whether a callback has ended an epoch early, and so asked for fewer steps. Call it after each step."""
        self._was_cut_short |= self._trainer.control.should_epoch_stop

    def finish(self) -> list[Incident]:
        """Gives `steps_missing`, unless the run did its steps or was asked to stop."""
        taken = self._trainer.state.global_step
        planned = self._trainer.state.max_steps
        was_stopped = self._trainer.control.should_training_stop and not self._has_run_dry
        if taken >= planned or was_stopped or self._was_cut_short or self._has_reported:
            return []
        message = (
            f"the run ended after {taken} of {planned} planned steps, because the data ran out, "
            "and the learning-rate schedule did not finish.\nUse a stream that can be read again, check the length "
            "that the dataset reports, or lower max_steps."
        )
        return [finding("steps_missing", message, step=taken, taken=taken, planned=planned)]

    def _report_no_steps(self) -> None:
        self._has_reported = True
        if not asks_for_steps(self._trainer.args):
            return
        self._context.checks.call_once("before_training")
        if not self._context.journal.has("no_supervised_tokens"):  # preparation emptied the set, and that is the cause
            self._context.journal.record(no_training_steps(self._trainer))
