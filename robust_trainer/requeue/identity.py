"""Describes a job as `train()` finds it, by digests that each checkpoint keeps.

Two attempts are the same job if all these parts are equal, and their first results are too. Each part is named by a
phrase that can be followed by "has changed".
"""

import dataclasses
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from ..guard.context import Context, Job
from ..runtime.randomness import undisturbed
from ..runtime.text import listed
from ..upstream import user_code
from ..upstream.kinds import Trainer
from ..upstream.transformers import training_step
from . import digests, source, starting_model, training_set, variables
from .digests import Unknown

WEIGHTS = "the model's starting state"
_DATA = "the training set"
_GUARD_SETTINGS = ("mend", "on_non_finite", "on_spike", "max_rollbacks")  # the others change no weight
_FUNCTIONS = ("compute_loss_func", "data_collator", "rollout_func")


def describe(context: Context) -> Job:
    """The first rank's parts, with the data of all ranks. Every rank must call this, and all get the same."""
    with undisturbed(context.ranks.device):
        everyones = context.ranks.gather(_own_share(context))
    if doubt := next((each.doubt for each in everyones if each.doubt), ""):
        return Job(doubt=doubt)
    data = digests.of_settings([each.parts[_DATA] for each in everyones])
    return Job(parts=everyones[0].parts | {_DATA: data})


def difference(saved: dict[str, str], now: dict[str, str]) -> str:
    """What has changed between two descriptions, as a clause; empty if nothing has."""
    changed = [name for name in now | saved if saved.get(name) != now.get(name)]
    if not changed:
        return ""
    clause = f"{listed(changed)} {'has' if len(changed) == 1 else 'have'} changed"
    if changed == [WEIGHTS]:
        clause += " (if the script draws weights at random, call set_seed before it builds the model)"
    return clause


def _own_share(context: Context) -> Job:
    try:
        parts = {_DATA: training_set.digest(context.trainer.train_dataset)}
        if context.ranks.rank == 0:
            parts |= dict(_other_parts(context))
    except Unknown as unknown:
        return Job(doubt=str(unknown))
    except Exception as error:  # a script may hand the trainer any object, and it runs under stock all the same
        return Job(doubt=f"this job could not be described ({type(error).__name__})")
    return Job(parts=parts)


def _other_parts(context: Context) -> Iterator[tuple[str, str]]:
    trainer = context.trainer
    for name, value in _arguments(context).items():
        yield f"the argument {name}", digests.of_settings(value)
    yield "the command line", digests.of_settings(source.command_line())
    for name, digest in source.own_modules().items():
        yield "the script" if name == "__main__" else f"the module {name}", digest

    models = starting_model.models(trainer)
    weights = [starting_model.weights_digest(model, context.memory.was_seeded) for model in models]
    yield WEIGHTS, digests.of_settings(weights)
    yield "the model's configuration", digests.of_settings(list(map(starting_model.settings_digest, models)))
    yield "the optimizer", digests.of_settings(_optimizer(trainer))
    yield "the collator", digests.of_settings(_plain_attributes(trainer.data_collator))
    for label, function in _own_functions(trainer).items():
        for path, value in variables.read_by(function, label).items():
            if of_value := _digest_of_variable(value):
                yield f"the variable {path}", of_value


def _arguments(context: Context) -> dict[str, Any]:
    args = context.trainer.args
    names = {each.name for each in dataclasses.fields(args)} - source.NAMES_OF_A_LAUNCH - {"output_dir"}
    values = {name: getattr(args, name, None) for name in sorted(names)}
    if context.trainer.is_deepspeed_enabled:  # the argument may be a path
        values["deepspeed"] = context.trainer.accelerator.state.deepspeed_plugin.deepspeed_config
    guard = {name: getattr(context.config, name) for name in _GUARD_SETTINGS}
    return values | guard | {"world_size": args.world_size}


def _optimizer(trainer: Trainer) -> list[Any]:
    """The optimizer and the schedule that the script has passed. Those that upstream makes follow from `args`."""
    groups = getattr(trainer.optimizer, "param_groups", ())
    return [
        [type(trainer.optimizer), trainer.optimizer_cls_and_kwargs],
        [group | {"params": len(group["params"])} for group in groups],
        _plain_attributes(trainer.lr_scheduler),
        [getattr(each, "keywords", None) for each in getattr(trainer.lr_scheduler, "lr_lambdas", ())],
    ]


def _plain_attributes(owner: Any) -> list[Any]:
    attributes = getattr(owner, "__dict__", {})
    return [type(owner), {name: value for name, value in attributes.items() if type(value) in (bool, int, float)}]


def _own_functions(trainer: Trainer) -> dict[str, Any]:
    """The code that decides the updates. `variables` passes over what is a library's."""
    functions = {
        name: getattr(trainer, name) for name in training_step.DECIDING_METHODS if user_code.overrides(trainer, name)
    }
    functions |= {name: getattr(trainer, name, None) for name in _FUNCTIONS}
    for name, owner in (("reward_funcs", trainer), ("lr_lambdas", trainer.lr_scheduler)):
        functions |= {f"{name}[{place}]": each for place, each in enumerate(getattr(owner, name, ()))}
    one_of_each_class = {type(module): module for module in trainer.model.modules()}
    functions |= {cls.__name__: each for cls, each in one_of_each_class.items() if user_code.is_users(cls.forward)}
    return {name: function for name, function in functions.items() if function is not None}


def _digest_of_variable(value: Any) -> str | None:
    """Of plain data only. A string with a digit may be a name of this launch, and is left to the first results."""
    if isinstance(value, str) and re.search(r"\d", value):
        return None
    if isinstance(value, set | frozenset):
        return digests.of_settings(value)
    with suppress(Unknown, OverflowError, RecursionError):
        return digests.of_values(value, _refuse)
    return None


def _refuse(value: Any) -> Any:
    raise Unknown
