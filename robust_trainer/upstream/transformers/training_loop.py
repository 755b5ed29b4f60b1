"""Facts about upstream's training loop that the step guards need, with the differences between releases.

Spares a guarded loop upstream's NaN filter, which waits twice for the device after every micro-batch.

The loop reads `logging_nan_inf_filter` between `training_step` and `floating_point_ops`, where none of a script's code
runs. The setting is off for that moment only. The guard reads the losses once a step, and mends the running sum itself.
"""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import transformers
from transformers import EarlyStoppingCallback
from transformers.trainer_utils import has_length

from ...incidents import Incident
from ..kinds import Trainer
from ..versions import HAS_NORM_METHOD, HONOURS_SYNC_EACH_BATCH, STEPS_ON_SHORT_WINDOW
from .seams import Seam, Seams

_CALLBACK_KEYWORDS = ("model", "processing_class", "optimizer", "lr_scheduler", "train_dataloader", "eval_dataloader")


def has_own_loop(cls: type) -> bool:
    """Whether a trl trainer replaces `train` outright, as PPO does, and so never reaches the guarded loop."""
    return any(base.__module__.startswith("trl.") and "train" in vars(base) for base in cls.__mro__)


def prepares_its_own_inputs(trainer: Trainer) -> bool:
    """Whether `_prepare_inputs` may do more than move a batch, such as generate, so that it must not run twice."""
    return getattr(trainer._prepare_inputs, "__func__", None) is not transformers.Trainer._prepare_inputs


def callbacks_see_gradients(trainer: Trainer) -> bool:
    """Whether a callback runs between the gradient norm and the update."""
    idle, callbacks = transformers.TrainerCallback.on_pre_optimizer_step, trainer.callback_handler.callbacks
    return any(getattr(each.on_pre_optimizer_step, "__func__", None) is not idle for each in callbacks)


def announce_incident(trainer: Trainer, incident: Incident) -> None:
    """Calls `on_incident` on the callbacks that define it, with the arguments of upstream's own events."""
    handler = trainer.callback_handler
    parts = {name: getattr(handler, name, None) for name in _CALLBACK_KEYWORDS} | {"incident": incident}
    for method in [each.on_incident for each in handler.callbacks if hasattr(each, "on_incident")]:
        trainer.control = method(trainer.args, trainer.state, trainer.control, **parts) or trainer.control


