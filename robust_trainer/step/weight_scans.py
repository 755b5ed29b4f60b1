"""Scans a trainer's weights for NaN and Inf, beyond the infinities that they hold by design."""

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
    """Notes the non-finite values that the weights hold before the first step. Every rank must call this."""
    tensors = _all_weights(context)
    counts = _scan(context, tensors)
    if context.engine.sharded:  # a rank may later see a shard or the whole tensor, so counts cannot be compared
        by_rank = context.ranks.gather(counts)
        counts = {name: _without_bound(count) for of_rank in by_rank for name, count in of_rank.items()}
    context.memory.batches_tracked = proof.batches_tracked(context.trainer.model)
    context.memory.baseline = Baseline(tensors, counts)


def scan_together(context: Context) -> Incident | None:
    """Gives `non_finite_weights` if any rank has new non-finite values. Every rank must call this."""
    tensors = _all_weights(context)
    bad_names = _newly_bad(context, tensors, live=tensors)
    if not _any_rank_is_bad(context, bool(bad_names)):
        return None
    reports = context.ranks.gather((bad_names, _likely_cause(context, tensors, bad_names)))
    ranks = [rank for rank, (names, _) in enumerate(reports) if names]
    all_names = list(dict.fromkeys(name for names, _ in reports for name in names))
    _, cause = reports[ranks[0]]
    return _incident(context, all_names, cause, ranks)


def are_finite(context: Context) -> bool:
    """Whether this rank's weights are finite."""
    return _scan_alone(context, None) is None


def optimizer_is_finite(context: Context) -> bool:
    """Whether the optimizer state that this rank would save is finite."""
    args = context.trainer.args
    if args.save_only_model or not (args.should_save or context.engine.takes_model_apart):
        return True
    states = dict(enumerate(optimizer.states(context.trainer)))
    return not _scan(context, dict(flattened(states)))


def save_if_finite(context: Context, save: Callable[[], Any], on_refusal: Callable[[], None]) -> Any:
    """Runs `save_model` unless the weights are bad. Users call that on one rank, so nothing here waits for others."""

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


def _without_bound(count: Count) -> Count:
    """Allows any number of each kind of value that `count` has at all."""
    return Count(*(math.inf if number else 0 for number in count))


def _any_rank_is_bad(context: Context, is_bad: bool) -> bool:
    """Whether any rank has bad weights. The same collective shows whether the replicas are still the same."""
    ranks = context.ranks
    if ranks.world == 1 or context.engine.sharded:
        return ranks.any(is_bad)

    checksums = {}
    if context.config.wants("replicas_diverged") and not context.journal.has("replicas_diverged"):
        with context.optional("The comparison of the replicas"):
            checksums = replicas.checksums(context.trainer.model)
    total = replicas.total(checksums, ranks.device)
    flags, totals = ranks.table(torch.stack([total.new_full((), is_bad), total])).T.tolist()
    if any(flags):
        return True
    if len(set(totals)) > 1:
        by_rank = ranks.gather({name: int(checksum) for name, checksum in checksums.items()})
        if incident := replicas.diverged(by_rank, context.steps_done):
            context.journal.record(incident)
    return False


def _all_weights(context: Context) -> dict[str, torch.Tensor]:
    """The model's weights, and those that only the optimizer holds."""
    trainer = context.trainer
    weights = named_weights(trainer.model)
    if context.engine.takes_model_apart:
        return weights
    known = {id(weight) for weight in weights.values()}
    if all(id(weight) in known for weight in optimizer.held_weights(trainer)):  # spares a walk through the model
        return weights
    for number, weight in enumerate(optimizer.outside_weights(trainer)):
        weights[f"the optimizer's parameter {number} outside the model"] = weight
    return weights


def _scan_alone(context: Context, gathered: Tensors | None) -> Incident | None:
    """Scans this rank's weights, or a state dict that upstream has `gathered`."""
    live = named_weights(context.trainer.model)
    tensors = live
    if gathered is not None:
        tensors = {plain_name(name): tensor for name, tensor in gathered.items() if plain_name(name) in live}
    bad_names = _newly_bad(context, tensors, live)
    if not bad_names:
        return None
    return _incident(context, bad_names, _likely_cause(context, live, bad_names), [context.ranks.rank])


def _newly_bad(context: Context, tensors: Tensors, live: Tensors) -> list[str]:
    baseline = context.memory.baseline
    if baseline is None:  # no training has begun
        return [name for name, count in _scan(context, tensors).items() if count.nan and live[name].requires_grad]
    return baseline.newly_bad(live, _scan(context, tensors, baseline.counts))


def _incident(context: Context, names: list[str], cause: str, ranks: list[int]) -> Incident:
    return messages.during_training(
        step=context.steps_done, names=names, cause=cause, last_good=context.memory.last_good, ranks=ranks
    )


def _likely_cause(context: Context, tensors: Tensors, bad_names: list[str]) -> str:
    """Why these tensors, which were finite, may be so no longer."""
    trainable = [tensors[name] for name in bad_names if tensors[name].requires_grad]
    is_adam = "adam" in type(optimizer.unwrapped(context.trainer.optimizer)).__name__.lower()
    if is_adam and any(weight.dtype == torch.float16 for weight in trainable):
        return (
            "fp16 weights under Adam, whose epsilon rounds to 0 in float16, so that it divides by zero. "
            "Load the model in float32 or bfloat16"
        )
    if not trainable:
        return "no optimizer touches these tensors, so a forward pass or a callback wrote them, or memory is faulty"
    if context.config.on_non_finite == "log" or engines.SKIP not in context.engine.features:
        return "non-finite gradients were applied, because on_non_finite or the optimizer rules out skipping them"
    return "the update overflowed (lower the learning rate), the optimizer's state is damaged, or a callback did it"


def _scan(context: Context, tensors: Tensors, known: Mapping[str, Count] | None = None) -> dict[str, Count]:
    found = {}
    with context.optional(SCAN):  # a device without the fused reductions, for one
        found = scan(tensors, known or ())
    return found
