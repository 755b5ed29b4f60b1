"""Reads a trainer's optimizer and gradients through accelerate's wrapper and fp16 scaler, and withholds an update."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from accelerate.optimizer import AcceleratedOptimizer
from torch.amp.grad_scaler import OptState

from .. import user_code
from ..kinds import Trainer
from ..transformers.seams import Seam, Seams
from .tensors import edit_counts, has_gradient_hooks, local

_NORMALISING = ("Adam", "Lion", "RMSprop", "AdEMAMix")  # these move a value by at most about the learning rate


def is_prepared(optimizer: Any) -> bool:
    """Whether accelerate has wrapped the optimizer, which an earlier `train()` does."""
    return isinstance(optimizer, AcceleratedOptimizer)


def unwrapped(optimizer: Any) -> Any:
    """The optimizer without accelerate's wrapper."""
    return optimizer.optimizer if is_prepared(optimizer) else optimizer


def held_weights(trainer: Trainer) -> list[torch.Tensor]:
    """The weights that the optimizer holds; none before there is one."""
    return [weight for group in getattr(trainer.optimizer, "param_groups", ()) for weight in group["params"]]


def stepped_weights(trainer: Trainer) -> list[torch.Tensor]:
    """The weights for which the optimizer has a state, even if they have been frozen since."""
    return [weight for weight, state in getattr(unwrapped(trainer.optimizer), "state", {}).items() if state]


def states(trainer: Trainer) -> list[Any]:
    """This rank's state for each weight, through the wrappers of accelerate and DeepSpeed."""
    inner = trainer.optimizer
    while getattr(inner, "optimizer", inner) is not inner:
        inner = inner.optimizer
    return list(getattr(inner, "state", {}).values())


def update_sizes(trainer: Trainer, weight: torch.Tensor, group: int, pick: Callable[[Any], Any]) -> Any:
    """How far a step at a rate of 1 would now move some of a weight's values, which `pick` takes from any tensor.

    `None` where that is not known. Optimizers from elsewhere may round at random, or carry the remainder over.
    """
    inner = unwrapped(trainer.optimizer)
    settings = inner.param_groups[group]
    state = inner.state.get(weight, {})
    if _library(inner) not in ("torch", "bitsandbytes") or user_code.is_users(inner.step):
        return None
    if isinstance(inner, torch.optim.Adam | torch.optim.AdamW) and "exp_avg_sq" in state:
        mean_correction, square_correction = (1 - float(beta) ** state["step"] for beta in settings["betas"])
        spread = (pick(state["exp_avg_sq"]).float() / square_correction).sqrt() + settings["eps"]
        return pick(state["exp_avg"]).float().abs() / mean_correction / spread
    if isinstance(inner, torch.optim.SGD):
        momentum = state.get("momentum_buffer")
        return None if momentum is None else pick(momentum).float().abs()
    if state and any(name in type(inner).__name__ for name in _NORMALISING):
        return torch.ones_like(pick(weight), dtype=torch.float32)
    return None


def shapes(trainer: Trainer) -> int:
    """A value that stays the same while a checkpoint fits the model and the optimizer."""
    groups = tuple(tuple(weight.shape for weight in group["params"]) for group in trainer.optimizer.param_groups)
    weights = frozenset((name, weight.shape) for name, weight in trainer.model.named_parameters())
    return hash((type(unwrapped(trainer.optimizer)), groups, weights))


def outside_weights(trainer: Trainer) -> list[torch.Tensor]:
    """The weights that the optimizer holds and the model does not, such as a loss's own."""
    inside = {id(weight) for weight in trainer.model.parameters()}
    return [weight for weight in held_weights(trainer) if id(weight) not in inside]


class OutsideWeights:
    """Adds the `outside_weights` to upstream's gradient norm, which omits them.

    To spare each step a walk through the model, they are looked for only when the optimizer or the model has changed.
    """

    def __init__(self) -> None:
        self._found_for: tuple[Any, ...] = ()
        self._weights: list[torch.Tensor] = []

    def with_norm(self, trainer: Trainer, norm: Any) -> Any:
        """`norm`, extended over their gradients."""
        group_sizes = [len(group["params"]) for group in trainer.optimizer.param_groups]
        setup = (trainer.optimizer, trainer.model, group_sizes)
        if setup != self._found_for:
            self._found_for = setup
            self._weights = outside_weights(trainer)
        gradients = _gradients(self._weights)
        if not gradients:
            return norm
        extra = torch.nn.utils.get_total_norm(gradients)
        return torch.hypot(local(torch.as_tensor(norm)).to(extra.device, torch.float32), extra.float())


