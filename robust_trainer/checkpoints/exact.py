"""Makes a resumed run the unbroken run where upstream does not, and says where nothing can."""

from contextlib import suppress
from pathlib import Path

import torch

from ..checks import stored_names
from ..data.expectations import is_stream
from ..data.sample import spread
from ..guard.context import Context
from ..messages import resume as messages
from ..probes.batches import batch_maker
from ..runtime.randomness import can_restore_generator
from ..upstream.kinds import Trainer, is_rl
from ..upstream.torch import dataloader
from ..upstream.transformers import data_order, early_stopping, training_loop
from ..upstream.trl import rl, synced_reference
from .position import DataPosition
from .state_file import SavedState

_ROWS_TRIED = 8


def continue_exactly(context: Context, checkpoint: Path, state: SavedState, position: DataPosition) -> None:
    """Restores what upstream forgets, and records what was mended and what remains. Every rank must call this."""
    trainer, mend = context.trainer, context.config.mend
    stored = state.check_states(context.ranks.rank).get(stored_names.POSITION)
    faults = position.resume(checkpoint, stored, mend)
    if early_stopping.has_forgotten(trainer):
        faults.append("give early stopping all its patience again")
        if mend:
            early_stopping.restore(trainer)
    has_reference = synced_reference.has_moved(trainer) and synced_reference.is_in(checkpoint)
    if has_reference:
        faults.append("set the reference model back to its start")
        if mend:
            synced_reference.restore(trainer, checkpoint)
    if context.steps_done >= trainer.state.max_steps:
        return

    step = context.steps_done
    if faults:
        incident = messages.upstream_resumes_inexactly(checkpoint, faults).at_step(step)
        context.journal.record(incident.as_mended(messages.RESUMES_EXACTLY) if mend else incident)
    if trainer.args.save_only_model or (trainer.args.ignore_data_skip and not state.inexact):
        return  # the first has a warning of its own, and the second was asked for
    reason = state.inexact or _always_inexact(context)
    if not reason and synced_reference.has_moved(trainer) and not has_reference:
        reason = "it does not hold the reference model, which sync_ref_model has moved"
    if not reason and stored is None and _needs_position(trainer):
        reason = "it does not record its place in the data"
    if reason := context.ranks.from_first(reason):
        context.journal.record(messages.resume_is_inexact(checkpoint, reason).at_step(step), printed=True)


def why_inexact(context: Context) -> str:
    """What will keep a resume from this step from being bit-identical to a run that went on."""
    trainer = context.trainer
    if trainer.args.save_only_model:
        return "save_only_model leaves out the optimizer and the random state"
    if trainer.args.ignore_data_skip:
        return "ignore_data_skip starts the epoch again"
    if synced_reference.has_moved(trainer) and context.engine.takes_model_apart:
        return f"under {context.engine.name} no checkpoint holds the reference model, which sync_ref_model has moved"
    if not can_restore_generator(trainer.args.device):
        return "this device's random state cannot be set back to the end of the step"
    return _always_inexact(context)


def _always_inexact(context: Context) -> str:
    """The reasons that hold for a checkpoint of any kind."""
    trainer = context.trainer
    loader = trainer.callback_handler.train_dataloader
    if is_rl(trainer) and rl.is_within_rollout(trainer):
        return "this step is in the middle of a rollout, whose completions are generated anew"
    if not dataloader.is_prepared(loader) and _needs_position(trainer):
        return "the script's own loader cannot be set back to its place in the data"
    keeps_workers = getattr(loader, "persistent_workers", False)
    has_workers = getattr(loader, "num_workers", 0) > 0
    if has_workers and (keeps_workers or _is_within_epoch(trainer)) and _draws_at_random(trainer):
        return "the collator or the dataset draws random numbers in the loader's workers, which cannot be restored"
    return ""


def _needs_position(trainer: Trainer) -> bool:
    """Whether the number of the step alone does not lead back to the same batches."""
    if training_loop.is_past_first_pass(trainer):
        return True
    sampler = data_order.sampler_of(trainer.callback_handler.train_dataloader)
    return _is_within_epoch(trainer) and (data_order.draws_from_global_generator(sampler) or _draws_at_random(trainer))


def _is_within_epoch(trainer: Trainer) -> bool:
    return not float(trainer.state.epoch or 0).is_integer()


def _draws_at_random(trainer: Trainer) -> bool:
    with suppress(Exception):  # the collator may be what ended the run
        if not is_stream(trainer.train_dataset):
            rows = spread(len(trainer.train_dataset), _ROWS_TRIED)
            with batch_maker(trainer) as collate:
                return not all(map(torch.equal, _tensors(collate(rows)), _tensors(collate(rows))))
    return False


def _tensors(batch: dict[str, object]) -> list[torch.Tensor]:
    return [each.nan_to_num() for each in batch.values() if isinstance(each, torch.Tensor)]
