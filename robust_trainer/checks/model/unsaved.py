"""Names, before the first step, the weights that will be trained and that a saved model will not give back."""

from collections.abc import Collection, Iterator, Mapping

import torch
from torch import nn

from ...incidents import NAMED, Incident, defaults
from ...runtime.text import listed
from ...upstream import engines, peft, user_code
from ...upstream.torch import optimizer
from ...upstream.torch.tensors import aliases, all_weights, identity
from ...upstream.transformers import loading, saving
from ...upstream.transformers.language_model import without_wrappers
from ...weights.changed_base import changed_base, is_left_to_loader
from ...weights.proof import UNSAVED_FILE, irreplaceable
from ..base import Run
from ..extra_hooks import ModelCheck

HOW_TO_REBUILD = (
    "Make the configuration match the model, or build the model as the script does and load the weights into it."
)
HOW_TO_PUBLISH_BASE = (
    "Before training, set init_lora_weights=True in the adapter's config and save the adapter. Save the base with "
    "model.unload().save_pretrained(...), and load the adapter on that, to train and to use it."
)
_MOST_MODULES = 8  # in a remedy


class Unsaved(ModelCheck):
    """Looks for trained weights that are outside the adapter, the configuration's architecture, or the model."""

    name = "The search for weights that will not be saved"
    codes = defaults("weights_not_saved")

    def on_model(self, run: Run) -> Iterator[Incident]:
        model = without_wrappers(run.model)
        weights = all_weights(model)
        needed = irreplaceable(run.trainer, weights)
        if peft.configs(model):
            yield from _outside_adapter(run, model, weights, needed)
            yield from _changed_base(run, model, weights, needed)
        elif misfits := loading.misfits(model, weights, needed):
            name, how = next(iter(misfits.items()))
            message = f"from_pretrained will build a model from config.json, and {name} {how}.\n{HOW_TO_REBUILD}"
            finding = run.finding("weights_not_saved", message, cause="architecture", weights=[*misfits][:NAMED])
            yield finding.with_severity("info")
        if not run.engine.takes_model_apart and (outside := optimizer.outside_weights(run.trainer)):
            message = (
                f"the optimizer trains {len(outside)} parameters that are not in the model, and no save holds them.\n"
                "If they are needed after a resume or at inference, make them attributes of the model."
            )
            yield run.finding("weights_not_saved", message, cause="outside", weights=[]).with_severity("info")


def _outside_adapter(
    run: Run, model: nn.Module, weights: Mapping[str, torch.Tensor], needed: list[str]
) -> Iterator[Incident]:
    saved = set(map(identity, peft.saved_weights(model, weights)))
    first_names = {identity(weights[name]): name for name in reversed(needed)}  # tied weights have several
    names = [name for key, name in reversed(first_names.items()) if key not in saved]
    if not names:
        return
    what = "was newly initialised, and the adapter will depend on it"
    if any(weights[name].requires_grad for name in names):
        what = "will be trained"
    finding = run.finding(
        "weights_not_saved",
        f"only the adapter will be saved, and it leaves out what {what}: {listed([*map(peft.short_name, names)])}. "
        f"A loaded model will have other values there.\n{how_to_save(model, names)}",
        cause="adapter",
        weights=names[:NAMED],
    )
    may_save_them = saving.has_own_writer(run.trainer) or user_code.has_callback(run.trainer, "on_save")
    yield finding.with_severity("info") if may_save_them else finding


def _changed_base(
    run: Run, model: nn.Module, weights: Mapping[str, torch.Tensor], needed: list[str]
) -> Iterator[Incident]:
    """Only `check()` compares the base with its files. A run does that when it saves the model."""
    rewritten = peft.rewritten_weights(model)
    names = list(rewritten)
    if run.is_preview and not run.engine.sharded and not names:
        saved = {*map(identity, peft.saved_weights(model, weights)), *(identity(weights[name]) for name in needed)}
        names = changed_base(model, {name: each for name, each in weights.items() if identity(each) not in saved})
    if not names:
        return
    inits = set(rewritten.values())
    is_repeatable = bool(inits) and all(map(peft.is_repeatable, inits))
    can_keep = engines.PROOF in run.engine.features and not engines.may_not_gather_frozen(run.engine)
    remedy = "Leave GuardConfig.mend on, and save with trainer.save_model." if can_keep else HOW_TO_PUBLISH_BASE
    if is_repeatable:
        remedy = "Load it with PeftModel.from_pretrained on the unquantized base, which makes the same change again."
    finding = run.finding(
        "weights_not_saved",
        f"only the adapter will be saved, and {what_changed_base(inits)} has changed the base under it: "
        f"{listed([*map(peft.short_name, names)])}.\n{remedy}",
        cause="base",
        weights=names[:NAMED],
    )
    if run.config.mend and can_keep and not is_left_to_loader(model, weights):
        yield finding.as_mended(
            f"trainer.save_model keeps those weights in {UNSAVED_FILE}, and says how to load them. Checkpoints do not "
            "hold them, so call set_seed before you build a model that you may want to resume."
        )
    else:
        yield finding.with_severity("info") if is_repeatable else finding


def what_changed_base(inits: Collection[str]) -> str:
    """The subject of a sentence about a base that was changed, given the `init_lora_weights` that do so."""
    return " and ".join(f"init_lora_weights={init!r}" for init in sorted(inits)) or "the script"


def how_to_save(model: nn.Module, names: list[str]) -> str:
    """The remedy that has the weights of these names saved, and trains no others."""
    model = without_wrappers(model)
    paths = {peft.short_name(name).rpartition(".")[0] for name in names}
    modules = peft.module_names(model)
    entries = [_entry_for(path, paths, modules) for path in sorted(paths)]
    distinct = list(dict.fromkeys(entries))
    if None in entries or len(distinct) > _MOST_MODULES or not _are_whole_modules(model, names, paths):
        return (
            f"modules_to_save cannot name just these. Save with trainer.save_model, which keeps them in {UNSAVED_FILE} "
            "and says how to load them."
        )
    settings = [getattr(config, "modules_to_save", None) or () for config in peft.configs(model).values()]
    present = [name for setting in settings for name in setting]
    return f"Set modules_to_save={list(dict.fromkeys([*present, *distinct]))} in the PEFT config."


def _entry_for(path: str, wanted: set[str], modules: Mapping[str, bool]) -> str | None:
    """The shortest ending of `path` that matches only `wanted` modules. PEFT takes each whose name ends with it."""
    if modules.get(path, True):  # it has an adapter, or is a part of one
        return None
    parts = path.split(".")
    endings = (".".join(parts[start:]) for start in reversed(range(len(parts))) if not parts[start].isdigit())
    for ending in endings:
        if all(name in wanted for name in modules if name.endswith(ending)):
            return ending
    return None


def _are_whole_modules(model: nn.Module, names: list[str], paths: set[str]) -> bool:
    """Whether the modules hold no other parameter, which PEFT would unfreeze, and no tied one, which it would untie.

    Of a module that has learnt only in its buffers, as BatchNorm does, there is no other way to save them.
    """
    ties = aliases(all_weights(model))
    if any(len(ties.get(name, ())) > 1 for name in names):
        return False
    parameters = {peft.short_name(name) for name, _ in model.named_parameters()}
    wanted = parameters & {*map(peft.short_name, names)}
    prefixes = tuple(f"{path}." for path in paths if any(name.rpartition(".")[0] == path for name in wanted))
    return all(name in wanted for name in parameters if name.startswith(prefixes))
