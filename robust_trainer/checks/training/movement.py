"""Proof that the weights move: from a small fixed sample of the weights, drawn without an RNG."""

import math
from typing import Any

import torch
from torch import nn

from ...incidents import Incident, defaults, finding
from ...upstream import deepspeed, engines
from ...upstream.torch import optimizer
from ...upstream.torch.tensors import readable
from ...upstream.transformers.seams import Seams
from ..base import Check, Part, Run, Step

_SAMPLED = 128  # values a tensor
_LEAST_SHARE = 0.05
_MOST_LOST, _LITTLE_LOST = 0.5, 0.05  # of an update, to rounding
_PATIENCE = 20  # updates with a gradient, after warm-up, before the weights are expected to have moved


class _Sample:
    """A tensor, the number of its parameter group, and what it looked like at the start."""

    def __init__(self, weight: torch.Tensor, group: int, sparse_use: bool) -> None:
        self.weight, self.group, self.sparse_use = weight, group, sparse_use
        self.before = self.look()

    def share_moved(self) -> float:
        now = self.look()
        if now is None or self.before is None or now.shape != self.before.shape:
            return 1.0  # it was replaced or resized
        return now.ne(self.before.to(now.device)).float().mean().item()

    @torch.no_grad()
    def rounding(self, run: Run, rate: float) -> torch.Tensor | None:
        """The size of an update at this rate, and of the part of it that is too small to change the values."""
        now = None if self.sparse_use else self.look()
        sizes = None if now is None else optimizer.update_sizes(run.trainer, self.weight, self.group, self.look)
        if now is None or sizes is None:
            return None
        sizes = (sizes * rate).nan_to_num(0, 0)
        lost = (now.float() + sizes).to(now.dtype).eq(now) & (now.element_size() == 2)
        return torch.stack([sizes.mean(), (sizes * lost).mean()]).cpu() * self.weight.numel()

    @torch.no_grad()
    def look(self, like_it: torch.Tensor | None = None) -> torch.Tensor | None:
        values = readable(self.weight if like_it is None else like_it)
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


