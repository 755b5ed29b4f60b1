"""Keeps what is needed to run a step's micro-batches again, and runs them again.

It holds references to the inputs, never copies. A batch that a step edits in place therefore cannot be replayed,
which the tensors' edit counts reveal.
"""

import copy
import math
from collections import UserDict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..runtime.randomness import Generators, RandomState
from ..runtime.ranks import Ranks
from ..upstream import engines
from ..upstream.kinds import Trainer
from ..upstream.torch import optimizer
from ..upstream.torch.tensors import edit_counts
from ..upstream.transformers import training_loop
from ..upstream.transformers.seams import Args, Argument, Kwargs
from ..upstream.trl import rl
from .buffers import RunningBuffers
from .reading import Reading


class _KeptBatch:
    """A batch as it was handed over. Steps pop and add keys, so its entries are noted apart from their mapping."""

    def __init__(self, inputs: Any) -> None:
        self._inputs = inputs
        entries = inputs.data if isinstance(inputs, UserDict) else inputs
        self._entries = dict(entries) if isinstance(entries, dict) else {}
        self._edits = edit_counts(self._entries.values())

    def fresh(self) -> Any:
        """A new mapping of the batch's own type, with the entries that it had."""
        if not self._entries:
            return self._inputs
        inputs = copy.copy(self._inputs)
        if isinstance(inputs, UserDict):
            inputs.data = dict(self._entries)
        else:
            inputs.clear()
            inputs.update(self._entries)
        return inputs

    def is_intact(self) -> bool:
        """Whether none of its tensors has been edited in place."""
        return edit_counts(self._entries.values()) == self._edits


class _Prepared(NamedTuple):
    """What one call of `_prepare_inputs` returned, and the random state after it."""

    batch: _KeptBatch
    random: RandomState


@dataclass(slots=True, kw_only=True)
class MicroBatch:
    """One call of `training_step`.

    Attributes:
        last: It ended the batches that the loop had fetched, so its gradients were reduced.
        random: The generators' state before it.
    """

    training_step: Callable[..., Any]
    args: Args
    kwargs: Kwargs
    batch: _KeptBatch
    accumulation: training_loop.Accumulation
    last: bool
    random: RandomState
    prepared: list[_Prepared] = field(default_factory=list)
    loss: Any = None

    def loss_inputs(self) -> Any:
        """The batch that reached the loss."""
        if self.prepared:
            return self.prepared[0].batch.fresh()
        return self.batch.fresh()

    def num_items(self) -> Any:
        """The `num_items_in_batch` that the loop passed."""
        return Argument.NUM_ITEMS.of(self.args, self.kwargs)

    def is_intact(self) -> bool:
        """Whether a replay would get the same inputs."""
        if self.prepared:
            return all(prepared.batch.is_intact() for prepared in self.prepared)
        return self.batch.is_intact()


class Playback(NamedTuple):
    """A second attempt at a step. `adopt` makes its TRL metrics and counters replace those of the first."""

    losses: list[Any]
    adopt: Callable[[], None]


