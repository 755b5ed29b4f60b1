"""Guards an evaluation: splits batches that do not fit, and counts the non-finite ones, which a mean may leave out."""

from collections.abc import Callable
from typing import Any, Protocol

import torch

from ..guard.context import Context
from ..messages import steps as messages
from ..upstream.transformers.seams import Argument, Seam, Seams
from .metrics import FRAC_LOSS, FRAC_REWARD, Share
from .oom_split import EvaluationSplitter
from .rewards import Rewards


class Training(Protocol):
    """The loop in which an evaluation falls."""

    def blow_up(self) -> int | None: ...

    def before_evaluation_batch(self) -> None: ...

    def has_signal(self) -> bool: ...

    def all_ranks_know_of_signal(self) -> None: ...


def evaluate(context: Context, rewards: Rewards, loop: Callable[[], Any], prefix: str, run: Training | None) -> Any:
    """Runs an evaluation loop, and adds the guard's keys to its metrics."""
    trainer, step, progress = context.trainer, context.steps_done, context.progress
    splitter = EvaluationSplitter(context)
    bad_batches = torch.zeros((), device=context.ranks.device)
    batches = 0
    bad_rewards = Share()

    def predict(call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        nonlocal batches
        if run is not None:
            run.before_evaluation_batch()
        outer, progress.batch, progress.batches = progress.batch, Argument.INPUTS.of(args, kwargs), progress.batches + 1
        splitter.needs_outputs = not Argument.LOSS_ONLY.of(args, kwargs)
        output = call(*args, **kwargs)
        progress.batch = outer
        if isinstance(output[0], torch.Tensor):
            batches += 1
            bad_batches.add_(output[0].isfinite().all().logical_not().to(bad_batches.device))
        while scored:
            rollout = scored.pop()
            faults = int(rollout.fault_count())
            if faults and not bad_rewards.part:
                context.checks.post(rollout.incidents(None), step)
            bad_rewards.add(faults, len(rollout.raw))
        return output

    with Seams(trainer) as seams, rewards.collected() as scored:
        seams.around(Seam.PREDICT, predict)
        seams.around(Seam.LOSS, splitter.loss)
        output = loop()

    flags = context.checks.pending, run is not None and run.has_signal()
    counts = bad_batches.new_tensor([bad_batches, batches, bad_rewards.part, bad_rewards.whole, *flags])
    table = context.ranks.table(counts)
    bad, total, faults, completions, any_findings, any_signal = table.sum(0).tolist()
    if run is not None and any_signal:
        run.all_ranks_know_of_signal()
    shares = {FRAC_REWARD: (faults, completions), FRAC_LOSS: (bad, total)}
    ours = {f"{prefix}_{key}": part / whole for key, (part, whole) in shares.items() if whole}
    theirs = dict(output.metrics)  # these go last, because upstream takes the last key in `_loss` for the loss
    output.metrics.clear()
    output.metrics.update(ours | theirs)
    if any_findings:
        context.checks.exchange()
    if bad:
        blow_up = run.blow_up() if run else None
        ranks = table[:, 0].nonzero().flatten().tolist()
        context.journal.record(
            messages.non_finite_eval(step=step, prefix=prefix, count=bad, batches=total, ranks=ranks, blow_up=blow_up)
        )
    return output
