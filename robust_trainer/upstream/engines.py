"""What each engine and optimizer allows. Guards read this table, and never ask which backend is running."""

from dataclasses import dataclass, replace

import torch
import torch.distributed as dist
from transformers.trainer_pt_utils import LayerWiseDummyOptimizer
from transformers.utils.import_utils import is_sagemaker_mp_enabled, is_torch_xla_available

from ..runtime.randomness import can_restore_generator
from . import unsloth
from .kinds import Trainer
from .torch.tensors import has_gradient_hooks
from .transformers import training_loop

# The features, under the names by which `check_skipped` speaks of them.
SKIP = "Withholding of non-finite updates"
SKIP_SPIKES = "Withholding of spikes"
REPLAY = "Replay"
ROLLBACK = "Rollback"
VERIFY_LOAD = "Verification of loaded weights"
NAN_SAFE = "The NaN-safe all-reduce"
PROOF = "The proof of the saved model"
SPLIT = "Splitting of a batch"


@dataclass(frozen=True, kw_only=True)
class Engine:
    """A way of running the optimizer step.

    Attributes:
        name: For messages.
        features: What the guard can do here.
        sharded: Each rank holds only a part of the weights.
        steps_in_backward: The update happens inside the last micro-batch, through `deepspeed.py`.
    """

    name: str
    features: frozenset[str]
    sharded: bool = False
    steps_in_backward: bool = False

    @property
    def takes_model_apart(self) -> bool:
        """Whether the model and the optimizer, once they are wrapped, are no longer as the script made them."""
        return self.sharded or self.steps_in_backward


_EVERYTHING = frozenset({SKIP, SKIP_SPIKES, REPLAY, ROLLBACK, VERIFY_LOAD, NAN_SAFE, PROOF, SPLIT})
SINGLE = Engine(name="a single process", features=_EVERYTHING)
DDP = Engine(name="DDP", features=_EVERYTHING)
FSDP2 = Engine(name="FSDP2", features=_EVERYTHING - {VERIFY_LOAD, NAN_SAFE, SPLIT}, sharded=True)
FSDP1 = Engine(name="FSDP1", features=frozenset({SKIP, SKIP_SPIKES, PROOF}), sharded=True)
MODEL_PARALLEL = Engine(name="model parallelism", features=frozenset({SKIP, SKIP_SPIKES}), sharded=True)
DEEPSPEED = Engine(name="DeepSpeed", features=frozenset({SKIP, PROOF}), steps_in_backward=True)
ZERO3 = replace(DEEPSPEED, name="DeepSpeed ZeRO-3", sharded=True)
XLA = Engine(name="XLA or SageMaker model parallelism", features=frozenset(), sharded=True)


def engine_of(trainer: Trainer) -> Engine:
    """The engine that this trainer runs on, less what its optimizer or its device rules out."""
    engine = _distribution(trainer)
    if updates_during_backward(trainer):
        features = engine.features & {VERIFY_LOAD, PROOF}
        return replace(engine, name="an optimizer that updates during backward", features=features)
    device = trainer.args.device
    if REPLAY in engine.features and not can_restore_generator(device):
        name = f"{engine.name} on {device.type}, whose random generator cannot be restored"
        return replace(engine, name=name, features=engine.features - {REPLAY})
    return engine


def updates_during_backward(trainer: Trainer) -> bool:
    """Whether the optimizer is layerwise or LOMO, so that no gradient is left when the step comes."""
    if trainer.optimizer is None:
        name = str(getattr(trainer.args.optim, "value", trainer.args.optim))
        return name.endswith(("layerwise", "lomo"))
    inner = getattr(trainer.optimizer, "optimizer", trainer.optimizer)
    return isinstance(inner, LayerWiseDummyOptimizer) or type(inner).__name__ in ("Lomo", "AdaLomo")


def may_not_gather_frozen(engine: Engine) -> bool:
    """Whether a save of an adapter may gather only the trained weights, as it does under ZeRO-3."""
    return engine.sharded and engine.steps_in_backward


def edits_in_backward(trainer: Trainer) -> bool:
    """Whether a backward pass may change weights, through such an optimizer or through a script's hooks."""
    return has_gradient_hooks(trainer.model) or updates_during_backward(trainer)


def why_unguarded(trainer: Trainer) -> str | None:
    """Why this trainer's loop, evaluations and saves must be left to upstream, or `None`.

    XLA queues a whole step and then runs it as one program. To read a loss earlier runs the passes twice, and to keep
    their results cuts the program in two, which changes the weights' last bits. A rank that cannot reach the others
    must not act alone, or they would wait for it.
    """
    if _runs_on_xla(trainer):
        return "under XLA a step cannot be read without running it twice"
    if trainer.args.world_size > 1 and not (dist.is_available() and dist.is_initialized()):
        return "its ranks do not communicate through torch.distributed"
    return None


def has_guarded_loop(trainer: Trainer) -> bool:
    """Whether the guard attaches to this trainer's loop."""
    return not training_loop.has_own_loop(type(trainer)) and why_unguarded(trainer) is None


def _runs_on_xla(trainer: Trainer) -> bool:
    """Where `torch_xla` is installed, upstream steps and saves in XLA's way, whatever the device is."""
    return bool(is_torch_xla_available()) or trainer.args.device.type == "xla"


def _distribution(trainer: Trainer) -> Engine:
    """How the model and its step are spread over the ranks."""
    state = trainer.accelerator.state
    if _runs_on_xla(trainer) or is_sagemaker_mp_enabled():
        return XLA
    if trainer.is_deepspeed_enabled:
        return ZERO3 if state.deepspeed_plugin.zero_stage == 3 else DEEPSPEED
    if unsloth.shards_by_itself():
        return replace(MODEL_PARALLEL, name="Unsloth's own FSDP2")
    parallelism = trainer.accelerator.parallelism_config
    splits_model = parallelism is not None and parallelism.non_data_parallel_size > 1
    if splits_model or getattr(trainer, "is_distributed_loading_by_transformers", False):
        return MODEL_PARALLEL
    if state.distributed_type == "FSDP":
        return FSDP2 if state.fsdp_plugin.fsdp_version == 2 else FSDP1
    return DDP if trainer.args.world_size > 1 else SINGLE


def devices(trainer: Trainer) -> list[torch.device]:
    """The devices that this process computes on: those of `DataParallel`, or those that hold the model's weights."""
    own = trainer.args.device
    if trainer.args.n_gpu > 1:
        return [torch.device(own.type, index) for index in range(trainer.args.n_gpu)]
    held = (weight.device for weight in trainer.model.parameters() if not weight.is_meta)
    return list(dict.fromkeys([own, *held]))
