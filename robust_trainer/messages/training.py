"""The wordings of `best_model_wrong` and `weights_unchanged`."""

from ..incidents import Incident, finding


def best_metric_backwards(metric: str, greater_is_better: bool, evidence: str = "") -> Incident:
    """The choice of the best checkpoint runs against the meaning of `metric`. The default `evidence` is its name."""
    if greater_is_better:
        chosen = "highest"
        evidence = evidence or "less of it is better"
    else:
        chosen = "lowest"
        evidence = evidence or "more of it is better"
    message = (
        f"the checkpoint with the {chosen} {metric} counts as the best, but {evidence}. The worst model is kept, and "
        f"save_total_limit deletes the better ones.\nSet greater_is_better={not greater_is_better}."
    )
    return finding("best_model_wrong", message, metric=metric, greater_is_better=greater_is_better)


def best_metric_turned(metric: str) -> Incident:
    """The note that the lowest value of an error counts as the best."""
    message = f"less {metric} is better, but greater_is_better is True, which is the default for that name."
    incident = finding("best_model_wrong", message, metric=metric, greater_is_better=True)
    return incident.as_mended("the lowest counts as the best, also for early stopping. Nothing to do.")


def best_metric_chosen_anew(metric: str, worst: float, best: float | None) -> Incident:
    """The note that a resumed run has dropped the best model that its checkpoint had."""
    message = f"the checkpoint takes the highest {metric}, {worst:.4g}, for the best, but less of it is better."
    how = "the next evaluation becomes the best."
    if best is not None:
        how = f"the best is now {best:.4g}, the lowest that can still be had."
    return finding("best_model_wrong", message, metric=metric).as_mended(f"{how} Nothing to do.")


def best_metric_in_doubt(metric: str) -> Incident:
    """A metric has the name of an error, and moves like a score."""
    message = (
        f"{metric} has the name of an error, but it rose while the evaluation loss fell. While that is so, the highest "
        "counts as the best, as the arguments say.\nIf less is better, set greater_is_better=False. If not, rename it."
    )
    return finding("best_model_wrong", message, metric=metric, greater_is_better=True)


def best_metric_never_finite(metric: str, last_value: float) -> Incident:
    """The metric for the best model has had no finite value."""
    message = (
        f"{metric} has been {last_value} in every evaluation, so it cannot tell the best checkpoint from "
        "the others.\nMend the metric, or name another in metric_for_best_model."
    )
    return finding("best_model_wrong", message, metric=metric)


def best_metric_tied(
    metric: str, value: float, loss_key: str, *, kept: tuple[int, float], better: tuple[int, float]
) -> Incident:
    """The best checkpoint has only won a tie. `kept` and `better` are each a step and its evaluation loss."""
    kept_step, kept_loss = kept
    better_step, better_loss = better
    message = (
        f"checkpoint-{kept_step} counts as the best only because it is the first in a tie: {metric} is {value:.4g} at "
        f"step {better_step} too, where {loss_key} is {better_loss:.3g} and not {kept_loss:.3g}.\n"
        f'Set metric_for_best_model="{loss_key}" and greater_is_better=False, or use a metric that tells them apart.'
    )
    return finding("best_model_wrong", message, metric=metric, kept_step=kept_step, better_step=better_step)


def weights_hardly_moved(share: float, steps: int, cause: str) -> Incident:
    """Only this `share` of the trainable weights has changed."""
    message = (
        f"only {share:.1%} of the trainable weights have moved after {steps} steps, so the model is "
        f"hardly learning.\nLikely cause: {cause}."
    )
    return finding("weights_unchanged", message, share=share, cause=cause)


def updates_rounded_away(lost_share: float, moved_share: float, learning_rate: float) -> Incident:
    """A share of each update is too small for weights of 16 bits."""
    message = (
        f"about {lost_share:.0%} of each update is rounded away, because at a learning rate of {learning_rate:.2g} it "
        "is below the resolution of bf16 or fp16 weights.\nLoad the model in float32 and set bf16=True for mixed "
        "precision, or use an optimizer that rounds stochastically."
    )
    return finding("weights_unchanged", message, share=moved_share, cause="rounding", lost_share=lost_share)


def learning_rate_zero(first_step: int, last_step: int, *, throughout: bool) -> Incident:
    """The log shows a learning rate of 0 between these steps."""
    if throughout:
        message = (
            "the learning rate was 0 throughout, so the run learnt nothing.\n"
            "Set learning_rate above 0, and check the schedule and any optimizer of your own."
        )
    else:
        message = (
            f"the learning rate was 0 from here to step {last_step}, so those steps changed nothing.\n"
            "The schedule is shorter than the run: give it the run's number of steps, also after resuming."
        )
    return finding("weights_unchanged", message, step=first_step, learning_rate=0.0)
