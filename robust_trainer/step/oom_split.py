"""Cuts a batch between its rows, or a packed row between its documents, and joins the outputs again.

Runs a batch again in pieces when memory runs out, to the same loss, gradients and metrics.
"""

import math
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, Literal

import torch
from accelerate.utils.memory import clear_device_cache, should_reduce_batch_size

from ..guard.context import Context
from ..messages import steps as messages
from ..runtime.randomness import undisturbed
from ..upstream import engines
from ..upstream.kinds import is_rl
from ..upstream.torch import optimizer, tracebacks
from ..upstream.transformers import additive, training_loop
from ..upstream.transformers.seams import Args, Argument, Kwargs, Seam, Seams
from ..upstream.trl import batch_formats, rl
from ..upstream.trl.pooling import Pool
from . import nan_source
from .replay import Recorder

Batch = Mapping[str, Any]


def size(batch: Any) -> int:
    """The elements of its main input, padding included, by which memory grows."""
    if not isinstance(batch, Mapping):
        return 0
    if "completion_ids" in batch and "prompt_ids" in batch:
        return int(batch["prompt_ids"].numel() + batch["completion_ids"].numel())
    tensors = {name: each for name, each in batch.items() if isinstance(each, torch.Tensor)}
    if "input_ids" in tensors:
        return tensors["input_ids"].numel()
    return max((each.numel() for each in tensors.values()), default=0)


def halves(batch: Batch, at_documents: bool) -> list[Batch]:
    """Two parts of about the same size; none if it cannot be cut."""
    rows, width = batch_formats.shape(batch)
    if rows > 1:
        others = [batch[name] for name in batch.keys() - additive.bounds_within(batch, 0, 0)]
        is_by_row = all(len(each) == rows for each in others if isinstance(each, torch.Tensor) and each.dim())
        spans = (0, math.ceil(rows / 2)), (math.ceil(rows / 2), rows)
        return [_rows(batch, *span) for span in spans] if is_by_row and not additive.has_media(batch) else []
    if not at_documents or additive.has_media(batch) or not (starts := additive.document_starts(batch)):
        return []
    middle = min(starts, key=lambda at: abs(2 * at - width))
    return [_tokens(batch, 0, middle, width), _tokens(batch, middle, width, width)]


def under(batch: Batch, limit: float, at_documents: bool) -> list[Batch]:
    """Pieces that are smaller than `limit`, or as small as they can be."""
    parts = halves(batch, at_documents) if size(batch) >= limit else []
    return [piece for part in parts for piece in under(part, limit, at_documents)] or [batch]


def joined(outputs: Sequence[Any], parts: list[Batch], whole: Batch) -> Any:
    """The outputs of the `parts` as one. What is not a tensor with rows, such as a cache, is the last part's."""
    width, filled, rows, row = batch_formats.shape(whole)[1], 0, [], []
    for output, part in zip(outputs, parts, strict=True):
        row.append(output)
        if (filled := filled + batch_formats.shape(part)[1]) >= width:
            rows.append(_along(row, 1))
            filled, row = 0, []
    return _along(rows, 0)


def _along(outputs: list[Any], dim: int) -> Any:
    last = outputs[-1]
    if isinstance(last, Mapping):
        return type(last)(**{name: _along([each[name] for each in outputs], dim) for name in last})
    if isinstance(last, tuple | list):
        return type(last)(_along(list(parts), dim) for parts in zip(*outputs, strict=True))
    return torch.cat(outputs, dim) if isinstance(last, torch.Tensor) and last.dim() > dim else last


def _rows(batch: Batch, start: int, end: int) -> Batch:
    rows, width = batch_formats.shape(batch)

    def has_rows(value: Any) -> bool:
        return (isinstance(value, list) or getattr(value, "ndim", 0) > 0) and len(value) == rows

    cut = {name: value[start:end] if has_rows(value) else value for name, value in batch.items()}
    return cut | additive.bounds_within(batch, start * width, end * width)


def _tokens(batch: Batch, start: int, end: int, width: int) -> Batch:
    def has_tokens(value: Any) -> bool:
        return isinstance(value, torch.Tensor) and value.shape[:2] == (1, width)

    cut = {name: value[:, start:end] if has_tokens(value) else value for name, value in batch.items()}
    return cut | additive.bounds_within(batch, start, end)


Mode = Literal["train", "eval"]
RunPiece = Callable[[Batch, float | None, bool], Any]  # with its share of the batch, and whether it is the last


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError) or bool(should_reduce_batch_size(error))


class _TooLarge(Exception):
    """A batch that is as large as one that failed is not tried whole."""


