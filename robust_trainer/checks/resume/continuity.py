"""Says what a resume loses or ignores."""

import math
from collections.abc import Iterator
from pathlib import Path

from ...incidents import Incident, defaults
from ...messages.resume import not_continued_exactly, rescue_is_inexact
from ...upstream.kinds import Trainer
from ...upstream.transformers import layout, saving, training_loop
from ...upstream.versions import RESUMES_WITH_OWN_BATCH_SIZE
from ..base import Check, Resumed, Run


class Continuity(Check):
    name = "The comparison with the resumed run"
    codes = defaults("resume_incomplete")

    def before_training(self, run: Run) -> Iterator[Incident]:
        if run.resumed is None or run.steps_done >= run.trainer.state.max_steps:
            return
        trainer, checkpoint = run.trainer, run.resumed.checkpoint
        saved = layout.saved_arguments(checkpoint)
        if lines := _state(trainer, run.resumed, saved) | _batches(trainer, checkpoint, saved) | _stream(trainer):
            yield not_continued_exactly(checkpoint, lines)
        elif run.resumed.inexact:
            yield rescue_is_inexact(checkpoint, run.resumed.inexact)


def _stream(trainer: Trainer) -> dict[str, str]:
    if trainer.args.ignore_data_skip or not training_loop.is_past_first_pass(trainer):
        return {}
    return {
        "stream": "The stream was past its first pass, where upstream loses its position: it starts again at its "
        "first row. To keep the position, make it one long pass, as with dataset.repeat(None)."
    }


def _state(trainer: Trainer, resumed: Resumed, saved: dict[str, float]) -> dict[str, str]:
    checkpoint, wanted, loaded, _ = resumed
    has_schedule = (checkpoint / layout.SCHEDULER).is_file() or trainer.is_deepspeed_enabled
    parts = {"optimizer": layout.has_optimizer(checkpoint), "scheduler": has_schedule}
    if missing := [name for name, present in parts.items() if not present]:
        effect = "the optimizer's moments and the learning-rate schedule both start over"
        remedy = "Keep both files, and save without save_only_model."
        return {missing[0]: f"It holds no {' or '.join(missing)} state, so {effect}. {remedy}"}
    if saving.lost_optimizer_state(trainer):
        return {"optimizer": "The optimizer was not loaded, so its moments start over. Use FSDP2 or FULL_STATE_DICT."}
    if wanted is None:
        wanted, loaded = trainer.args.learning_rate, saved.get("learning_rate")
    if loaded is None or wanted == loaded:
        return {}
    return {
        "learning_rate": f"learning_rate={wanted:g} is ignored: the checkpoint's {loaded:g} goes on. To change it, "
        "load the weights with from_pretrained and start a new run."
    }


def _batches(trainer: Trainer, checkpoint: Path, saved: dict[str, float]) -> dict[str, str]:
    args = trainer.args
    size = None if args.auto_find_batch_size else layout.saved_batch_size(checkpoint)
    changes = {
        "per_device_train_batch_size": (size, args.train_batch_size),
        "gradient_accumulation_steps": (saved.get("gradient_accumulation_steps"), args.gradient_accumulation_steps),
        "world_size": (saved.get("num_processes"), args.world_size),
    }
    changed = {name: (old, new) for name, (old, new) in changes.items() if old not in (None, new)}
    lines = {}
    if not RESUMES_WITH_OWN_BATCH_SIZE and (sizes := changed.pop("per_device_train_batch_size", None)):
        lines["per_device_train_batch_size"] = (
            f"per_device_train_batch_size={sizes[1]} is ignored: the checkpoint's batch size of {sizes[0]} goes on."
        )
    factors = [(old or 1) / new for old, new in changed.values()]
    if not args.ignore_data_skip and abs(math.prod(factors) - 1) > 1e-9:  # the same rows a step keep the position
        lines |= {
            name: f"{name} was {old} and is now {new}, which shifts the position in the data: rows are skipped or "
            "repeated. Restore it, or keep the rows a step the same."
            for name, (old, new) in changed.items()
        }
    return lines
