"""Finds what a resume loses or ignores. Each function here gives its lines of the message by what they concern."""

import math
from collections.abc import Iterator
from pathlib import Path

from ...incidents import Incident, defaults
from ...messages.resume import not_continued_exactly
from ...upstream.kinds import Trainer
from ...upstream.transformers import layout, saving
from ...upstream.versions import RESUMES_WITH_OWN_BATCH_SIZE
from ..base import Check, Resumed, Run

_ROUNDING = 1e-9


class Continuity(Check):
    """Compares the state and the batching with those of the run that is resumed."""

    name = "The comparison with the resumed run"
    codes = defaults("resume_incomplete")

    def before_training(self, run: Run) -> Iterator[Incident]:
        if run.resumed is None or run.steps_done >= run.trainer.state.max_steps:
            return
        trainer = run.trainer
        checkpoint = run.resumed.checkpoint
        saved = layout.saved_arguments(checkpoint)
        lines = _lost_state(trainer, checkpoint) or _ignored_rate(trainer, run.resumed, saved)
        lines |= _changed_batching(trainer, checkpoint, saved)
        if lines:
            yield run.finding_from(not_continued_exactly(checkpoint, lines))


def _lost_state(trainer: Trainer, checkpoint: Path) -> dict[str, str]:
    has_schedule = (checkpoint / layout.SCHEDULER).is_file() or trainer.is_deepspeed_enabled
    parts = {"optimizer": layout.has_optimizer(checkpoint), "scheduler": has_schedule}
    if missing := [name for name, present in parts.items() if not present]:
        effect = "the optimizer's moments and the learning-rate schedule both start over"
        remedy = "Keep both files, and save without save_only_model."
        return {missing[0]: f"It holds no {' or '.join(missing)} state, so {effect}. {remedy}"}
    if saving.lost_optimizer_state(trainer):
        return {"optimizer": "The optimizer was not loaded, so its moments start over. Use FSDP2 or FULL_STATE_DICT."}
    return {}


def _ignored_rate(trainer: Trainer, resumed: Resumed, saved: dict[str, float]) -> dict[str, str]:
    wanted = resumed.rate_asked
    loaded = resumed.rate_loaded
    if wanted is None:
        wanted = trainer.args.learning_rate
        loaded = saved.get("learning_rate")
    if loaded is None or wanted == loaded:
        return {}
    return {
        "learning_rate": f"learning_rate={wanted:g} is ignored: the checkpoint's {loaded:g} goes on. To change it, "
        "load the weights with from_pretrained and start a new run."
    }


def _changed_batching(trainer: Trainer, checkpoint: Path, saved: dict[str, float]) -> dict[str, str]:
    args = trainer.args
    size = None if args.auto_find_batch_size else layout.saved_batch_size(checkpoint)
    changes = {
        "per_device_train_batch_size": (size, args.train_batch_size),
        "gradient_accumulation_steps": (saved.get("gradient_accumulation_steps"), args.gradient_accumulation_steps),
        "world_size": (saved.get("num_processes"), args.world_size),
    }
    changed = {name: (old, new) for name, (old, new) in changes.items() if old not in (None, new)}
    lines = {}
    if not RESUMES_WITH_OWN_BATCH_SIZE and "per_device_train_batch_size" in changed:
        kept, ignored = changed.pop("per_device_train_batch_size")
        lines["per_device_train_batch_size"] = (
            f"per_device_train_batch_size={ignored} is ignored: the checkpoint's batch size of {kept} goes on."
        )
    factors = [(old or 1) / new for old, new in changed.values()]
    has_other_rows_a_step = abs(math.prod(factors) - 1) > _ROUNDING  # the same number keeps the position
    if has_other_rows_a_step and not args.ignore_data_skip:
        lines |= {
            name: f"{name} was {old} and is now {new}, which shifts the position in the data: rows are skipped or "
            "repeated. Restore it, or keep the rows a step the same."
            for name, (old, new) in changed.items()
        }
    return lines
