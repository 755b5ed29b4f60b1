"""Breaks a script and launches it again in the same folder, under stock and guarded, and says what only stock kept.

The property: every checkpoint that stock keeps, we keep, unless we keep a later good one of the same run. Nothing here
asks the guard what a checkpoint is. Each launch signs the log, and the log in a checkpoint tells whose it is.
"""

import contextlib
import functools
import io
import itertools
import json
import logging
import os
import random
import signal
import sys
import tempfile
import traceback
import warnings
from pathlib import Path
from typing import NamedTuple

import kit
from kit.faults import On
from kit.mishaps import KEYBOARD_INTERRUPT, forked

from .compare import GUARD_FILES, build, compose, run
from .draft import STEPS

BROKEN_ON_PURPOSE = 3
EXIT_CODES = {
    "exception": BROKEN_ON_PURPOSE,
    "SIGINT": KEYBOARD_INTERRUPT,
    "SIGTERM": -signal.SIGTERM,
    "SIGHUP": -signal.SIGHUP,
}
# A rescue calls the script's own `_save_checkpoint`, and the guard does not undo what that deletes.
PRUNES_CHECKPOINTS = "slim older checkpoints"
EVENTS = ["step_begin", "forward", "pre_optimizer_step", "optimizer_step", "step_end", "log", "save"]


class Break(Exception):
    pass


class Launch(NamedTuple):
    """One start of a script. With a `cause`, it is broken at the first such `event` once `step` steps are done."""

    resumes: bool
    cause: str | None = None
    event: str = "step_end"
    step: int = 0


class Kept(NamedTuple):
    """A complete checkpoint. `run` is the launch that took its first step, and `writer` the one that saved it."""

    step: int
    run: int
    writer: int
    files: frozenset[str]


def compose_broken(seed):
    """A script that saves and can resume, and two to four launches of it. Only the last may be left unbroken."""
    rng = random.Random(seed)
    scripts = (compose(f"{seed}/{draw}") for draw in itertools.count())
    script = next(each for each in scripts if each.resumes and PRUNES_CHECKPOINTS not in each.overrides)
    events = list(EVENTS)
    if script.stepping == "accumulation":
        events += ["substep_end"] * 2
    if script.evaluation != "never":
        events += ["prediction_step", "evaluate"]

    launches = []
    for number in range(rng.randint(2, 4)):
        resumes = number > 0 and rng.random() < 0.5
        cause = rng.choice(list(EXIT_CODES))
        launches.append(Launch(resumes=resumes, cause=cause, event=rng.choice(events), step=rng.randrange(STEPS)))
    if rng.random() < 0.5:
        launches[-1] = Launch(resumes=launches[-1].resumes)
    return script, launches


def compare_broken(script, launches):
    """`None` if stock cannot run the script even unbroken. Otherwise what went wrong, up to the first such launch."""
    try:
        run(script, stock=True)  # it also imports what each forked launch would
    except Exception:
        return None
    _import_the_guard()
    with tempfile.TemporaryDirectory() as stock_folder, tempfile.TemporaryDirectory() as folder:
        continued = {}
        for number, launch in enumerate(launches):
            stock_error = _launch(script, launch, number, Path(stock_folder), stock=True)
            error = _launch(script, launch, number, Path(folder), stock=False)
            if error and not stock_error:
                return [f"launch {number} {error}"]
            with contextlib.suppress(FileNotFoundError):
                continued[number] = int(Path(folder, f"run-of-{number}").read_text())
            ours = kept_in(Path(folder, "out"))
            lost = [each for each in kept_in(Path(stock_folder, "out")) if not _is_covered(each, ours, continued)]
            if lost:
                return [f"after launch {number}, stock keeps {_words(lost)}, but we keep {_words(ours)}"]
    return []


def kept_in(folder):
    """The checkpoints whose `trainer_state.json`, which upstream writes last, is there."""
    kept = []
    for file in folder.glob("checkpoint-*/trainer_state.json"):
        state = json.loads(file.read_text())
        signatures = _signatures(state["log_history"])
        files = frozenset(each.name for each in file.parent.iterdir() if each.name not in GUARD_FILES)
        kept.append(Kept(step=state["global_step"], run=signatures[0], writer=signatures[-1], files=files))
    return sorted(kept)


def _is_covered(theirs, ours, continued):
    """Whether we have this checkpoint or a later one of its run, with all of the files.

    We keep more than stock, so our resume may go on with another run than stock's. What stock saves after such a
    resume is then matched by the run that we went on with, which `continued` gives for each launch.
    """
    runs = {theirs.run, continued.get(theirs.writer)}
    return any(each.run in runs and each.step >= theirs.step and each.files >= theirs.files for each in ours)


def _words(checkpoints):
    return ", ".join(f"checkpoint-{each.step} of run {each.run}" for each in checkpoints) or "nothing"


def _signatures(log_history):
    return [entry["launch"] for entry in log_history if "launch" in entry]


@functools.cache
def _import_the_guard():
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        kit.make(output_dir=folder, max_steps=1, save_strategy="steps").train()


def _launch(script, launch, number, folder, stock):
    """Runs one launch in a process of its own. Returns how it ended, unless it finished or ended by its break."""

    def job():
        os.chdir(folder)
        signal.signal(signal.SIGHUP, signal.SIG_DFL)  # `nohup` ignores it
        sys.stdout = io.StringIO()
        warnings.simplefilter("ignore")
        logging.disable(logging.ERROR)
        trainer, _ = build(script, stock)
        trainer.add_callback(On(train_begin=functools.partial(_sign, number)))
        if launch.cause:
            _plant_break(trainer, launch)
        try:
            trainer.train(resume_from_checkpoint=launch.resumes or None)
        except Break:
            sys.exit(BROKEN_ON_PURPOSE)
        except Exception:
            Path(f"error-of-{number}").write_text(traceback.format_exc(limit=-3))
            sys.exit(1)

    code = forked(job)
    if (error := folder / f"error-of-{number}").exists():
        return f"raised\n{error.read_text()}"
    expected = EXIT_CODES[launch.cause] if (folder / "broken").exists() else 0
    (folder / "broken").unlink(missing_ok=True)
    return None if code == expected else f"ended with {code}, where {expected} is expected"


def _sign(number, state, **_):
    state.log_history.append({"launch": number, "step": state.global_step})
    Path(f"run-of-{number}").write_text(str(_signatures(state.log_history)[0]))


def _plant_break(trainer, launch):
    def strike(*_, **__):
        is_due = trainer.is_in_train and trainer.state.global_step >= launch.step
        if not is_due or Path("broken").exists():
            return
        Path("broken").touch()
        if launch.cause == "exception":
            raise Break
        os.kill(os.getpid(), signal.Signals[launch.cause])

    if launch.event == "forward":
        trainer.model.register_forward_hook(strike)
    else:
        trainer.add_callback(On(**{launch.event: strike}))
