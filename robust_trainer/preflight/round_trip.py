"""Saves the model to a temporary folder, loads it as a user would, and compares what the two compute.

The trained weights are moved a little first, as training will move them. A new adapter changes no output, and a
trained weight that no save holds still has the value that a load gives it, so both would pass otherwise.
"""

import copy
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..checks.model.saved_model import outputs_differ
from ..guard.context import Context
from ..incidents import Incident
from ..messages.check_skipped import CannotCheck, check_skipped, step_aside_on_error
from ..probes.no_trace import no_trace
from ..upstream import peft, user_code
from ..upstream.kinds import Trainer
from ..upstream.torch import sizes
from ..upstream.transformers import language_model, reloading, saving, training_step
from ..upstream.transformers.seams import Seams
from ..weights.proof import Proof, prove
from . import comparison, memory

_NAME = "The rehearsal of loading the saved model"
_HEADROOM = 1.5  # times the size of the weights, for what a save or a load holds for a moment
_MOVE = 0.1  # of a weight's typical size
_MOVE_FROM_ZERO = 0.02


def findings(context: Context, batch: Any) -> list[Incident]:
    """What the round trip has shown. All ranks save, as in a script, and those that write files load them.

    Call it in a `trial_run`. It raises what the save raises.
    """
    trainer = context.trainer
    reason = _why_impossible(trainer)
    if context.ranks.any(reason is not None):
        return [check_skipped(_NAME, reason or "another rank has no room for it")]
    inputs = comparison.inputs_from(trainer, batch)
    try:
        with step_aside_on_error("there is no temporary folder"):
            temporary = tempfile.TemporaryDirectory(prefix="robust-trainer-")
        with temporary as name:
            folder = Path(name, "model")
            live, proof = _move_and_save(context, inputs, folder)
            if not trainer.args.should_save:
                return []
            with _loaded(trainer, proof) as model:
                difference = comparison.difference(trainer, live, comparison.snapshot(trainer, inputs, model))
    except (CannotCheck, OSError, MemoryError, torch.OutOfMemoryError) as error:
        return [check_skipped(_NAME, error)]
    if difference is None:
        return []
    if not difference.weights and user_code.intercepts_passes(trainer.model.modules()):
        return [check_skipped(_NAME, "the script's hooks change what the model computes, and no save holds them")]
    return [outputs_differ(trainer.model, difference.share, difference.weights, difference.settings)]


def _why_impossible(trainer: Trainer) -> str | None:
    model = language_model.without_wrappers(trainer.model)
    if reason := language_model.why_not_runnable(model, trainer.args.device):
        return reason
    if peft.configs(model) and not reloading.origin_of_base(model):
        return "the model under the adapter was not loaded from files"
    if not trainer.args.should_save:
        return None
    needed = memory.bytes_by_device(model.parameters())
    saved_bytes = needed.total()
    if peft.configs(model) and not saving.has_own_writer(trainer):
        saved_bytes = sizes.bytes_of(sizes.trained(trainer))
    needed[torch.device("cpu")] += saved_bytes  # a save passes through the host's memory, and the folder may lie in it
    for device, size in needed.items():
        if memory.free_bytes(device) < _HEADROOM * size:
            return f"{device} has no room for a second copy of the model"
    if shutil.disk_usage(tempfile.gettempdir()).free < _HEADROOM * saved_bytes:
        return f"the temporary folder has no room for {sizes.in_words(saved_bytes)}. TMPDIR chooses another"
    return None


def _move_and_save(context: Context, inputs: dict[str, Any], folder: Path) -> tuple[comparison.Snapshot, Proof]:
    """Returns what the model was like when it was saved, and what the guard has added to the save."""
    trainer = context.trainer
    trained = sizes.trained(trainer)
    at_risk = trained
    if saving.has_own_writer(trainer):  # it may merge an adapter, or cast the model
        at_risk = list(trainer.model.parameters())
    with no_trace(trainer.args.device, trainer=trainer), _copied_values(at_risk):
        training_step.align_special_tokens(trainer)
        for weight in trained:
            _move(weight)
        try:
            live = comparison.snapshot(trainer, inputs)
        finally:  # a script's save may wait for this rank, whatever has become of its forward pass
            _save(trainer, folder)
        return live, _keep_changed_base(context, folder)


def _keep_changed_base(context: Context, folder: Path) -> Proof:
    """Adds a base that was changed under an adapter to the folder, as the guard does after `save_model`."""
    trainer = context.trainer
    proof = Proof(folder=folder, is_checkpoint=False)
    if not (context.config.mend and peft.configs(trainer.model) and trainer.args.should_save):
        return proof
    with step_aside_on_error("the saved adapter could not be read"):
        proof = prove(trainer, proof, {}, context.memory.batches_tracked, mend=True)
    if proof.changed_base and not proof.keeps_base:
        raise CannotCheck("the temporary folder did not take the base that was changed under the adapter")
    return proof


def _move(weight: torch.Tensor) -> None:
    typical_size = float(weight.data.abs().mean()) if weight.numel() else 0.0
    weight.data.add_(torch.randn_like(weight.data), alpha=_MOVE * typical_size or _MOVE_FROM_ZERO)


def _save(trainer: Trainer, folder: Path) -> None:
    """Calls `save_model`, for which `output_dir` is that folder too, and no upload starts."""
    trainer.args = copy.copy(trainer.args)
    trainer.args.output_dir = str(folder)
    trainer.args.push_to_hub = False
    with Seams(trainer) as seams:
        for owner in (trainer, trainer.model, language_model.base_model(trainer.model), trainer.processing_class):
            if hasattr(owner, "push_to_hub"):
                seams.wrap(owner, "push_to_hub", lambda *_, **__: None)
        trainer.save_model(str(folder))


@contextmanager
def _loaded(trainer: Trainer, proof: Proof) -> Iterator[nn.Module]:
    """Gives the loaded model. One that only the script can build is the live one as it was built, with the files."""
    model = language_model.without_wrappers(trainer.model)
    with ExitStack() as undo:
        undo.enter_context(no_trace(trainer.args.device, model=model))
        with step_aside_on_error("the files could not be loaded in the usual way"):
            if saving.saves_itself(model):
                model = reloading.load(model, proof.folder, kept_base=proof.kept_in if proof.keeps_base else None)
                undo.enter_context(no_trace(trainer.args.device, model=model))  # so that it runs as the live one did
            else:
                undo.enter_context(_copied_values(model.parameters()))
                state = reloading.stored_state(proof.folder)
                trainer.model.load_state_dict(state, strict=saving.has_own_writer(trainer))
        yield model


@contextmanager
def _copied_values(weights: Iterable[torch.Tensor]) -> Iterator[None]:
    """Gives the weights copies of their values for the length of the block. Packed ones are only ever replaced."""
    with ExitStack() as undo:
        for weight in weights:
            if not weight.requires_grad and type(weight) is not nn.Parameter:
                continue
            undo.callback(setattr, weight, "data", weight.data)
            weight.data = weight.data.clone()
        yield
