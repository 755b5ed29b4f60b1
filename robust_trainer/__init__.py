"""Drop-in transformers and TRL trainers under which no fine-tuning run goes wrong silently.

Every public name of `trl`, then of `transformers`, can be imported from here: trainers come guarded, and the rest is
upstream's own object. Names resolve on first use, so importing the package loads no torch and patches nothing.
"""

from __future__ import annotations

import importlib
import pkgutil
from typing import TYPE_CHECKING, Any

from .config import GuardConfig
from .incidents import Incident, TrainingFault

__version__ = "0.3.0"
__all__ = [
    "Check",
    "GRPOTrainer",
    "GuardConfig",
    "GuardMixin",
    "Incident",
    "RLOOTrainer",
    "Run",
    "SFTTrainer",
    "Step",
    "Trainer",
    "TrainingFault",
    "UnsupportedRelease",
    "audit_packing",
]

if TYPE_CHECKING:
    from transformers import TrainingArguments as TrainingArguments
    from trl.scripts.utils import TrlParser as TrlParser
    from trl.trainer.dpo_config import DPOConfig as DPOConfig
    from trl.trainer.grpo_config import GRPOConfig as GRPOConfig
    from trl.trainer.rloo_config import RLOOConfig as RLOOConfig
    from trl.trainer.sft_config import SFTConfig as SFTConfig

    from .checks.base import Check, Run, Step
    from .data.packing import audit_packing
    from .guard.mixin import GuardMixin
    from .trainers import DPOTrainer as DPOTrainer
    from .trainers import GRPOTrainer, RLOOTrainer, SFTTrainer, Trainer
    from .trainers import KTOTrainer as KTOTrainer
    from .trainers import RewardTrainer as RewardTrainer
    from .trainers import Seq2SeqTrainer as Seq2SeqTrainer
    from .upstream.contract import UnsupportedRelease

_OWN = {"GuardMixin": ".guard.mixin", "UnsupportedRelease": ".upstream.contract", "audit_packing": ".data.packing"}
_OWN |= dict.fromkeys(("Check", "Run", "Step"), ".checks.base")
_SUBMODULES = {module.name for module in pkgutil.iter_modules(__path__)}  # upstream has a `data` and a `cli` too


def __getattr__(name: str) -> Any:
    if name in _OWN:
        return getattr(importlib.import_module(_OWN[name], __name__), name)
    if not name.startswith("_") and name not in _SUBMODULES:
        for package in map(importlib.import_module, ("trl", "transformers")):
            if hasattr(package, name):
                return _guarded_if_trainer(name, getattr(package, name))
    raise AttributeError(f"neither {__name__}, trl nor transformers has {name!r}")


def __dir__() -> list[str]:
    upstream = (name for package in ("trl", "transformers") for name in dir(importlib.import_module(package)))
    return sorted({*globals(), *__all__, *(name for name in upstream if not name.startswith("_"))})


def _guarded_if_trainer(name: str, found: Any) -> Any:
    if not name.endswith("Trainer"):
        return found
    from . import trainers

    return trainers.guarded(found) if trainers.is_trainer(found) else found
