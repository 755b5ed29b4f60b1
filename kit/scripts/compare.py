"""Composes the script of a seed, runs it under stock and guarded, and says how the two differ."""

import contextlib
import functools
import hashlib
import io
import json
import os
import random
import tempfile
import warnings
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch

import kit
from kit.faults import GUARD_KEYS, TIMINGS, stop_at
from robust_trainer import GuardConfig
from robust_trainer.upstream.versions import TRANSFORMERS_5

from . import models, settings
from .draft import STEPS, Draft
from .edits import EDITS

GUARD_FILES = (
    "incidents.jsonl",
    "robust_trainer_state.json",
    "_robust_trainer_status.json",
    "_robust_trainer_log.jsonl",
    "_robust_trainer_replies.json",
)


class Script(NamedTuple):
    task: str
    family: str
    adapter: str | None
    dataset: str
    edits: list[str]
    optimizer: str
    stepping: str
    overrides: list[str]
    on_instance: bool
    saving: str
    evaluation: str
    resumes: bool
    ending: str


def compose(seed):
    """The first script of this seed that avoids what stock is known to get wrong without a word."""
    rng = random.Random(seed)

    def one(options):
        return rng.choice(list(options))

    while True:
        script = Script(
            task=(task := one(models.TASKS)),
            family=one(models.SIZES),
            adapter=one([None] * 8 + list(models.ADAPTERS)),
            dataset=one(models.DATASETS if task in ("lm", "classifier", "seq2seq") else ["table", "shuffled"]),
            edits=rng.sample(list(EDITS), one([0, 1, 1, 2, 3])),
            optimizer=one(settings.OPTIMIZERS),
            stepping=one(settings.STEPPING),
            overrides=rng.sample(list(settings.OVERRIDES), one([0, 0, 1, 2])),
            on_instance=rng.random() < 0.3,
            saving=one(settings.SAVING),
            evaluation=one(settings.EVALUATION),
            resumes=rng.random() < 0.4,
            ending=one(settings.ENDINGS),
        )
        loads = script.resumes or script.evaluation.startswith("best")
        if loads and (
            script.family == "mixtral" or script.adapter == "p-tuning"
        ):  # stock loses the experts, the encoder
            continue
        if not loads or script.saving not in ("never", "by epoch"):
            return script


def build(script, stock):
    draft = Draft()
    models.task(draft, script.task, script.family)
    if script.adapter:
        models.adapter(draft, script.adapter, script.task)
    settings.OPTIMIZERS[script.optimizer](draft)
    settings.STEPPING[script.stepping](draft)
    for name in script.edits:
        EDITS[name](draft)
    methods = {name: each for override in script.overrides for name, each in settings.OVERRIDES[override].items()}
    base = kit.trainer_class(draft.kind, stock)
    overridden = {} if script.on_instance else {name: _method(base, name, each) for name, each in methods.items()}
    trainer = kit.make(
        draft.kind,
        cls=type("Mine", (base,), overridden),
        model=draft.model,
        data=models.DATASETS[script.dataset](draft.data),
        init=draft.init | {"eval_dataset": draft.eval_data},
        max_steps=STEPS,
        **draft.arguments | settings.SAVING[script.saving] | settings.EVALUATION[script.evaluation],
    )
    for name, each in methods.items() if script.on_instance else ():
        setattr(trainer, name, functools.partial(each, getattr(trainer, name), trainer))
    if script.task in ("classifier", "seq2seq"):  # newer releases would add up these models' means
        trainer.loss_is_scaled_for_ga = False
    for prepare in draft.prepare:
        prepare(trainer)
    if script.resumes or script.evaluation.startswith("best"):
        # These change what a checkpoint holds, so that loading one really does lose something.
        reshaping = {"prune_then_make_it_permanent", "fake_quantization", "mask_of_infinities", "averaged_copy"}
        lossy = (
            script.saving == "model only" or reshaping & {*script.edits} or "buffer_that_comes_and_goes" in script.edits
        )
        draft.excused |= {"resume_incomplete"} if lossy else set()
    draft.excused |= {"best_model_wrong"} if script.evaluation == "best is first" else set()  # the highest loss
    renaming = {"prune_then_make_it_permanent", "parametrize_for_a_while"}
    if "export_in_the_run" in script.edits and renaming & {*script.edits}:  # from_pretrained would miss that weight
        draft.excused.add("saved_model_differs")
    # Recomputation drops the cache that carries a prefix, and the default of older releases cuts all adapters off.
    if (
        script.adapter
        and script.stepping == "recomputation"
        and (script.adapter == "prefix tuning" or not TRANSFORMERS_5)
    ):
        draft.excused.add("weights_without_gradient")
    return trainer, draft.excused


