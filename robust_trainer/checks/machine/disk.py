"""Whether the disk can hold the checkpoints that the run will keep."""

import math
import shutil
from collections.abc import Iterator
from pathlib import Path

from ...incidents import Incident, defaults, finding
from ...upstream.torch import sizes
from ...upstream.transformers import layout, schedule
from ..base import Check, Run


class Disk(Check):
    name = "The check of the disk space"
    codes = defaults("disk_space_low")

    def before_training(self, run: Run) -> Iterator[Incident]:
        args, folder = run.args, Path(str(run.args.output_dir)).absolute()
        if args.save_strategy == "no" or not args.should_save or not (saves := _saves(run)):
            return
        there = layout.checkpoints(folder)
        if (limit := args.save_total_limit or 0) > 0:  # a new one is written before an old one goes
            is_one_ahead = any((layout.step_of(each) or 0) > run.steps_done for each in there)  # it stays for now
            more = min(saves, limit + 1 + is_one_ahead - len(there))
        else:
            more = saves - sum((layout.step_of(each) or 0) > run.steps_done for each in there)
        more, size = max(more, 1), sizes.checkpoint_bytes(run.trainer)
        usage = shutil.disk_usage(next(each for each in (folder, *folder.parents) if each.exists()))
        if usage.total and usage.free < more * size:  # a mounted bucket may have no size at all
            fit = usage.free // size
            remedy = f"Set save_total_limit={fit - 1}, free some space" if fit > 1 else "Free some space"
            message = (
                f"the disk of {args.output_dir} has {sizes.in_words(usage.free)} free, and the run needs "
                f"{sizes.in_words(more * size)} for {more:,} checkpoint{'s' * (more > 1)} of {sizes.in_words(size)} at "
                f"a time. Save number {fit + 1:,} would fail.\n{remedy}, or move output_dir to a larger disk."
            )
            yield finding("disk_space_low", message, free=usage.free, needed=more * size, checkpoint_bytes=size)


def _saves(run: Run) -> int:
    """How many are still to come, as far as the arguments tell."""
    args, state = run.args, run.trainer.state
    steps, done = schedule.planned_steps(run.trainer, run.is_preview), 0 if run.is_preview else run.steps_done
    if steps is None or done >= steps:
        return int(steps is None)
    if args.save_strategy == "steps" and args.save_steps > 0:
        every = math.ceil(args.save_steps * steps) if args.save_steps < 1 else int(args.save_steps)
        return math.ceil(steps / every) - done // every
    epochs = args.num_train_epochs if run.is_preview else state.num_train_epochs - (state.epoch or 0)
    is_counted = args.save_strategy == "epoch" and (args.max_steps <= 0 if run.is_preview else epochs <= steps)
    return math.ceil(epochs) if is_counted else 1