class Recorder:
    """Holds the micro-batches since the last optimizer step, and the model's running buffers from before them."""

    def __init__(self, trainer: Trainer) -> None:
        self.batches: list[MicroBatch] = []
        self.generators = Generators(engines.devices(trainer))
        self._trainer = trainer
        self._buffers = RunningBuffers(trainer.model)
        self._buffers_step = -1  # the step after which they were saved
        self._trl_counters: dict[str, Any] = {}  # from before the step
        self._obstacle: str | None = None
        self._not_yet_run: list[Any] = []  # of the batches that the loop has fetched; the next one last
        self._index = 0  # of the micro-batch that is running
        self._is_running = False
        self._is_recording = False
        self._to_play: list[_Prepared] = []

    # Recording.

    def begin_window(self, fetched: list[Any]) -> None:
        """Notes the batches that the loop has fetched."""
        self._not_yet_run = fetched[::-1]

    def record(self, training_step: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        """Runs one micro-batch, and keeps it."""
        random = self.generators.state()
        self._index = len(self.batches)
        if not self.batches:
            self._buffers.save()
            self._buffers_step = self._trainer.state.global_step
            self._trl_counters = rl.running_values(self._trainer)
            self._obstacle = None
        if self._not_yet_run:
            self._not_yet_run.pop()
        micro_batch = MicroBatch(
            training_step=training_step,
            args=args,
            kwargs=kwargs,
            batch=_KeptBatch(Argument.INPUTS.of(args, kwargs)),
            accumulation=training_loop.accumulation(self._trainer),
            last=not self._not_yet_run,
            random=random,
        )
        self.batches.append(micro_batch)
        self._is_running = True
        self._is_recording = True
        try:
            loss = training_step(*args, **kwargs)
        finally:
            self._is_running = False
            self._is_recording = False
        micro_batch.loss = _detached(loss)
        return loss

    def prepare(self, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Records or plays back `_prepare_inputs`. GRPO and RLOO generate there, which a replay must not do again."""
        if self._to_play:
            prepared = self._to_play.pop(0)
            prepared.random.restore()
            return prepared.batch.fresh()
        if not self._is_recording:
            return call(*args, **kwargs)
        with self.paused():
            inputs = call(*args, **kwargs)
        self.batches[-1].prepared.append(_Prepared(batch=_KeptBatch(inputs), random=self.generators.state()))
        return inputs

    def note_loss(self, loss: Any) -> MicroBatch | None:
        """Keeps the loss at once, since an engine may step before `training_step` can return it.

        Returns its micro-batch, or `None` if this pass is not being recorded.
        """
        if not self._is_recording:
            return None
        self.batches[-1].loss = _detached(loss)
        return self.batches[-1]

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Records nothing of the passes in the block."""
        was_recording = self._is_recording
        self._is_recording = False
        try:
            yield
        finally:
            self._is_recording = was_recording

    def clear(self) -> None:
        """Forgets the micro-batches, once their step has been read."""
        self.batches.clear()

    # What has been recorded.

    def losses(self) -> list[Any]:
        """The loss of each micro-batch, still on the device."""
        return [micro_batch.loss for micro_batch in self.batches]

    def earlier(self) -> list[MicroBatch]:
        """The micro-batches of the step that came before the one that is running."""
        return self.batches[: self._index]

    def is_complete(self) -> bool:
        """Whether the batches that the loop fetched have all been run, and none is running."""
        return not self._is_running and bool(self.batches) and self.batches[-1].last

    def windows(self) -> int:
        """How many windows the step has. Older loops carry a stream's short last one over, and add up the two means."""
        return sum(micro_batch.last for micro_batch in self.batches) or 1

    def finite_share(self, ranks: Ranks, reading: Reading, with_unrun: bool = False) -> float:
        """The share of the step that the finite losses stand for. Every rank must call this."""
        if not reading.bad_losses and not with_unrun:
            return 1.0
        batches = [micro_batch.batch.fresh() for micro_batch in self.batches]
        if with_unrun:
            batches += self._not_yet_run
        num_items = self.batches[0].num_items()
        weights = [training_loop.loss_weight(self._trainer, batch, num_items) for batch in batches]
        finite = sum(weight for weight, loss in zip(weights, reading.own_losses, strict=False) if math.isfinite(loss))
        sums = ranks.gather((finite, sum(weights)))
        share = sum(part for part, _ in sums) / (sum(whole for _, whole in sums) or 1)
        return min(share, math.nextafter(1, 0))  # below 1 even if what was lost had no weight

    # Going back.

    def restore_buffers(self) -> None:
        """Undoes what the step's forward passes wrote to the running buffers."""
        self._buffers.restore()

    def rewound(self) -> AbstractContextManager[None]:
        """Sets the running buffers back to the end of the last finished step, for a block."""
        if self._buffers_step == self._trainer.state.global_step:
            return self._buffers.restored()
        return nullcontext()

    def rule_out_replay(self, reason: str) -> None:
        """Says why the step under way must not be replayed."""
        self._obstacle = reason

    def obstacle(self) -> str | None:
        """Why this step cannot be replayed, or `None`."""
        if self._obstacle:
            return self._obstacle
        if not all(micro_batch.is_intact() for micro_batch in self.batches):
            return "the step edits its batch in place"
        return None

    @contextmanager
    def play(self, before_each: Callable[[int], None]) -> Iterator[Playback]:
        """Computes the gradients again. After the block, the generators are where the first attempt left them."""
        trainer = self._trainer
        random_afterwards = self.generators.state()
        self._buffers.restore()
        optimizer.forget_gradients(trainer)
        self._is_running = True
        try:
            with rl.rewound(trainer, self._trl_counters) as adopt:
                losses = []
                for index, micro_batch in enumerate(self.batches):
                    before_each(index)
                    self._index = index
                    losses.append(self._play_one(micro_batch))
                yield Playback(losses=losses, adopt=adopt)
        finally:
            self._is_running = False
            self._to_play = []
            random_afterwards.restore()
            training_loop.set_accumulation(trainer, self.batches[-1].accumulation)

    def _play_one(self, micro_batch: MicroBatch) -> Any:
        micro_batch.random.restore()
        self._to_play = list(micro_batch.prepared)
        args, kwargs = Argument.INPUTS.replaced(micro_batch.batch.fresh(), micro_batch.args, micro_batch.kwargs)
        training_loop.set_accumulation(self._trainer, micro_batch.accumulation)
        with training_loop.sync_context(self._trainer, Argument.MODEL.of(args, kwargs), is_last=micro_batch.last):
            return _detached(micro_batch.training_step(*args, **kwargs))


def _detached(loss: Any) -> Any:
    return loss.detach() if getattr(loss, "requires_grad", False) else loss
