"""Checks that the weights move, from a small fixed sample of them that is drawn without a random generator.

It also estimates the share of an update that 16-bit weights round away, at the run's highest rate. The estimate uses
the state of torch's Adam and SGD, and is a lower bound for other optimizers like Adam. Any other may round at random or
carry the remainder over, and gets none. A parameter group that is held at a rate of 0 beside others does not count.
"""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from ...incidents import Incident, defaults
from ...messages import training as messages
from ...upstream import deepspeed, engines
from ...upstream.torch import optimizer
from ...upstream.torch.tensors import readable
from ...upstream.transformers.seams import Seams
from .. import stored_names
from ..base import Check, Part, Run, Step

_SAMPLED_VALUES = 128  # of each tensor
_LEAST_MOVED_SHARE = 0.05
# The shares of an update that may be lost to rounding before a note, and before a warning.
_LOST_SHARE_TO_NOTE = 0.05
_LOST_SHARE_TO_WARN = 0.5
_PATIENCE = 20  # updates with a gradient, after warm-up, before the weights are expected to have moved
_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}  # by their size in bytes


class _Sample:
    """Some values of one weight as they were at the start. `group` is the number of its parameter group."""

    def __init__(self, weight: torch.Tensor, group: int, is_embedding: bool) -> None:
        self.weight = weight
        self.group = group
        self._is_embedding = is_embedding
        self.before = self._read(weight)

    @property
    def is_low_precision(self) -> bool:
        return self.weight.element_size() == 2

    def share_moved(self) -> float:
        now = self._read(self.weight)
        if now is None or self.before is None or now.shape != self.before.shape:
            return 1.0  # it was replaced or resized
        return now.ne(self.before.to(now.device)).float().mean().item()

    @torch.no_grad()
    def rounding(self, run: Run, rate: float) -> torch.Tensor | None:
        """The size of an update at this rate, and of the part of it that is too small to change the values."""
        if self._is_embedding or (now := self._read(self.weight)) is None:
            return None
        sizes = optimizer.update_sizes(run.trainer, self.weight, self.group, self._read)
        if sizes is None:
            return None
        sizes = (sizes * rate).nan_to_num(0, 0)
        is_lost = (now.float() + sizes).to(now.dtype).eq(now) & (now.element_size() == 2)
        return torch.stack([sizes.mean(), (sizes * is_lost).mean()]).cpu() * self.weight.numel()

    @torch.no_grad()
    def _read(self, tensor: torch.Tensor) -> torch.Tensor | None:
        """The sampled places of the weight, or of a tensor that is shaped like it."""
        values = readable(tensor)
        if values is None:
            return None
        if self._is_embedding:  # a sample could miss the few rows in use, so take a checksum of the bits
            bits = values.detach().view(_INTEGERS[values.element_size()])
            return bits.sum(dtype=bits.dtype).reshape(1)
        count = min(_SAMPLED_VALUES, values.numel())
        stride = values.numel() // count
        columns = values.shape[-1] if values.dim() else 1
        while math.gcd(stride, columns) > 1:  # or the sample stays in a few columns
            stride -= 1
        return values.take(torch.arange(count, device=values.device) * stride)


class _Measurement(NamedTuple):
    """What one rank's samples show.

    Attributes:
        moved: How many values have changed, as estimated from the samples.
        total: How many values the sampled weights have.
        update: The summed size of an update of the weights.
        lost: The part of that which is rounded away.
        cause: The likely cause, should the weights not have moved.
    """

    moved: float
    total: int
    update: float
    lost: float
    cause: str


