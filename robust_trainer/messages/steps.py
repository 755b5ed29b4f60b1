"""The wordings for faulty steps and evaluations: as the guard meets them, and as a report finds them in a log."""

from dataclasses import replace
from typing import Any

from ..incidents import Incident, finding
from ..runtime.text import quoted

_LONGEST_QUOTE = 2000  # a sample is short already, but its escapes lengthen it
_LONGEST_COMPLETION = 400
_RANKS_SHOWN = 8
_LENGTHS_SHOWN = 8
_SEE_INCIDENTS = "The log does not give the cause. The run has printed it, and written it to its incidents.jsonl."


def blow_up_advice(step: int) -> str:
    """What to do about non-finite values that follow a spike, at this step, which has lasted."""
    return (
        f"The loss or the gradient norm spiked at step {step} and has stayed up, so the weights were ruined there. "
        "Start a new run from weights saved before that spike, with a lower learning_rate or max_grad_norm."
    )


def row_lengths(lengths: list[int]) -> str:
    """A batch's rows in words, such as "3 rows of 120, 9, 8 tokens"."""
    longest = sorted(lengths, reverse=True)[:_LENGTHS_SHOWN]
    shown = ", ".join(f"{length:,}" for length in longest)
    if len(lengths) > _LENGTHS_SHOWN:
        shown += ", ..."
    noun = "rows" if len(lengths) > 1 else "row"
    return f"{len(lengths):,} {noun} of {shown} tokens"


# What the guard says during a run.


def non_finite_loss(*, step: int, count: int, micro_batches: int, ranks: list[int]) -> Incident:
    """`count` of a step's losses were not finite, and its gradients were."""
    return finding(
        "non_finite_loss",
        f"the loss of {count} of {micro_batches} micro-batches was NaN or Inf, but no gradient was, so the step was "
        "applied.\n"
        "A batch whose labels are all masked does this. If it happens often, look for rows with nothing to learn.",
        step=step,
        ranks=ranks,
        micro_batches=count,
    )


def step_retried(*, step: int, ranks: list[int], world: int) -> Incident:
    """A replay has healed a step."""
    return finding(
        "step_retried",
        f"gradients were not finite{_on_ranks(ranks, world)}, but a replay of the same step was clean, and was "
        "applied.\n"
        "A fault that comes and goes points to the hardware or a nondeterministic kernel: run `robust-trainer doctor`.",
        step=step,
        ranks=ranks,
    )


def step_skipped(
    *,
    step: int,
    ranks: list[int],
    world: int,
    source: dict[str, Any],
    recurs: bool,
    weights_intact: bool,
    blow_up: int | None,
) -> Incident:
    """An update was withheld for non-finite gradients.

    Args:
        source: The details of the first non-finite value: `kind`, `module`, `samples` and more. Empty if unknown.
        recurs: A replay of the step failed too.
        weights_intact: A scan has found the weights finite.
        blow_up: The step of a spike that has lasted.
    """
    if weights_intact:
        outcome = "so the update was withheld; the step changed no weight"
    else:
        outcome = (
            "and neither are the weights: they were damaged earlier, or by something other than the optimizer's step"
        )
    lines = [f"gradients were not finite{_on_ranks(ranks, world)}, {outcome}."]
    details = dict(source)
    if source:
        lines.append(_first_value(source, ranks, world, quotes_row=weights_intact and blow_up is None))
    if blow_up is not None:
        lines.append(blow_up_advice(blow_up))
        details["spike_step"] = blow_up
    elif weights_intact:
        if recurs:
            lines.append("It recurs on replay, so the cause is this batch, the model or the loss, not the hardware.")
        lines.append(
            "Inspect or remove the rows of this step. If skips keep coming, lower the learning rate or avoid fp16."
        )
    return finding("step_skipped", "\n".join(lines), step=step, ranks=ranks, **details)


def spike_skipped(*, step: int, grad_norm: float, world: int) -> Incident:
    """An update was withheld for its size."""
    return finding(
        "step_skipped",
        f"the step (gradient norm {grad_norm:.4g}) stood far outside the run's recent range, so the update was "
        'withheld, as on_spike="skip" asks.\nIf this is frequent, lower the learning rate.',
        step=step,
        ranks=list(range(world)),
        reason="spike",
    )


def too_many_skips(*, step: int, count: int, blow_up: int | None) -> Incident:
    """`max_consecutive_skips` is reached."""
    return _skip_limit(f"{count} updates in a row were skipped", step, count, blow_up)


def all_steps_skipped(*, step: int, count: int) -> Incident:
    """The run has ended below that limit, but without a single update."""
    return _skip_limit(f"all {count} steps of the run were skipped", step, count, None)


def non_finite_eval(
    *, step: int, prefix: str, count: float, batches: float, ranks: list[int], blow_up: int | None
) -> Incident:
    """`count` of an evaluation's batches had no finite loss."""
    advice = "Look for rows whose labels are all masked, and for overflow under fp16."
    if blow_up is not None:
        advice = blow_up_advice(blow_up)
    message = (
        f"the loss of {count:.0f} of {batches:.0f} batches of this evaluation was NaN or Inf, so {prefix}_loss does "
        f"not measure the whole set.\n{advice}"
    )
    return finding("non_finite_eval", message, step=step, prefix=prefix, share=count / batches, ranks=ranks)


def non_finite_reward(*, function: str, value: float, completion: str, count: int, completions: int) -> Incident:
    """A reward function returned NaN or Inf `count` times, first this `value` for this `completion`."""
    message = (
        f"the reward function {function} returned {value} for {count} of {completions} completions, such as "
        f"{quoted(completion, _LONGEST_COMPLETION)}.\nAn infinity counts as the function's lowest or highest finite "
        "reward in the group, and NaN as None. Return a finite number, or None where the function does not apply."
    )
    return finding(
        "non_finite_reward", message, function=function, value=value, completion=completion, completions=count
    )


