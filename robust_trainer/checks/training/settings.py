"""Finds arguments that upstream accepts, and that cannot do in this run what they say."""

from collections.abc import Iterator
from pathlib import Path

from ...incidents import Incident, defaults
from ...messages import training as messages
from ...upstream import user_code
from ...upstream.kinds import is_sft
from ...upstream.transformers import layout, schedule
from ..base import Check, Run


class Settings(Check):
    """Checks the warm-up, `load_best_model_at_end`, `resume_from_checkpoint` and `completion_only_loss`."""

    name = "The check of the training arguments"
    codes = defaults("setting_ineffective")
    _has_own_schedule = False

    def before_wrapping(self, run: Run) -> None:
        self._has_own_schedule = schedule.has_own_scheduler(run.trainer)  # afterwards there is always one

    def before_training(self, run: Run) -> Iterator[Incident]:
        steps = schedule.planned_steps(run.trainer, run.is_preview)
        if steps and not self._has_own_schedule:
            yield from _warmup(run, steps)
        if steps and run.args.load_best_model_at_end:
            yield from _best_model(run, steps)
        if not run.is_preview and not run.resumed:
            yield from _resume(run)
        yield from _completions(run)


def _warmup(run: Run, steps: int) -> Iterator[Incident]:
    warmup_steps = run.args.get_warmup_steps(steps)
    scheduler = schedule.scheduler_name(run.args)
    if warmup_steps and scheduler in schedule.WITHOUT_WARM_UP:
        yield messages.warmup_ignored(scheduler, warmup_steps, steps)
    elif warmup_steps > steps:
        yield messages.warmup_outlasts_run(warmup_steps, steps)


def _best_model(run: Run, steps: int) -> Iterator[Incident]:
    if reason := schedule.why_no_best_model(run.trainer, steps):
        finding = messages.no_best_model(reason, steps)
        may_evaluate = user_code.has_callback(run.trainer, "on_step_end", "on_epoch_end")
        yield finding.with_severity("info") if may_evaluate else finding


def _resume(run: Run) -> Iterator[Incident]:
    """A script that is queued again and again may name a checkpoint that does not exist yet, and look for itself."""
    asked = run.args.resume_from_checkpoint
    if not asked or str(asked).lower() in ("false", "none"):
        return
    path = Path(str(asked))
    output_dir = Path(str(run.args.output_dir))
    names_a_checkpoint = path.is_dir() and path.resolve() != output_dir.resolve()
    finding = messages.resume_argument_ignored(str(asked))
    yield finding if names_a_checkpoint or layout.checkpoints(output_dir) else finding.with_severity("info")


def _completions(run: Run) -> Iterator[Incident]:
    columns = getattr(run.templated, "column_names", None)
    if not columns or not is_sft(run.trainer) or not run.trainer.args.completion_only_loss:
        return
    if {"prompt", "completion_mask", "labels"}.isdisjoint(columns) and not run.trainer.args.assistant_only_loss:
        yield messages.no_completions()
