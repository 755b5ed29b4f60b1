"""`trainer.check()`: every finding that needs no training step."""

from ..checkpoints import rollback
from ..checks.training.settings import setting_refused
from ..guard.context import Context
from ..guard.journal import graded
from ..incidents import KNOWN_CODES, Incident
from ..mends import loss_scale, resume_argument, smoothing_shift
from ..messages.check_skipped import check_skipped, unguarded
from ..upstream import engines
from ..upstream.transformers import training_loop
from .rehearsal import rehearse


def check(context: Context, with_rehearsal: bool) -> list[Incident]:
    """Returns the findings, and neither raises nor records them. Only a rehearsal may make a collective call."""
    found: list[Incident] = []
    if training_loop.has_own_loop(type(context.trainer)):
        found.append(unguarded(context.trainer))
    checks = context.runner(context.journal.preview(found), is_preview=True, is_rehearsal=with_rehearsal)
    checks.call_once("before_wrapping")
    checks.call_once("before_training")
    checks.call_once("on_preview")
    if context.config.mend and engines.has_guarded_loop(context.trainer):
        found += resume_argument.preview(context)
    found += _mends_of_loss(context)
    if with_rehearsal:
        found += rehearse(context)
    if any(incident.is_a("no_supervised_tokens") for incident in found):  # it is why the set is empty
        found = [incident for incident in found if not incident.is_a("no_training_steps")]

    config = context.config
    reported = filter(None, (graded(incident, config.severity, strict=config.strict) for incident in found))
    return _refusals(context) + [context.journal.shareable(incident) for incident in reported]


def _mends_of_loss(context: Context) -> list[Incident]:
    found: list[Incident] = []
    if training_loop.has_own_loop(type(context.trainer)) or engines.why_unguarded(context.trainer):
        return found
    for mend in (loss_scale, smoothing_shift):
        try:
            found += mend.preview(context)
        except Exception as error:
            found.append(check_skipped(mend.TITLE, error))
    return found


def _refusals(context: Context) -> list[Incident]:
    """The settings that `train()` refuses, whatever the severities are."""
    problems = rollback.why_impossible(context), context.config.unknown_code(KNOWN_CODES)
    return [setting_refused(problem) for problem in problems if problem]