def renorm(trainer: Trainer, seam: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    """Clips and measures fresh gradients as the loop would. `seam` and `args` are the loop's call of the norm seam."""
    model = trainer.model_wrapped
    if not HAS_NORM_METHOD:
        return seam(model.parameters(), *args[1:])
    return seam(model, grad_norm=trainer._clip_grad_norm(model) if trainer.args.max_grad_norm > 0 else None)


def accumulation_state(trainer: Trainer) -> tuple[bool, int]:
    """What the loop sets around a micro-batch: whether a step follows, and how many batches share the loss."""
    return trainer.accelerator.sync_gradients, trainer.current_gradient_accumulation_steps


def reenter_accumulation(
    trainer: Trainer, model: Any, state: tuple[bool, int], last: bool
) -> AbstractContextManager[Any]:
    """Puts back an `accumulation_state`, and gives the context in which the loop ran that micro-batch."""
    gradient_state = trainer.accelerator.gradient_state
    gradient_state._set_sync_gradients(state[0])
    trainer.current_gradient_accumulation_steps = state[1]
    if last or (HONOURS_SYNC_EACH_BATCH and gradient_state.plugin_kwargs.get("sync_each_batch")):
        return nullcontext()
    context: AbstractContextManager[Any] = trainer.accelerator.no_sync(model)
    return context


def reduces_gradients(model: Any) -> bool:
    """Whether DDP averages the gradients in this backward pass."""
    return bool(getattr(model, "require_backward_grad_sync", True))


def can_repeat_passes(trainer: Trainer, model: Any) -> bool:
    """Whether one rank of DDP may run more passes than the others. SFT's label smoothing runs two forward passes."""
    is_plain = hasattr(model, "require_backward_grad_sync") and not getattr(model, "static_graph", False)
    each_batch = trainer.accelerator.gradient_state.plugin_kwargs.get("sync_each_batch")
    return is_plain and not each_batch and not trainer.args.label_smoothing_factor


def skip_buffer_broadcast(model: Any) -> None:
    """A forward pass that broke off has made DDP's broadcast, so the next must not make it again."""
    for each in (model, getattr(model, "_orig_mod", None)):
        if isinstance(each, torch.nn.parallel.DistributedDataParallel):
            each.require_forward_param_sync = False


def loss_weight(trainer: Trainer, inputs: Any, num_items: Any) -> float:
    """A micro-batch's weight in its step's loss: its supervised tokens where the loop counts them, else 1."""
    labels = inputs.get("labels") if num_items is not None and isinstance(inputs, Mapping) else None
    if not isinstance(labels, torch.Tensor):
        return 1.0
    return float((labels[..., 1:] if getattr(trainer, "_loss_shifts_labels", False) else labels).ne(-100).sum())


def loss_multiplier(trainer: Trainer) -> int:
    """What upstream's `compute_loss` multiplies by, for a loss that was divided by the tokens of all ranks."""
    return trainer.args.world_size if trainer.args.average_tokens_across_devices else 1


def backward_divisor(trainer: Trainer) -> int:
    """What accelerate divides the loss by, after the trainer is done with it."""
    return 1 if trainer.is_deepspeed_enabled else int(trainer.accelerator.gradient_accumulation_steps)


def how_to_have_the_loss_divided(trainer: Trainer) -> str | None:
    """The line that makes upstream divide each micro-batch's loss by their number, where there is one."""
    if hasattr(trainer, "loss_is_scaled_for_ga"):
        return "trainer.loss_is_scaled_for_ga = False"
    return "trainer.model_accepts_loss_kwargs = False" if trainer.compute_loss_func is None else None


def only_log(trainer: Trainer, step_end: Callable[[], Any]) -> None:
    """Has upstream's end of a step write its log, and leave the evaluation and the save for a second call."""
    evaluate, save = trainer.control.should_evaluate, trainer.control.should_save
    trainer.control.should_evaluate = trainer.control.should_save = False
    step_end()
    trainer.control.should_evaluate |= evaluate
    trainer.control.should_save |= save


def ends_epoch(trainer: Trainer) -> bool:
    """Whether the loop goes from the step that has just ended to `on_epoch_end`."""
    is_cut_short = trainer.control.should_epoch_stop or trainer.control.should_training_stop
    return is_cut_short or float(trainer.state.epoch or 0).is_integer()


def has_finished(trainer: Trainer) -> bool:
    """Whether the run has taken its planned steps or has stopped early. Another callback may only have paused it."""
    stoppers = [each for each in trainer.callback_handler.callbacks if isinstance(each, EarlyStoppingCallback)]
    is_out_of_patience = any(each.early_stopping_patience_counter >= each.early_stopping_patience for each in stoppers)
    return is_out_of_patience or trainer.state.global_step >= trainer.state.max_steps


def is_past_first_pass(trainer: Trainer) -> bool:
    """Whether a stream without a length has been read to its end once. A resume skips rows in the first pass only."""
    return not has_length(trainer.callback_handler.train_dataloader) and (trainer.state.epoch or 0) > 1


def step_end_arguments(trainer: Trainer, trial: Any, ignored_keys: Any) -> tuple[Any, ...]:
    """Arguments with which the end of a step evaluates and saves, outside the loop and with no loss to log."""
    no_loss = torch.zeros((), device=trainer.args.device)
    return no_loss, None, trainer.model_wrapped, trial, int(trainer.state.epoch or 0), ignored_keys, time.time()


def is_final_log(logs: Mapping[str, Any]) -> bool:
    """Whether these are the metrics with which the loop ends. All ranks log them, and `train` returns the same dict."""
    return "train_loss" in logs and "total_flos" in logs


def ran_dry(trainer: Trainer, error: Exception) -> bool:
    """Whether `error` is how accelerate's dispatching loader reports a stream without a single batch."""
    loader = trainer.callback_handler.train_dataloader
    return isinstance(error, ValueError | TypeError) and getattr(loader, "_stop_iteration", False) is True


def batch_size(trainer: Trainer) -> int:
    """Rows in a micro-batch of this process, after `auto_find_batch_size` has had its say."""
    return int(trainer._train_batch_size)


def step_after(trainer: Trainer, batches: list[Any]) -> list[Any]:
    """`batches`, such that the loop takes a step after the last one although they do not fill a window."""
    return batches if STEPS_ON_SHORT_WINDOW else _ShortWindow(trainer, batches)


class _ShortWindow(list[Any]):
    """Older loops step only on a full window, and decide so in a local variable right after taking the next batch.

    For that one decision the window is made to look full. The setting is back before any user code can see it.
    """

    def __init__(self, trainer: Trainer, batches: list[Any]) -> None:
        super().__init__(batches)
        self._trainer = trainer

    def __iter__(self) -> Iterator[Any]:
        yield from self[:-1]
        args = self._trainer.args
        configured = args.gradient_accumulation_steps

        def put_back(call: Callable[..., Any], *call_args: Any) -> Any:
            seams.close()
            return call(*call_args)

        with Seams(self._trainer) as seams:
            seams.callback(setattr, args, "gradient_accumulation_steps", configured)
            seams.wrap_shared(self._trainer.accelerator.gradient_state, "_set_sync_gradients", put_back)
            args.gradient_accumulation_steps = len(self)
            yield self[-1]


def data_parallel_size(trainer: Trainer) -> int:
    """How many different batches the ranks take at a time. Under tensor or context parallelism, several share one."""
    per_replica = trainer._train_batch_size * trainer.args.gradient_accumulation_steps
    return int(trainer.get_total_train_batch_size(trainer.args) // per_replica)


class NanFilter:
    """Turns upstream's filter off when `training_step` returns, and on again at the loop's next call."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._is_paused = False
        self._guarded_step: Any = None

    def attach(self, seams: Seams) -> None:
        """Call once the guard has wrapped `training_step`."""
        self._guarded_step = seams.current(Seam.MICRO_BATCH)
        seams.around(Seam.FLOPS, self._count_flops)
        seams.callback(self.resume)

    def pause(self) -> None:
        """Call as the guard's `training_step` returns. If a script has wrapped that, its code would see the setting."""
        if self._trainer.training_step is self._guarded_step and self._trainer.args.logging_nan_inf_filter is True:
            self._is_paused = True
            self._trainer.args.logging_nan_inf_filter = False

    def resume(self) -> None:
        if self._is_paused:
            self._is_paused = False
            self._trainer.args.logging_nan_inf_filter = True

    def _count_flops(self, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.resume()
        return call(*args, **kwargs)
