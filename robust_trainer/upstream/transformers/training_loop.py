"""What the guard needs to know of upstream's training loop, with the differences between releases."""

import math
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any, NamedTuple

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.trainer_utils import has_length

from ...incidents import Incident
from ..kinds import Trainer
from ..trl.batch_formats import IGNORED
from ..versions import HAS_NORM_METHOD, HONOURS_SYNC_EACH_BATCH, STEPS_ON_SHORT_WINDOW
from . import early_stopping
from .language_model import base_model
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
    default = transformers.TrainerCallback.on_pre_optimizer_step
    callbacks = trainer.callback_handler.callbacks
    return any(getattr(callback.on_pre_optimizer_step, "__func__", None) is not default for callback in callbacks)


def announce_incident(trainer: Trainer, incident: Incident) -> None:
    """Calls `on_incident` on the callbacks that define it, with the arguments of upstream's own events."""
    handler = trainer.callback_handler
    keywords = {name: getattr(handler, name, None) for name in _CALLBACK_KEYWORDS}
    listeners = [callback for callback in handler.callbacks if hasattr(callback, "on_incident")]
    for callback in listeners:
        control = callback.on_incident(trainer.args, trainer.state, trainer.control, **keywords, incident=incident)
        if control:
            trainer.control = control


def clip_and_measure(trainer: Trainer, seam: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    """Clips fresh gradients as the loop would, and gives their norm. `seam` and `args` are the loop's own call."""
    model = trainer.model_wrapped
    if not HAS_NORM_METHOD:
        return seam(model.parameters(), *args[1:])
    clipped_norm = trainer._clip_grad_norm(model) if trainer.args.max_grad_norm > 0 else None
    return seam(model, grad_norm=clipped_norm)


class Accumulation(NamedTuple):
    """What the loop sets before a micro-batch: whether a step follows, and how many batches share the loss."""

    sync_gradients: bool
    batches: int


def accumulation(trainer: Trainer) -> Accumulation:
    """What the loop has set for the micro-batch under way."""
    return Accumulation(
        sync_gradients=trainer.accelerator.sync_gradients, batches=trainer.current_gradient_accumulation_steps
    )


def set_accumulation(trainer: Trainer, state: Accumulation) -> None:
    """Sets it as the loop did, for a micro-batch that runs again."""
    trainer.accelerator.sync_gradients = state.sync_gradients
    trainer.current_gradient_accumulation_steps = state.batches


def sync_context(trainer: Trainer, model: Any, is_last: bool) -> AbstractContextManager[Any]:
    """The context in which the loop runs a micro-batch. As a rule, only a window's last one reduces its gradients."""
    syncs_each_batch = trainer.accelerator.gradient_state.plugin_kwargs.get("sync_each_batch")
    if is_last or (HONOURS_SYNC_EACH_BATCH and syncs_each_batch):
        return nullcontext()
    context: AbstractContextManager[Any] = trainer.accelerator.no_sync(model)
    return context


def loss_weight(trainer: Trainer, inputs: Any, num_items: Any) -> float:
    """A micro-batch's weight in its step's loss: its supervised tokens where the loop counts them, else 1."""
    if num_items is None or not isinstance(inputs, Mapping):
        return 1.0
    labels = inputs.get("labels")
    if not isinstance(labels, torch.Tensor):
        return 1.0
    if getattr(trainer, "_loss_shifts_labels", False):
        labels = labels[..., 1:]
    return float(labels.ne(IGNORED).sum())


def plain_loss(trainer: Trainer, model: Any, inputs: dict[str, Any], num_items: torch.Tensor) -> torch.Tensor:
    """What the base class's `compute_loss` gives. Unlike TRL's, it makes no collective and keeps no metric."""
    loss: Any = transformers.Trainer.compute_loss(trainer, model, inputs, num_items_in_batch=num_items)
    return torch.as_tensor(loss)


def smoothing_shifts(trainer: Trainer) -> bool:
    """Whether upstream has its label smoothing shift the labels, which it decides by the name of the model's class."""
    return type(base_model(trainer.model)).__name__ in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()


def adds_up_losses(trainer: Trainer, num_items: Any) -> bool:
    """Whether upstream takes each micro-batch's loss for its share of the step's, and so does not divide it."""
    if (declared := getattr(trainer, "loss_is_scaled_for_ga", None)) is not None:
        return bool(declared)
    return trainer.compute_loss_func is not None or (trainer.model_accepts_loss_kwargs and num_items is not None)


def loss_multiplier(trainer: Trainer) -> int:
    """What upstream's `compute_loss` multiplies by, for a loss that was divided by the tokens of all ranks."""
    if not trainer.args.average_tokens_across_devices:
        return 1
    return int(max(trainer.args.world_size, trainer.args.n_gpu))


def backward_divisor(trainer: Trainer) -> int:
    """What accelerate divides the loss by, after the trainer is done with it."""
    return 1 if trainer.is_deepspeed_enabled else int(trainer.accelerator.gradient_accumulation_steps)


def how_to_have_the_loss_divided(trainer: Trainer, multiplier: int) -> str | None:
    """The line that makes upstream average losses that it now adds up and multiplies, where there is one."""
    if hasattr(trainer, "loss_is_scaled_for_ga") and multiplier == 1:
        return "trainer.loss_is_scaled_for_ga = False"
    if trainer.compute_loss_func is None:
        return "trainer.model_accepts_loss_kwargs = False"
    return None


def only_log(trainer: Trainer, step_end: Callable[[], Any]) -> None:
    """Has upstream's end of a step write its log, and leave the evaluation and the save for a second call."""
    evaluate = trainer.control.should_evaluate
    save = trainer.control.should_save
    trainer.control.should_evaluate = False
    trainer.control.should_save = False
    step_end()
    trainer.control.should_evaluate |= evaluate
    trainer.control.should_save |= save


def ends_epoch(trainer: Trainer) -> bool:
    """Whether the loop goes from the step that has just ended to `on_epoch_end`."""
    is_cut_short = trainer.control.should_epoch_stop or trainer.control.should_training_stop
    return is_cut_short or float(trainer.state.epoch or 0).is_integer()


def has_finished(trainer: Trainer) -> bool:
    """Whether the run has taken its planned steps or has stopped early. Another callback may only have paused it."""
    return trainer.state.global_step >= trainer.state.max_steps or early_stopping.has_stopped(trainer)


def windows_a_pass(trainer: Trainer) -> int:
    """The steps of an epoch, for a loader that has a length."""
    loader: Any = trainer.callback_handler.train_dataloader
    return max(math.ceil(len(loader) / trainer.args.gradient_accumulation_steps), 1)


def set_place_in_stream(trainer: Trainer, passes: int, batches: int) -> None:
    """Sets `state.epoch`. Upstream takes each pass over a stream to be as long as the whole run."""
    trainer.state.epoch = passes + batches / (trainer.state.max_steps * trainer.args.gradient_accumulation_steps)


def persistent_evaluation_loaders(trainer: Trainer) -> list[Any]:
    """The loaders whose workers an earlier evaluation of this run would have left running."""
    has_evaluated = any(key.startswith("eval_") for entry in trainer.state.log_history for key in entry)
    if not has_evaluated or not trainer.args.dataloader_persistent_workers or trainer.eval_dataset is None:
        return []
    names = list(trainer.eval_dataset) if isinstance(trainer.eval_dataset, dict) else [None]
    return [trainer.get_eval_dataloader(name) for name in names]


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


def data_parallel_size(trainer: Trainer) -> int:
    """How many different batches the ranks take at a time. Under tensor or context parallelism, several share one."""
    per_replica = trainer._train_batch_size * trainer.args.gradient_accumulation_steps
    return int(trainer.get_total_train_batch_size(trainer.args) // per_replica)


def as_full_window(trainer: Trainer, batches: list[Any]) -> list[Any]:
    """`batches`, such that the loop takes a step after the last one although they do not fill a window."""
    return batches if STEPS_ON_SHORT_WINDOW else _ShortWindow(trainer, batches)


class _ShortWindow(list[Any]):
    """A window that an older loop takes for a full one.

    Such a loop steps only on a full window. It decides that from `gradient_accumulation_steps` right after it has taken
    a batch, and on its next line hands the decision to its accelerator's `gradient_state`. So the setting is changed
    as the last batch is taken, and is back with that next line, before any user code can see it.
    """

    def __init__(self, trainer: Trainer, batches: list[Any]) -> None:
        super().__init__(batches)
        self._trainer = trainer

    def __iter__(self) -> Iterator[Any]:
        yield from self[:-1]
        args = self._trainer.args
        accelerator = self._trainer.accelerator
        with ExitStack() as undo:
            undo.callback(setattr, args, "gradient_accumulation_steps", args.gradient_accumulation_steps)
            undo.callback(setattr, accelerator, "gradient_state", accelerator.gradient_state)
            args.gradient_accumulation_steps = len(self)
            accelerator.gradient_state = _OnFirstUse(accelerator.gradient_state, undo.close)
            yield self[-1]


class _OnFirstUse:
    """Stands in for an object, and calls `action` when an attribute is asked for.

    A wrapper would not do for a gradient state, because all of them in a process share their attributes.
    """

    def __init__(self, real: Any, action: Callable[[], None]) -> None:
        self._real = real
        self._action = action

    def __getattr__(self, name: str) -> Any:
        self._action()
        return getattr(self._real, name)


class NanFilter:
    """Spares a guarded loop upstream's NaN filter, which waits twice for the device after every micro-batch.

    The loop reads `logging_nan_inf_filter` between `training_step` and `floating_point_ops`, where none of a script's
    code runs. The setting is off for that moment only. The guard reads the losses once a step, and mends the running
    sum itself.
    """

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._is_paused = False
        self._guarded_step: Any = None

    def attach(self, seams: Seams) -> None:
        """Has the loop's next call turn the filter on again. Call it once the guard has wrapped `training_step`."""
        self._guarded_step = seams.current(Seam.MICRO_BATCH)
        seams.around(Seam.FLOPS, self._before_flops)
        seams.callback(self.resume)

    def pause(self) -> None:
        """Turns the filter off as `training_step` returns, unless a script has wrapped that and would see it."""
        if self._trainer.training_step is self._guarded_step and self._trainer.args.logging_nan_inf_filter is True:
            self._is_paused = True
            self._trainer.args.logging_nan_inf_filter = False

    def resume(self) -> None:
        """Turns the filter on again, if it was paused."""
        if self._is_paused:
            self._is_paused = False
            self._trainer.args.logging_nan_inf_filter = True

    def _before_flops(self, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.resume()
        return call(*args, **kwargs)
