"""The reference model under `sync_ref_model`, which follows the policy. TRL's checkpoints leave it out."""

from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from ..kinds import Trainer
from ..torch.tensors import plain_name

FILE = "robust_trainer_reference.safetensors"


def weights(trainer: Trainer) -> dict[str, torch.Tensor]:
    """The reference's parameters, if the run will move them."""
    reference = getattr(trainer, "ref_model", None)
    if reference is None or not getattr(trainer.args, "sync_ref_model", False):
        return {}
    return {plain_name(name): weight.detach() for name, weight in reference.named_parameters()}


def has_moved(trainer: Trainer) -> bool:
    return bool(weights(trainer)) and trainer.state.global_step >= vars(trainer.args)["ref_model_sync_steps"]


def save(trainer: Trainer, checkpoint: Path) -> None:
    save_file({name: weight.contiguous() for name, weight in weights(trainer).items()}, checkpoint / FILE)


def is_in(checkpoint: Path) -> bool:
    """Whether the checkpoint has the file, and it is whole."""
    try:
        with safe_open(checkpoint / FILE, framework="pt", backend="pread"):
            return True
    except (OSError, SafetensorError):
        return False


def restore(trainer: Trainer, checkpoint: Path) -> None:
    with safe_open(checkpoint / FILE, framework="pt", backend="pread") as saved:
        for name, weight in weights(trainer).items():
            weight.copy_(saved.get_tensor(name))
