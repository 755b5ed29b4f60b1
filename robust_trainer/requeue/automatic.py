"""Decides whether a plain `train()` goes on from a checkpoint. In any doubt it starts over, as stock does."""

from contextlib import suppress
from pathlib import Path

from ..checkpoints import resume
from ..checkpoints.inspect import Checkpoint, inspect
from ..checkpoints.save import restore_previous
from ..guard.context import Context
from ..messages import resume as messages
from ..upstream.transformers import language_model, layout
from . import first_results, identity, last_attempt


def origin(context: Context) -> resume.Origin:
    """The furthest good checkpoint of this job, or else a fresh start with the reason. Every rank must call this."""
    ranks = context.ranks
    good = ranks.from_first(_good_checkpoints(context.output_dir) if ranks.rank == 0 else [])
    reasons = {each.path: _objection(context, each) for each in good}
    reasons = ranks.from_first(reasons)
    candidates = [each for each in good if not reasons[each.path]]
    last = _last_attempt(context, may_wait=bool(candidates))
    if last.is_alive:
        context.journal.record(messages.attempt_is_alive(context.output_dir, last.fate))
    if not good:
        return resume.Origin()
    if not last.was_ended_from_outside:
        return resume.Origin(not_resumed=f"the last attempt {last.fate}")

    tried = []
    for candidate in candidates:
        results = candidate.state.first_results
        if results is None or results in tried:
            continue
        if objection := resume.examine(context, candidate.path).objection:
            reasons[candidate.path] = objection
        elif difference := first_results.difference(context, results):
            reasons[candidate.path] = difference
            tried.append(results)
        else:
            return _taken(context, candidate, last.fate)
    return resume.Origin(not_resumed=reasons[good[0].path])


def has_nothing_to_resume(context: Context) -> bool:
    """Whether the folder has no checkpoint, or only what a kill has left of a first save. For all ranks."""
    if context.trainer.args.should_save:
        restore_previous(context.output_dir)
    paths = layout.checkpoints(context.output_dir)
    if not context.ranks.any(bool(paths)):
        return True
    if context.ranks.any(any(map(_may_be_complete, paths))):
        return False
    return _last_attempt(context, may_wait=True).was_ended_from_outside


def _may_be_complete(checkpoint: Path) -> bool:
    try:
        return (checkpoint / layout.TRAINER_STATE).exists()
    except OSError:  # a read that fails says nothing against it
        return True


def _last_attempt(context: Context, may_wait: bool) -> last_attempt.LastAttempt:
    found = last_attempt.read(context.output_dir, may_wait) if context.ranks.rank == 0 else None
    found = context.ranks.from_first(found)
    assert found is not None
    return found


def _good_checkpoints(folder: Path) -> list[Checkpoint]:
    """The furthest comes first."""
    with suppress(OSError):
        restore_previous(folder)
        return [found for found in map(inspect, layout.checkpoints(folder)) if found.is_good]
    return []


def _objection(context: Context, checkpoint: Checkpoint) -> str:
    """Why it must not be taken, as far as that is known without running anything."""
    job, state, args = context.memory.job, checkpoint.state, context.trainer.args
    if job.doubt:
        return job.doubt
    if not state.job:
        return "it does not record which job saved it"
    if difference := identity.difference(state.job, job.parts):
        return difference
    if state.first_results is None or not state.first_results.batch:
        return "the first results of its run were not recorded"
    if args.save_only_model:
        return "save_only_model has left its optimizer out"
    if args.ignore_data_skip:
        return "under ignore_data_skip it would train on some rows twice"
    if language_model.prompt_encoder_weights(context.trainer.model):
        return "it does not hold the prompt encoder"
    return ""


def _taken(context: Context, checkpoint: Checkpoint, fate: str) -> resume.Origin:
    found = resume.starting_from(context, checkpoint.path)
    context.memory.job.first_results = checkpoint.state.first_results
    context.journal.record(messages.resumed_by_itself(checkpoint.path, checkpoint.step, fate), printed=True)
    return found