def may_move_unheld_weights(trainer: Trainer) -> bool:
    """Whether weights that the optimizer does not hold may still move: by a `step` of the user's own, or by hooks."""
    if has_gradient_hooks(trainer.model):
        return True
    return _library(unwrapped(trainer.optimizer)) not in ("torch", "transformers", "bitsandbytes")


def withhold(seams: Seams, trainer: Trainer) -> None:
    """Makes the optimizer's step change nothing, and the loop hold the schedule, until `seams` are closed.

    It takes the optimizer that the trainer has now, which need not be the one that it started with.
    """
    optimizer = trainer.optimizer
    scaler = _scaler(trainer)

    def mark_skipped(skipped: bool) -> None:
        for prepared in trainer.accelerator._optimizers:
            prepared._is_overflow = skipped

    def step(call: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        if scaler:
            # A scaler must see every step, or its next `unscale_` fails. Told of an overflow, it skips by itself.
            record = scaler._per_optimizer_states[id(optimizer.optimizer)]
            if record["stage"] is OptState.READY:
                scaler.unscale_(optimizer.optimizer)
            for flag in record["found_inf_per_device"].values():
                flag.fill_(1.0)
            call(*args, **kwargs)
        forget_gradients(trainer)  # or a second optimizer, stepped by a callback, would apply them
        mark_skipped(True)

    seams.around(Seam.UPDATE, step)
    seams.callback(mark_skipped, False)


def forget_gradients(trainer: Trainer) -> None:
    """Drops the gradients and what the scaler has learned about them, so that the step can be computed anew."""
    trainer.model_wrapped.zero_grad()
    unwrapped(trainer.optimizer).zero_grad()
    if scaler := _scaler(trainer):
        scaler._per_optimizer_states.clear()


def can_lower_scale(trainer: Trainer) -> bool:
    """Whether an fp16 scaler can still answer an overflow with a smaller loss scale."""
    scaler = _scaler(trainer)
    return scaler is not None and scaler.get_scale() > 1


def gradient_norm(trainer: Trainer) -> torch.Tensor:
    """The norm of this rank's gradients, for set-ups in which upstream computes none."""
    norm = torch.nn.utils.get_total_norm(_gradients(trainer.model_wrapped.parameters()))
    scaler = _scaler(trainer)
    if scaler is None:
        return norm
    scale: torch.Tensor = scaler.scale(torch.ones_like(norm, dtype=torch.float32))
    return norm / scale


def largest_gradient(trainer: Trainer) -> float:
    """The largest element of this rank's gradients, in size. Unlike a norm, it is finite if they all are."""
    gradients = _gradients({*trainer.model_wrapped.parameters(), *held_weights(trainer)})
    return float(torch.nn.utils.get_total_norm([gradient for gradient in gradients if gradient.numel()], math.inf))


def with_gradient(weights: Iterable[torch.Tensor]) -> set[torch.Tensor]:
    """The weights whose gradient on this rank is not all zero. It waits once for each device."""
    by_device = defaultdict(list)
    for weight in weights:
        for gradient in _gradients([weight]):
            by_device[gradient.device].append((weight, gradient.any()))
    found = set()
    for pairs in by_device.values():
        flags = torch.stack([flag for _, flag in pairs]).tolist()
        found |= {weight for (weight, _), is_nonzero in zip(pairs, flags, strict=True) if is_nonzero}
    return found


def gradient_version(trainer: Trainer) -> object:
    """A value that changes when a gradient is replaced or edited in place, and needs no look at its numbers."""
    gradients = [weight.grad for weight in (*trainer.model_wrapped.parameters(), *held_weights(trainer))]
    return list(map(id, gradients)), edit_counts(gradients)


def _gradients(weights: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    shards = [local(weight.grad) for weight in weights if weight.grad is not None]
    return [shard.coalesce().values() if shard.is_sparse else shard for shard in shards]


def _library(optimizer: Any) -> str:
    """The package that its `step` comes from."""
    return str(type(optimizer).step.__module__.partition(".")[0])


def _scaler(trainer: Trainer) -> Any:
    """The fp16 loss scaler, or `None` if none is at work."""
    scaler = getattr(trainer.optimizer, "scaler", None)
    return scaler if scaler is not None and scaler.is_enabled() else None
