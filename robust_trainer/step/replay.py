"""Keeps what is needed to run a step again, and runs it again.

It holds references to the inputs, never copies. A batch that a step edits in place therefore cannot be replayed,
which the tensors' edit counts reveal.

The second attempt at a faulty step: it heals the step, or finds the culprit, on all ranks together.
"""

import copy
import math
from collections import UserDict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

from ..guard.context import Context
from ..incidents import check_skipped
from ..runtime.randomness import Generators, RandomState
from ..runtime.ranks import Ranks
from ..upstream import engines
from ..upstream.kinds import Trainer
from ..upstream.torch import optimizer
from ..upstream.torch.tensors import edit_counts, is_compiled
from ..upstream.transformers import training_loop
from ..upstream.transformers.seams import Args, Argument, Kwargs
from ..upstream.trl import rl
from . import nan_source
from .buffers import RunningBuffers
from .decision import Gradients
from .nan_source import Culprit, Search
from .reading import Reading


class _Batch:
    """A batch as it was handed over. Steps pop and add keys, so its entries are noted apart from their mapping."""

    __slots__ = ("_edits", "_entries", "_inputs")

    def __init__(self, inputs: Any) -> None:
        self._inputs = inputs
        entries = inputs.data if isinstance(inputs, UserDict) else inputs
        self._entries = dict(entries) if isinstance(entries, dict) else {}
        self._edits = edit_counts(self._entries.values())

    def fresh(self) -> Any:
        if not self._entries:
            return self._inputs
        inputs = copy.copy(self._inputs)
        if isinstance(inputs, UserDict):
            inputs.data = dict(self._entries)
        else:
            inputs.clear()
            inputs.update(self._entries)
        return inputs

    def intact(self) -> bool:
        return edit_counts(self._entries.values()) == self._edits


@dataclass(slots=True)
class MicroBatch:
    """One call of `training_step`.

    Attributes:
        last: It ended the batches that the loop had fetched, so its gradients were reduced.
        prepared: What each call of `_prepare_inputs` returned, and the random state after it.
    """

    step: Callable[..., Any]
    args: Args
    kwargs: Kwargs
    batch: _Batch
    accumulation: tuple[bool, int]
    last: bool
    random: RandomState
    prepared: list[tuple[_Batch, RandomState]] = field(default_factory=list)
    loss: Any = None

    @property
    def seen(self) -> Any:
        """The batch that reached the loss."""
        return (self.prepared[0][0] if self.prepared else self.batch).fresh()


