"""Mistakes in a PEFT configuration that PEFT accepts."""

import re
from collections.abc import Iterator
from difflib import SequenceMatcher
from typing import Any

from ...incidents import Incident, defaults, finding, quoted
from ...upstream import peft
from ...upstream.transformers import language_model
from ..base import Run
from ..extra_hooks import ModelCheck

_ALIKE = 0.8


class AdapterSetup(ModelCheck):
    name = "The check of the adapter's configuration"
    codes = defaults("adapter_misconfigured")

    def on_model(self, run: Run) -> Iterator[Incident]:
        if not (configs := peft.configs(run.model)):
            return
        if peft.is_wrapped_twice(run.model):
            yield finding(
                "adapter_misconfigured",
                "the model is wrapped twice, a PeftModel inside a PeftModel. The adapter is saved under nested names, "
                "which a load on the base model ignores.\nCall get_peft_model once, and then pass no peft_config to "
                "the trainer. To go on from an adapter, use PeftModel.from_pretrained(..., is_trainable=True).",
                cause="wrapped_twice",
            )
        modules = peft.module_names(run.model)
        for setting in ("target_modules", "modules_to_save"):
            lists = (getattr(each, setting, None) for each in configs.values())
            for target in sorted({name for each in lists if each and not isinstance(each, str) for name in each}):
                yield from _unmatched(setting, target, modules)
        yield from _one_side(run.model)


def _unmatched(setting: str, target: str, modules: dict[str, bool]) -> Iterator[Incident]:
    boundary = "." if setting == "target_modules" else ""  # PEFT matches the others by any ending
    if any(f".{name}".endswith(boundary + target) for name in modules) or not (meant := _meant(target, modules)):
        return
    leaf = target.rpartition(".")[2]
    # In a dotted name, the part that is wrong is the one that this model does not have.
    parts = {part for name in modules for part in name.split(".")}
    foreign = [part for part in target.split(".") if part not in parts] or [leaf]
    serves_others = all(each.isdigit() or peft.is_a_module_elsewhere(each) for each in foreign)
    if serves_others and all(wrapped for name, wrapped in modules.items() if name.endswith(tuple(meant))):
        return
    yield finding(
        "adapter_misconfigured",
        f"{quoted(target)} in {setting} matches no module, so nothing is trained for it.\n"
        f"Did you mean {' and '.join(map(quoted, meant))}?",
        severity="info" if serves_others else None,
        cause=setting,
        target=target,
        suggestions=meant,
    )


def _meant(target: str, modules: dict[str, bool]) -> list[str]:
    """The names that were run together for want of a comma, or else the most similar one that is not yet wrapped."""
    depth = target.count(".") + 1
    endings = {".".join(name.split(".")[-depth:]): wrapped for name, wrapped in modules.items() if name}
    known = "|".join(map(re.escape, sorted((each for each in endings if not each.isdigit()), key=len, reverse=True)))
    if re.fullmatch(rf"(?:[\s,]*(?:{known}))+[\s,]*", target):
        return re.findall(known, target)
    scores = {name: SequenceMatcher(None, target.lower(), name.lower()).ratio() for name in endings}
    near = [name for name, score in scores.items() if score >= _ALIKE]
    return sorted(near, key=lambda name: (endings[name], -scores[name]))[:1]


def _one_side(model: Any) -> Iterator[Incident]:
    base = language_model.base_model(model)
    sides = language_model.embedding(model), language_model.output_layer(model)
    inner = [getattr(peft.original(each), "weight", None) for each in sides]
    if inner[0] is None or inner[0] is not inner[1] or peft.is_wrapper(sides[0]) == peft.is_wrapper(sides[1]):
        return
    adapted, other = sorted(sides, key=peft.is_wrapper, reverse=True)
    if adapted is None or peft.trained_rows(adapted) is not None:
        return
    names = {module: name.rpartition(".")[2] for name, module in base.named_modules()}
    yield finding(
        "adapter_misconfigured",
        f"{names[adapted]} is adapted and {names.get(other)} is not, although the two share their weights. Merging "
        "the adapter, or loading the merged model, ties them again and gives a model that was never trained.\n"
        "Name both, with ensure_weight_tying=True where PEFT has it, or load the model with tie_word_embeddings=False.",
        cause="tied_embeddings",
        module=names[adapted],
    )
