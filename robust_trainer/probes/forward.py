"""Small forward passes of the trainer's model on one rank, which training cannot notice."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from ..messages.check_skipped import CannotCheck, step_aside_on_error
from ..upstream import user_code
from ..upstream.kinds import Trainer
from ..upstream.torch.compiler import uncompiled
from ..upstream.transformers import collation, language_model, training_loop
from .no_trace import no_trace

_LABELS = ("labels", "shift_labels")


class Forward:
    """Runs the model without dropout, at the precision of the training step. Get one from `forward_passes`.

    Attributes:
        model: The model without its wrappers for data parallelism and compilation. It has its adapters.
    """

    def __init__(self, trainer: Trainer, model: nn.Module) -> None:
        self.model = model
        self._trainer = trainer

    def output(self, inputs: Mapping[str, Any]) -> Any:
        """What the model returns for these inputs, which may be on any device."""
        with step_aside_on_error("the model does not take the probe's batch"), self._autocast():
            return self.model(**self._arguments(inputs))

    def loss(self, inputs: Mapping[str, Any], num_items: torch.Tensor) -> torch.Tensor:
        """The loss as transformers' own `Trainer` computes it: the model's, or that of label smoothing."""
        with self._autocast():
            return training_loop.plain_loss(self._trainer, self.model, self._arguments(inputs), num_items)

    def training_logits(self, inputs: Mapping[str, Any]) -> torch.Tensor:
        """The logits as a step computes them, finite or not.

        A fused loss gives none, so the labels are left out where that changes nothing. An encoder-decoder model makes
        its decoder's inputs from them, and some models take labels with `token_type_ids` for the end of a prefix.
        """
        if not language_model.is_seq2seq(self.model) and "token_type_ids" not in inputs:
            inputs = _without_labels(inputs)
        return _logits_of(self.output(inputs))

    def logits(self, inputs: Mapping[str, Any]) -> torch.Tensor:
        """The model's logits, in their own dtype. Labels among the inputs are left out."""
        output = self.output(_without_labels(inputs))
        logits = _logits_of(output)
        if not logits.amax(-1).isfinite().all():  # a model may rule tokens out with -Inf
            raise CannotCheck("the model's logits are not finite")
        return logits

    def generated(self, arguments: Mapping[str, Any]) -> torch.Tensor:
        """What the model's `generate` returns for these arguments, whose tensors may be on any device."""
        model: Any = self.model
        with step_aside_on_error("the model does not generate from the probe's prompts"), self._autocast():
            tokens: torch.Tensor = model.generate(**self.on_device(arguments))
        return tokens

    def epsilon(self) -> float:
        """The relative rounding of the coarsest dtype that the model computes in."""
        dtypes = {weight.dtype for weight in self.model.parameters() if weight.is_floating_point()}
        with self._autocast():
            device_type = self._trainer.args.device.type
            if torch.is_autocast_enabled(device_type):
                dtypes.add(torch.get_autocast_dtype(device_type))
        return max(torch.finfo(dtype).eps for dtype in dtypes | {torch.float32})

    def on_device(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """The inputs, with their tensors on the training device."""
        device = self._trainer.args.device
        moved = {name: value.to(device) for name, value in inputs.items() if torch.is_tensor(value)}
        return {**inputs, **moved}

    def _arguments(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        arguments = self.on_device(inputs)
        if language_model.has_own_loss(self.model):  # labels would have the script's `loss_function` called
            arguments = _without_labels(arguments)
        if language_model.is_causal(self.model):  # another model may have no cache to turn off
            arguments |= collation.forward_settings(self._trainer)
        return arguments

    def _autocast(self) -> torch.autocast:
        """The loop's own autocast is not in place before training, and flash attention takes no fp32."""
        args = self._trainer.args
        dtype = torch.bfloat16 if args.bf16 else torch.float16
        is_mixed = args.bf16 or (args.fp16 and args.device.type != "cpu")
        return torch.autocast(args.device.type, dtype, enabled=is_mixed, cache_enabled=False)


def _logits_of(output: Any) -> torch.Tensor:
    """The logits in a model's output. As a tuple, that begins with the loss if there were labels."""
    values = [output.get("logits")] if isinstance(output, Mapping) else output
    if isinstance(values, list | tuple):
        for value in values[:2]:
            if isinstance(value, torch.Tensor) and value.ndim > 1:
                return value
    raise CannotCheck("the model gives no logits")


def _without_labels(inputs: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in inputs.items() if name not in _LABELS}


@contextmanager
def forward_passes(
    trainer: Trainer, *, is_rehearsal: bool = False, model: nn.Module | None = None
) -> Iterator[Forward]:
    """Gives a way to run the model, without gradients, and puts back whatever that changes.

    It raises `CannotCheck` where one rank cannot run the model alone. Outside a rehearsal it also does so where a pass
    would run the script's own code. `model` is another than the trainer's, such as its reference.
    """
    model = language_model.without_wrappers(trainer.model if model is None else model)
    device = trainer.args.device
    if reason := language_model.why_not_runnable(model, device):
        raise CannotCheck(reason)
    if not is_rehearsal and (user_code.runs_in_forward(model) or language_model.has_own_attention(model)):
        raise CannotCheck("it would run a hook or a forward pass of the script's. trainer.check(rehearse=True) does so")
    with no_trace(device, model=model), torch.no_grad(), uncompiled():
        for module in model.modules():  # `eval()` has side effects in some layers, such as merging an adapter
            module.training = False
        yield Forward(trainer, model)