class Recorder:
    """The micro-batches since the last optimizer step, and the model's running buffers from before them."""

    def __init__(self, trainer: Trainer) -> None:
        self.batches: list[MicroBatch] = []
        self._trainer = trainer
        self.generators = Generators(_devices(trainer))
        self._buffers = RunningBuffers(trainer.model)
        self._unrun: list[Any] = []
        self._busy = self._recording = False
        self._running: dict[str, Any] = {}
        self._playback: list[tuple[_Batch, RandomState]] | None = None
        self._obstacle: str | None = None
        self._index = 0
        self._buffers_step = -1

    def begin_window(self, fetched: list[Any]) -> None:
        self._unrun = fetched[::-1]

    def record(self, step: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        """Runs one micro-batch, and keeps it."""
        random, self._index = self.generators.state(), len(self.batches)
        if not self.batches:
            self._buffers.save()
            self._buffers_step = self._trainer.state.global_step
            self._running, self._obstacle = rl.running_values(self._trainer), None
        del self._unrun[-1:]
        batch, accumulation = _Batch(Argument.INPUTS.of(args, kwargs)), training_loop.accumulation_state(self._trainer)
        record = MicroBatch(step, args, kwargs, batch, accumulation, not self._unrun, random)
        self.batches.append(record)
        self._busy = self._recording = True
        try:
            loss = step(*args, **kwargs)
        finally:
            self._busy = self._recording = False
        record.loss = _detached(loss)
        return loss

    def note_loss(self, loss: Any) -> MicroBatch | None:
        """An engine may step before `training_step` can return this loss. Gives its micro-batch, unless in a replay."""
        if not self._recording:
            return None
        self.batches[-1].loss = _detached(loss)
        return self.batches[-1]

    def prepare(self, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """GRPO and RLOO generate in `_prepare_inputs`, which a replay must not do again."""
        if self._playback:
            batch, random = self._playback.pop(0)
            random.restore()
            return batch.fresh()
        if not self._recording:
            return call(*args, **kwargs)
        with self.paused():
            inputs = call(*args, **kwargs)
        self.batches[-1].prepared.append((_Batch(inputs), self.generators.state()))
        return inputs

    def losses(self) -> list[Any]:
        return [each.loss for each in self.batches]

    def earlier(self) -> list[MicroBatch]:
        """Those of the step that came before the one that is running."""
        return self.batches[: self._index]

    @contextmanager
    def paused(self) -> Iterator[None]:
        before, self._recording = self._recording, False
        try:
            yield
        finally:
            self._recording = before

    def rewound(self) -> AbstractContextManager[None]:
        """Sets the running buffers back to the end of the last finished step, for a block."""
        return self._buffers.restored() if self._buffers_step == self._trainer.state.global_step else nullcontext()

    def spoil(self, reason: str) -> None:
        """Rules out a replay of the step under way."""
        self._obstacle = reason

    def obstacle(self) -> str | None:
        """Why this step cannot be replayed, or `None`."""
        batches = [batch for each in self.batches for batch in ([made for made, _ in each.prepared] or [each.batch])]
        is_intact = all(each.intact() for each in batches)
        return self._obstacle or (None if is_intact else "the step edits its batch in place")

    @contextmanager
    def play(self, before_each: Callable[[int], None]) -> Iterator[tuple[list[Any], Callable[[], None]]]:
        """Computes the gradients again. Yields the losses, and a function that makes this attempt replace the first."""
        trainer, afterwards, losses = self._trainer, self.generators.state(), []
        self._buffers.restore()
        optimizer.forget_gradients(trainer)
        self._busy = True
        try:
            with rl.rewound(trainer, self._running) as adopt:
                for index, each in enumerate(self.batches):
                    before_each(index)
                    self._index = index
                    each.random.restore()
                    self._playback = list(each.prepared)
                    args, kwargs = Argument.INPUTS.replaced(each.batch.fresh(), each.args, each.kwargs)
                    model = Argument.MODEL.of(args, kwargs)
                    with training_loop.reenter_accumulation(trainer, model, each.accumulation, each.last):
                        losses.append(_detached(each.step(*args, **kwargs)))
                yield losses, adopt
        finally:
            self._busy, self._playback = False, None
            afterwards.restore()
            training_loop.reenter_accumulation(trainer, None, self.batches[-1].accumulation, last=True)

    def is_complete(self) -> bool:
        """Whether the batches that the loop fetched have all been run, and none is running."""
        return not self._busy and bool(self.batches) and self.batches[-1].last

    def windows(self) -> int:
        """Older loops carry the short last window of a stream into the next step, and add up the two means."""
        return sum([each.last for each in self.batches]) or 1

    def finite_share(self, ranks: Ranks, reading: Reading, with_unrun: bool = False) -> float:
        """The share of the step that the finite losses stand for. Every rank must call this."""
        if not any(reading.bad_losses) and not with_unrun:
            return 1.0
        num_items = Argument.NUM_ITEMS.of(self.batches[0].args, self.batches[0].kwargs)
        batches = [*(each.batch.fresh() for each in self.batches), *(self._unrun if with_unrun else [])]
        weights = [training_loop.loss_weight(self._trainer, each, num_items) for each in batches]
        finite = sum(weight for weight, loss in zip(weights, reading.own_losses, strict=False) if math.isfinite(loss))
        sums = ranks.gather((finite, sum(weights)))
        share = sum(part for part, _ in sums) / (sum(whole for _, whole in sums) or 1)
        return min(share, math.nextafter(1, 0))  # below 1 even if what was lost had no weight

    def restore_buffers(self) -> None:
        self._buffers.restore()

    def clear(self) -> None:
        self.batches.clear()


def _devices(trainer: Trainer) -> list[torch.device]:
    """Those that this process computes on."""
    own = trainer.args.device
    if trainer.args.n_gpu > 1:
        return [torch.device(own.type, index) for index in range(trainer.args.n_gpu)]
    return list({own, *(weight.device for weight in trainer.model.parameters() if not weight.is_meta)})


def _detached(loss: Any) -> Any:
    return loss.detach() if getattr(loss, "requires_grad", False) else loss


class Attempt(NamedTuple):
    """How a step stands.

    Attributes:
        reading: Of the attempt that counts, like `norm`, which the loop logs: the replay only if it was clean.
        ranks: Those on which the fault arose.
        recurs: The step was replayed, and failed again. `culprit` is then that of the first of the `ranks`.
        broken_off: A replay raised an exception, so the gradients are incomplete.
    """

    reading: Reading
    norm: Any
    gradients: Gradients
    ranks: list[int]
    recurs: bool = False
    culprit: Culprit | None = None
    broken_off: bool = False


Measure = Callable[[list[Any]], Attempt]  # clips new gradients as the loop would, and reads them with these losses


def replay(context: Context, recorder: Recorder, first: Attempt, measure: Measure) -> Attempt:
    """Replays the step. Where that cannot be done, or fails, the first attempt stands."""
    if obstacle := next(filter(None, context.ranks.gather(recorder.obstacle())), None):
        context.journal.record(replace(check_skipped(engines.REPLAY, obstacle), step=context.steps_done + 1))
        return first
    if not is_compiled(context.trainer.model_wrapped):
        return _attempt(context, recorder, first, measure, watch=True)
    # Hooks do not reach into compiled code, and eager code has other bits: heal with the one, search with the other.
    outcome = _attempt(context, recorder, first, measure, watch=False)
    if not outcome.recurs:
        return outcome
    with torch.compiler.set_stance("force_eager"):
        return _attempt(context, recorder, outcome, measure, watch=True)


def _attempt(context: Context, recorder: Recorder, before: Attempt, measure: Measure, watch: bool) -> Attempt:
    trainer = context.trainer
    try:
        with Search(trainer.model, [each.seen for each in recorder.batches]) as search:
            if watch:
                search.watch()
            with recorder.play(search.begin) as (losses, adopt):
                search.inspect_weights()
                again = measure(losses)
                if again.gradients == "finite" and not before.recurs:
                    adopt()
                    return again._replace(gradients="healed", ranks=before.ranks)
    except Exception as error:
        context.journal.record(replace(check_skipped(engines.REPLAY, error), step=context.steps_done + 1))
        return before._replace(broken_off=True)

    own, arose_here = search.result(again.reading.own_losses)
    found = context.ranks.gather((_with_its_rows(context, recorder, own) if own and own.rows else own, arose_here))
    origins = [rank for rank, (_, arose_here) in enumerate(found) if arose_here]
    culprit = found[origins[0]][0] if origins else next((each for each, _ in found if each is not None), None)
    if culprit and (blames := [each.blame for each, _ in found if each and each.blame]):
        culprit.blame = nan_source.together(blames)
    return before._replace(recurs=True, culprit=culprit, ranks=origins or before.ranks)


def _with_its_rows(context: Context, recorder: Recorder, culprit: Culprit) -> Culprit:
    batches, at = [each.seen for each in recorder.batches], culprit.micro_batch
    places = dict(zip(culprit.rows, culprit.positions, strict=True))
    return replace(
        culprit,
        positions=[],
        samples=nan_source.quotes(context.rows, batches, at, places, context.trainer.processing_class),
        blame=nan_source.blame(lambda: context.rows.in_batch(batches[at], places)),
    )
