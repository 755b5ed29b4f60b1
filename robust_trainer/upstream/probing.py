"""The private state of a trainer or a module that a probe has to change. `probes.no_trace` puts it back."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from torch import nn

from .kinds import Trainer, is_rl
from .versions import TRANSFORMERS_5

_LARGEST_BUFFER = 1 << 20  # elements; larger ones are tables, which a pass does not write to


@contextmanager
def copied_buffers(module: nn.Module) -> Iterator[None]:
    """Gives `module` copies of its buffers for the length of the block.

    A scripted module does not keep its buffers among its attributes, so restoring those would not be enough.
    """
    with ExitStack() as undo:
        for name, buffer in list(module._buffers.items()):
            if buffer is None or nn.parameter.is_lazy(buffer) or buffer.numel() > _LARGEST_BUFFER:
                continue
            undo.callback(module._buffers.__setitem__, name, buffer)
            module._buffers[name] = buffer.clone()
        yield


def keep_packing(module: nn.Module) -> None:
    """Keeps bitsandbytes from repacking a 4-bit layer for inference on a CPU, which rounds its scales for good."""
    if vars(module).get("support_avx512bf16_for_cpu"):
        vars(module)["support_avx512bf16_for_cpu"] = False


def stateful_parts(trainer: Trainer) -> list[object]:
    """The trainer's helpers that a training step writes to. Those that it lacks are `None`."""
    offloader = getattr(trainer, "maybe_activation_offload_context", None)
    return [trainer.accelerator, trainer.accelerator.scaler, trainer.callback_handler, offloader]


def set_up_as_in_training(trainer: Trainer) -> None:
    """Sets the trainer up as `train()` would, but with no callbacks, no optimizer and no file to log to."""
    vars(trainer).update(
        state=copy.deepcopy(trainer.state),
        control=copy.copy(trainer.control),
        optimizer=None,
        is_in_train=True,
        log_completions=False,
        _eval_dataloaders={},
    )
    trainer.callback_handler.callbacks = []
    trainer.current_gradient_accumulation_steps = trainer.args.gradient_accumulation_steps
    _enable_activation_checkpointing(trainer)
    if is_rl(trainer):
        vars(trainer).update(_buffered_inputs=None, _step=0)


def _enable_activation_checkpointing(trainer: Trainer) -> None:
    """Turns it on if the arguments ask for it, as `train()` does. It decides the peak memory."""
    name = "activation_checkpointing" if hasattr(trainer.args, "activation_checkpointing") else "gradient_checkpointing"
    if not getattr(trainer.args, name):
        return
    settings = dict(getattr(trainer.args, f"{name}_kwargs") or {})
    keywords = {}
    for key in ("every_n_layers", "offload"):
        if TRANSFORMERS_5 and key in settings:
            keywords[key] = settings.pop(key)
    getattr(trainer.model, f"{name}_enable")(settings or None, **keywords)
