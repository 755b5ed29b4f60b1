"""Keeps what is needed to run a step again, and runs it again.

The tape holds references to the inputs, never copies. A batch that a step edits in place therefore cannot be replayed,
which the tensors' edit counts reveal.
"""

from __future__ import annotations

import copy
from collections import UserDict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from ..randomness import Generators, RandomState
from ..upstream import loop, optimizer, rl
from ..upstream.tensors import edit_counts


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
    model: Any
    batch: _Batch
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    accumulation: tuple[bool, int]
    last: bool
    random: RandomState | None
    prepared: list[tuple[_Batch, RandomState]] = field(default_factory=list)
    loss: Any = None

    @property
    def num_items(self) -> Any:
        """The count of supervised tokens that the loop passed, if any."""
        return self.args[0] if self.args else self.kwargs.get("num_items_in_batch")

    @property
    def seen(self) -> Any:
        """The batch that reached the loss."""
        return (self.prepared[0][0] if self.prepared else self.batch).fresh()


class Tape:
    """The micro-batches since the last optimizer step. `busy` is set while one runs or is replayed."""

    def __init__(self, trainer: Any, for_replay: bool) -> None:
        self.records: list[MicroBatch] = []
        self.busy = False
        self._recording = False
        self._trainer = trainer
        self._generators = Generators(_devices(trainer)) if for_replay else None
        self._running: dict[str, Any] = {}
        self._playback: list[tuple[_Batch, RandomState]] | None = None
        self._obstacle: str | None = None

    def record(self, step: Callable[..., Any], model: Any, inputs: Any, args: Any, kwargs: Any, last: bool) -> Any:
        """Runs one micro-batch, and keeps it."""
        if not self.records:
            self._running, self._obstacle = rl.running_values(self._trainer), None
        random = self._generators.state() if self._generators else None
        record = MicroBatch(
            step, model, _Batch(inputs), args, kwargs, loop.accumulation_state(self._trainer), last, random
        )
        self.records.append(record)
        self.busy = self._recording = True
        try:
            loss = step(model, inputs, *args, **kwargs)
        finally:
            self.busy = self._recording = False
        record.loss = _detached(loss)
        return loss

    def prepare(self, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """The `prepare` seam: GRPO and RLOO generate there, which a replay must not do again."""
        if self._playback:
            batch, random = self._playback.pop(0)
            random.restore()
            return batch.fresh()
        if not self._recording:
            return call(*args, **kwargs)
        self._recording = False
        try:
            inputs = call(*args, **kwargs)
        finally:
            self._recording = True
        assert self._generators is not None
        self.records[-1].prepared.append((_Batch(inputs), self._generators.state()))
        return inputs

    def spoil(self, reason: str) -> None:
        """Rules out a replay of the step under way."""
        self._obstacle = reason

    def obstacle(self) -> str | None:
        """Why this step cannot be replayed, or `None`."""
        batches = [batch for each in self.records for batch in ([made for made, _ in each.prepared] or [each.batch])]
        return self._obstacle or (
            None if all(each.intact() for each in batches) else "the step edits its batch in place"
        )

    def play(self, before_each: Callable[[int], None], judge: Callable[[list[Any]], bool]) -> bool:
        """Computes the gradients again. `judge` gets the losses, and says whether this attempt replaces the first."""
        assert self._generators is not None
        trainer, afterwards = self._trainer, self._generators.state()
        optimizer.forget_gradients(trainer)
        losses = []
        self.busy = True
        try:
            with rl.rewound(trainer, self._running) as adopt:
                for index, each in enumerate(self.records):
                    before_each(index)
                    assert each.random is not None
                    each.random.restore()
                    self._playback = list(each.prepared)
                    with loop.reenter_accumulation(trainer, each.model, each.accumulation, each.last):
                        losses.append(_detached(each.step(each.model, each.batch.fresh(), *each.args, **each.kwargs)))
                if healed := judge(losses):
                    adopt()
                return healed
        finally:
            self.busy, self._playback = False, None
            afterwards.restore()
            loop.reenter_accumulation(trainer, None, self.records[-1].accumulation, last=True)


def _devices(trainer: Any) -> list[torch.device]:
    """Those that this process computes on."""
    own = trainer.args.device
    if trainer.args.n_gpu > 1:
        return [torch.device(own.type, index) for index in range(trainer.args.n_gpu)]
    return list({own, *(weight.device for weight in trainer.model.parameters() if not weight.is_meta)})


def _detached(loss: Any) -> Any:
    return loss.detach() if getattr(loss, "requires_grad", False) else loss