class Movement(Check):
    """Compares the weights with their sample once warm-up is well over, or else at the end."""

    name = "The check that the weights move"
    codes = defaults("weights_unchanged")

    def on_start(self, run: Run, seams: Seams) -> None:
        self._samples: list[_Sample] | None = None
        self.follows_steps = True  # until the weights have been judged
        self._at_last_step: list[Part] = []
        self._first_step = run.steps_done
        self._warmup = run.args.get_warmup_steps(run.trainer.state.max_steps)
        self._updates = self._updates_after_warmup = 0  # those that had a gradient
        self._highest_rates: dict[int, float] = {}  # by parameter group

    def on_batch(self, run: Run, batch: Any) -> None:
        if self._samples is None:
            self._samples = _draw(run)
        for number, group in enumerate(run.trainer.optimizer.param_groups):
            rate = 1.0 if group.get("lr") is None else float(group["lr"])
            self._highest_rates[number] = max(self._highest_rates.get(number, 0.0), rate)

    def on_step(self, run: Run, step: Step) -> list[Part]:
        if step.outcome in ("applied", "healed") and (step.grad_norm or engines.SKIP not in run.engine.features):
            self._updates += 1
            self._updates_after_warmup += step.step > self._warmup
        if self._updates_after_warmup >= _PATIENCE:
            return self._measure(run)
        if run.args.load_best_model_at_end and run.trainer.control.should_training_stop and not self._first_step:
            self._at_last_step = self._measure(run)
        return []

    def on_end(self, run: Run) -> list[Part]:
        """The verdict for a short run. A resumed one may have had only the tail of its schedule left, and gets none."""
        has_gone_back = run.args.load_best_model_at_end and run.trainer.state.best_model_checkpoint
        if not self.follows_steps or self._first_step or not run.steps_done or has_gone_back:
            return self._at_last_step
        return self._measure(run)

    def state_dict(self) -> bool:
        return not self.follows_steps

    def load_state_dict(self, state: bool) -> None:
        self.follows_steps &= not state

    def _measure(self, run: Run) -> list[Part]:
        samples, self._samples, self.follows_steps = self._samples or [], [], False
        # What has been frozen or replaced since, or is held at a rate of 0 beside groups that learn, is so on purpose.
        idle = {number for number, rate in self._highest_rates.items() if not rate}
        if idle < self._highest_rates.keys():
            samples = [each for each in samples if each.group not in idle]
        if not run.engine.takes_model_apart:
            current = {id(weight) for weight, _ in _updated_weights(run)}
            samples = [each for each in samples if id(each.weight) in current]
        moved = sum(each.share_moved() * each.weight.numel() for each in samples)
        total = sum(each.weight.numel() for each in samples)
        is_coarse = any(each.weight.element_size() == 2 for each in samples)
        step, cause = run.steps_done, self._cause(run, is_coarse)
        rates = self._highest_rates if is_coarse and not run.engine.steps_in_backward else {}
        sizes = [each.rounding(run, rates[each.group]) for each in samples if each.group in rates]
        update, lost = sum((each for each in sizes if each is not None), torch.zeros(2)).tolist()
        rate = max(rates.values(), default=0.0)

        def conclude(parts: list[tuple[float, int, float, float, str]]) -> list[Incident]:
            moved, total, update, lost = (sum(each) for each in zip(*(part[:4] for part in parts), strict=True))
            if total and moved < _LEAST_SHARE * total:
                message = (
                    f"only {moved / total:.1%} of the trainable weights have moved after {step} steps, so the model is "
                    f"hardly learning.\nLikely cause: {parts[0][4]}."
                )
                return [finding("weights_unchanged", message, share=moved / total, cause=parts[0][4])]
            return [_rounded_away(lost / update, moved / total, rate)] if lost > _LITTLE_LOST * update else []

        return [Part(self.name, (moved, total, update, lost, cause), conclude)]

    def _cause(self, run: Run, low_precision: bool) -> str:
        highest_rate = max(self._highest_rates.values(), default=0.0)
        if not highest_rate and not (run.args.learning_rate and run.steps_done <= self._warmup):
            return "the learning rate is 0. Set learning_rate, and check the scheduler"
        if run.steps_done <= self._warmup:
            return f"the whole run is warm-up ({self._warmup} steps). Shorten the warm-up or train for longer"
        if not self._updates:
            return "no update had a gradient: nothing was supervised or rewarded, or the fp16 scaler skipped them all"
        if low_precision:
            return (
                f"updates at a learning rate of {highest_rate:.2g} are below the resolution of bf16 or fp16 "
                "weights. Load the model in float32 and set bf16=True for mixed precision, or raise the rate"
            )
        return (
            "most trainable weights get no gradient, or the learning rate is too small. Check that the loss uses them"
        )


def _rounded_away(lost: float, moved: float, rate: float) -> Incident:
    return finding(
        "weights_unchanged",
        f"about {lost:.0%} of each update is rounded away, because at a learning rate of {rate:.2g} it is below the "
        "resolution of bf16 or fp16 weights.\nLoad the model in float32 and set bf16=True for mixed precision, or use "
        "an optimizer that rounds stochastically.",
        severity="warning" if lost >= _MOST_LOST else "info",
        share=moved,
        cause="rounding",
        lost_share=lost,
    )


def _draw(run: Run) -> list[_Sample]:
    embeddings = {id(each.weight) for each in run.model.modules() if isinstance(each, nn.Embedding | nn.EmbeddingBag)}
    weights = _updated_weights(run)
    # Most rows of an embedding see no token in a short run, so embeddings count only if nothing else is trained.
    dense = [(weight, group) for weight, group in weights if id(weight) not in embeddings]
    samples = (_Sample(weight, group, sparse_use=not dense) for weight, group in dense or weights)
    return [each for each in samples if each.before is not None]


def _updated_weights(run: Run) -> list[tuple[torch.Tensor, int]]:
    """Each with the number of its parameter group."""
    if run.engine.steps_in_backward:
        return deepspeed.master_weights(run.trainer)
    held = [(weight, at) for at, group in enumerate(run.trainer.optimizer.param_groups) for weight in group["params"]]
    if run.engine.sharded:  # the model may be showing gathered copies
        return [(weight, group) for weight, group in held if weight.requires_grad]
    trainable = {id(weight): (weight, 0) for weight in run.model.parameters() if weight.requires_grad}
    return [(weight, group) for weight, group in held if id(weight) in trainable] or list(trainable.values())
