"""The wordings of `best_model_wrong`, `loss_misscaled`, `weights_unchanged` and `setting_ineffective`."""

from typing import Any

from ..incidents import Incident, finding
from ..runtime.text import quoted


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


def best_metric_never_finite(metric: str, last_value: float) -> Incident:
    """The metric for the best model has had no finite value."""
    message = (
        f"{metric} has been {last_value} in every evaluation, so it cannot tell the best checkpoint from "
        "the others.\nMend the metric, or name another in metric_for_best_model."
    )
    return finding("best_model_wrong", message, metric=metric)


def loss_not_divided(author: str, batches: int, ranks: int, setting: str | None) -> Incident:
    """The means of micro-batches are added up. `author` computes the loss, and `setting` would have it divided."""
    factor = batches * ranks
    source = f"{batches} accumulation steps"
    if ranks > 1:
        source += f" on {ranks} ranks"
    remedy = "Divide the summed loss by num_items_in_batch, or pass that on to the model"
    if setting:
        remedy += f", or set {setting}"
    message = (
        f"the loss and its gradients are {factor} times too large. {author} returns a micro-batch's own "
        f"mean, and with {source} the trainer adds those up, because it expects num_items_in_batch to be used.\n"
        f"{remedy}."
    )
    return finding("loss_misscaled", message, factor=factor)


def loss_is_mean_of_means(batches: int) -> Incident:
    """The loss has the right size, but weighs micro-batches alike and not tokens."""
    message = (
        f"the loss is the mean of {batches} micro-batches' means, so a token weighs more in a micro-batch that "
        "has fewer.\nTo weigh all alike, divide the sum of the tokens' losses by num_items_in_batch."
    )
    return finding("loss_misscaled", message, severity="info", factor=1)


def loss_is_multiple_of_evaluation(factor: int, evaluations: int, step: int, *, fits_batching: bool) -> Incident:
    """The training loss is `factor` times the evaluation loss. `fits_batching`: a sum over the step could do that."""
    if fits_batching:
        cause = (
            "The losses of a step's micro-batches or ranks are probably added up, not averaged, and the gradients "
            "with them. Divide the summed loss by num_items_in_batch."
        )
    else:
        cause = "That is not the number of accumulation steps or ranks, so the two may measure different things."
    message = (
        f"the training loss has stayed about {factor} times the evaluation loss, over {evaluations} evaluations."
        f"\n{cause}"
    )
    return finding("loss_misscaled", message, severity=None if fits_batching else "info", step=step, factor=factor)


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


def warmup_ignored(scheduler: str, warmup_steps: int, steps: int) -> Incident:
    """A warm-up is asked of a scheduler that has none."""
    message = (
        f'lr_scheduler_type="{scheduler}" has no warm-up, so the {warmup_steps} warm-up steps are ignored and the run '
        'starts at its full rate.\nUse lr_scheduler_type="constant_with_warmup", or set the warm-up to 0.'
    )
    return _ineffective("warmup_steps", message, warmup_steps=warmup_steps, steps=steps)


def warmup_outlasts_run(warmup_steps: int, steps: int) -> Incident:
    """The run ends before its warm-up does."""
    message = (
        f"the warm-up takes {warmup_steps:,} steps and the run has {steps:,}, so the rate reaches only "
        f"{steps / warmup_steps:.0%} of learning_rate and never decays.\nShorten it to a tenth of the run or so."
    )
    return _ineffective("warmup_steps", message, warmup_steps=warmup_steps, steps=steps)


def no_best_model(reason: str, steps: int) -> Incident:
    """`load_best_model_at_end` will find no evaluated checkpoint before the last."""
    message = (
        f"load_best_model_at_end=True has nothing to choose from, because {reason}. The last model will be kept.\n"
        f"Evaluate and save several times in the run's {steps:,} steps, for example with both strategies set to "
        f'"steps" and eval_steps=save_steps={max(steps // 5, 1)}.'
    )
    return _ineffective("load_best_model_at_end", message, steps=steps)


def resume_argument_ignored(checkpoint: str) -> Incident:
    """A checkpoint is named in the training arguments, and not in the call of `train()`."""
    message = (
        f"the arguments have resume_from_checkpoint={quoted(checkpoint)}, but Trainer does not read it there, so this "
        "run starts at step 0.\nCall trainer.train(resume_from_checkpoint=args.resume_from_checkpoint)."
    )
    return _ineffective("resume_from_checkpoint", message)


def no_completions() -> Incident:
    """`completion_only_loss` is on for rows that have no completion."""
    message = (
        "completion_only_loss=True does nothing, because the rows have no prompt and completion. The loss covers "
        'the prompts too.\nSplit each row into "prompt" and "completion", or, for chats, use assistant_only_loss.'
    )
    return _ineffective("completion_only_loss", message)


def setting_refused(problem: str) -> Incident:
    """What `check()` says of a setting of the guard for which `train()` would raise."""
    return finding("setting_ineffective", problem, severity="error")


def _ineffective(setting: str, message: str, **details: Any) -> Incident:
    return finding("setting_ineffective", message, setting=setting, **details)
