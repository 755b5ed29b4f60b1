"""Finds arguments that upstream accepts, and that cannot do in this run what they say."""

from collections.abc import Iterator
from typing import Any

from ...curves.metrics import direction
from ...incidents import Incident, defaults, finding
from ...runtime.text import quoted
from ...upstream import user_code
from ...upstream.kinds import is_sft
from ...upstream.transformers import schedule
from ..base import Check, Run
from .best_model import best_metric_key


class Settings(Check):
    """Checks the warm-up, a plateau scheduler, `load_best_model_at_end` and `completion_only_loss`."""

    name = "The check of the training arguments"
    codes = defaults("setting_ineffective")
    _has_own_schedule = False

    def before_wrapping(self, run: Run) -> None:
        self._has_own_schedule = schedule.has_own_scheduler(run.trainer)  # afterwards there is always one

    def before_training(self, run: Run) -> Iterator[Incident]:
        steps = schedule.planned_steps(run.trainer, run.is_preview)
        if steps and not self._has_own_schedule:
            yield from _warmup(run, steps)
        if not self._has_own_schedule and plateau_looks_for_fall(run.args):
            yield _plateau(run)
        if steps and run.args.load_best_model_at_end:
            yield from _best_model(run, steps)
        yield from _completions(run)


def plateau_looks_for_fall(args: Any) -> bool:
    """Whether the scheduler is left at its default `mode`, although the name and the arguments say more is better."""
    if schedule.scheduler_name(args) not in schedule.FOLLOW_A_METRIC or "mode" in (args.lr_scheduler_kwargs or {}):
        return False
    return bool(args.greater_is_better) and direction(best_metric_key(args)) > 0


def resume_argument_ignored(checkpoint: str, remedy: str) -> Incident:
    """A checkpoint is named in the training arguments, and not in the call of `train()`."""
    message = (
        f"the arguments have resume_from_checkpoint={quoted(checkpoint)}, but Trainer does not read it there, and "
        f"starts at step 0.\n{remedy}"
    )
    return finding("setting_ineffective", message, setting="resume_from_checkpoint")


def setting_refused(problem: str) -> Incident:
    """What `check()` says of a setting of the guard for which `train()` would raise."""
    return finding("setting_ineffective", problem, severity="error")


def _warmup(run: Run, steps: int) -> Iterator[Incident]:
    warmup_steps = run.args.get_warmup_steps(steps)
    scheduler = schedule.scheduler_name(run.args)
    if warmup_steps and scheduler in schedule.WITHOUT_WARM_UP:
        remedy = "Leave the warm-up out of the arguments."
        if scheduler == "constant":
            remedy = 'Set lr_scheduler_type="constant_with_warmup".'
        message = (
            f'lr_scheduler_type="{scheduler}" has no warm-up, so the {warmup_steps} warm-up steps are ignored and the '
            f"run starts at its full rate.\n{remedy}"
        )
    elif warmup_steps > steps:
        message = (
            f"the warm-up takes {warmup_steps:,} steps and the run has {steps:,}, so the rate reaches only "
            f"{steps / warmup_steps:.1%} of learning_rate and never decays.\nSet warmup_steps={steps // 10}, a tenth "
            "of the run."
        )
    else:
        return
    yield run.finding("setting_ineffective", message, setting="warmup_steps", warmup_steps=warmup_steps, steps=steps)


def _plateau(run: Run) -> Incident:
    settings = (run.args.lr_scheduler_kwargs or {}) | {"mode": "max"}  # type: ignore[operator]
    found = run.finding(
        "setting_ineffective",
        f"the scheduler lowers the learning rate when {best_metric_key(run.args)} does not fall, but more of it is "
        f"better.\nSet lr_scheduler_kwargs={settings}.",
        setting="lr_scheduler_type",
    )
    if run.mends:
        return found.as_mended("it lowers the rate when the metric does not rise. Nothing to do.")
    return found


def _best_model(run: Run, steps: int) -> Iterator[Incident]:
    reason = schedule.why_no_best_model(run.trainer, steps)
    if not reason:
        return
    every = max(steps // 5, 1)
    settings = f"eval_strategy='steps', save_strategy='steps', eval_steps={every}, save_steps={every}"
    if run.args.eval_delay:
        settings += ", eval_delay=0"
    found = run.finding(
        "setting_ineffective",
        f"load_best_model_at_end=True has nothing to choose from, because {reason}. The last model will be kept.\n"
        f"Evaluate and save several times in the run's {steps:,} steps. Set {settings}.",
        setting="load_best_model_at_end",
        steps=steps,
    )
    may_evaluate = user_code.has_callback(run.trainer, "on_step_end", "on_epoch_end")
    yield found.with_severity("info") if may_evaluate else found


def _completions(run: Run) -> Iterator[Incident]:
    columns = getattr(run.templated, "column_names", None)
    if not columns or not is_sft(run.trainer) or not run.trainer.args.completion_only_loss:
        return
    if {"prompt", "completion_mask", "labels"}.isdisjoint(columns) and not run.trainer.args.assistant_only_loss:
        message = (
            "completion_only_loss=True does nothing, because the rows have no prompt and completion. The loss covers "
            'the prompts too.\nSplit each row into "prompt" and "completion", or, for chats, use assistant_only_loss.'
        )
        yield run.finding("setting_ineffective", message, setting="completion_only_loss")