@dataclass
class _Task:
    """One batch, and how far the attempts at it have come.

    Attributes:
        running: The batch or the piece that is under way.
        mark: TRL's metrics from before the batch.
        is_logged: An attempt got through the forward pass, so the metrics are logged and the other ranks have them.
        has_gradients: An attempt has added to the gradients.
    """

    batch: Any
    running: Any
    mark: rl.Mark
    is_last_piece: bool = True
    is_logged: bool = False
    has_gradients: bool = False


class Splitter:
    """What training and evaluation share. It makes no collective, and changes none that other ranks wait for."""

    def __init__(self, context: Context, mode: Mode) -> None:
        self._context, self._trainer, self._mode = context, context.trainer, mode
        self._too_large = context.memory.too_large

    def _in_pieces(self, task: _Task, call: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        """What `call` would return for the whole batch."""
        raise NotImplementedError

    def _run(self, task: _Task, call: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        is_split = failed = False
        while True:
            try:
                if not is_split:
                    self._admit(task.batch)
                    return call(*args, **kwargs)
                result = self._in_pieces(task, call, args, kwargs)
                break
            except _TooLarge:
                pass
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                model = Argument.MODEL.of(args, kwargs)
                if reason := self._obstacle(task.running) or self._deadlock(task, model, error):
                    self._context.progress.batch, self._context.progress.unsplit = task.batch, reason
                    raise
                in_backward, failed = tracebacks.arose_in(error, "backward"), True
                task.has_gradients |= in_backward or is_split
                if in_backward and task.is_last_piece:
                    task.is_logged = True
                elif not task.is_logged:
                    task.mark.rewind()
                self._too_large[self._mode] = min(self._limit(), size(task.running))
                traceback.clear_frames(error.__traceback__)  # they hold the activations
                training_loop.skip_buffer_broadcast(model)
            if failed:
                clear_device_cache(garbage_collection=True)
            is_split = True
        if failed:
            self._report(task.batch)
        return result

    def _limit(self) -> float:
        return self._too_large.get(self._mode, math.inf)

    def _admit(self, batch: Any) -> None:
        if self._too_large and size(batch) >= self._limit() and not self._obstacle(batch):
            raise _TooLarge

    def _pieces(self, batch: Batch) -> list[Batch]:
        return under(batch, self._limit(), self._isolates_documents())

    def _isolates_documents(self) -> bool:
        return self._context.config.wants("packing_leak") and not self._context.journal.has("packing_leak")

    def _each_piece(self, task: _Task, batch: Batch, run_piece: RunPiece, is_logged: bool) -> list[Any]:
        trainer, parts, results = self._trainer, self._pieces(batch), []
        pool, whole = Pool(trainer), additive.weight(trainer, batch)
        for part in parts:
            task.running, task.is_last_piece = part, batch is task.batch and part is parts[-1]
            own = additive.weight(trainer, part) or 0
            share = None if whole is None else own / whole if whole else 1 / len(parts)
            tokens = additive.metric_weight(part) if batch_formats.token_rows(part) else 1.0
            with pool.last(tokens) if task.is_last_piece and not is_logged else pool.early(tokens, task.is_last_piece):
                results.append(run_piece(part, share, task.is_last_piece))
        return results

    def _obstacle(self, batch: Any) -> str | None:
        context, args = self._context, self._trainer.args
        if not context.config.split_on_oom:
            return "split_on_oom is off"
        if engines.SPLIT not in context.engine.features or args.n_gpu > 1:
            return f"that is not possible under {context.engine.name if args.n_gpu <= 1 else 'DataParallel'}"
        if self._mode == "train" and args.auto_find_batch_size:
            return "auto_find_batch_size is on"
        if self._mode == "train" and not context.steps_done:
            return "it is the first step, so the settings are too large for the device"
        if not isinstance(batch, Mapping) or batch.keys().isdisjoint(("labels", "completion_ids")):
            return "memory ran out before the loss" if is_rl(self._trainer) else "the batch has no labels"
        try:
            if (reason := additive.obstacle(self._trainer)) or halves(batch, self._isolates_documents()):
                return reason
        except Exception as error:  # it must not take the place of the script's own exception
            return f"looking for a way to split it raised {type(error).__name__}"
        return "a single row does not fit" if batch_formats.shape(batch)[0] == 1 else "its inputs cannot be cut by row"

    def _deadlock(self, task: _Task, model: Any, error: Exception) -> str | None:
        """The other ranks are in, or on their way to, a collective that this one must still make exactly once."""
        if self._context.ranks.world == 1:
            return None
        if self._mode == "eval":
            is_safe = tracebacks.arose_in(error, "model") and not self._trainer.args.label_smoothing_factor
            is_safe &= task.mark.is_current()
        elif tracebacks.arose_in(error, "backward"):
            is_safe = not task.is_last_piece or not training_loop.reduces_gradients(model)
        else:
            is_safe = not task.is_last_piece or tracebacks.arose_in(error, "DDP's model")
        is_safe &= self._mode == "eval" or training_loop.can_repeat_passes(self._trainer, model)
        return None if is_safe else "the ranks had begun to communicate, and might wait for each other for ever"

    def _report(self, batch: Batch) -> None:
        context, is_training, lengths = self._context, self._mode == "train", nan_source.lengths(batch)
        incident = messages.batch_split(
            is_training=is_training, lengths=lengths, pieces=len(self._pieces(batch)), size=self._limit()
        )
        if is_training:
            incident = nan_source.blame(lambda: context.rows.of_longest(batch)).added_to(incident)
        context.checks.post([incident], context.steps_done + is_training)


def _scaled(num_items: Any, share: float | None) -> Any:
    """With this count, a piece's loss times its share is right, whether it divides by the count or takes a mean."""
    return num_items * share if num_items is not None and share else num_items


def _weighed(loss: torch.Tensor, share: float | None) -> torch.Tensor:
    return loss if share is None else loss * share if share else loss.nan_to_num() * 0  # a mean over no label is NaN


class StepSplitter(Splitter):
    """Stands between the recorder and `training_step`, so that a replay is split too."""

    def __init__(self, context: Context, recorder: Recorder) -> None:
        super().__init__(context, "train")
        self._recorder, self._generates = recorder, is_rl(context.trainer)
        self._task: _Task | None = None
        self._piece: Batch | None = None

    def micro_batch(self, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        batch = Argument.INPUTS.of(args, kwargs)
        self._task = task = _Task(batch, batch, rl.Mark(self._trainer, "train"))
        try:
            return self._run(task, call, args, kwargs)
        finally:
            self._task = None

    def prepare(self, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """GRPO and RLOO make their batch here, and must not generate again."""
        if self._generates and self._piece is not None:
            return self._piece
        batch = call(*args, **kwargs)
        if self._generates and (task := self._task):
            task.batch, task.running, task.mark = batch, batch, rl.Mark(self._trainer, "train")
            self._admit(batch)
        return batch

    def _in_pieces(self, task: _Task, call: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        trainer, model, num_items = self._trainer, Argument.MODEL.of(args, kwargs), Argument.NUM_ITEMS.of(args, kwargs)

        def run_piece(piece: Batch, share: float | None, is_last: bool) -> Any:
            inputs = Argument.INPUTS.replaced(dict(piece), args, kwargs)
            if num_items is not None:
                inputs = Argument.NUM_ITEMS.replaced(_scaled(num_items, share), *inputs)
            with Seams(trainer) as seams, nullcontext() if is_last else trainer.accelerator.no_sync(model):
                seams.wrap(trainer, Seam.LOSS.value, lambda loss, *a, **k: _weighed(loss(*a, **k), share))
                self._piece = piece
                seams.callback(setattr, self, "_piece", None)
                return call(*inputs[0], **inputs[1])

        with self._recorder.paused():
            if task.has_gradients:  # they cannot be taken out again, so the step starts over
                optimizer.forget_gradients(trainer)
                with undisturbed(trainer.args.device):
                    for earlier in self._recorder.earlier():
                        earlier.random.restore()
                        self._each_piece(task, earlier.seen, run_piece, is_logged=True)
            return sum(self._each_piece(task, task.batch, run_piece, task.is_logged))


class EvaluationSplitter(Splitter):
    """Stands before `compute_loss`, since the rest of a prediction step makes collectives, or generates."""

    def __init__(self, context: Context) -> None:
        super().__init__(context, "eval")
        self.needs_outputs = True

    def loss(self, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        given = Argument.LOSS_INPUTS.of(args, kwargs)
        batch = dict(given) if isinstance(given, Mapping) else given  # the loss may pop the labels
        return self._run(_Task(batch, batch, rl.Mark(self._trainer, "eval")), call, args, kwargs)

    def _in_pieces(self, task: _Task, call: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        def run_piece(piece: Batch, share: float | None, _: bool) -> tuple[torch.Tensor, Any]:
            inputs = Argument.LOSS_INPUTS.replaced(dict(piece), args, kwargs)
            if (num_items := Argument.LOSS_ITEMS.of(args, kwargs)) is not None:
                inputs = Argument.LOSS_ITEMS.replaced(_scaled(num_items, share), *inputs)
            result = call(*inputs[0], **inputs[1])
            loss, outputs = result if isinstance(result, tuple) else (result, None)
            return _weighed(loss, share), outputs if self.needs_outputs or outputs is None else {}

        losses, outputs = zip(*self._each_piece(task, task.batch, run_piece, is_logged=False), strict=True)
        if outputs[0] is None:
            return sum(losses)
        return sum(losses), joined(outputs, self._pieces(task.batch), task.batch)
