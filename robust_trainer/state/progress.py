"""Proof that the model can learn, and that it does: from a small fixed sample of the weights, drawn without an RNG."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import nn

from ..context import Context
from ..incidents import Incident, check_skipped, finding
from ..upstream import deepspeed, engines, optimizer
from ..upstream.tensors import readable

_SAMPLED = 128  # values a tensor
_LEAST_SHARE = 0.05
_PATIENCE = 20  # updates with a gradient, after warm-up, before the weights are expected to have moved


def nothing_trainable(model: nn.Module) -> list[Incident]:
    if any(weight.requires_grad for weight in model.parameters()):
        return []
    message = (
        "no parameter of the model requires a gradient, so nothing can be learned.\nLoad a PEFT adapter with "
        "is_trainable=True, or call requires_grad_(True) on the layers to train."
    )
    return [finding("nothing_trainable", message, cause="frozen")]


def foreign_optimizer(trainer: Any) -> list[Incident]:
    """Judges an optimizer that the user passed in. Call before upstream wraps it or shards the model."""
    own = trainer.optimizer
    if not hasattr(own, "param_groups") or optimizer.is_prepared(own) or engines.updates_during_backward(trainer):
        return []
    held = {id(weight) for group in own.param_groups for weight in group["params"]}
    if any(id(weight) in held for weight in trainer.model.parameters()) or optimizer.may_act_at_a_distance(trainer):
        return []
    message = (
        "the optimizer holds none of the model's parameters, so no step can change it.\nIt was "
        "built on another model or a copy. Build it from the parameters of the model that the trainer gets."
    )
    return [finding("nothing_trainable", message, cause="optimizer")]


class _Probe:
    """A tensor, and what it looked like at the start."""

    def __init__(self, weight: torch.Tensor, sparse_use: bool) -> None:
        self.weight, self.sparse_use = weight, sparse_use
        self.before = self.look()

    def share_moved(self) -> float:
        now = self.look()
        if now is None or self.before is None or now.shape != self.before.shape:
            return 1.0  # it was replaced or resized
        return now.ne(self.before.to(now.device)).float().mean().item()

    @torch.no_grad()
    def look(self) -> torch.Tensor | None:
        values = readable(self.weight)
        if values is None:
            return None
        if self.sparse_use:  # a sample could miss the few rows in use, so take a checksum of the bits
            bits = values.detach().view({2: torch.int16, 4: torch.int32, 8: torch.int64}[values.element_size()])
            return bits.sum(dtype=bits.dtype).reshape(1)
        count = min(_SAMPLED, values.numel())
        stride = values.numel() // count
        while math.gcd(stride, values.shape[-1] if values.dim() else 1) > 1:  # or the sample stays in a few columns
            stride -= 1
        return values.take(torch.arange(count, device=values.device) * stride)


class Progress:
    """Compares the weights with their sample once warm-up is well over, or else at the end.

    Attributes:
        settled: The verdict has been given, in this run or before its checkpoint.
    """

    def __init__(self, context: Context, settled: bool) -> None:
        self.settled = settled or not context.config.wants("weights_unchanged")
        self._context = context
        self._probes: list[_Probe] = []
        self._first_step = context.steps_done
        self._warmup = context.trainer.args.get_warmup_steps(context.trainer.state.max_steps)
        self._effective_at_warmup = 0
        self._highest_rate = 0.0

    def sample(self) -> None:
        """Call before the first step."""
        try:
            self._probes = [] if self.settled else self._draw()
        except Exception as error:
            self._context.post([check_skipped("The check that the weights move", error)], self._first_step)

    def _draw(self) -> list[_Probe]:
        trainer = self._context.trainer
        embeddings = {
            id(each.weight) for each in trainer.model.modules() if isinstance(each, nn.Embedding | nn.EmbeddingBag)
        }
        weights = self._updated_weights()
        # Most rows of an embedding see no token in a short run, so embeddings count only if nothing else is trained.
        dense = [weight for weight in weights if id(weight) not in embeddings]
        probes = (_Probe(weight, sparse_use=not dense) for weight in dense or weights)
        return [probe for probe in probes if probe.before is not None]

    def note_step(self, effective: int, rate: float | None) -> list[Incident]:
        """Call after each step on every rank, with the count of updates so far that had a gradient."""
        if self.settled:
            return []
        self._highest_rate = max(self._highest_rate, 1.0 if rate is None else rate)
        if self._context.steps_done <= self._warmup:
            self._effective_at_warmup = effective
        return self._judge(effective) if effective - self._effective_at_warmup >= _PATIENCE else []

    def finish(self, effective: int) -> list[Incident]:
        """The verdict for a short run. A resumed one may have had only the tail of its schedule left, and gets none."""
        return [] if self.settled or self._first_step or not self._context.steps_done else self._judge(effective)

    def _updated_weights(self) -> list[torch.Tensor]:
        trainer = self._context.trainer
        if self._context.engine.steps_in_backward:
            return deepspeed.master_weights(trainer)
        held = [weight for group in trainer.optimizer.param_groups for weight in group["params"]]
        trainable = {id(weight): weight for weight in trainer.model.parameters() if weight.requires_grad}
        if self._context.engine.sharded:  # the model may be showing gathered copies
            return [weight for weight in held if weight.requires_grad]
        return [weight for weight in held if id(weight) in trainable] or list(trainable.values())

    def _judge(self, effective: int) -> list[Incident]:
        self.settled = True
        probes, self._probes = self._probes, []
        moved = sum(probe.share_moved() * probe.weight.numel() for probe in probes)
        total = sum(probe.weight.numel() for probe in probes)
        low_precision = any(probe.weight.element_size() == 2 for probe in probes)
        reports = self._context.ranks.gather((moved, total, low_precision))
        moved, total = sum(each[0] for each in reports), sum(each[1] for each in reports)
        if not total or moved >= _LEAST_SHARE * total:
            return []
        share, step = moved / total, self._context.steps_done
        cause = self._cause(effective, any(each[2] for each in reports))
        message = (
            f"only {share:.1%} of the trainable weights have moved after {step} steps, so the model is hardly "
            f"learning.\nLikely cause: {cause}."
        )
        return [finding("weights_unchanged", message, step=step, share=share, cause=cause)]

    def _cause(self, effective: int, low_precision: bool) -> str:
        args = self._context.trainer.args
        if not self._highest_rate and not (args.learning_rate and self._context.steps_done <= self._warmup):
            return "the learning rate is 0. Set learning_rate, and check the scheduler"
        if self._context.steps_done <= self._warmup:
            return f"the whole run is warm-up ({self._warmup} steps). Shorten the warm-up or train for longer"
        if not effective:
            return "no update had a gradient: nothing was supervised or rewarded, or the fp16 scaler skipped them all"
        if low_precision:
            return (
                f"updates at a learning rate of {self._highest_rate:.2g} are below the resolution of bf16 or fp16 "
                "weights. Load the model in float32 and set bf16=True for mixed precision, or raise the rate"
            )
        return (
            "most trainable weights get no gradient, or the learning rate is too small. Check that the loss uses them"
        )
