"""`run --check`: what a script's first `train()` does in place of training.

It ends the process on the spot. An exception would pass through the script's `except` and `finally` blocks and exit
handlers, which often save or upload the model, and here that would put an untrained model in place of a real one.
"""

from __future__ import annotations

import os
import sys
import traceback
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from ..incidents import Incident, check_skipped, printable, shorten


def stop_at_train(trainer: Any) -> None:
    """Has `trainer.train()` vet the job and exit. An instance attribute, so that no subclass's `train` runs first."""

    def train(*_: Any, **__: Any) -> NoReturn:
        code = 1
        try:
            code = _vet(trainer)
        except BaseException:
            traceback.print_exc()
        finally:
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(code)

    trainer.train = train


def findings(incidents: Sequence[Incident]) -> str:
    """The incidents, then the verdict."""
    alarms = _alarms(incidents)
    verdict = f"Check failed: {', '.join(alarms)}." if alarms else "Check passed."
    return "\n".join(["Findings", *(map(str, incidents) if incidents else ["None."]), "", verdict])


def _alarms(incidents: Sequence[Incident]) -> list[str]:
    return list(dict.fromkeys(incident.code for incident in incidents if incident.severity != "info"))


def _vet(trainer: Any) -> int:
    """Prints the report once, with the findings of all ranks, and returns the exit code of all ranks."""
    from accelerate.utils import gather_object

    if not trainer.guard.enabled:
        print("robust-trainer run: the guard is off, so nothing was checked. Turn `enabled` on.", file=sys.stderr)
        return 1
    found = trainer.check()
    batch = ""
    try:
        batch = _first_batch(trainer)
    except Exception as error:
        found.append(check_skipped("The preview of a batch", error))
    incidents = list({str(incident): incident for incident in gather_object(found)}.values())
    if trainer.accelerator.is_main_process:
        summary = "\n".join(each.message for each in incidents if each.code == "data_summary")
        others = [each for each in incidents if each.code != "data_summary" or each.severity != "info"]
        sections = [f"{title}\n{text}" for title, text in (("Data", summary), ("First batch", batch)) if text]
        print(*sections, findings(others), sep="\n\n", flush=True)
    trainer.accelerator.wait_for_everyone()  # a launcher kills the other ranks when one exits with an error
    return 1 if _alarms(incidents) else 0


def _first_batch(trainer: Any) -> str:
    from ..data.batches import render_batch

    batch = next(iter(trainer.get_train_dataloader()), None)
    if batch is None:
        return "There is none."
    if isinstance(batch, list) and all(isinstance(row, Mapping) and "prompt" in row for row in batch):
        prompts = dict.fromkeys(shorten(printable(str(row["prompt"])), 2000) for row in batch)
        return "\n".join([*(f"prompt: {prompt}" for prompt in prompts), "The completions are generated in training."])
    if isinstance(batch, Mapping) and "completion_mask" in batch and "input_ids" in batch and "labels" not in batch:
        batch = {**batch, "labels": batch["input_ids"].masked_fill(batch["completion_mask"] == 0, -100)}
    return render_batch(batch, trainer.processing_class)
