"""The second attempt at a faulty step: it heals the step, or finds the culprit, on all ranks together."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from ..context import Context
from ..incidents import check_skipped
from ..upstream import engines
from ..upstream.tensors import is_compiled
from . import tally
from .buffers import RunningBuffers
from .culprit import Culprit, Search
from .replay import Tape

Measure = Callable[[], Any]  # clips the gradients as the loop would, and returns their norm


@dataclass(slots=True)
class Retry:
    """How a step stands.

    Attributes:
        tally: Of the attempt that counts, like `norm`: the replay only if it was clean.
        recurs: The step was replayed, and failed again.
        ranks: Those on which the replay found a culprit; `culprit` is the first one's.
    """

    tally: tally.Tally
    norm: Any
    recurs: bool = False
    culprit: Culprit | None = None
    ranks: list[int] = field(default_factory=list)


def retry(context: Context, tape: Tape, buffers: RunningBuffers, first: Retry, measure: Measure) -> Retry:
    """Replays the step. Where that cannot be done, or fails, the first attempt stands."""
    if obstacle := next(filter(None, context.ranks.gather(tape.obstacle())), None):
        context.journal.record(replace(check_skipped(engines.REPLAY, obstacle), step=context.steps_done + 1))
        return first
    if not is_compiled(context.trainer.model_wrapped):
        return _attempt(context, tape, buffers, first, measure, watch=True)
    # Hooks do not reach into compiled code, and eager code has other bits: heal with the one, search with the other.
    outcome = _attempt(context, tape, buffers, first, measure, watch=False)
    if not outcome.recurs:
        return outcome
    with torch.compiler.set_stance("force_eager"):
        return _attempt(context, tape, buffers, outcome, measure, watch=True)


def _attempt(
    context: Context, tape: Tape, buffers: RunningBuffers, before: Retry, measure: Measure, watch: bool
) -> Retry:
    trainer, ranks = context.trainer, context.ranks
    attempts: list[Retry] = []

    def judge(losses: list[Any]) -> bool:
        search.inspect_weights()
        norm = measure()
        attempts.append(Retry(tally.take(ranks, norm, losses, False, []), norm))
        return not attempts[0].tally.bad_gradients and not before.recurs

    buffers.restore()
    try:
        with Search(trainer.model, [each.seen for each in tape.records]) as search:
            if watch:
                search.watch()
            if tape.play(search.begin, judge):
                return attempts[0]
    except Exception as error:
        context.journal.record(replace(check_skipped(engines.REPLAY, error), step=context.steps_done + 1))
        return before

    found = ranks.gather(search.result(attempts[0].tally.own_losses, trainer.processing_class))
    origins = [rank for rank, (_, arose_here) in enumerate(found) if arose_here]
    culprit = found[origins[0]][0] if origins else next((each for each, _ in found if each is not None), None)
    return replace(before, recurs=True, culprit=culprit, ranks=origins)
