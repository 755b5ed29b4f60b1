"""Finds trainable modules that take part in the forward pass and get no gradient, from the first few steps.

Most runs are cleared by their first step. In the others, hooks on the idle modules tell which of them run at all.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from itertools import takewhile
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from ...incidents import NAMED, Incident, check_skipped, defaults, finding, listed
from ...upstream import engines, peft
from ...upstream.torch import optimizer
from ...upstream.torch.tensors import is_compiled
from ...upstream.transformers import language_model
from ...upstream.transformers.seams import Seams
from ..base import Check, Part, Run, Step

_STEPS, _FEWEST = 6, 3  # with a gradient; a gate that starts at zero opens within two or three
_IDLE_BY_DESIGN = ("expert", "indexer", "compressor", "pooler")


class Gradients(Check):
    name = "The search for weights without a gradient"
    codes = defaults("weights_without_gradient")

    def on_start(self, run: Run, seams: Seams) -> Iterator[Incident]:
        self._idle: dict[str, nn.Module] | None = None
        self._steps, self.follows_steps = 0, True
        self._ran: Counter[str] = Counter()
        self._ran_now: set[str] = set()
        self._hooks = seams.enter_context(ExitStack())
        self._is_hooked = False
        if run.engine.steps_in_backward or engines.updates_during_backward(run.trainer):
            yield check_skipped(self.name, f"the gradients are not kept under {run.engine.name}")

    def on_batch(self, run: Run, batch: Any) -> None:
        if not self._idle or self._is_hooked or is_compiled(run.trainer.model_wrapped):
            return
        self._is_hooked = True
        for name, module in self._idle.items():
            # An adapter that is passed by, while its parent runs, is as lost as one that is cut off.
            watched = run.model.get_submodule(name.rpartition(".")[0]) if peft.is_layer(module) else module
            for each in {module, watched}:
                self._hooks.enter_context(each.register_forward_pre_hook(partial(_note, self._ran_now, name)))

    def on_gradients(self, run: Run) -> list[Part]:
        self._unhook()
        candidates = _trainable(run.model) if self._idle is None else self._idle
        weights = {
            name: [each for each in module.parameters() if each.requires_grad] for name, module in candidates.items()
        }
        reached = optimizer.with_gradient(weight for each in weights.values() for weight in each)
        self._idle = {name: candidates[name] for name, each in weights.items() if each and reached.isdisjoint(each)}
        self._steps += 1
        self.follows_steps = bool(self._idle) and self._steps < _STEPS
        return self.on_end(run) if self._steps == _STEPS else []

    def on_step(self, run: Run, step: Step) -> None:
        if self._is_hooked:
            self._unhook()

    def on_end(self, run: Run) -> list[Part]:
        idle, self._idle, steps = self._idle, {}, self._steps
        if not idle or steps < _FEWEST:
            return []

        def conclude(parts: list[dict[str, int]]) -> Iterator[Incident]:
            names = [name for name in parts[0] if len(parts) == run.world_size and all(name in each for each in parts)]
            running = {name for name in names if max(each[name] for each in parts) >= _FEWEST - 1}
            if names:
                yield _verdict(run.model, names, running, steps)

        return [Part(self.name, {name: self._ran[name] for name in idle}, conclude)]

    def _unhook(self) -> None:
        self._hooks.close()
        self._ran.update(self._ran_now)
        self._ran_now.clear()
        self._is_hooked = False


def _note(ran: set[str], name: str, *_: Any) -> None:
    ran.add(name)


def _trainable(model: nn.Module) -> dict[str, nn.Module]:
    """The modules with trainable weights of their own, in order. A layer and its adapters are one."""
    found, inside = {}, "\0"
    for name, module in model.named_modules():
        whole = peft.is_layer(module)
        if not name.startswith(inside) and any(each.requires_grad for each in module.parameters(recurse=whole)):
            found[name] = module
            inside = f"{name}." if whole else inside
    return found


def _verdict(model: nn.Module, idle: list[str], running: set[str], steps: int) -> Incident:
    modules = _trainable(model)
    unused = _unused_outputs(model, modules, set(idle))
    # The few rows that `trainable_token_indices` trains may belong to rare tokens.
    unused |= {name for name, each in modules.items() if name in idle and peft.trained_rows(each) is not None}
    suspects = [name for name in idle if name in running and name not in unused]
    cut_off = [name for name in suspects if not any(word in name for word in _IDLE_BY_DESIGN)]
    names = _outermost(cut_off or idle, [name for name in modules if name not in idle])
    if any(peft.is_prefix(model, name) for name in cut_off):
        cause = (
            "The prefix will not learn.\nIt reaches the model through the cache, which activation checkpointing drops. "
            "Switch checkpointing off, or use another PEFT method."
        )
    elif cut_off:
        cause = (
            "They take part in the forward pass, but will not learn.\nLook for detach(), no_grad() or a hook on the "
            "way to the loss. With checkpointing, pass use_reentrant=False or call model.enable_input_require_grads(). "
            "If they are to stay as they are, freeze them."
        )
    else:
        cause = "This data or this loss may have no use for them. Freezing them saves memory."
    return finding(
        "weights_without_gradient",
        f"{len(cut_off or idle)} of {len(modules)} trainable modules got no gradient in any of {steps} steps: "
        f"{listed(names)}. {cause}",
        severity="warning" if cut_off else "info",
        modules=names[:NAMED],
        steps=steps,
    )


def _unused_outputs(model: nn.Module, modules: dict[str, nn.Module], idle: set[str]) -> set[str]:
    """The last layers of a backbone whose earlier ones learn, and a head: a loss may read what comes before them."""
    head = language_model.output_layer(model)
    unused = {name for name in idle if head is not None and modules.get(name) in set(head.modules())}
    backbones = [f"{name}.".lstrip(".") for name, each in model.named_modules() if isinstance(each, PreTrainedModel)]
    for prefix in backbones:
        inside = [name for name in modules if name.startswith(prefix)]
        if sum(other.startswith(prefix) for other in backbones) == 1 and not idle.issuperset(inside):
            unused.update(takewhile(idle.__contains__, reversed(inside)))
    return unused


def _outermost(names: list[str], learning: list[str]) -> list[str]:
    """For each of `names`, the largest module around it in which nothing learns."""

    def paths(name: str) -> list[str]:
        return [".".join(name.split(".")[: depth + 1]) for depth in range(name.count(".") + 1)]

    mixed = {path for name in learning for path in paths(name)}
    tops = (next((path for path in paths(name) if path not in mixed), name) for name in names)
    return list(dict.fromkeys(map(peft.short_name, tops)))
