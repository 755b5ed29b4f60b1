"""Checks that the disk can hold the checkpoints that the run will keep."""

import math
from collections.abc import Iterator
from pathlib import Path

from ...incidents import Incident, defaults
from ...runtime.files import free_bytes
from ...upstream.torch import sizes
from ...upstream.transformers import layout, schedule
from ..base import Check, Run


class Disk(Check):
    """Compares the free space with the most that the coming checkpoints will take at one time."""

    name = "The check of the disk space"
    codes = defaults("disk_space_low")

    def before_training(self, run: Run) -> Iterator[Incident]:
        if run.args.save_strategy == "no" or not run.args.should_save:
            return
        saves = _saves_to_come(run)
        if not saves:
            return
        folder = Path(str(run.args.output_dir)).absolute()
        count = max(_additional_checkpoints(run, folder, saves), 1)
        size = sizes.checkpoint_bytes(run.trainer)
        free = free_bytes(folder)
        if free < count * size:
            yield _finding(run, free=int(free), count=count, size=size)


def _additional_checkpoints(run: Run, folder: Path, saves: int) -> int:
    """How many more checkpoints than now the folder will hold at its fullest."""
    existing = layout.checkpoints(folder)
    ahead = [checkpoint for checkpoint in existing if (layout.step_of(checkpoint) or 0) > run.steps_done]
    limit = run.args.save_total_limit or 0
    if limit <= 0:
        return saves - len(ahead)
    most = limit + 1  # a new one is written before an old one goes
    if ahead:
        most += 1  # it stays for now
    return min(saves, most - len(existing))


def _saves_to_come(run: Run) -> int:
    """As far as the arguments tell. Where they do not, it is one."""
    args = run.args
    steps = schedule.planned_steps(run.trainer, run.is_preview)
    if steps is None:
        return 1
    done = 0 if run.is_preview else run.steps_done
    if done >= steps:
        return 0
    if args.save_strategy == "steps" and args.save_steps > 0:
        interval = int(args.save_steps)
        if args.save_steps < 1:  # a share of the run
            interval = math.ceil(args.save_steps * steps)
        return math.ceil(steps / interval) - done // interval
    if args.save_strategy != "epoch":
        return 1
    if run.is_preview:
        epochs = args.num_train_epochs
        are_epochs_known = args.max_steps <= 0
    else:
        epochs = run.trainer.state.num_train_epochs - (run.trainer.state.epoch or 0)
        are_epochs_known = epochs <= steps
    return math.ceil(epochs) if are_epochs_known else 1


def _finding(run: Run, free: int, count: int, size: int) -> Incident:
    fitting = free // size
    remedy = "Free some space"
    if fitting > 1:
        remedy = f"Set save_total_limit={fitting - 1}, free some space"
    noun = "checkpoints" if count > 1 else "checkpoint"
    message = (
        f"the disk of {run.args.output_dir} has {sizes.in_words(free)} free, and the run needs "
        f"{sizes.in_words(count * size)} for {count:,} {noun} of {sizes.in_words(size)} at "
        f"a time. Save number {fitting + 1:,} would fail.\n{remedy}, or move output_dir to a larger disk."
    )
    return run.finding("disk_space_low", message, free=free, needed=count * size, checkpoint_bytes=size)
