"""Names, before the first step, the weights that will be trained and that a saved model will not give back."""

from collections.abc import Iterator, Mapping

import torch
from torch import nn

from ...incidents import NAMED, Incident, defaults
from ...runtime.text import listed
from ...upstream import peft, user_code
from ...upstream.torch import optimizer
from ...upstream.torch.tensors import all_weights, identity
from ...upstream.transformers import loading, saving
from ...upstream.transformers.language_model import without_wrappers
from ...weights.proof import irreplaceable
from ..base import Run
from ..extra_hooks import ModelCheck

HOW_TO_REBUILD = (
    "Make the configuration match the model, or build the model as the script does and load the weights into it."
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
        f"A loaded model will have other values there.\n{how_to_save(names)}.",
        cause="adapter",
        weights=names[:NAMED],
    )
    may_save_them = saving.has_own_writer(run.trainer) or user_code.has_callback(run.trainer, "on_save")
    yield finding.with_severity("info") if may_save_them else finding


def how_to_save(names: list[str]) -> str:
    """The remedy that has PEFT save the weights of these names."""
    modules = []
    for name in names:
        path = peft.short_name(name).rpartition(".")[0]
        ending = path.rpartition(".")[2]
        modules.append(path if ending.isdigit() else ending)  # a number alone would match in every list of layers
    distinct = list(dict.fromkeys(modules))
    return f"Add modules_to_save={distinct[:_MOST_MODULES]} to the PEFT config, or set its task_type for a head"
