"""Arguments that upstream accepts, and that cannot do in this run what they say."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ...incidents import Incident, Severity, defaults, finding, quoted
from ...upstream import user_code
from ...upstream.kinds import is_sft
from ...upstream.transformers import layout, schedule
from ..base import Check, Run


class Settings(Check):
    name = "The check of the training arguments"
    codes = defaults("setting_ineffective")
    _has_own_schedule = False

    def before_wrapping(self, run: Run) -> None:
        self._has_own_schedule = schedule.has_own_scheduler(run.trainer)  # afterwards there is always one

    def before_training(self, run: Run) -> Iterator[Incident]:
        steps = schedule.planned_steps(run.trainer, run.is_preview)
        if steps and not self._has_own_schedule:
            yield from _warm_up(run, steps)
        if steps and run.args.load_best_model_at_end:
            yield from _best_model(run, steps)
        if not run.is_preview and not run.resumed:
            yield from _resume(run)
        yield from _completions(run)


def _ineffective(setting: str, message: str, severity: Severity | None = None, **details: Any) -> Incident:
    return finding("setting_ineffective", message, severity=severity, setting=setting, **details)


def _warm_up(run: Run, steps: int) -> Iterator[Incident]:
    warmup, kind = run.args.get_warmup_steps(steps), schedule.scheduler_name(run.args)
    if warmup and kind in schedule.WITHOUT_WARM_UP:
        message = (
            f'lr_scheduler_type="{kind}" has no warm-up, so the {warmup} warm-up steps are ignored and the run starts '
            'at its full rate.\nUse lr_scheduler_type="constant_with_warmup", or set the warm-up to 0.'
        )
        yield _ineffective("warmup_steps", message, warmup_steps=warmup, steps=steps)
    elif warmup > steps:
        message = (
            f"the warm-up takes {warmup:,} steps and the run has {steps:,}, so the rate reaches only "
            f"{steps / warmup:.0%} of learning_rate and never decays.\nShorten it to a tenth of the run or so."
        )
        yield _ineffective("warmup_steps", message, warmup_steps=warmup, steps=steps)


def _best_model(run: Run, steps: int) -> Iterator[Incident]:
    if not (obstacle := schedule.why_no_best_model(run.trainer, steps)):
        return
    may_evaluate = user_code.has_callback(run.trainer, "on_step_end", "on_epoch_end")
    message = (
        f"load_best_model_at_end=True has nothing to choose from, because {obstacle}. The last model will be kept.\n"
        f"Evaluate and save several times in the run's {steps:,} steps, for example with both strategies set to "
        f'"steps" and eval_steps=save_steps={max(steps // 5, 1)}.'
    )
    yield _ineffective("load_best_model_at_end", message, "info" if may_evaluate else None, steps=steps)


def _resume(run: Run) -> Iterator[Incident]:
    """A script that is queued again and again may name a checkpoint that does not exist yet, and look for itself."""
    if not (asked := run.args.resume_from_checkpoint) or str(asked).lower() in ("false", "none"):
        return
    path, output = Path(str(asked)), Path(str(run.args.output_dir))
    is_named = path.is_dir() and path.resolve() != output.resolve()
    message = (
        f"the arguments have resume_from_checkpoint={quoted(str(asked))}, but Trainer does not read it there, so this "
        "run starts at step 0.\nCall trainer.train(resume_from_checkpoint=args.resume_from_checkpoint)."
    )
    yield _ineffective("resume_from_checkpoint", message, None if is_named or layout.checkpoints(output) else "info")


def _completions(run: Run) -> Iterator[Incident]:
    columns = getattr(run.templated, "column_names", None)
    if not columns or not is_sft(run.trainer) or not run.trainer.args.completion_only_loss:
        return
    if {"prompt", "completion_mask", "labels"}.isdisjoint(columns) and not run.trainer.args.assistant_only_loss:
        message = (
            "completion_only_loss=True does nothing, because the rows have no prompt and completion. The loss covers "
            'the prompts too.\nSplit each row into "prompt" and "completion", or, for chats, use assistant_only_loss.'
        )
        yield _ineffective("completion_only_loss", message)
