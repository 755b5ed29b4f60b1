"""The words for what became of a faulty step."""

from ..curves.divergence import blow_up_advice
from ..incidents import Incident, Severity, finding, quoted
from .nan_source import Blame
from .reading import Reading
from .replay import Attempt

_LONGEST_QUOTE = 2000  # a sample is short already, but its escapes lengthen it


def non_finite_loss(step: int, reading: Reading) -> Incident:
    count, of = sum(reading.bad_losses), len(reading.own_losses) * len(reading.bad_losses)
    return finding(
        "non_finite_loss",
        f"the loss of {count} of {of} micro-batches was NaN or Inf, but no gradient was, so the step was applied.\n"
        "A batch whose labels are all masked does this. If it happens often, look for rows with nothing to learn.",
        step=step,
        ranks=reading.bad_loss_ranks,
        micro_batches=count,
    )


def step_retried(step: int, ranks: list[int], world: int) -> Incident:
    return finding(
        "step_retried",
        f"gradients were not finite{_on(ranks, world)}, but a replay of the same step was clean, and was applied.\n"
        "A fault that comes and goes points to the hardware or a nondeterministic kernel: run `robust-trainer doctor`.",
        step=step,
        ranks=ranks,
    )


def step_skipped(step: int, attempt: Attempt, world: int, fatal: bool, intact: bool, blow_up: int | None) -> Incident:
    """`intact` is whether a scan found the weights finite, and `blow_up` the step of a spike that has lasted."""
    ranks, culprit = attempt.ranks, attempt.culprit
    outcome = (
        "so the update was withheld; the step changed no weight"
        if intact
        else "and neither are the weights: they were damaged earlier, or by something other than the optimizer's step"
    )
    lines, details = [f"gradients were not finite{_on(ranks, world)}, {outcome}."], culprit.details() if culprit else {}
    innocent_rows = blow_up is not None or not intact
    if culprit is not None:
        place = "the loss itself" if culprit.kind == "loss" else f"{culprit.kind} of {culprit.module}"
        sample = f": {quoted(culprit.samples[0], _LONGEST_QUOTE)}" if culprit.samples and not innocent_rows else "."
        lines.append(f"First non-finite value: {place}{f', rank {ranks[0]}' if world > 1 else ''}{sample}")
    if blow_up is not None:
        lines.append(blow_up_advice(blow_up))
        details["spike_step"] = blow_up
    elif intact:
        if attempt.recurs:
            lines.append("It recurs on replay, so the cause is this batch, the model or the loss, not the hardware.")
        lines.append(
            "Inspect or remove the rows of this step. If skips keep coming, lower the learning rate or avoid fp16."
        )
    severity: Severity | None = "error" if fatal else None
    found = finding("step_skipped", "\n".join(lines), severity=severity, step=step, ranks=ranks, **details)
    unknown = Blame(None, "the fault shows in no row of its own" if attempt.recurs else "the step was not replayed")
    return found if innocent_rows else ((culprit and culprit.blame) or unknown).added_to(found)


def spike_skipped(step: int, norm: float, world: int) -> Incident:
    return finding(
        "step_skipped",
        f"the step (gradient norm {norm:.4g}) stood far outside the run's recent range, so the update was withheld, "
        'as on_spike="skip" asks.\nIf this is frequent, lower the learning rate.',
        step=step,
        ranks=list(range(world)),
        reason="spike",
    )


def skip_limit(step: int, count: int, whole_run: bool, blow_up: int | None = None) -> Incident:
    what = f"all {count} steps of the run were skipped" if whole_run else f"{count} updates in a row were skipped"
    advice = (
        "The step_skipped incidents name the cause. Fix it, or lower the learning rate, or use bf16 in place of fp16. "
        "To sit out a longer stretch of bad data, raise max_consecutive_skips."
        if blow_up is None
        else blow_up_advice(blow_up)
    )
    message = f"{what} for non-finite gradients, so the model is not learning.\n{advice}"
    return finding("skip_limit", message, step=step, skips=count)


def _on(ranks: list[int], world: int) -> str:
    shown = ", ".join(map(str, ranks[:8])) + " ..." * (len(ranks) > 8)
    return f" on rank{'s' * (len(ranks) > 1)} {shown}" if world > 1 else ""
