"""Finds mistakes in a PEFT configuration that PEFT accepts.

A target that matches nothing is a warning only if it nearly matches a module. One that other architectures use is a
note, because one list often serves several models.
"""

import re
from collections.abc import Iterator, Mapping
from difflib import SequenceMatcher
from typing import Any

from ...incidents import Incident, defaults
from ...runtime.text import quoted
from ...upstream import peft
from ...upstream.transformers import language_model, module_names
from ..base import Run
from ..extra_hooks import ModelCheck

_LEAST_SIMILARITY = 0.8  # of a misspelt name and the one that was meant
_HOW_TO_UNTIE = (  # a load with tie_word_embeddings=False finds no head in the files, and makes a random one
    "model.config.tie_word_embeddings = False; head = model.get_output_embeddings(); "
    "head.weight = torch.nn.Parameter(head.weight.detach().clone())"
)


class AdapterSetup(ModelCheck):
    """Looks for a model that is wrapped twice, names that match no module, and tied layers of which one is adapted."""

    name = "The check of the adapter's configuration"
    codes = defaults("adapter_misconfigured")

    def on_model(self, run: Run) -> Iterator[Incident]:
        configs = peft.configs(run.model)
        if not configs:
            return
        if peft.is_wrapped_twice(run.model):
            yield run.finding(
                "adapter_misconfigured",
                "the model is wrapped twice, a PeftModel inside a PeftModel. The adapter is saved under nested names, "
                "which a load on the base model ignores.\nCall get_peft_model once, and then pass no peft_config to "
                "the trainer. To go on from an adapter, use PeftModel.from_pretrained(..., is_trainable=True).",
                cause="wrapped_twice",
            )
        modules = peft.module_names(run.model)
        for setting in ("target_modules", "modules_to_save"):
            for target in _listed_names(configs, setting):
                yield from _unmatched_name(run, setting, target, modules)
        yield from _half_adapted_tie(run)


def _listed_names(configs: Mapping[str, Any], setting: str) -> list[str]:
    """The names that any adapter lists in this setting. A single string is a pattern, and no name."""
    names: set[str] = set()
    for config in configs.values():
        value = getattr(config, setting, None)
        if value and not isinstance(value, str):
            names.update(value)
    return sorted(names)


def _unmatched_name(run: Run, setting: str, target: str, modules: dict[str, bool]) -> Iterator[Incident]:
    """`modules` says for each of the model's modules whether PEFT has wrapped it."""
    ending = f".{target}" if setting == "target_modules" else target  # PEFT matches the others by any ending
    if any(f".{name}".endswith(ending) for name in modules):
        return
    suggestions = _suggestions(target, modules)
    if not suggestions:
        return
    serves_other_models = _serves_other_models(target, modules)
    if serves_other_models and all(wrapped for name, wrapped in modules.items() if name.endswith(tuple(suggestions))):
        return
    finding = run.finding(
        "adapter_misconfigured",
        f"{quoted(target)} in {setting} matches no module, so nothing is trained for it.\n"
        f"Did you mean {' and '.join(map(quoted, suggestions))}?",
        cause=setting,
        target=target,
        suggestions=suggestions,
    )
    yield finding.with_severity("info") if serves_other_models else finding


def _serves_other_models(target: str, modules: dict[str, bool]) -> bool:
    """Whether the name may be meant for another architecture, or for a deeper model."""
    own_parts = {part for name in modules for part in name.split(".")}
    parts = target.split(".")
    # In a dotted name, the part that is wrong is the one that this model does not have.
    wrong_parts = [part for part in parts if part not in own_parts] or parts[-1:]
    return all(part.isdigit() or module_names.is_in_use(part) for part in wrong_parts)


def _suggestions(target: str, modules: dict[str, bool]) -> list[str]:
    """The names that were run together for want of a comma, or else the most similar one that is not yet wrapped."""
    depth = target.count(".") + 1
    is_wrapped = {".".join(name.split(".")[-depth:]): wrapped for name, wrapped in modules.items() if name}
    longest_first = sorted((name for name in is_wrapped if not name.isdigit()), key=len, reverse=True)
    any_name = "|".join(map(re.escape, longest_first))
    if re.fullmatch(rf"(?:[\s,]*(?:{any_name}))+[\s,]*", target):
        return re.findall(any_name, target)
    similarity = {name: SequenceMatcher(None, target.lower(), name.lower()).ratio() for name in is_wrapped}
    similar = [name for name in similarity if similarity[name] >= _LEAST_SIMILARITY]
    return sorted(similar, key=lambda name: (is_wrapped[name], -similarity[name]))[:1]


def _half_adapted_tie(run: Run) -> Iterator[Incident]:
    embedding = language_model.embedding(run.model)
    head = language_model.output_layer(run.model)
    weight = getattr(peft.original(embedding), "weight", None)
    are_tied = weight is not None and weight is getattr(peft.original(head), "weight", None)
    if not are_tied or peft.is_wrapper(embedding) == peft.is_wrapper(head):
        return
    adapted, other = sorted([embedding, head], key=peft.is_wrapper, reverse=True)
    if adapted is None or peft.trained_rows(adapted) is not None:
        return
    names = {module: name.rpartition(".")[2] for name, module in language_model.base_model(run.model).named_modules()}
    yield run.finding(
        "adapter_misconfigured",
        f"{names[adapted]} is adapted and {names.get(other)} is not, although the two share their weights. Merging "
        "the adapter, or loading the merged model, ties them again and gives a model that was never trained.\n"
        f"Untie them before get_peft_model, and before you load the adapter to merge it:\n{_HOW_TO_UNTIE}",
        cause="tied_embeddings",
        module=names[adapted],
    )
