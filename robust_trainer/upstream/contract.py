"""Refuses a trainer, when it is built, if upstream lacks a name that the guard cannot run without.

A release that renames one would leave a wrapper that nobody calls, so the trainer is refused before it costs anything.
`private_names.py` has the whole list of private names, with those that only one engine, release or check needs.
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
    "current_flos",
    "_get_output_dir",
    "_train_batch_size",
    "_set_signature_columns_if_needed",
    "_signature_columns",
    "_get_dataloader",
    "accelerator._optimizers",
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
SFT_NAMES = ("_prepare_dataset",)
# Paths from the libraries themselves.
TRL_NAMES = ("trainer.sft_trainer.pack_dataset", "trainer.sft_trainer.DataCollatorForLanguageModeling")
TRANSFORMERS_NAMES = ("trainer.rotate_checkpoints",) if ROTATES_BY_FUNCTION else ()


class UnsupportedRelease(RuntimeError):
    """The installed transformers, trl or accelerate lacks something that the guard relies on."""


def verify(trainer: Trainer) -> None:
    """Raises `UnsupportedRelease` unless upstream provides every name. The guard's own overrides do not count."""
    if missing := _missing_names(trainer):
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
    """Logs, once in a process, that a library is newer than the tested ones. That is no incident of any run."""
    if newer := releases.newer_than_tested(releases.installed()):
        logging.getLogger("robust_trainer").warning(
            "robust_trainer: this stack is untested, because it has %s. All that the guard attaches to was found, so "
            "the run is guarded.",
            " and ".join(f"{package} {release}" for package, release in newer.items()),
        )


def _missing_names(trainer: Trainer) -> list[str]:
    required = list(TRAINER_NAMES)
    if is_rl(trainer):
        required += RL_NAMES
    if is_sft(trainer):
        required += SFT_NAMES
    provided = set(vars(trainer))
    for cls in type(trainer).__mro__:
        if cls.__module__.partition(".")[0] != "robust_trainer":
            provided.update(vars(cls))

    missing = [path for path in required if path.partition(".")[0] not in provided or not _has(trainer, path)]
    missing += [f"transformers.{path}" for path in TRANSFORMERS_NAMES if not _has(transformers, path)]
    if is_sft(trainer):
        missing += [f"trl.{path}" for path in TRL_NAMES if not _has(import_module("trl"), path)]
    return missing


def _has(owner: Any, path: str) -> bool:
    try:
        attrgetter(path)(owner)
    except AttributeError:
        return False
    return True
