"""Finds what a training step passes to the model, so that an experiment can pass the same."""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from ..upstream import unsloth
from ..upstream.engines import MODEL_PARALLEL, engine_of
from ..upstream.kinds import Trainer
from ..upstream.torch.tensors import is_compiled
from ..upstream.transformers import collation, language_model
from ..upstream.trl import fused_head
from .excerpts import Inputs


def why_not_watchable(trainer: Trainer) -> str | None:
    """Why no hook may be put on the model for a real step."""
    if trainer.args.n_gpu > 1:
        return "DataParallel runs copies of the model"
    if trainer.args.torch_compile or is_compiled(trainer.model_wrapped):
        return "a hook would have the model compiled again"
    if unsloth.runs_forward(trainer.model):
        return "Unsloth's forward pass has its own head and loss"
    if engine_of(trainer).features == MODEL_PARALLEL.features:
        return "the logits are divided among the ranks"
    return None


def inputs_of_upstream(trainer: Trainer, batch: Any) -> Inputs | None:
    """What upstream's `compute_loss` passes for this batch; `None` where a script's own takes its place."""
    if not isinstance(batch, Mapping) or not collation.passes_batch_to_model(trainer):
        return None
    inputs = dict(batch)
    if trainer.label_smoother is not None or trainer.compute_loss_func is not None:
        inputs.pop("labels", None)
    return inputs


class CallWatcher(ExitStack):
    """Notes the model's inputs in one micro-batch. Make it before the forward pass, and close it after that.

    Attributes:
        inputs: Those of the first call that has gradients on; `None` if they are not known.
    """

    def __init__(self, trainer: Trainer, batch: Any) -> None:
        super().__init__()
        self.inputs = inputs_of_upstream(trainer, batch)
        if self.inputs is None and not why_not_watchable(trainer):
            model = language_model.without_wrappers(trainer.model)
            self.enter_context(model.register_forward_pre_hook(self._note, with_kwargs=True))

    def _note(self, model: nn.Module, arguments: tuple[Any, ...], keywords: Inputs) -> None:
        if torch.compiler.is_compiling() or self.inputs is not None or not torch.is_grad_enabled():
            return
        keywords = {name: value for name, value in keywords.items() if name not in fused_head.SWITCH}
        if not arguments:
            self.inputs = dict(keywords)
        elif len(arguments) == 1:
            self.inputs = {getattr(model, "main_input_name", "input_ids"): arguments[0], **keywords}