def batch_split(*, is_training: bool, lengths: list[int], pieces: int, size: float) -> Incident:
    """Memory ran out, and the batch was run in pieces. So will any of this `size` or more."""
    if is_training:
        batch = "a micro-batch"
        setting = "per_device_train_batch_size"
        phase = "training"
    else:
        batch = "a batch of the evaluation"
        setting = "per_device_eval_batch_size"
        phase = "evaluation"
    if lengths:
        batch += f" with {row_lengths(lengths)}"
    message = (
        f"memory ran out in {batch}. It was run in {pieces} pieces, to the same result up to rounding, and so will any "
        f"that is as large.\nThat is slower. To avoid it, lower {setting} or max_length."
    )
    return finding("out_of_memory", message, phase=phase, lengths=lengths, pieces=pieces, size=size)


def restarted_with_smaller_batch(crash: Incident) -> Incident:
    """A `run_crashed` after which `auto_find_batch_size` starts the loop again. In the first step that is its job."""
    message = f"{crash.message}\nauto_find_batch_size starts the loop again, with a smaller batch."
    return replace(crash, code="out_of_memory", severity="warning" if crash.step > 1 else "info", message=message)


# What a report finds in a log.


def logged_non_finite_losses(*, step: int, count: int, rows: int) -> Incident:
    """Some rows have no finite loss, and later ones do."""
    message = f"the loss was not finite in {count} of {rows} log rows, but the run went on."
    return finding("non_finite_loss", message, step=step)


def logged_non_finite_norms(*, step: int, count: int, rows: int, is_frequent: bool) -> Incident:
    """Some rows have no finite gradient norm, and later ones do."""
    seen = f"the gradient norm was not finite in {count} of {rows} log rows."
    if is_frequent:
        message = f"{seen} So many steps are lost.\nUse bf16 rather than fp16, or lower learning_rate."
        return finding("step_skipped", message, step=step)
    message = f"{seen} Under fp16 that is routine, and the loss scaler skips such a step."
    return finding("step_skipped", message, step=step, severity="info")


def logged_norms_stay_non_finite(*, step: int, end: int, last_good: int) -> Incident:
    """The log ends in rows with a finite loss and no finite gradient norm."""
    message = (
        f"every gradient norm from here to step {end} was non-finite, so the model has stopped learning.\n"
        "Under fp16 the loss scaler skips all such steps. Use bf16, or lower learning_rate."
    )
    return finding("skip_limit", message, step=step, last_good=last_good)


def logged_non_finite_evaluations(*, step: int, key: str, count: int, evaluations: int, has_passed: bool) -> Incident:
    """An evaluation's loss is not finite. It `has_passed` if the last one is."""
    message = (
        f"{key} was not finite in {count} of {evaluations} evaluations.\n"
        "If the training loss is fine, look for evaluation rows whose labels are all masked."
    )
    return finding("non_finite_eval", message, step=step, severity="info" if has_passed else None)


def logged_skips(*, step: int, skipped: float, updates: int) -> Incident:
    """The guard's `skipped_steps` counts some of the updates."""
    message = f"the guard withheld {skipped:.0f} of {updates} updates; the weights are intact.\n{_SEE_INCIDENTS}"
    return finding("step_skipped", message, step=step, skipped_steps=int(skipped))


def logged_all_skipped(*, step: int) -> Incident:
    """The guard's `skipped_steps` counts every update."""
    return finding("skip_limit", f"every update was withheld.\n{_SEE_INCIDENTS}", step=step)


def logged_non_finite_share(*, step: int, key: str, count: int) -> Incident:
    """One of the guard's `frac_non_finite_*` keys is above 0. Those with a prefix are an evaluation's."""
    message = f"{key} was above 0 in {count} of the log's rows.\n{_SEE_INCIDENTS}"
    if key == "frac_non_finite_loss":
        return finding("non_finite_loss", message, step=step)
    if key == "frac_non_finite_reward":
        return finding("non_finite_reward", message, step=step)
    return finding("non_finite_eval", message, step=step)


def _skip_limit(what_happened: str, step: int, count: int, blow_up: int | None) -> Incident:
    advice = (
        "The step_skipped incidents name the cause. Fix it, or lower the learning rate, or use bf16 in place of fp16. "
        "To sit out a longer stretch of bad data, raise max_consecutive_skips."
    )
    if blow_up is not None:
        advice = blow_up_advice(blow_up)
    message = f"{what_happened} for non-finite gradients, so the model is not learning.\n{advice}"
    return finding("skip_limit", message, step=step, skips=count)


def _first_value(source: dict[str, Any], ranks: list[int], world: int, quotes_row: bool) -> str:
    place = "the loss itself" if source["kind"] == "loss" else f"{source['kind']} of {source['module']}"
    if world > 1:
        place += f", rank {ranks[0]}"
    if quotes_row and source["samples"]:
        return f"First non-finite value: {place}: {quoted(source['samples'][0], _LONGEST_QUOTE)}"
    return f"First non-finite value: {place}."


def _on_ranks(ranks: list[int], world: int) -> str:
    if world == 1:
        return ""
    shown = ", ".join(map(str, ranks[:_RANKS_SHOWN]))
    if len(ranks) > _RANKS_SHOWN:
        shown += " ..."
    noun = "ranks" if len(ranks) > 1 else "rank"
    return f" on {noun} {shown}"
