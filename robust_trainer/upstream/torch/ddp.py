"""What one rank of DistributedDataParallel may do without the others, for a batch that it runs again in pieces."""

from collections.abc import Callable
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ..kinds import Trainer
from ..transformers.seams import Seams


class ForwardWatch(Seams):
    """Knows whether a model's forward pass is running, for the length of a `with` block.

    Attributes:
        is_running: A pass has begun and has not returned. So an exception that comes out of it leaves this set.
    """

    def __init__(self) -> None:
        super().__init__(None)
        self.is_running = False

    def follow(self, model: nn.Module) -> None:
        """Follows calls of `model`, unless `model.compile()` would trace the hooks, and compile anew for each."""
        if model._compiled_call_impl is None:
            self.enter_context(model.register_forward_pre_hook(self._begin, prepend=True))
            self.enter_context(model.register_forward_hook(self._end))

    def follow_inside_ddp(self, model: nn.Module) -> None:
        """Follows DDP's call of the model that it wraps. Before and after that call, DDP may communicate."""
        if (wrapper := _ddp_of(model)) is not None:
            self.wrap(wrapper, "_run_ddp_forward", self._run)

    def _run(self, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._begin()
        output = call(*args, **kwargs)
        self._end()
        return output

    def _begin(self, *_: Any) -> None:
        self.is_running = True

    def _end(self, *_: Any) -> None:
        self.is_running = False


def reduces_gradients(model: Any) -> bool:
    """Whether DDP averages the gradients in this backward pass."""
    return bool(getattr(model, "require_backward_grad_sync", True))


def can_repeat_passes(trainer: Trainer, model: Any) -> bool:
    """Whether one rank may run more passes than the others. SFT's label smoothing runs two forward passes."""
    is_plain = hasattr(model, "require_backward_grad_sync") and not getattr(model, "static_graph", False)
    syncs_each_batch = trainer.accelerator.gradient_state.plugin_kwargs.get("sync_each_batch")
    return is_plain and not syncs_each_batch and not trainer.args.label_smoothing_factor


def skip_buffer_broadcast(model: Any) -> None:
    """Keeps the next forward pass from broadcasting the buffers, which the one that broke off has done."""
    if (wrapper := _ddp_of(model)) is not None:
        wrapper.require_forward_param_sync = False


def _ddp_of(model: Any) -> DistributedDataParallel | None:
    """The DDP wrapper that `model` is, or that it is the compiled form of."""
    uncompiled = getattr(model, "_orig_mod", None)
    for module in (model, uncompiled):
        if isinstance(module, DistributedDataParallel):
            return module
    return None
