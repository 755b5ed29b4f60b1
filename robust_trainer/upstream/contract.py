"""The upstream names that the guard relies on, checked when a trainer is built.

A release that renames one would leave a wrapper that nobody calls, so the trainer is refused before it costs anything.
"""

import functools
import logging
from importlib import import_module
from importlib.metadata import version
from operator import attrgetter
from typing import Any

import transformers

from . import releases
from .kinds import Trainer, is_rl, is_sft
from .transformers.seams import RL_SEAMS, Seam
from .versions import HAS_NORM_METHOD, ROTATES_BY_FUNCTION

TRAINER_NAMES = (
    *(seam.value for seam in Seam if seam not in (*RL_SEAMS, Seam.UPDATE)),  # there is no optimizer yet
    "_inner_training_loop",
    "_load_scaler",
    "_push_from_checkpoint",
    "_finish_current_push",
    "current_flos",
    "_get_output_dir",
    "_train_batch_size",
    "_set_signature_columns_if_needed",
    "_signature_columns",
    "_get_dataloader",
    "accelerator._optimizers",
    "accelerator.gradient_state._set_sync_gradients",
    *(["_clip_grad_norm"] if HAS_NORM_METHOD else []),
    *([] if ROTATES_BY_FUNCTION else ["_rotate_checkpoints", "_sorted_checkpoints"]),
)
RL_NAMES = (
    *(seam.value for seam in RL_SEAMS),
    "_step",
    "_buffered_inputs",
    "_metrics",
    "reward_func_names",
    "reward_weights",
)
TRL_NAMES = ("trainer.sft_trainer.pack_dataset", "trainer.sft_trainer.DataCollatorForLanguageModeling")
MODULE_NAMES = ("trainer.rotate_checkpoints",) if ROTATES_BY_FUNCTION else ()


class UnsupportedRelease(RuntimeError):
    """The installed transformers, trl or accelerate lacks something that the guard relies on."""


def verify(trainer: Trainer) -> None:
    """Raises `UnsupportedRelease` unless upstream provides every name. The guard's own overrides do not count."""
    names = [*TRAINER_NAMES, *(RL_NAMES if is_rl(trainer) else ()), *(["_prepare_dataset"] if is_sft(trainer) else ())]
    ours = [cls for cls in type(trainer).__mro__ if cls.__module__.partition(".")[0] == "robust_trainer"]
    theirs = {name for cls in type(trainer).__mro__ if cls not in ours for name in vars(cls)} | vars(trainer).keys()
    missing = [name for name in names if name.partition(".")[0] not in theirs or not _has(trainer, name)]
    missing += [f"transformers.{name}" for name in MODULE_NAMES if not _has(transformers, name)]
    missing += [f"trl.{name}" for name in TRL_NAMES if is_sft(trainer) and not _has(import_module("trl"), name)]
    if missing:
        installed = ", ".join(f"{package} {version(package)}" for package in ("transformers", "trl", "accelerate"))
        raise UnsupportedRelease(
            f"robust_trainer cannot guard {type(trainer).__name__} with {installed}: {', '.join(missing)} not found. "
            "Upgrade robust_trainer, install releases that it is tested with (`robust-trainer doctor` names them), "
            "or set ROBUST_TRAINER_ENABLED=0 to train without the guard."
        )
    if trainer.args.process_index == 0:
        say_if_untested()


@functools.cache
def say_if_untested() -> None:
    """Once in a process. It is no incident, since it says nothing of the run."""
    if newer := releases.newer_than_tested(releases.installed()):
        logging.getLogger("robust_trainer").warning(
            "robust_trainer: this stack is untested, because it has %s. All that the guard attaches to was found, so "
            "the run is guarded.",
            " and ".join(f"{package} {release}" for package, release in newer.items()),
        )


def _has(owner: Any, path: str) -> bool:
    try:
        attrgetter(path)(owner)
    except AttributeError:
        return False
    return True
