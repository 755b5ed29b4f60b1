"""Small forward passes of the trainer's model on one rank, which training cannot notice."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from ..messages.check_skipped import CannotCheck, step_aside_on_error
from ..upstream import user_code
from ..upstream.kinds import Trainer
from ..upstream.transformers import collation, language_model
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
        device = self._trainer.args.device
        moved = {name: value.to(device) for name, value in inputs.items() if torch.is_tensor(value)}
        arguments = {**inputs, **moved}
        if language_model.is_causal(self.model):  # another model may have no cache to turn off
            arguments |= collation.forward_settings(self._trainer)
        with step_aside_on_error("the model does not take the probe's batch"), self._autocast():
            return self.model(**arguments)

    def logits(self, inputs: Mapping[str, Any]) -> torch.Tensor:
        """The model's logits, in their own dtype. Labels among the inputs are left out."""
        output = self.output({name: value for name, value in inputs.items() if name not in _LABELS})
        with step_aside_on_error("the model gives no logits"):
            logits: torch.Tensor = output["logits"] if isinstance(output, Mapping) else output[0]
            is_finite = bool(logits.amax(-1).isfinite().all())  # a model may rule tokens out with -Inf
        if not is_finite:
            raise CannotCheck("the model's logits are not finite")
        return logits

    def _autocast(self) -> torch.autocast:
        """The loop's own autocast is not in place before training, and flash attention takes no fp32."""
        args = self._trainer.args
        dtype = torch.bfloat16 if args.bf16 else torch.float16
        is_mixed = args.bf16 or (args.fp16 and args.device.type != "cpu")
        return torch.autocast(args.device.type, dtype, enabled=is_mixed, cache_enabled=False)


@contextmanager
def forward_passes(trainer: Trainer, *, is_rehearsal: bool = False) -> Iterator[Forward]:
    """Gives a way to run the model, without gradients, and puts back whatever that changes.

    It raises `CannotCheck` where one rank cannot run the model alone. Outside a rehearsal it also does so where a pass
    would run the script's own code.
    """
    model = language_model.without_wrappers(trainer.model)
    device = trainer.args.device
    if reason := language_model.why_not_runnable(model, device):
        raise CannotCheck(reason)
    if not is_rehearsal and user_code.runs_in_forward(model):
        raise CannotCheck("it would run a hook or a forward pass of the script's. trainer.check(rehearse=True) does so")
    with no_trace(device, model=model), torch.no_grad(), language_model.uncompiled():
        for module in model.modules():  # `eval()` has side effects in some layers, such as merging an adapter
            module.training = False
        yield Forward(trainer, model)
