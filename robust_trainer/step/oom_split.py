"""Runs a batch again in pieces when memory runs out, to the same loss, gradients and metrics.

One rank may split while the others do not. So a split makes no collective, and changes none that they wait for.

A batch is halved between its rows, and a packed row between its documents. Each piece is weighed by its share, and
dropout draws other masks in it. The size that failed is remembered, so a later batch as large is split without a try.
"""

import math
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
from accelerate.utils.memory import clear_device_cache, should_reduce_batch_size

from ..guard.context import Context
from ..messages import steps as messages
from ..runtime.randomness import undisturbed
from ..upstream import engines
from ..upstream.kinds import is_rl
from ..upstream.torch import ddp, optimizer
from ..upstream.transformers import additive
from ..upstream.transformers.seams import Args, Argument, Kwargs, Seam, Seams
from ..upstream.trl import batch_formats, rl
from ..upstream.trl.pooling import MetricPool
from . import faulty_rows, pieces
from .pieces import Batch
from .recorder import Recorder

Mode = Literal["train", "eval"]


def is_out_of_memory(error: BaseException) -> bool:
    """Whether a device's or the host's memory has run out, in any of the forms that accelerate knows."""
    return isinstance(error, torch.OutOfMemoryError) or bool(should_reduce_batch_size(error))


class _TooLarge(Exception):
    """Stops an attempt at a whole batch that is as large as one that has failed."""


@dataclass(kw_only=True)
class _Task:
    """One batch, the call that computes it, and how far the attempts at it have come.

    Attributes:
        running: The batch or the piece that is under way.
        mark: TRL's metrics from before the batch.
        is_split: The batch is being run in pieces.
        is_logged: An attempt got through the forward pass, so the metrics are logged and the other ranks have them.
        has_gradients: An attempt has added to the gradients.
    """

    call: Callable[..., Any]
    args: Args
    kwargs: Kwargs
    batch: Any
    running: Any
    mark: rl.MetricsMark
    is_split: bool = False
    is_last_piece: bool = True
    is_logged: bool = False
    has_gradients: bool = False

    @property
    def model(self) -> Any:
        return Argument.MODEL.of(self.args, self.kwargs)


