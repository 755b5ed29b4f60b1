"""Upstream's ways of rotating and loading checkpoints."""

import copy
import functools
from collections.abc import Callable, Container
from pathlib import Path
from typing import Any, NamedTuple

import peft
import transformers.trainer
from torch import nn
from transformers import trainer_utils

from . import authors, layout, optimizer
from .kinds import Trainer
from .seams import Seams
from .tensors import parameters_kept
from .versions import LOADS_SHARDED_OPTIMIZER, ROTATES_BY_FUNCTION


def run_dir(trainer: Trainer, trial: Any) -> Path:
    """The folder that holds this run's checkpoints; each trial of a search has its own."""
    return Path(trainer._get_output_dir(trial=trial))


def has_own_reader(trainer: Trainer) -> bool:
    """Whether a user's code reads checkpoints, which may then have any format."""
    return authors.overrides(trainer, "_load_from_checkpoint", "_load_optimizer_and_scheduler", "_load_rng_state")


def has_own_writer(trainer: Trainer) -> bool:
    """Whether a user's code writes weights or optimizer state, which may then not be the live ones."""
    savers = "_save_checkpoint", "save_model", "_save", "_save_optimizer_and_scheduler"
    in_model = authors.overrides(trainer.model, "save_pretrained") or authors.intercepts_state(trainer.model)
    return in_model or authors.overrides(trainer, *savers)


def saves_itself(model: nn.Module) -> bool:
    """Whether upstream calls its `save_pretrained`. Of any other model it saves the state dict."""
    return isinstance(model, transformers.PreTrainedModel | peft.PeftModel)


def saved_part(model: nn.Module) -> tuple[nn.Module, str]:
    """What a script that wraps one pretrained model in a module of its own may save instead, and its names' prefix."""
    parts = [(each, f"{name}.") for name, each in model.named_modules() if saves_itself(each)]
    outermost = [(each, name) for each, name in parts if not any(name.startswith(at) and at != name for _, at in parts)]
    return (model, "") if saves_itself(model) or len(outermost) != 1 else outermost[0]


def how_to_gather(trainer: Trainer) -> str:
    """The line that makes a sharding engine save a whole model."""
    if trainer.is_fsdp_enabled:
        return 'Before save_model, call trainer.accelerator.state.fsdp_plugin.set_state_dict_type("FULL_STATE_DICT")'
    return "Set stage3_gather_16bit_weights_on_model_save to true in the DeepSpeed config"


def is_due(trainer: Trainer, after_step: bool) -> bool:
    """Whether the arguments schedule a save now. Unlike `control`, which callbacks set, all ranks agree on this."""
    args, state = trainer.args, trainer.state
    by_evaluation = args.save_strategy == "best"
    strategy, every = (
        (args.eval_strategy, state.eval_steps) if by_evaluation else (args.save_strategy, state.save_steps)
    )
    if not after_step:
        return bool(strategy == "epoch")
    is_last = strategy != "no" and state.global_step >= state.max_steps
    return bool(is_last or (strategy == "steps" and every > 0 and state.global_step % every == 0))


class Rotation(NamedTuple):
    """A call that deletes old checkpoints: upstream's, which keeps `limit` of them, or one of the user's own."""

    call: Callable[[], None]
    limit: int | None
    is_users: bool


def hold_rotation(seams: Seams, trainer: Trainer, take: Callable[[Rotation], None]) -> None:
    """Keeps a save from deleting old checkpoints, and hands the call that would have done so to `take`."""

    def hold(call: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        limit = max(trainer.args.save_total_limit or 0, 0) or None
        take(Rotation(functools.partial(call, *args, **kwargs), limit, authors.is_users(call)))

    if ROTATES_BY_FUNCTION:
        seams.wrap_shared(transformers.trainer, "rotate_checkpoints", hold)
    else:
        seams.wrap_shared(trainer, "_rotate_checkpoints", hold)


def rotate(trainer: Trainer, rotation: Rotation, hidden: list[Path], own: Container[Path]) -> None:
    """Makes the call, such that it neither counts nor deletes the `hidden` checkpoints, and takes the `own` as newest.

    Upstream goes by the steps where it does not trust the times, and an earlier run may have got further.
    """

    def ordered(call: Callable[..., list[str]], *args: Any, **kwargs: Any) -> list[str]:
        counted = [at for at in call(*args, **kwargs) if Path(at) not in hidden]
        return sorted(counted, key=lambda at: Path(at).resolve() in own)

    with Seams(trainer) as seams:
        if ROTATES_BY_FUNCTION:
            seams.wrap_shared(trainer_utils, "sort_checkpoints", ordered)
        else:
            seams.wrap_shared(trainer, "_sorted_checkpoints", ordered)
        rotation.call()


def save_checkpoint(trainer: Trainer, trial: Any) -> None:
    trainer._save_checkpoint(trainer.model_wrapped, trial)


def announce_checkpoint(trainer: Trainer) -> None:
    """Tells the callbacks, as the loop does, and waits for an upload that the process would not live to finish."""
    trainer.callback_handler.on_save(trainer.args, trainer.state, copy.copy(trainer.control))
    trainer._finish_current_push()


def load_optimizer(trainer: Trainer, load: Callable[[], Any]) -> Any:
    """Calls upstream's loader, such that older releases of accelerate really load a sharded FSDP2 optimizer.

    They ask for the keys of the optimizer's own `state_dict`, which is empty on resume and named otherwise later.
    """
    state, wrapper = trainer.accelerator.state, trainer.optimizer
    with Seams(trainer) as seams:
        if not LOADS_SHARDED_OPTIMIZER and state.is_fsdp2 and "FULL" not in str(state.fsdp_plugin.state_dict_type):
            from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

            seams.wrap(wrapper, "state_dict", lambda _: get_optimizer_state_dict(trainer.model, wrapper.optimizer))
        return load()


def base_rate(trainer: Trainer) -> float | None:
    """The learning rate that the schedule scales."""
    rates = getattr(trainer.lr_scheduler, "base_lrs", None)
    return float(max(rates)) if rates else None


def lost_optimizer_state(trainer: Trainer) -> bool:
    """Whether FSDP has left the optimizer empty after loading it, as it does with FSDP1's sharded checkpoints."""
    inner = optimizer.unwrapped(trainer.optimizer)
    return trainer.is_fsdp_enabled and not inner.state and "SGD" not in type(inner).__name__


def load_in_place(trainer: Trainer, checkpoint: Path, sharded: bool) -> bool:
    """Loads weights, optimizer, schedule and scaler into the running trainer. The step and the data stay.

    Returns whether the optimizer still holds the model's parameters.
    """
    outside = 0 if sharded else len(optimizer.outside_weights(trainer))
    if layout.has_optimizer(checkpoint) and not authors.overrides(trainer, "_load_optimizer_and_scheduler"):
        optimizer.unwrapped(trainer.optimizer).state.clear()  # or memory would have to hold two of them
    if trainer.is_fsdp_enabled:
        trainer._load_from_checkpoint(str(checkpoint), trainer.model_wrapped)
    else:
        with parameters_kept(trainer.model):
            trainer._load_from_checkpoint(str(checkpoint))
    trainer._load_optimizer_and_scheduler(str(checkpoint))
    trainer._load_scaler(str(checkpoint))
    return sharded or len(optimizer.outside_weights(trainer)) <= outside