class Movement(Check):
    """Compares the weights with their sample once warm-up is well over, or else at the end."""

    name = stored_names.MOVEMENT
    codes = defaults("weights_unchanged")

    def on_start(self, run: Run, seams: Seams) -> None:
        self.follows_steps = True  # until the weights have been judged
        self._samples: list[_Sample] | None = None
        self._at_last_step: list[Part] = []  # measured before upstream loads the best model
        self._is_resumed = run.steps_done > 0
        self._warmup_steps = run.args.get_warmup_steps(run.trainer.state.max_steps)
        self._updates = 0  # that had a gradient
        self._updates_after_warmup = 0
        self._highest_rates: dict[int, float] = {}  # by parameter group

    def on_batch(self, run: Run, batch: Any) -> None:
        if self._samples is None:
            self._samples = _draw_samples(run)
        for number, group in enumerate(run.trainer.optimizer.param_groups):
            rate = 1.0 if group.get("lr") is None else float(group["lr"])
            self._highest_rates[number] = max(self._highest_rates.get(number, 0.0), rate)

    def on_step(self, run: Run, step: Step) -> Iterator[Part]:
        had_gradient = step.grad_norm or engines.SKIP not in run.engine.features
        if step.outcome in ("applied", "healed") and had_gradient:
            self._updates += 1
            if step.step > self._warmup_steps:
                self._updates_after_warmup += 1
        if self._updates_after_warmup >= _PATIENCE:
            yield self._measure(run)
        elif run.args.load_best_model_at_end and run.trainer.control.should_training_stop and not self._is_resumed:
            self._at_last_step = [self._measure(run)]

    def on_end(self, run: Run) -> list[Part]:
        """The verdict for a short run. A resumed one may have had only the tail of its schedule left, and gets none."""
        has_loaded_best = run.args.load_best_model_at_end and run.trainer.state.best_model_checkpoint
        if not self.follows_steps or self._is_resumed or not run.steps_done or has_loaded_best:
            return self._at_last_step
        return [self._measure(run)]

    def state_dict(self) -> bool:
        """Whether the weights have been judged."""
        return not self.follows_steps

    def load_state_dict(self, state: bool) -> None:
        if state:
            self.follows_steps = False

    def _measure(self, run: Run) -> Part:
        """Ends the check on this rank, and gives its part of the evidence."""
        samples = self._expected_to_move(run, self._samples or [])
        self._samples = []
        self.follows_steps = False
        is_low_precision = any(sample.is_low_precision for sample in samples)
        rates = {}
        if is_low_precision and not run.engine.steps_in_backward:
            rates = self._highest_rates
        roundings = [sample.rounding(run, rates[sample.group]) for sample in samples if sample.group in rates]
        update, lost = sum((sizes for sizes in roundings if sizes is not None), torch.zeros(2)).tolist()
        measurement = _Measurement(
            moved=sum(sample.share_moved() * sample.weight.numel() for sample in samples),
            total=sum(sample.weight.numel() for sample in samples),
            update=update,
            lost=lost,
            cause=self._likely_cause(run, is_low_precision),
        )
        conclude = partial(_conclude, run, steps=run.steps_done, rate=max(rates.values(), default=0.0))
        return Part(key=self.name, value=measurement, conclude=conclude)

    def _expected_to_move(self, run: Run, samples: list[_Sample]) -> list[_Sample]:
        """What has been frozen or replaced, or is held at a rate of 0 beside groups that learn, is so on purpose."""
        idle_groups = {number for number, rate in self._highest_rates.items() if not rate}
        if len(idle_groups) < len(self._highest_rates):
            samples = [sample for sample in samples if sample.group not in idle_groups]
        if not run.engine.takes_model_apart:
            current = {id(weight) for weight, _ in _updated_weights(run)}
            samples = [sample for sample in samples if id(sample.weight) in current]
        return samples

    def _likely_cause(self, run: Run, is_low_precision: bool) -> str:
        highest_rate = max(self._highest_rates.values(), default=0.0)
        is_in_warmup = run.steps_done <= self._warmup_steps
        if not highest_rate and not (run.args.learning_rate and is_in_warmup):
            return "the learning rate is 0. Set learning_rate, and check the scheduler"
        if is_in_warmup:
            return f"the whole run is warm-up ({self._warmup_steps} steps). Shorten the warm-up or train for longer"
        if not self._updates:
            return "no update had a gradient: nothing was supervised or rewarded, or the fp16 scaler skipped them all"
        if is_low_precision:
            return (
                f"updates at a learning rate of {highest_rate:.2g} are below the resolution of bf16 or fp16 "
                "weights. Load the model in float32 and set bf16=True for mixed precision, or raise the rate"
            )
        return (
            "most trainable weights get no gradient, or the learning rate is too small. Check that the loss uses them"
        )


def _conclude(run: Run, by_rank: list[_Measurement], steps: int, rate: float) -> Iterator[Incident]:
    moved = sum(measurement.moved for measurement in by_rank)
    total = sum(measurement.total for measurement in by_rank)
    update = sum(measurement.update for measurement in by_rank)
    lost = sum(measurement.lost for measurement in by_rank)
    if total and moved < _LEAST_MOVED_SHARE * total:
        yield run.finding_from(messages.weights_hardly_moved(share=moved / total, steps=steps, cause=by_rank[0].cause))
    elif lost > _LOST_SHARE_TO_NOTE * update:
        lost_share = lost / update
        verdict = messages.updates_rounded_away(lost_share=lost_share, moved_share=moved / total, learning_rate=rate)
        finding = run.finding_from(verdict)
        yield finding if lost_share >= _LOST_SHARE_TO_WARN else finding.with_severity("info")


def _draw_samples(run: Run) -> list[_Sample]:
    tables = (module for module in run.model.modules() if isinstance(module, nn.Embedding | nn.EmbeddingBag))
    embeddings = {id(table.weight) for table in tables}
    weights = _updated_weights(run)
    # Most rows of an embedding see no token in a short run, so embeddings count only if nothing else is trained.
    dense = [(weight, group) for weight, group in weights if id(weight) not in embeddings]
    samples = (_Sample(weight, group, is_embedding=not dense) for weight, group in dense or weights)
    return [sample for sample in samples if sample.before is not None]


def _updated_weights(run: Run) -> list[tuple[torch.Tensor, int]]:
    """The weights that a step updates, each with the number of its parameter group."""
    if run.engine.steps_in_backward:
        return deepspeed.master_weights(run.trainer)
    groups = run.trainer.optimizer.param_groups
    held = [(weight, number) for number, group in enumerate(groups) for weight in group["params"]]
    if run.engine.sharded:  # the model may be showing gathered copies
        return [(weight, group) for weight, group in held if weight.requires_grad]
    trainable = {id(weight): (weight, 0) for weight in run.model.parameters() if weight.requires_grad}
    return [(weight, group) for weight, group in held if id(weight) in trainable] or list(trainable.values())
