"""Chooses the checkpoint to resume from, and says what a resume loses or ignores. It deletes nothing."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from ..context import Context
from ..incidents import Incident, finding
from ..upstream import layout, saving
from ..upstream.versions import RESUMES_WITH_OWN_BATCH_SIZE
from . import stored


def objection(context: Context, checkpoint: Path) -> str | None:
    """Why some rank cannot use the checkpoint. Nodes may not share a disk, so each looks at its own files."""
    ranks = context.ranks
    own = (
        layout.defect(checkpoint)
        or layout.rank_defect(checkpoint, ranks.rank, ranks.world)
        or stored.non_finite(checkpoint, context.trainer.model)
    )
    reasons = ranks.gather(own)
    rank = next((rank for rank, reason in enumerate(reasons) if reason), None)
    return None if rank is None else f"{reasons[rank]}{f' on rank {rank}' * (not all(reasons))}"


def first_usable(context: Context, candidates: Iterable[Path]) -> tuple[Path | None, dict[Path, str]]:
    """The first candidate that all ranks accept, and the reasons against those before it."""
    passed_over: dict[Path, str] = {}
    for candidate in candidates:
        if (reason := objection(context, candidate)) is None:
            return candidate, passed_over
        passed_over[candidate] = reason
    return None, passed_over


def choose(
    context: Context, requested: bool | str | os.PathLike[str]
) -> tuple[Path | None, list[Path], list[Incident]]:
    """The checkpoint to load, those that were passed over, and what to say about them."""
    folder = Path(context.trainer.args.output_dir)
    steps = {
        layout.step_of(path) or 0: path.name
        for paths in context.ranks.gather(layout.checkpoints(folder))
        for path in paths
    }
    candidates = [folder / steps[step] for step in sorted(steps, reverse=True)]
    if not isinstance(requested, bool):
        named = Path(requested)
        # `get_last_checkpoint` may name another folder on each node.
        is_newest = any(named.resolve() == each.resolve() for each in layout.checkpoints(folder)[:1])
        if not context.ranks.any(is_newest):
            return named, [], _refuse_named(context, named, candidates)

    chosen, passed_over = first_usable(context, candidates)
    if not passed_over:
        return chosen, [], []
    listed = "; ".join(f"{path.name} ({reason})" for path, reason in passed_over.items())
    outcome = (
        f"Resuming from {chosen}. Nothing was deleted."
        if chosen
        else "No usable checkpoint is left. Restore one from a backup, or start anew without resume_from_checkpoint."
    )
    incident = finding(
        "checkpoint_unusable",
        f"passed over {listed}.\n{outcome}",
        severity=None if chosen else "error",
        passed_over={str(path): reason for path, reason in passed_over.items()},
        checkpoint=chosen and str(chosen),
    )
    return chosen, list(passed_over), [incident]


def _refuse_named(context: Context, named: Path, candidates: list[Path]) -> list[Incident]:
    if (reason := objection(context, named)) is None:
        return []
    usable, _ = first_usable(context, candidates)
    offer = (
        f"Pass resume_from_checkpoint={str(usable)!r}, the newest usable one"
        if usable
        else "output_dir holds no usable one"
    )
    message = f"cannot resume from {named}: {reason}.\n{offer}."
    details = {"passed_over": {str(named): reason}, "checkpoint": usable and str(usable)}
    return [finding("checkpoint_unusable", message, severity="error", step=0, **details)]


class Losses:
    """What a resume loses or ignores, for `resume_incomplete`."""

    def __init__(self, trainer: Any, checkpoint: Path) -> None:
        self._trainer, self._checkpoint = trainer, checkpoint
        self._rates: tuple[float | None, float | None] = (None, None)

    def load_optimizer(self, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """The `load_optimizer` seam: the loaded schedule replaces the one that this script configured."""
        wanted = self._base_rate()
        result = call(*args, **kwargs)
        self._rates = (wanted, self._base_rate())
        return result

    def findings(self) -> list[Incident]:
        saved = layout.saved_arguments(self._checkpoint)
        lines = {**self._state(saved), **self._batches(saved)}
        if not lines:
            return []
        message = f"resuming from {self._checkpoint} does not continue that run exactly.\n" + "\n".join(lines.values())
        return [finding("resume_incomplete", message, checkpoint=str(self._checkpoint), affected=list(lines))]

    def _base_rate(self) -> float | None:
        rates = getattr(self._trainer.lr_scheduler, "base_lrs", None)
        return float(max(rates)) if rates else None

    def _state(self, saved: dict[str, float]) -> dict[str, str]:
        trainer = self._trainer
        has_schedule = (self._checkpoint / layout.SCHEDULER).is_file() or trainer.is_deepspeed_enabled
        missing = [
            name
            for name, has in (("optimizer", layout.has_optimizer(self._checkpoint)), ("scheduler", has_schedule))
            if not has
        ]
        if missing:
            return {
                missing[
                    0
                ]: f"It holds no {' or '.join(missing)} state, so the optimizer's moments and the learning-rate "
                "schedule both start over. Keep both files, and save without save_only_model."
            }
        if saving.lost_optimizer_state(trainer):
            return {
                "optimizer": "The optimizer was not loaded, so its moments start over. Use FSDP2 or FULL_STATE_DICT."
            }
        wanted, loaded = (
            self._rates if self._rates[0] is not None else (trainer.args.learning_rate, saved.get("learning_rate"))
        )
        if loaded is None or wanted == loaded:
            return {}
        return {
            "learning_rate": f"learning_rate={wanted:g} is ignored: the checkpoint's {loaded:g} goes on. To change it, "
            "load the weights with from_pretrained and start a new run."
        }

    def _batches(self, saved: dict[str, float]) -> dict[str, str]:
        args = self._trainer.args
        size = json.loads((self._checkpoint / layout.TRAINER_STATE).read_bytes()).get("train_batch_size")
        changes = {
            "per_device_train_batch_size": (None if args.auto_find_batch_size else size, args.train_batch_size),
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
