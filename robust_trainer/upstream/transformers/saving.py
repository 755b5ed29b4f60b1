"""Upstream's ways of saving, rotating, uploading and loading checkpoints."""

import copy
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import peft
import transformers.trainer
from torch import nn
from transformers import TrainingArguments

from .. import user_code
from ..kinds import Trainer
from ..torch import optimizer
from ..torch.tensors import parameters_kept
from ..versions import LOADS_SHARDED_OPTIMIZER, ROTATES_BY_FUNCTION
from . import layout
from .seams import Seams


def run_dir(trainer: Trainer, trial: Any) -> Path:
    """The folder that holds this run's checkpoints; each trial of a search has its own."""
    return Path(trainer._get_output_dir(trial=trial))


def has_own_reader(trainer: Trainer) -> bool:
    """Whether a user's code reads checkpoints, which may then have any format."""
    return user_code.overrides(trainer, "_load_from_checkpoint", "_load_optimizer_and_scheduler", "_load_rng_state")


def has_own_writer(trainer: Trainer) -> bool:
    """Whether a user's code writes weights or optimizer state, which may then not be the live ones."""
    savers = "_save_checkpoint", "save_model", "_save", "_save_optimizer_and_scheduler"
    in_model = user_code.overrides(trainer.model, "save_pretrained") or user_code.intercepts_state(trainer.model)
    return in_model or user_code.overrides(trainer, *savers)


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
    strategy = args.save_strategy
    every = state.save_steps
    if strategy == "best":
        strategy = args.eval_strategy
        every = state.eval_steps
    if not after_step:
        return bool(strategy == "epoch")
    is_last = strategy != "no" and state.global_step >= state.max_steps
    return bool(is_last or (strategy == "steps" and every > 0 and state.global_step % every == 0))


def has_own_rotation(trainer: Trainer) -> bool:
    """Whether a user's code chooses the checkpoints to delete."""
    if ROTATES_BY_FUNCTION:
        return user_code.is_users(vars(transformers.trainer)["rotate_checkpoints"])
    return user_code.overrides(trainer, "_rotate_checkpoints", "_sorted_checkpoints")


def hide_from_rotation(seams: Seams, trainer: Trainer, hidden: list[Path], everything: bool) -> None:
    """Keeps a trainer's own `_rotate_checkpoints` from counting these checkpoints, or from running at all."""

    def without_hidden(call: Callable[..., list[str]], *args: Any, **kwargs: Any) -> list[str]:
        return [each for each in call(*args, **kwargs) if Path(each) not in hidden]

    if not ROTATES_BY_FUNCTION:
        seams.wrap(trainer, "_sorted_checkpoints", without_hidden)
        if everything:
            seams.wrap(trainer, "_rotate_checkpoints", lambda *_, **__: None)


class RotationSwitch:
    """Keeps upstream's save from deleting old checkpoints.

    Rotation is the last thing that the save does, and it reads `save_total_limit` then. The setting is out of reach for
    that moment only, in which none of a script's code runs.
    """

    def __init__(self) -> None:
        self._limit: int | None = None

    def suspend(self, args: TrainingArguments) -> int | None:
        """Returns the limit that upstream would have applied."""
        if args.save_total_limit is None or not 0 < args.save_total_limit < sys.maxsize:
            return None
        self._limit = args.save_total_limit
        args.save_total_limit = sys.maxsize
        return self._limit

    def resume(self, args: TrainingArguments) -> None:
        if self._limit is not None:
            args.save_total_limit = self._limit
            self._limit = None

    @contextmanager
    def resumed(self, args: TrainingArguments) -> Iterator[None]:
        """For an upload, which comes just before the rotation and stores the arguments."""
        was_suspended = self._limit is not None
        self.resume(args)
        yield
        if was_suspended:
            self.suspend(args)


def save_unscheduled(trainer: Trainer, trial: Any) -> None:
    """Saves a checkpoint as the loop does, but starts no upload."""
    with Seams(trainer) as seams:
        seams.wrap(trainer, "_push_from_checkpoint", lambda *_, **__: None)
        trainer._save_checkpoint(trainer.model_wrapped, trial)


@contextmanager
def operations_kept(trainer: Trainer) -> Iterator[None]:
    """Lets a save in the block see the operations of all ranks in the state, and then counts on as if it had not."""
    total = trainer.state.total_flos
    current = trainer.current_flos
    trainer.store_flos()
    try:
        yield
    finally:
        trainer.state.total_flos = total
        trainer.current_flos = current


@contextmanager
def without_other_ranks(trainer: Trainer) -> Iterator[Callable[[], None]]:
    """Lets one rank of DDP save. Upstream needs the others only to count operations, and to find the best checkpoint.

    It waits for them before that search, which it makes only if there is a best step. So that step is hidden, and the
    best checkpoint stays the one that the last scheduled save has named. Call the yielded function before the
    trainer's state is written, to bring the step back.
    """
    show_best_step = partial(setattr, trainer.state, "best_global_step", trainer.state.best_global_step)
    with Seams(trainer) as seams:
        seams.wrap(trainer, "store_flos", lambda _: None)
        seams.callback(show_best_step)
        trainer.state.best_global_step = None
        yield show_best_step


def announce_checkpoint(trainer: Trainer) -> None:
    """Tells the callbacks, as the loop does."""
    trainer.callback_handler.on_save(trainer.args, trainer.state, copy.copy(trainer.control))


def push_checkpoint(trainer: Trainer, checkpoint: Path) -> None:
    """Uploads a checkpoint as `hub_strategy` says, and waits for it. Upstream drops a push while one is under way."""
    _wait_for_upload(trainer)
    trainer._push_from_checkpoint(str(checkpoint))
    _wait_for_upload(trainer)


def _wait_for_upload(trainer: Trainer) -> None:
    upload = getattr(trainer, "push_in_progress", None)
    if upload is not None and not upload.is_done():
        upload.wait_until_done()


def load_random_state(trainer: Trainer, checkpoint: Path) -> None:
    trainer._load_rng_state(str(checkpoint))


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
    if layout.has_optimizer(checkpoint) and not user_code.overrides(trainer, "_load_optimizer_and_scheduler"):
        optimizer.unwrapped(trainer.optimizer).state.clear()  # or memory would have to hold two of them
    if trainer.is_fsdp_enabled:
        trainer._load_from_checkpoint(str(checkpoint), trainer.model_wrapped)
    else:
        with parameters_kept(trainer.model):
            trainer._load_from_checkpoint(str(checkpoint))
    trainer._load_optimizer_and_scheduler(str(checkpoint))
    trainer._load_scaler(str(checkpoint))
    return sharded or len(optimizer.outside_weights(trainer)) <= outside


def leave_out_of_uploads(seams: Seams, patterns: list[str]) -> None:
    """Leaves the files that match these patterns out of the uploads that this thread starts."""

    def upload(call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        given = kwargs.pop("ignore_patterns", None) or []
        if isinstance(given, str):
            given = [given]
        return call(*args, ignore_patterns=[*given, *patterns], **kwargs)

    module: Any = transformers.trainer  # older releases import the function, and newer ones share a client
    seams.wrap_shared(module.hf_api() if hasattr(module, "hf_api") else module, "upload_folder", upload)
