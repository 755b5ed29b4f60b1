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
from ..incidents import Incident
from ..messages.check_skipped import check_skipped
from ..runtime.text import printable
from ..upstream.transformers.trackers import has_tracker_callback, has_tracker_run

if TYPE_CHECKING:
    from ..guard.mixin import Guarded


def stop_at_train(trainer: Guarded, rehearse: bool = False) -> None:
    """Has every way into training vet the job and exit: `train`, upstream's loop, and the optimizer's step."""
    from torch.optim.optimizer import register_optimizer_step_pre_hook

    from ..upstream.transformers.schedule import TRAINING_METHODS

    def before_step(optimizer: Any, *_: Any) -> None:
        own = getattr(trainer, "optimizer", None)
        if optimizer in (own, getattr(own, "optimizer", None)):
            _vet_and_exit(trainer, rehearse)

    for name in TRAINING_METHODS:
        setattr(type(trainer), name, _StoppingMethod(rehearse))
    register_optimizer_step_pre_hook(before_step)


class _StoppingMethod:
    """Takes a method's place in the trainer's class, and keeps it if a constructor assigns one, as Unsloth's does."""

    def __init__(self, rehearse: bool) -> None:
        self._rehearse = rehearse

    def __get__(self, trainer: Guarded | None, owner: type | None = None) -> Callable[..., NoReturn]:
        def train(stopped: Guarded, /, *_: Any, **__: Any) -> NoReturn:
            _vet_and_exit(stopped, self._rehearse)

        return train if trainer is None else MethodType(train, trainer)

    def __set__(self, trainer: Guarded, value: Any) -> None:
        pass


def _vet_and_exit(trainer: Guarded, rehearse: bool) -> NoReturn:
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
    from ..guard.mixin import preview
    from ..preflight import first_loss
    from ..runtime.ranks import Ranks

    if not trainer.guard.enabled:
        print("robust-trainer run: the guard is off, so nothing was checked. Turn `enabled` on.", file=sys.stderr)
        return 1
    found = preview(trainer, rehearse)
    ranks = Ranks(trainer.args.device, distributed=trainer.args.world_size > 1)
    tracked = ranks.any(has_tracker_callback(trainer) or has_tracker_run())
    if tracked:
        found = [without_data(incident) for incident in found]
    batch = None
    crashed = False
    try:
        batch = next(iter(trainer.get_train_dataloader()), None)
    except Exception as error:  # as training would; the findings may well say why
        _print_exception(error, tracked)
        crashed = True
    distinct = {str(incident): incident for of_rank in ranks.gather(found) for incident in of_rank}
    incidents = list(distinct.values())
    crashed = ranks.any(crashed)
    if trainer.accelerator.is_main_process:
        _print_section("\nData", _data_summary(incidents, trainer.train_dataset))
        _print_section("First batch", _first_batch(batch, trainer, tracked))
        if not rehearse and (loss := first_loss.of_batch_in_words(trainer, batch)):
            _print_section("First loss", loss)
        for incident in found:
            if incident.is_a("rehearsal"):
                _print_section("Rehearsal", incident.message)
        others = [incident for incident in incidents if not _has_own_section(incident)]
        print(findings(others, crashed=crashed), flush=True)
    ranks.any(False)  # a launcher kills the other ranks when one exits with an error, so all wait for the report
    return 1 if crashed or _alarm_codes(incidents) else 0


def findings(incidents: Sequence[Incident], *, crashed: bool = False) -> str:
    """The last section of the report: the incidents, then the verdict. `crashed` says that the dataloader raised."""
    reasons = _alarm_codes(incidents)
    if crashed:
        reasons.append("the dataloader raised the exception above")
    lines = [str(incident) for incident in incidents] or ["None."]
    verdict = f"Check failed: {', '.join(reasons)}." if reasons else "Check passed."
    return "\n".join(["Findings", *lines, "", verdict])


def _print_section(title: str, text: str) -> None:
    print(f"{title}\n{text}\n")


def _has_own_section(incident: Incident) -> bool:
    return incident.is_a("data_summary", "rehearsal") and incident.severity == "info"


def _alarm_codes(incidents: Sequence[Incident]) -> list[str]:
    return list(dict.fromkeys(incident.code for incident in incidents if incident.severity != "info"))


def _data_summary(incidents: Sequence[Incident], dataset: Any) -> str:
    """Rows that are only made as they are read, and prompts, have no more than a count."""
    if summaries := [incident.message for incident in incidents if incident.is_a("data_summary")]:
        return "\n".join(summaries)
    if isinstance(dataset, Sized):
        return f"the training set: {len(dataset):,} rows."
    return "Its size is not known."


def _print_exception(error: Exception, tracked: bool) -> None:
    """A tracker may take the console, and the text of an exception may quote the dataset."""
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
    """The batch as text, with its supervised tokens marked."""
    from ..data.batches import rows_of
    from ..data.rendering import render_batch, render_targets
    from ..upstream.kinds import tokenizer_of
    from ..upstream.transformers import language_model
    from ..upstream.trl import batch_formats

    try:
        if (prompts := batch_formats.prompts(batch)) is not None:
            lines = dict.fromkeys(f"prompt: {printable(str(prompt))}" for prompt in prompts)
            return "\n".join([*lines, "The completions are generated in training."])
        parts = batch_formats.labelled(batch)
        tokenizer = tokenizer_of(trainer)
        target = language_model.target(trainer.model)
        if target not in (None, "next token") and "labels" in batch:
            return render_targets(batch, tokenizer, as_text=target in ("sequence", "masked token"))
        text = "\n".join(render_batch(part, tokenizer) for part in parts)
        if isinstance(batch, Mapping) and rows_of(parts[0]) is None:
            shapes = (f"{name} {list(value.shape)}" for name, value in batch.items() if hasattr(value, "shape"))
            text += f"\nNo label belongs to an input token, so none is marked. Its tensors: {', '.join(shapes)}."
        return text
    except Exception as error:
        return check_skipped("Decoding", error).message
