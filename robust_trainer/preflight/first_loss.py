"""The loss at which a run starts, beside that of a model which knows nothing."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from ..upstream import engines, user_code
from ..upstream.kinds import Trainer, is_kto, is_preference, is_rl
from ..upstream.transformers import language_model, training_step
from ..upstream.transformers.seams import Seam, Seams
from ..upstream.trl import batch_formats
from .trial import trial_run

_MOST_WORK_ON_CPU = 1e12  # weights times tokens, which is about a minute


def chance(trainer: Trainer) -> float | None:
    """The loss of a uniform guess among the tokens, the classes or two answers; `None` for any other kind of loss."""
    choices = _choices(trainer)
    return math.log(choices) if choices else None


def in_words(trainer: Trainer, loss: float) -> str:
    """The first loss and chance, as a sentence."""
    choices = _choices(trainer)
    if not choices:
        return f"{loss:.3g}."
    return f"{loss:.3g}, where a uniform guess has {math.log(choices):.3g} (ln {choices:,})."


def of_batch_in_words(trainer: Trainer, batch: Any) -> str | None:
    """Runs one batch forward, if that calls none of the script's code. `None` where a first loss means nothing."""
    if is_rl(trainer) or not isinstance(batch, Mapping):
        return None
    if reason := _why_not_run(trainer, batch):
        return f"Not computed, because {reason}."
    try:
        with trial_run(trainer), training_step.model_in_training(trainer) as model, torch.no_grad():
            inputs = Seams(trainer).current(Seam.PREPARE)(dict(batch))
            loss: Any = trainer.compute_loss(model.eval(), inputs)
            return in_words(trainer, float(loss.mean()))
    except Exception as error:  # its text may quote the dataset
        return f"Not computed, because the forward pass raised {type(error).__name__}. --rehearse tells more."


def _why_not_run(trainer: Trainer, batch: Mapping[str, Any]) -> str | None:
    model = trainer.model
    if trainer.args.world_size > 1 or trainer.is_deepspeed_enabled or engines.why_unguarded(trainer):
        return "this set-up computes its loss with other ranks or an engine"
    if reason := language_model.why_not_runnable(model, trainer.args.device):
        return reason
    has_own_loss = user_code.overrides(trainer, "compute_loss") or user_code.is_users(trainer.compute_loss_func)
    if has_own_loss or user_code.runs_in_forward(model):
        return "it would run the script's own code. --rehearse does so"
    work = math.prod(batch_formats.shape(batch)) * sum(weight.numel() for weight in model.parameters())
    if trainer.args.device.type == "cpu" and work > _MOST_WORK_ON_CPU:
        return "it would take minutes on a CPU. --rehearse computes it"
    return None


def _choices(trainer: Trainer) -> int | None:
    """Among how many things the loss has the model choose."""
    if is_preference(trainer):
        is_logistic = getattr(trainer.args, "loss_type", "sigmoid") in ("sigmoid", ["sigmoid"])
        return 2 if is_logistic and not is_kto(trainer) else None
    target = language_model.target(trainer.model)
    if target is None or is_rl(trainer):
        return None
    config = language_model.base_model(trainer.model).config
    if target not in ("class", "class of each token"):
        return language_model.classes(trainer.model) or getattr(config.get_text_config(), "vocab_size", None)
    if config.problem_type == "multi_label_classification":
        return 2
    return language_model.label_count(trainer.model)
