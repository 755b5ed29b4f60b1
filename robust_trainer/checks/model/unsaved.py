"""Names, before the first step, the weights that will be trained and that a saved model will not give back."""

from collections.abc import Iterator

from ...incidents import NAMED, Incident, defaults, finding, listed
from ...upstream import peft, user_code
from ...upstream.torch import optimizer
from ...upstream.torch.tensors import all_weights, identity
from ...upstream.transformers import loading, saving
from ...upstream.transformers.language_model import without_wrappers
from ...weights.proof import irreplaceable
from ..base import Run
from ..extra_hooks import ModelCheck

REBUILD = "Make the configuration match the model, or build the model as the script does and load the weights into it."


class Unsaved(ModelCheck):
    name = "The search for weights that will not be saved"
    codes = defaults("weights_not_saved")

    def on_model(self, run: Run) -> Iterator[Incident]:
        model = without_wrappers(run.model)
        weights = all_weights(model)
        needed = irreplaceable(run.trainer, weights)
        if peft.configs(model):
            kept = set(map(identity, peft.saved_weights(model, weights)))
            lost = {identity(weights[name]): name for name in reversed(needed) if identity(weights[name]) not in kept}
            if names := list(reversed(lost.values())):
                yield _left_out(run, names, any(weights[name].requires_grad for name in names))
        elif misfits := loading.misfits(model, weights, needed):
            name, how = next(iter(misfits.items()))
            message = f"from_pretrained will build a model from config.json, and {name} {how}.\n{REBUILD}"
            yield finding(
                "weights_not_saved", message, severity="info", cause="architecture", weights=[*misfits][:NAMED]
            )
        if not run.engine.takes_model_apart and (outside := optimizer.outside_weights(run.trainer)):
            message = (
                f"the optimizer trains {len(outside)} parameters that are not in the model, and no save holds them.\n"
                "If they are needed after a resume or at inference, make them attributes of the model."
            )
            yield finding("weights_not_saved", message, severity="info", cause="outside", weights=[])


def _left_out(run: Run, names: list[str], are_trained: bool) -> Incident:
    may_save_them = saving.has_own_writer(run.trainer) or user_code.has_callback(run.trainer, "on_save")
    what = "will be trained" if are_trained else "was newly initialised, and the adapter will depend on it"
    return finding(
        "weights_not_saved",
        f"only the adapter will be saved, and it leaves out what {what}: {listed([*map(peft.short_name, names)])}. "
        f"A loaded model will have other values there.\n{how_to_save(names)}.",
        severity="info" if may_save_them else None,
        cause="adapter",
        weights=names[:NAMED],
    )


def how_to_save(names: list[str]) -> str:
    modules = [peft.short_name(name).rpartition(".")[0] for name in names]
    endings = dict.fromkeys(each if each.rpartition(".")[2].isdigit() else each.rpartition(".")[2] for each in modules)
    return f"Add modules_to_save={list(endings)[:8]} to the PEFT config, or set its task_type for a head"
