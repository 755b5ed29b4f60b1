"""The kinds of trainer: their types, and the one test for each. Classes are told by name, so that none is imported."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, TypeGuard

from transformers import PreTrainedTokenizerBase

from . import unsloth

if TYPE_CHECKING:
    import transformers
    from torch import nn
    from trl.trainer.grpo_config import GRPOConfig
    from trl.trainer.sft_config import SFTConfig

    class Trainer(transformers.Trainer):
        """Upstream's trainer once it is constructed. `Any` is for what users may supply in any shape."""

        model: nn.Module
        optimizer: Any
        train_dataset: Any
        processing_class: Any
        _signature_columns: Any
        _clip_grad_norm: Any

    class SftTrainer(Trainer):
        """A trainer for which `is_sft` holds."""

        args: SFTConfig

    class RlTrainer(Trainer):
        """A trainer for which `is_rl` holds."""

        args: GRPOConfig
        num_generations: int
        reward_funcs: list[Any]
        reward_func_names: list[str]
        reward_weights: Any
        _buffered_inputs: Any
        _last_loaded_step: int
        _metrics: dict[str, dict[str, list[float]]]

else:
    Trainer = SftTrainer = RlTrainer = Any


def is_sft(trainer: Trainer) -> TypeGuard[SftTrainer]:
    """Whether it is TRL's `SFTTrainer`."""
    return _derives_from(trainer, "SFTTrainer")


def is_rl(trainer: Trainer) -> TypeGuard[RlTrainer]:
    """Whether the trainer scores groups of completions, as GRPO and RLOO do."""
    return _derives_from(trainer, "GRPOTrainer", "RLOOTrainer")


def is_preference(trainer: Trainer) -> bool:
    """Whether it learns from answers that were preferred or rejected, as DPO, KTO and reward models do."""
    return _derives_from(trainer, "DPOTrainer", "KTOTrainer", "RewardTrainer")


def is_kto(trainer: Trainer) -> bool:
    """Whether it is TRL's `KTOTrainer`."""
    return _derives_from(trainer, "KTOTrainer")


def is_reward_model(trainer: Trainer) -> bool:
    """Whether it is TRL's `RewardTrainer`."""
    return _derives_from(trainer, "RewardTrainer")


def keeps_order(trainer: Trainer) -> bool:
    """Whether a dataset that the constructor has changed outside `_prepare_dataset` still has its order."""
    return is_preference(trainer) or is_rl(trainer)


def generates_in_step(trainer: Trainer) -> bool:
    """Whether `training_step` samples or fetches anew, so that it cannot be rerun on the same inputs."""
    return _derives_from(trainer, "OnlineDPOTrainer", "GKDTrainer", "AsyncGRPOTrainer")


def tokenizer_of(trainer: Trainer) -> PreTrainedTokenizerBase | None:
    """The trainer's tokenizer, its processor's or its collator's; `None` if there is none."""
    candidates = [
        trainer.processing_class,
        getattr(trainer.processing_class, "tokenizer", None),
        getattr(trainer.data_collator, "tokenizer", None),
    ]
    return next((candidate for candidate in candidates if isinstance(candidate, PreTrainedTokenizerBase)), None)


def _derives_from(trainer: Trainer, *names: str) -> bool:
    """Whether it is one of these trainers of TRL's, or the copy of one that Unsloth compiles."""
    trl_classes = (cls for cls in type(trainer).__mro__ if unsloth.original(cls.__module__).startswith("trl."))
    return any(cls.__name__.removeprefix("_").removeprefix("Unsloth") in names for cls in trl_classes)
