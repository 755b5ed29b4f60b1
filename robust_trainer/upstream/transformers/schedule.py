"""When upstream's loop warms up, evaluates and saves, as far as the arguments decide it."""

import math
from typing import Any

from transformers.trainer_utils import has_length

from .. import user_code
from ..kinds import Trainer
from ..versions import EVALUATES_LAST_STEP

WITHOUT_WARM_UP = ("constant", "reduce_lr_on_plateau")  # schedulers
FOLLOW_A_METRIC = ("reduce_lr_on_plateau", "greedy")  # schedulers
TRAINING_METHODS = ("train", "_inner_training_loop")  # those of a trainer that start the loop


def planned_steps(trainer: Trainer, before_train: bool) -> int | None:
    """The steps of the whole run. Once `train()` has begun, upstream has counted them."""
    args = trainer.args
    if not before_train:
        return int(trainer.state.max_steps)
    if args.max_steps > 0:
        return int(args.max_steps)
    if not has_length(trainer.train_dataset) or not len(trainer.train_dataset):
        return None
    batches = len(trainer.get_train_dataloader())
    return math.ceil(args.num_train_epochs * math.ceil(batches / args.gradient_accumulation_steps))


def scheduler_name(args: Any) -> str:
    """`lr_scheduler_type` as a string."""
    return str(getattr(args.lr_scheduler_type, "value", args.lr_scheduler_type))


def share_of_warm_up_done(trainer: Trainer) -> float:
    """How much of `learning_rate` the warm-up has reached; 1 once it is over."""
    warmup_steps = trainer.args.get_warmup_steps(trainer.state.max_steps)
    if not warmup_steps or scheduler_name(trainer.args) in WITHOUT_WARM_UP:
        return 1.0
    return float(min(trainer.state.global_step / warmup_steps, 1))


def has_own_scheduler(trainer: Trainer) -> bool:
    """Whether the schedule may come from elsewhere than the arguments. Ask before the loop makes one."""
    given = trainer.lr_scheduler is not None and not getattr(trainer, "_created_lr_scheduler", False)
    in_engine = False
    if trainer.is_deepspeed_enabled:
        plugin = getattr(trainer.accelerator.state, "deepspeed_plugin", None)
        in_engine = plugin is not None and "scheduler" in plugin.deepspeed_config
    return given or in_engine or user_code.overrides(trainer, "create_scheduler", "create_optimizer_and_scheduler")


def why_no_best_model(trainer: Trainer, steps: int) -> str | None:
    """Why no checkpoint before the last step will have been evaluated."""
    args = trainer.args
    if args.eval_strategy == "no":
        return 'eval_strategy is "no"'
    if args.eval_strategy == "epoch":
        asked_epochs = math.inf if args.max_steps > 0 else args.num_train_epochs
        if args.eval_delay > (trainer.state.num_train_epochs or asked_epochs):
            return f"eval_delay={args.eval_delay:g} is past the last epoch"
        return None
    if args.eval_delay > steps:
        return f"eval_delay={args.eval_delay:g} is past the last step"
    if (args.eval_steps or 0) > steps:
        when = "comes after the last step" if EVALUATES_LAST_STEP else "would come after the end"
        return f"with eval_steps={args.eval_steps:g} the first evaluation {when}"
    if args.save_strategy == "steps" and args.save_steps > steps:
        return f"with save_steps={args.save_steps:g} only the last step is saved"
    return None