class _Splitter(ABC):
    """What training and evaluation share: the attempts, the pieces, and the reasons not to split."""

    def __init__(self, context: Context, mode: Mode) -> None:
        self._context = context
        self._trainer = context.trainer
        self._mode = mode

    @abstractmethod
    def _in_pieces(self, task: _Task) -> Any:
        """What the task's call would return for the whole batch."""

    @abstractmethod
    def _run_piece(self, task: _Task, piece: Batch, share: float | None) -> Any:
        """Runs one piece, whose loss has this `share` in the batch's; `None` where the losses simply add up."""

    @abstractmethod
    def _watch_forward(self, watch: ddp.ForwardWatch, model: Any) -> None:
        """Has `watch` follow the part of a forward pass in which the ranks do not communicate."""

    @abstractmethod
    def _can_retry_alone(self, task: _Task, in_forward: bool) -> bool:
        """Whether this rank can start again, and still make each collective that the others wait in exactly once."""

    def _run(self, task: _Task) -> Any:
        """Tries the whole batch, and then ever smaller pieces, until they fit or cannot be cut."""
        progress = self._context.progress
        phase = progress.phase
        has_run_out = False
        while True:
            watch = ddp.ForwardWatch()
            try:
                with watch:
                    if self._context.ranks.world > 1 and self._why_never() is None:
                        self._watch_forward(watch, task.model)
                    result = self._attempt(task)
                break
            except _TooLarge:
                pass
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                if reason := self._why_not(task.running) or self._why_not_on_this_rank(task, watch.is_running):
                    progress.batch = task.batch
                    progress.unsplit = reason
                    raise
                has_run_out = True
                self._undo_attempt(task)
                traceback.clear_frames(error.__traceback__)  # they hold the activations
            if has_run_out:
                clear_device_cache(garbage_collection=True)
            progress.phase = phase
            task.is_split = True
        if has_run_out:
            self._report(task.batch)
        return result

    def _attempt(self, task: _Task) -> Any:
        if task.is_split:
            return self._in_pieces(task)
        self._refuse_if_too_large(task.batch)
        return task.call(*task.args, **task.kwargs)

    def _undo_attempt(self, task: _Task) -> None:
        """Takes back what can be taken back of an attempt that ran out of memory, and notes the rest."""
        in_backward = self._failed_in_backward()
        if in_backward or task.is_split:
            task.has_gradients = True
        if in_backward and task.is_last_piece:
            task.is_logged = True
        elif not task.is_logged:
            task.mark.rewind()
        self._context.memory.too_large[self._mode] = min(self._limit(), pieces.size(task.running))
        ddp.skip_buffer_broadcast(task.model)

    def _failed_in_backward(self) -> bool:
        return self._context.progress.phase == "backward pass"  # an exception leaves the phase set

    def _limit(self) -> float:
        """The smallest size for which memory has run out."""
        return self._context.memory.too_large.get(self._mode, math.inf)

    def _refuse_if_too_large(self, batch: Any) -> None:
        limit = self._limit()
        if limit < math.inf and pieces.size(batch) >= limit and not self._why_not(batch):
            raise _TooLarge

    def _cut(self, batch: Batch) -> list[Batch]:
        return pieces.smaller_than(batch, self._limit(), self._isolates_documents())

    def _isolates_documents(self) -> bool:
        """Whether the documents of a packed row have been checked not to see each other."""
        return self._context.config.wants("packing_leak") and not self._context.journal.has("packing_leak")

    def _run_pieces(self, task: _Task, batch: Batch, is_logged: bool) -> list[Any]:
        """Runs each piece of `batch`. Unless it `is_logged` already, the last one logs TRL's metrics for them all."""
        parts = self._cut(batch)
        pool = MetricPool(self._trainer)
        results = []
        for piece, share in zip(parts, self._shares(batch, parts), strict=True):
            task.running = piece
            task.is_last_piece = batch is task.batch and piece is parts[-1]
            tokens = additive.metric_weight(piece) if batch_formats.token_rows(piece) else 1.0
            if task.is_last_piece and not is_logged:
                metrics = pool.sending(tokens)
            else:
                metrics = pool.keeping(tokens, moves_on=task.is_last_piece)
            with metrics:
                results.append(self._run_piece(task, piece, share))
        return results

    def _shares(self, batch: Batch, parts: list[Batch]) -> list[float | None]:
        whole = additive.weight(self._trainer, batch)
        if whole is None:
            return [None] * len(parts)
        if whole == 0:
            return [1 / len(parts)] * len(parts)
        return [(additive.weight(self._trainer, piece) or 0) / whole for piece in parts]

    def _why_never(self) -> str | None:
        """Why the settings or the engine rule out a split of any batch now."""
        context = self._context
        args = self._trainer.args
        if not context.config.split_on_oom:
            return "split_on_oom is off"
        if args.n_gpu > 1:
            return "that is not possible under DataParallel"
        if engines.SPLIT not in context.engine.features:
            return f"that is not possible under {context.engine.name}"
        if self._mode == "train" and args.auto_find_batch_size:
            return "auto_find_batch_size is on"
        if self._mode == "train" and not context.steps_done:
            return "it is the first step, so the settings are too large for the device"
        return None

    def _why_not(self, batch: Any) -> str | None:
        """Why this batch cannot be split, or `None`."""
        if reason := self._why_never():
            return reason
        if not isinstance(batch, Mapping) or batch.keys().isdisjoint(("labels", "completion_ids")):
            return "memory ran out before the loss" if is_rl(self._trainer) else "the batch has no labels"
        try:
            if reason := additive.obstacle(self._trainer):
                return reason
            if pieces.halves(batch, self._isolates_documents()):
                return None
        except Exception as error:  # it must not take the place of the script's own exception
            return f"looking for a way to split it raised {type(error).__name__}"
        rows, _ = batch_formats.shape(batch)
        return "a single row does not fit" if rows == 1 else "its inputs cannot be cut by row"

    def _why_not_on_this_rank(self, task: _Task, in_forward: bool) -> str | None:
        if self._context.ranks.world == 1 or self._can_retry_alone(task, in_forward):
            return None
        return "the ranks had begun to communicate, and might wait for each other for ever"

    def _report(self, batch: Batch) -> None:
        context = self._context
        is_training = self._mode == "train"
        incident = messages.batch_split(
            is_training=is_training,
            lengths=faulty_rows.lengths(batch),
            pieces=len(self._cut(batch)),
            size=self._limit(),
        )
        step = context.steps_done
        if is_training:
            incident = faulty_rows.find(lambda: context.rows.of_longest(batch)).added_to(incident)
            step += 1
        context.journal.record(incident.at_step(step), local=True)


