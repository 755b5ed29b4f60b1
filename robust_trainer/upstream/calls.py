"""Where the arguments that the guard reads stand in upstream's calls."""

import inspect
from collections.abc import Callable
from enum import Enum
from typing import Any

Args = tuple[Any, ...]
Kwargs = dict[str, Any]


class Argument(Enum):
    """The method, and the name and position of one of its parameters."""

    RESUME = "train", "resume_from_checkpoint", 0
    RESUMED = "_inner_training_loop", "resume_from_checkpoint", 2
    TRIAL = "_inner_training_loop", "trial", 3
    IGNORED_KEYS = "_inner_training_loop", "ignore_keys_for_eval", 4
    CHECKPOINT = "_load_from_checkpoint", "resume_from_checkpoint", 0
    PREFIX = "evaluation_loop", "metric_key_prefix", 4
    MODEL = "training_step", "model", 0
    INPUTS = "training_step", "inputs", 1
    NUM_ITEMS = "training_step", "num_items_in_batch", 2
    LOSS_INPUTS = "compute_loss", "inputs", 1
    LOSS_ITEMS = "compute_loss", "num_items_in_batch", 3
    LOSS_ONLY = "prediction_step", "prediction_loss_only", 2
    ITERATOR = "get_batch_samples", "epoch_iterator", 0
    NUM_BATCHES = "get_batch_samples", "num_batches", 1
    RUNNING_LOSS = "_maybe_log_save_evaluate", "tr_loss", 0
    LOGS = "on_log", "logs", 3
    EVALUATED = "on_evaluate", "metrics", 3
    CONTENDER = "_determine_best_metric", "metrics", 0
    SCORED_ROWS = "_calculate_rewards", "inputs", 0
    COMPLETIONS = "_calculate_rewards", "completions", 2
    OUTPUT_DIR = "save_model", "output_dir", 0
    STATE_DICT = "_save", "state_dict", 1

    def __init__(self, method: str, parameter: str, position: int) -> None:
        self.parameter, self.position = parameter, position

    def of(self, args: Args, kwargs: Kwargs) -> Any:
        """Its value in a call; `None` if it was left out."""
        return args[self.position] if self.position < len(args) else kwargs.get(self.parameter)

    def is_taken_by(self, method: Callable[..., Any]) -> bool:
        """False where a subclass has given the method parameters of its own."""
        parameters = list(inspect.signature(method).parameters.values())
        named = [each.name for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
        return named[self.position : self.position + 1] in ([], [self.parameter])

    def replaced(self, value: Any, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        """The same call with another value for it."""
        if self.position < len(args):
            return (*args[: self.position], value, *args[self.position + 1 :]), kwargs
        return args, kwargs | {self.parameter: value}
