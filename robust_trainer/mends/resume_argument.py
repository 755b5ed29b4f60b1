"""Hands `args.resume_from_checkpoint` to `train()`. Upstream reads it only there, and would start at step 0.

Scripts also use that argument for weights that they load themselves, and share one `args` among several runs. Such a
run is meant to start anew, and is left to.

The run still starts at step 0 if `train()` gets `False`, in a trial of a search, or if these arguments have had a run
before. So it does, with a warning, if no complete checkpoint is there, if the script has loaded its weights itself, or
if it leaves no step to take.
"""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from ..checks.training.settings import resume_argument_ignored
from ..guard.context import Context
from ..incidents import Incident
from ..runtime.randomness import undisturbed
from ..upstream import peft
from ..upstream.torch.tensors import all_weights
from ..upstream.transformers import layout
from ..upstream.transformers.language_model import base_model, without_wrappers
from ..upstream.transformers.seams import Args, Argument, Kwargs
from ..weights.compare import Comparer

_USED: WeakValueDictionary[int, Any] = WeakValueDictionary()  # the arguments that have had a run, by their ids


def passed_on(context: Context, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
    """The arguments of `train()`, with the checkpoint that only the training arguments name. For all ranks."""
    training_args = context.trainer.args
    is_told = Argument.RESUME.of(args, kwargs) is not None or Argument.SEARCH_TRIAL.of(args, kwargs) is not None
    checkpoint = None
    if not is_told and _is_asked(context):
        checkpoint, incident = context.ranks.from_first(_decide(context) if context.ranks.rank == 0 else (None, None))
        if incident:
            context.journal.record(incident)
    _USED[id(training_args)] = training_args
    if checkpoint is None:
        return args, kwargs
    return Argument.RESUME.replaced(checkpoint, args, kwargs)


def preview(context: Context) -> list[Incident]:
    """The note of the mend, if a `train()` without arguments would make it."""
    if not _is_asked(context):
        return []
    _, incident = _decide(context)
    return [incident] if incident.is_mended else []


def _is_asked(context: Context) -> bool:
    """Whether the arguments ask for a resume, and no earlier run has dealt with that."""
    args = context.trainer.args
    asked = args.resume_from_checkpoint
    return bool(asked) and str(asked).lower() not in ("false", "none") and id(args) not in _USED


def _decide(context: Context) -> tuple[str | bool | None, Incident]:
    """What `train()` is to be given, if anything, and what there is to say."""
    asked = str(context.trainer.args.resume_from_checkpoint)
    path = Path(asked)
    means_newest = asked.lower() == "true" or path.resolve() == context.output_dir.resolve()
    in_output_dir = layout.checkpoints(context.output_dir)
    candidates = in_output_dir if means_newest else [path]
    checkpoint = next(filter(_is_complete, candidates), None)
    if checkpoint is None:
        remedy = "No complete checkpoint is there. To resume, name the folder of one."
        incident = resume_argument_ignored(asked, remedy)
        is_first_start = not in_output_dir and (means_newest or not path.is_dir())  # of a job that is queued again
        return None, replace(incident, severity="info") if is_first_start else incident

    value = True if means_newest else asked
    remedy = f"To go on from it, call trainer.train(resume_from_checkpoint={value!r}). To start anew, pass False."
    if not context.config.mend:
        return None, resume_argument_ignored(asked, remedy)
    if doubt := _why_start_may_be_meant(context, checkpoint):
        return None, resume_argument_ignored(asked, f"{doubt}. {remedy}")
    how = f"train() is given resume_from_checkpoint={value!r}, unless the script gives it another value. Nothing to do."
    return value, resume_argument_ignored(asked, remedy).as_mended(how)


def _is_complete(path: Path) -> bool:
    with suppress(OSError):
        return path.is_dir() and not layout.defect(path)
    return False


def _why_start_may_be_meant(context: Context, checkpoint: Path) -> str:
    """What suggests that the script does not want to go on from this checkpoint; empty if nothing does."""
    args = context.trainer.args
    try:
        state = layout.read_json(checkpoint / layout.TRAINER_STATE)
        if args.max_steps > 0:
            has_finished = state["global_step"] >= args.max_steps
        else:
            has_finished = state["epoch"] >= args.num_train_epochs
        if has_finished:
            return "That checkpoint leaves no step to take"
        with undisturbed(args.device):
            return _how_weights_relate(context, checkpoint)
    except Exception:  # the script runs under stock, so a checkpoint that cannot be read must not end it
        return "That checkpoint could not be compared with this run"


def _how_weights_relate(context: Context, checkpoint: Path) -> str:
    loaded_already = "The script has loaded its weights itself, but not its step or its optimizer"
    model = without_wrappers(context.trainer.model)
    origin = getattr(getattr(base_model(model), "config", None), "name_or_path", None)
    if origin and Path(origin).resolve() == checkpoint.resolve():
        return loaded_already
    comparer = Comparer(live=all_weights(model), whole={}, is_sharded=False)
    if peft.configs(model):
        comparison = comparer.compare_adapters(model, checkpoint)
    else:
        comparison = comparer.compare_model(model, checkpoint)
    is_other_kind = not comparison.files and (layout.weight_files(checkpoint) or layout.adapter_files(checkpoint))
    if comparison.strays or (is_other_kind and not context.engine.takes_model_apart):
        return "That checkpoint has weights for which this model has no place"
    if comparison.intact and not comparison.altered and not context.engine.sharded:
        return loaded_already
    return ""
