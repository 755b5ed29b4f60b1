"""Guards an evaluation: splits batches that do not fit, and counts the non-finite ones, which a mean may leave out."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from ..curves.guard_keys import FRAC_LOSS, FRAC_REWARD
from ..guard.context import Context
from ..messages import steps as messages
from ..upstream.transformers.seams import Argument, Seam, Seams
from .metrics import Share
from .oom_split import EvaluationSplitter
from .rewards import Rewards, ScoredRollout


class EnclosingLoop(Protocol):
    """What an evaluation needs of the training loop in which it falls."""

    def blow_up(self) -> int | None:
        """The step of a spike that has lasted, if there is one."""

    def before_evaluation_batch(self) -> None:
        """Gives the loop a chance to act on a signal."""

    def has_signal(self) -> bool:
        """Whether this rank has got a signal."""

    def all_ranks_know_of_signal(self) -> None:
        """Says that a collective call has shown a signal on some rank."""


def evaluate(
    context: Context, rewards: Rewards, loop: Callable[[], Any], prefix: str, training: EnclosingLoop | None
) -> Any:
    """Runs upstream's evaluation `loop`, and adds the guard's keys to its metrics. Every rank must call this."""
    step = context.steps_done
    with Seams(context.trainer) as seams, rewards.collected() as rollouts:
        counter = _BatchCounter(context, rollouts, training)
        counter.attach(seams)
        output = loop()

    totals = counter.totals()
    if training is not None and totals.has_signal:
        training.all_ranks_know_of_signal()
    _add_metrics(output.metrics, prefix, totals)
    if totals.has_findings:
        context.checks.exchange()
    if totals.bad_losses.part:
        incident = messages.non_finite_eval(
            step=step,
            prefix=prefix,
            count=totals.bad_losses.part,
            batches=totals.bad_losses.whole,
            ranks=totals.ranks_with_bad_loss,
            blow_up=training.blow_up() if training else None,
        )
        context.journal.record(incident)
    return output


@dataclass(frozen=True, kw_only=True)
class _Totals:
    """What an evaluation has met, over all ranks."""

    bad_losses: Share
    bad_rewards: Share
    ranks_with_bad_loss: list[int]
    has_findings: bool
    has_signal: bool


class _BatchCounter:
    """Runs each batch of one evaluation, and counts its non-finite losses and rewards."""

    def __init__(self, context: Context, rollouts: list[ScoredRollout], training: EnclosingLoop | None) -> None:
        self._context = context
        self._rollouts = rollouts
        self._training = training
        self._step = context.steps_done
        self._splitter = EvaluationSplitter(context)
        self._batches = 0
        self._bad_batches = torch.zeros((), device=context.ranks.device)  # counted there, so that no batch waits
        self._bad_rewards = Share()

    def attach(self, seams: Seams) -> None:
        seams.around(Seam.PREDICT, self._predict)
        seams.around(Seam.LOSS, self._splitter.loss)

    def totals(self) -> _Totals:
        """Adds up the ranks' counts, by one collective."""
        own = {
            "bad_batches": self._bad_batches,
            "batches": self._batches,
            "bad_rewards": self._bad_rewards.part,
            "completions": self._bad_rewards.whole,
            "findings": self._context.checks.pending,
            "signals": self._training is not None and self._training.has_signal(),
        }
        table = self._context.ranks.table(self._bad_batches.new_tensor(list(own.values())))
        by_rank = dict(zip(own, table.T.tolist(), strict=True))
        return _Totals(
            bad_losses=Share(part=sum(by_rank["bad_batches"]), whole=sum(by_rank["batches"])),
            bad_rewards=Share(part=sum(by_rank["bad_rewards"]), whole=sum(by_rank["completions"])),
            ranks_with_bad_loss=[rank for rank, count in enumerate(by_rank["bad_batches"]) if count],
            has_findings=any(by_rank["findings"]),
            has_signal=any(by_rank["signals"]),
        )

    def _predict(self, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._training is not None:
            self._training.before_evaluation_batch()
        progress = self._context.progress
        outer_batch = progress.batch
        progress.batch = Argument.INPUTS.of(args, kwargs)
        progress.batches += 1
        self._splitter.needs_outputs = not Argument.LOSS_ONLY.of(args, kwargs)
        output = call(*args, **kwargs)
        progress.batch = outer_batch  # an exception leaves it set, for the words about the crash

        loss = output[0]
        if isinstance(loss, torch.Tensor):
            self._batches += 1
            self._bad_batches.add_(loss.isfinite().all().logical_not().to(self._bad_batches.device))
        while self._rollouts:
            self._count_rewards(self._rollouts.pop())
        return output

    def _count_rewards(self, rollout: ScoredRollout) -> None:
        faults = int(rollout.fault_count())
        if faults and not self._bad_rewards.part:  # the first one speaks for the evaluation
            found = [each.at_step(self._step) for each in rollout.incidents(None)]
            self._context.journal.record(*found, local=True)
        self._bad_rewards.add(faults, len(rollout.raw))


def _add_metrics(metrics: dict[str, float], prefix: str, totals: _Totals) -> None:
    """Puts the guard's keys first, because upstream takes the last key that ends in `_loss` for the loss."""
    shares = {FRAC_REWARD: totals.bad_rewards, FRAC_LOSS: totals.bad_losses}
    ours = {f"{prefix}_{key}": share.value() for key, share in shares.items() if share.whole}
    ordered = ours | metrics
    metrics.clear()
    metrics.update(ordered)
