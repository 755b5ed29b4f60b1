"""Runs upstream's training step outside its loop, on the model as `train()` sets it up.

All of it changes the trainer and the model, so it belongs in a block of `probes.no_trace`.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import transformers.trainer
from torch import nn
from transformers import PreTrainedTokenizerBase, ProcessorMixin

from .. import user_code
from ..kinds import Trainer, is_rl
from ..torch.compiler import uncompiled
from .seams import Seam, Seams

_TRAINER_MODULE: Any = transformers.trainer  # what it has depends on the release
# The methods through which a subclass decides what an update is.
DECIDING_METHODS = (
    "_compute_loss",
    "_get_train_sampler",
    "_prepare_inputs",
    "compute_loss",
    "create_optimizer",
    "create_optimizer_and_scheduler",
    "create_scheduler",
    "get_batch_samples",
    "get_train_dataloader",
    "training_step",
)


@contextmanager
def model_in_training(trainer: Trainer) -> Iterator[nn.Module]:
    """Gives the model that the loop would pass to `training_step`, but not wrapped for several ranks, nor compiled."""
    with ExitStack() as undo:
        align_special_tokens(trainer)
        # Older releases apply Liger in the constructor.
        if trainer.args.use_liger_kernel and hasattr(_TRAINER_MODULE, "apply_liger_kernel"):
            _keep_what_liger_patches(undo, trainer.model)
            _TRAINER_MODULE.apply_liger_kernel(trainer.model, trainer.args.liger_kernel_config)
        if trainer.args.torch_compile:  # the shapes that it has seen decide which kernels training gets
            undo.enter_context(uncompiled())
        model = trainer._wrap_model(trainer.model, training=False)
        if model is trainer.model:  # under DataParallel, upstream leaves out accelerate, and its mixed precision
            model = trainer.accelerator.prepare_model(model, evaluation_mode=True)
        yield model.train()


def run(trainer: Trainer, model: nn.Module, batch: Any) -> float:
    """Runs a prepared batch forward and backward as a whole step, and returns its loss.

    A script's own `training_step` is passed over, because it may use the optimizer or edit weights.
    """
    step = next(each for each in user_code.definitions(trainer, "training_step") if not user_code.is_users(each))
    if step is not vars(trainer).get("training_step"):
        step = step.__get__(trainer)
    trainer.current_gradient_accumulation_steps = 1
    _, count = Seams(trainer).current(Seam.WINDOW)(iter([batch]), 1, trainer.args.device)
    with Seams(trainer) as seams:
        seams.wrap(trainer, Seam.PREPARE.value, lambda _, inputs: inputs)  # GRPO and RLOO would generate again
        return float(step(model, dict(batch), count))


def first_window(trainer: Trainer, before_fetch: Callable[[], None] | None) -> list[Any]:
    """The micro-batches of a run's first step, from a loader of their own."""
    loader: Any = trainer.get_train_dataloader()
    if hasattr(loader, "set_epoch"):
        loader.set_epoch(0)
    if before_fetch is not None:
        before_fetch()
    fetch = Seams(trainer).current(Seam.WINDOW)
    try:
        batches, _ = fetch(iter(loader), trainer.args.gradient_accumulation_steps, trainer.args.device)
    finally:
        if loader in trainer.accelerator.gradient_state.dataloader_references:  # it would count as the active one
            loader.end()
    trainer.current_gradient_accumulation_steps = len(batches)
    return list(batches)


def forward_only(trainer: Trainer, model: nn.Module, batch: Any, num_items: int | None) -> None:
    """Computes a fetched batch's loss as the step would. In RL it only generates and scores."""
    inputs = Seams(trainer).current(Seam.PREPARE)(batch)
    if not is_rl(trainer):
        count = None if num_items is None else torch.tensor(num_items, device=trainer.args.device)
        with trainer.compute_loss_context_manager():
            trainer.compute_loss(model, inputs, num_items_in_batch=count)


def align_special_tokens(trainer: Trainer) -> None:
    """Gives the model the tokenizer's special tokens. A decoder that classifies cannot run without the padding's."""
    has_tokenizer = isinstance(trainer.processing_class, PreTrainedTokenizerBase | ProcessorMixin)
    if not has_tokenizer or not hasattr(trainer.model, "config"):
        return
    if hasattr(_TRAINER_MODULE, "align_special_tokens"):
        _TRAINER_MODULE.align_special_tokens(trainer.model, trainer.processing_class)
    elif hasattr(trainer, "_align_special_tokens"):
        trainer._align_special_tokens()


def _keep_what_liger_patches(undo: ExitStack, model: nn.Module) -> None:
    """Liger also replaces names for the whole process: in torch, and in the files and classes of the architecture."""
    classes = {cls for module in model.modules() for cls in type(module).__mro__}
    classes = {cls for cls in classes if cls.__module__.startswith("transformers.models.")}
    files = {sys.modules[cls.__module__] for cls in classes}
    for owner in (nn, nn.functional, *files, *classes):
        undo.callback(_restore_names, owner, dict(vars(owner)))


def _restore_names(owner: object, before: dict[str, Any]) -> None:
    for name, value in before.items():
        if vars(owner).get(name) is not value:
            setattr(owner, name, value)