def _method(base, name, override):
    def method(self, *args, **kwargs):
        return override(getattr(base, name).__get__(self), self, *args, **kwargs)

    return method


def run(script, stock, mend=True):
    """What the script leaves behind, and the warnings that it does not deserve.

    A resume that has been mended differs from stock's on purpose, so such a script is run again without mends.
    """
    trainers = []
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.chdir(folder),
        mock.patch.dict(os.environ),
        warnings.catch_warnings(action="ignore"),
        contextlib.redirect_stdout(io.StringIO()),
    ):
        for resume in (None, True)[: 1 + script.resumes]:
            trainer, excused = build(script, stock)
            trainers.append(trainer)
            if not mend:
                trainer.guard = GuardConfig(mend=False)
                excused.add("resume_incomplete")
            if script.resumes and not resume:
                trainer.add_callback(stop_at(4))
            trainer.train(resume_from_checkpoint=resume)
        settings.ENDINGS[script.ending](trainer)
        files = [file for file in Path("out").rglob("*") if file.is_file() and file.name not in GUARD_FILES]
        left = {
            "weights": kit.weights(trainer),
            "optimizer": trainer.optimizer.state_dict(),
            "logs": _steady(trainer.state.log_history),
            "random state": (torch.get_rng_state(), random.getstate()),
            "folders": sorted(path.name for path in Path("out").glob("*/")),
            **{str(file): _content(file) for file in files},
        }
    if not stock and any(each.is_mended for each in kit.incidents(trainer, "resume_incomplete")):
        return run(script, stock, mend=False)
    if not any(row.get("grad_norm") for row in trainer.state.log_history):  # some parts cut off every gradient
        excused.add("weights_unchanged")
    alarms = [] if stock else [code for each in trainers for code in kit.alarms(each) if code not in excused]
    return left, alarms


def _steady(history):
    varying = GUARD_KEYS + TIMINGS
    return repr([{key: row[key] for key in row if not any(part in key for part in varying)} for row in history])


def _content(file):
    if file.name == "trainer_state.json":
        state = json.loads(file.read_text())
        return repr(state | {"log_history": _steady(state["log_history"])})
    if file.name in ("README.md", "training_args.bin", "adapter_config.json"):  # they hold times, and sets in any order
        return None
    if file.suffix in (".pt", ".pth"):
        return torch.load(file, weights_only=False) if file.suffix == ".pt" else None
    return hashlib.sha256(file.read_bytes()).hexdigest()


def compare(script):
    """`None` if stock does not finish the script soundly. Otherwise, how the guarded run differs."""
    try:
        theirs, _ = run(script, stock=True)
    except Exception:
        return None
    if any(each.isnan().any() for each in theirs["weights"].values()):
        return None
    try:
        ours, alarms = run(script, stock=False)
    except Exception as error:
        return [f"it raised {type(error).__name__}: {error}"]
    differing = [key for key in {**theirs, **ours} if not kit.same(theirs.get(key, "absent"), ours.get(key, "absent"))]
    return [f"{key} differs" for key in differing] + [f"it warned of {code}" for code in dict.fromkeys(alarms)]
