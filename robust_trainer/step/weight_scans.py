"""Scans a trainer's weights against what they hold by design."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch

from ..guard.context import Context
from ..incidents import Incident
from ..messages import weights as messages
from ..upstream import engines
from ..upstream.torch import optimizer
from ..upstream.torch.tensors import named_weights, plain_name
from ..upstream.transformers.seams import Argument, Seam, Seams
from ..weights import proof, replicas
from ..weights.scan import SCAN, Baseline, Count, scan
from ..weights.tensor_files import flattened

Tensors = Mapping[str, torch.Tensor]


def take_baseline(context: Context) -> None:
    """Every rank must call this."""
    tensors = _trained_with(context)
    counts = _scan(context, tensors)
    if context.engine.sharded:  # a rank may later see a shard or the whole tensor, so counts cannot be compared
        everyones = (item for each in context.ranks.gather(counts) for item in each.items())
        counts = {name: Count(*(math.inf if each else 0 for each in count)) for name, count in everyones}
    context.memory.batches_tracked = proof.batches_tracked(context.trainer.model)
    context.memory.baseline = Baseline(tensors, counts)


def scan_together(context: Context) -> Incident | None:
    """`non_finite_weights`, if any rank has new non-finite values. Every rank must call this."""
    tensors = _trained_with(context)
    bad = _bad(context, tensors, tensors)
    if not _any_rank(context, bool(bad)):
        return None
    reports = context.ranks.gather((bad, _cause(context, tensors, bad)))
    ranks = [rank for rank, (names, _) in enumerate(reports) if names]
    names = list(dict.fromkeys(name for each, _ in reports for name in each))
    return _incident(context, names, reports[ranks[0]][1], ranks)


def _any_rank(context: Context, is_bad: bool) -> bool:
    """Whether any rank has bad weights. The same collective shows whether the replicas are still the same."""
    ranks, sums = context.ranks, {}
    if ranks.world == 1 or context.engine.sharded:
        return ranks.any(is_bad)
    compares = context.config.wants("replicas_diverged") and not context.journal.has("replicas_diverged")
    with context.checks.optional("The comparison of the replicas"):
        sums = replicas.checksums(context.trainer.model) if compares else {}
    total = replicas.total(sums, ranks.device)
    flags, totals = ranks.table(torch.stack([total.new_full((), is_bad), total])).T.tolist()
    if len(set(totals)) > 1 and not any(flags):
        everyones = ranks.gather({name: int(each) for name, each in sums.items()})
        context.journal.record_all(filter(None, [replicas.diverged(everyones, context.steps_done)]))
    return any(flags)


def are_finite(context: Context) -> bool:
    """Whether this rank's weights are."""
    return _scan_alone(context, None) is None


def optimizer_is_finite(context: Context) -> bool:
    """Whether the optimizer state is that this rank would save."""
    args = context.trainer.args
    if args.save_only_model or not (args.should_save or context.engine.takes_model_apart):
        return True
    return not _scan(context, dict(flattened(dict(enumerate(optimizer.states(context.trainer))))))


def save_if_finite(context: Context, save: Callable[[], Any], on_refusal: Callable[[], None]) -> Any:
    """Runs `save_model`. Users call that on one rank, so nothing here may wait for the others."""

    def write(call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        incident = _scan_alone(context, Argument.STATE_DICT.of(args, kwargs))
        if incident is None:
            return call(*args, **kwargs)
        on_refusal()
        return context.journal.record(incident)

    if not context.engine.sharded:
        return write(save)
    with Seams(context.trainer) as seams:  # all ranks must first get through upstream's gathering of the weights
        seams.around(Seam.WRITE_MODEL, write)
        return save()


def _trained_with(context: Context) -> dict[str, torch.Tensor]:
    """The model's weights, and those that only the optimizer holds."""
    trainer, weights = context.trainer, named_weights(context.trainer.model)
    holds_others = not {*map(id, optimizer.held_weights(trainer))} <= {*map(id, weights.values())}  # spares a walk
    outside = optimizer.outside_weights(trainer) if holds_others and not context.engine.takes_model_apart else []
    others = {f"the optimizer's parameter {number} outside the model": each for number, each in enumerate(outside)}
    return weights | others


def _scan_alone(context: Context, gathered: Tensors | None) -> Incident | None:
    """Scans this rank's weights, or a state dict that upstream has `gathered`."""
    live = tensors = named_weights(context.trainer.model)
    if gathered is not None:
        tensors = {plain: each for name, each in gathered.items() if (plain := plain_name(name)) in live}
    bad = _bad(context, tensors, live)
    return _incident(context, bad, _cause(context, live, bad), [context.ranks.rank]) if bad else None


def _bad(context: Context, tensors: Tensors, live: Tensors) -> list[str]:
    baseline = context.memory.baseline
    if baseline is None:  # no training has begun
        return [name for name, count in _scan(context, tensors).items() if count.nan and live[name].requires_grad]
    return baseline.newly_bad(live, _scan(context, tensors, baseline.counts))


def _incident(context: Context, names: list[str], cause: str, ranks: list[int]) -> Incident:
    return messages.during_training(
        step=context.steps_done, names=names, cause=cause, last_good=context.memory.last_good, ranks=ranks
    )


def _cause(context: Context, tensors: Tensors, bad: list[str]) -> str:
    """Why these tensors, which were finite, may be so no longer."""
    learning = [tensors[name] for name in bad if tensors[name].requires_grad]
    is_adam = "adam" in type(optimizer.unwrapped(context.trainer.optimizer)).__name__.lower()
    if is_adam and any(each.dtype == torch.float16 for each in learning):
        return (
            "fp16 weights under Adam, whose epsilon rounds to 0 in float16, so that it divides by zero. "
            "Load the model in float32 or bfloat16"
        )
    if not learning:
        return "no optimizer touches these tensors, so a forward pass or a callback wrote them, or memory is faulty"
    if context.config.on_non_finite == "log" or engines.SKIP not in context.engine.features:
        return "non-finite gradients were applied, because on_non_finite or the optimizer rules out skipping them"
    return "the update overflowed (lower the learning rate), the optimizer's state is damaged, or a callback did it"


def _scan(context: Context, tensors: Tensors, known: Mapping[str, Count] | None = None) -> dict[str, Count]:
    found = {}
    with context.checks.optional(SCAN):  # a device without the fused reductions, for one
        found = scan(tensors, known or ())
    return found