class StepSplitter(_Splitter):
    """Splits micro-batches. It stands between the recorder and `training_step`, so that a replay is split too."""

    def __init__(self, context: Context, recorder: Recorder) -> None:
        super().__init__(context, "train")
        self._recorder = recorder
        self._generates = is_rl(context.trainer)
        self._task: _Task | None = None
        self._piece: Batch | None = None

    def micro_batch(self, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Runs `training_step`, in pieces if need be."""
        batch = Argument.INPUTS.of(args, kwargs)
        mark = rl.MetricsMark(self._trainer, "train")
        self._task = _Task(call=call, args=args, kwargs=kwargs, batch=batch, running=batch, mark=mark)
        try:
            return self._run(self._task)
        finally:
            self._task = None

    def prepare(self, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Runs `_prepare_inputs`. GRPO and RLOO make their batch there, and must not generate again for a piece."""
        if not self._generates:
            return call(*args, **kwargs)
        if self._piece is not None:
            return self._piece
        batch = call(*args, **kwargs)
        if self._task is not None:
            self._task.batch = batch
            self._task.running = batch
            self._task.mark = rl.MetricsMark(self._trainer, "train")
            self._refuse_if_too_large(batch)
        return batch

    def _in_pieces(self, task: _Task) -> Any:
        with self._recorder.paused():
            if task.has_gradients:  # they cannot be taken out again, so the step starts over
                optimizer.forget_gradients(self._trainer)
                with undisturbed(self._trainer.args.device):
                    for earlier in self._recorder.earlier():
                        earlier.random.restore()
                        self._run_pieces(task, earlier.loss_inputs(), is_logged=True)
            return sum(self._run_pieces(task, task.batch, task.is_logged))

    def _run_piece(self, task: _Task, piece: Batch, share: float | None) -> Any:
        args, kwargs = Argument.INPUTS.replaced(dict(piece), task.args, task.kwargs)
        args, kwargs = _with_scaled_count(Argument.NUM_ITEMS, share, args, kwargs)
        with Seams(self._trainer) as seams:
            seams.wrap(self._trainer, Seam.LOSS.value, partial(_weigh_loss, share))
            if not task.is_last_piece:
                seams.enter_context(self._trainer.accelerator.no_sync(task.model))
            self._piece = piece
            seams.callback(setattr, self, "_piece", None)
            return task.call(*args, **kwargs)

    def _watch_forward(self, watch: ddp.ForwardWatch, model: Any) -> None:
        watch.follow_inside_ddp(model)

    def _can_retry_alone(self, task: _Task, in_forward: bool) -> bool:
        if not ddp.can_repeat_passes(self._trainer, task.model):
            return False
        if not task.is_last_piece:  # an early piece sends nothing
            return True
        if self._failed_in_backward():
            return not ddp.reduces_gradients(task.model)
        return in_forward


class EvaluationSplitter(_Splitter):
    """Splits an evaluation's batches at `compute_loss`: the rest of a prediction step makes collectives, or generates.

    Attributes:
        needs_outputs: The prediction step under way wants more than the loss.
    """

    def __init__(self, context: Context) -> None:
        super().__init__(context, "eval")
        self.needs_outputs = True

    def loss(self, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Runs `compute_loss`, in pieces if need be."""
        batch = Argument.LOSS_INPUTS.of(args, kwargs)
        if isinstance(batch, Mapping):
            batch = dict(batch)  # the loss may pop the labels
        mark = rl.MetricsMark(self._trainer, "eval")
        return self._run(_Task(call=call, args=args, kwargs=kwargs, batch=batch, running=batch, mark=mark))

    def _in_pieces(self, task: _Task) -> Any:
        losses, outputs = zip(*self._run_pieces(task, task.batch, is_logged=False), strict=True)
        if outputs[0] is None:
            return sum(losses)
        return sum(losses), pieces.joined(outputs, self._cut(task.batch), task.batch)

    def _run_piece(self, task: _Task, piece: Batch, share: float | None) -> tuple[torch.Tensor, Any]:
        args, kwargs = Argument.LOSS_INPUTS.replaced(dict(piece), task.args, task.kwargs)
        args, kwargs = _with_scaled_count(Argument.LOSS_ITEMS, share, args, kwargs)
        result = task.call(*args, **kwargs)
        if not isinstance(result, tuple):
            return _weighed(result, share), None
        loss, outputs = result
        if outputs is not None and not self.needs_outputs:
            outputs = {}  # lets go of the logits
        return _weighed(loss, share), outputs

    def _watch_forward(self, watch: ddp.ForwardWatch, model: Any) -> None:
        watch.follow(model)

    def _can_retry_alone(self, task: _Task, in_forward: bool) -> bool:
        return in_forward and not self._trainer.args.label_smoothing_factor and task.mark.is_current()


def _with_scaled_count(count: Argument, share: float | None, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
    """Scales `num_items_in_batch`, so that a piece's loss times its share is right, be it a mean or divided by that."""
    num_items = count.of(args, kwargs)
    if num_items is None or not share:
        return args, kwargs
    return count.replaced(num_items * share, args, kwargs)


def _weigh_loss(share: float | None, compute_loss: Callable[..., Any], *args: Any, **kwargs: Any) -> torch.Tensor:
    return _weighed(compute_loss(*args, **kwargs), share)


def _weighed(loss: torch.Tensor, share: float | None) -> torch.Tensor:
    if share is None:
        return loss
    if share == 0:
        return loss.nan_to_num() * 0  # a mean over no label is NaN
    return loss * share
