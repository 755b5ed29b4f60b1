"""`run --check`: what a script's first `train()` does in place of training.

It ends the process on the spot. An exception would pass through the script's `except` and `finally` blocks and exit
handlers, which often save or upload the model, and here that would put an untrained model in place of a real one.
"""

from __future__ import annotations

import os
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence, Sized
from types import MethodType
from typing import TYPE_CHECKING, Any, NoReturn

from ..guard.privacy import LEFT_OUT, WHY_LEFT_OUT, without_data
from ..incidents import Incident, check_skipped, printable
from ..upstream.transformers.trackers import has_tracker_callback, has_tracker_run

if TYPE_CHECKING:
    from ..guard.mixin import Guarded


def stop_at_train(trainer: Guarded, rehearse: bool = False) -> None:
    """Has every way into training vet the job and exit: `train`, upstream's loop, and the optimizer's step."""
    from torch.optim.optimizer import register_optimizer_step_pre_hook

    def before_step(optimizer: Any, *_: Any) -> None:
        own = getattr(trainer, "optimizer", None)
        if optimizer in (own, getattr(own, "optimizer", None)):
            _vet_and_exit(rehearse, trainer)

    for name in ("train", "_inner_training_loop"):
        setattr(type(trainer), name, _Stop(rehearse))
    register_optimizer_step_pre_hook(before_step)


class _Stop:
    """Takes a method's place in the trainer's class, and keeps it if a constructor assigns one, as Unsloth's does."""

    def __init__(self, rehearse: bool) -> None:
        self._rehearse = rehearse

    def __get__(self, trainer: Guarded | None, owner: type | None = None) -> Callable[..., NoReturn]:
        def train(stopped: Guarded, /, *_: Any, **__: Any) -> NoReturn:
            _vet_and_exit(self._rehearse, stopped)

        return train if trainer is None else MethodType(train, trainer)

    def __set__(self, trainer: Guarded, value: Any) -> None:
        pass


def _vet_and_exit(rehearse: bool, trainer: Guarded) -> NoReturn:
    code = 1
    try:
        code = vet(trainer, rehearse)
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(code)


def vet(trainer: Guarded, rehearse: bool = False) -> int:
    """Prints the report once, with the findings of all ranks, and returns the exit code of all ranks."""
    from accelerate.utils import gather_object

    from ..guard.mixin import preview

    if not trainer.guard.enabled:
        print("robust-trainer run: the guard is off, so nothing was checked. Turn `enabled` on.", file=sys.stderr)
        return 1
    found = preview(trainer, rehearse)
    tracked = any(gather_object([has_tracker_callback(trainer) or has_tracker_run()]))
    if tracked:
        found = [without_data(each) for each in found]
    try:
        batch, crashed = next(iter(trainer.get_train_dataloader()), None), False
    except Exception as error:  # as training would; the findings may well say why
        _print_exception(error, tracked)
        batch, crashed = None, True
    incidents = list({str(incident): incident for incident in gather_object(found)}.values())
    crashed = any(gather_object([crashed]))
    if trainer.accelerator.is_main_process:
        print("", "Data", _summary(incidents, trainer.train_dataset), "", sep="\n")
        print("First batch", _first_batch(batch, trainer, tracked), "", sep="\n")
        for rehearsal in [each for each in found if each.is_a("rehearsal")]:
            print("Rehearsal", rehearsal.message, "", sep="\n")
        others = [each for each in incidents if not each.is_a("data_summary", "rehearsal") or each.severity != "info"]
        print(findings(others, crashed=crashed), flush=True)
    trainer.accelerator.wait_for_everyone()  # a launcher kills the other ranks when one exits with an error
    return 1 if crashed or _alarms(incidents) else 0


def findings(incidents: Sequence[Incident], *, crashed: bool = False) -> str:
    """The incidents, then the verdict. `crashed` says that the dataloader raised an exception."""
    reasons = _alarms(incidents) + (["the dataloader raised the exception above"] if crashed else [])
    verdict = f"Check failed: {', '.join(reasons)}." if reasons else "Check passed."
    return "\n".join(["Findings", *(map(str, incidents) if incidents else ["None."]), "", verdict])


def _alarms(incidents: Sequence[Incident]) -> list[str]:
    return list(dict.fromkeys(incident.code for incident in incidents if incident.severity != "info"))


def _summary(incidents: Sequence[Incident], dataset: Any) -> str:
    """Rows that are only made as they are read, and prompts, have no more than a count."""
    if summaries := [each.message for each in incidents if each.is_a("data_summary")]:
        return "\n".join(summaries)
    return f"the training set: {len(dataset):,} rows." if isinstance(dataset, Sized) else "Its size is not known."


def _print_exception(error: Exception, tracked: bool) -> None:
    if tracked:
        traceback.print_tb(error.__traceback__)
        print(f"{type(error).__name__}: {LEFT_OUT}", WHY_LEFT_OUT, sep="\n", file=sys.stderr)
    else:
        traceback.print_exception(error)


def _first_batch(batch: Any, trainer: Guarded, tracked: bool) -> str:
    if batch is None:
        return "There is none."
    if tracked:
        return f'{WHY_LEFT_OUT} To see the batch, check with report_to="none" and start no tracker.'
    return _render(batch, trainer)


def _render(batch: Any, trainer: Guarded) -> str:
    from ..data.batches import rows_of
    from ..data.rendering import render_batch, render_targets
    from ..upstream.kinds import tokenizer_of
    from ..upstream.transformers import language_model
    from ..upstream.trl import batch_formats

    try:
        if (prompts := batch_formats.prompts(batch)) is not None:
            lines = dict.fromkeys(f"prompt: {printable(str(prompt))}" for prompt in prompts)
            return "\n".join([*lines, "The completions are generated in training."])
        parts, tokenizer = batch_formats.labelled(batch), tokenizer_of(trainer)
        if (target := language_model.target(trainer.model)) not in (None, "next token") and "labels" in batch:
            return render_targets(batch, tokenizer, as_text=target in ("sequence", "masked token"))
        text = "\n".join(render_batch(part, tokenizer) for part in parts)
        if isinstance(batch, Mapping) and rows_of(parts[0]) is None:
            shapes = (f"{name} {list(value.shape)}" for name, value in batch.items() if hasattr(value, "shape"))
            text += f"\nNo label belongs to an input token, so none is marked. Its tensors: {', '.join(shapes)}."
        return text
    except Exception as error:
        return check_skipped("Decoding", error).message
