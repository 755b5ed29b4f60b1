"""The second attempt at a faulty step: it heals the step, or finds the culprit, on all ranks together."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from ..context import Context
from ..incidents import check_skipped
from ..upstream import engines
from ..upstream.tensors import is_compiled
from . import samples
from .culprit import Culprit, Search
from .decision import Gradients
from .reading import Reading
from .recording import Recorder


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
        culprit.blame = samples.together(blames)
    return before._replace(recurs=True, culprit=culprit, ranks=origins or before.ranks)


def _with_its_rows(context: Context, recorder: Recorder, culprit: Culprit) -> Culprit:
    batches, at = [each.seen for each in recorder.batches], culprit.micro_batch
    places = dict(zip(culprit.rows, culprit.positions, strict=True))
    return replace(
        culprit,
        positions=[],
        samples=samples.quotes(context.rows, batches, at, places, context.trainer.processing_class),
        blame=samples.blame(lambda: context.rows.in_batch(batches[at], places)),
    )
