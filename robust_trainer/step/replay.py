"""Runs a step with non-finite gradients a second time, on all ranks together.

A fault that does not come again was the hardware's or a kernel's, and the clean attempt heals the step. One that does
come again is traced to its module and its rows.

Only references to the inputs are kept, so a step that edits its batch in place, or that samples within itself, is
skipped without a replay. A replay that raises on only some ranks leaves the others waiting, as any such exception does.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ..guard.context import Context
from ..messages.check_skipped import check_skipped
from ..upstream import engines
from ..upstream.torch.compiler import uncompiled
from ..upstream.torch.tensors import is_compiled
from . import faulty_rows
from .gradients import StepAttempt
from .nan_source import NanSearch, NanSource
from .recorder import Recorder

Judge = Callable[[list[Any]], StepAttempt]  # clips new gradients as the loop would, and judges them with these losses


def replay(context: Context, recorder: Recorder, first: StepAttempt, judge: Judge) -> StepAttempt:
    """Replays the step. Where that cannot be done, or fails, the first attempt stands."""
    for obstacle in context.ranks.gather(recorder.obstacle()):
        if obstacle:
            _say_not_replayed(context, obstacle)
            return first
    if not is_compiled(context.trainer.model_wrapped):
        return _run_again(context, recorder, first, judge, watch=True)

    # Hooks do not reach into compiled code, and eager code has other bits: heal with the one, search with the other.
    second = _run_again(context, recorder, first, judge, watch=False)
    if not second.recurs:
        return second
    with uncompiled():
        return _run_again(context, recorder, second, judge, watch=True)


def _run_again(context: Context, recorder: Recorder, before: StepAttempt, judge: Judge, watch: bool) -> StepAttempt:
    try:
        batches = [micro_batch.loss_inputs() for micro_batch in recorder.batches]
        with NanSearch(context.trainer.model, batches) as search:
            if watch:
                search.watch()
            with recorder.play(before_each=search.begin) as playback:
                search.inspect_weights()
                again = judge(playback.losses)
                if again.gradients == "finite" and not before.recurs:
                    playback.adopt()
                    return replace(again, gradients="healed", ranks=before.ranks)
    except Exception as error:
        _say_not_replayed(context, error)
        return replace(before, broken_off=True)

    own_source = search.result(again.reading.own_losses)
    if own_source is not None and own_source.rows:
        own_source = _with_dataset_rows(context, own_source, batches)
    sources = context.ranks.gather(own_source)
    origins = [rank for rank, source in enumerate(sources) if source is not None and source.is_local]
    return replace(before, recurs=True, source=_first_source(sources), ranks=origins or before.ranks)


def _with_dataset_rows(context: Context, source: NanSource, batches: list[Any]) -> NanSource:
    """The source with its rows' text and indices, in place of the positions, which no other rank could use."""
    positions = dict(zip(source.rows, source.positions, strict=True))
    tokenizer = context.trainer.processing_class
    return replace(
        source,
        positions=[],
        samples=faulty_rows.excerpts(context.rows, batches, source.micro_batch, positions, tokenizer),
        dataset_rows=faulty_rows.find(lambda: context.rows.in_batch(batches[source.micro_batch], positions)),
    )


def _first_source(by_rank: list[NanSource | None]) -> NanSource | None:
    """The source of the first rank on which the fault arose, with the dataset rows of all ranks."""
    sources = [source for source in by_rank if source is not None]
    if not sources:
        return None
    first = next((source for source in sources if source.is_local), sources[0])
    rows = [source.dataset_rows for source in sources if source.dataset_rows is not None]
    if rows:
        return replace(first, dataset_rows=faulty_rows.merged(rows))
    return first


def _say_not_replayed(context: Context, reason: str | Exception) -> None:
    context.journal.record(replace(check_skipped(engines.REPLAY, reason), step=context.steps_done + 1))
