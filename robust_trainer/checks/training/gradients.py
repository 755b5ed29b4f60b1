"""Finds trainable modules that take part in the forward pass and get no gradient, from the first few steps.

Most runs are cleared by their first step. In the others, hooks on the idle modules tell which of them run at all.

A layer and its adapters count as one module, so LoRA's A is not named while B is 0. Under `torch.compile` it cannot be
seen which modules ran, so there it is only a note.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from itertools import takewhile
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from ...incidents import NAMED, Incident, defaults
from ...messages.check_skipped import check_skipped
from ...runtime.text import listed
from ...upstream import engines, peft
from ...upstream.torch import optimizer
from ...upstream.torch.tensors import is_compiled
from ...upstream.transformers import language_model
from ...upstream.transformers.seams import Seams
from ..base import Check, Part, Run, Step

# Both count steps with a gradient. A gate that starts at zero opens within two or three.
_WATCHED_STEPS = 6
_FEWEST_STEPS = 3  # for a verdict on a shorter run
_FEWEST_PASSES = _FEWEST_STEPS - 1  # in which a module has run; the first step has no hooks yet
_IDLE_BY_DESIGN = ("expert", "indexer", "compressor", "pooler")


class Gradients(Check):
    """Narrows down, step by step, the modules that have had no gradient, and counts the steps in which they ran."""

    name = "The search for weights without a gradient"
    codes = defaults("weights_without_gradient")

    def on_start(self, run: Run, seams: Seams) -> Iterator[Incident]:
        self.follows_steps = True
        self._idle: dict[str, nn.Module] | None = None  # `None` before the first gradients
        self._steps = 0
        self._steps_run: Counter[str] = Counter()
        self._ran_in_this_step: set[str] = set()
        self._hooks = seams.enter_context(ExitStack())
        self._is_hooked = False
        if run.engine.steps_in_backward or engines.updates_during_backward(run.trainer):
            yield check_skipped(self.name, f"the gradients are not kept under {run.engine.name}")

    def on_batch(self, run: Run, batch: Any) -> None:
        if not self._idle or self._is_hooked or is_compiled(run.trainer.model_wrapped):
            return
        self._is_hooked = True
        for name, module in self._idle.items():
            watched = {module}
            if peft.is_layer(module):  # one that is passed by, while its parent runs, is as lost as one that is cut off
                watched.add(run.model.get_submodule(name.rpartition(".")[0]))
            hook = partial(_note_pass, self._ran_in_this_step, name)
            for hooked in watched:
                self._hooks.enter_context(hooked.register_forward_pre_hook(hook))

    def on_gradients(self, run: Run) -> Iterator[Part]:
        self._unhook()
        if self._idle is None:
            self._idle = _trainable_modules(run.model)
        self._idle = _without_gradient(self._idle)
        self._steps += 1
        self.follows_steps = bool(self._idle) and self._steps < _WATCHED_STEPS
        if self._steps == _WATCHED_STEPS:
            yield from self.on_end(run)

    def on_step(self, run: Run, step: Step) -> None:
        if self._is_hooked:
            self._unhook()

    def on_end(self, run: Run) -> Iterator[Part]:
        idle = self._idle
        self._idle = {}
        if idle and self._steps >= _FEWEST_STEPS:
            steps_run = {name: self._steps_run[name] for name in idle}
            yield Part(key=self.name, value=steps_run, conclude=partial(_conclude, run, self._steps))

    def _unhook(self) -> None:
        self._hooks.close()
        self._steps_run.update(self._ran_in_this_step)
        self._ran_in_this_step.clear()
        self._is_hooked = False


def _note_pass(ran: set[str], name: str, *_: Any) -> None:
    ran.add(name)


def _trainable_modules(model: nn.Module) -> dict[str, nn.Module]:
    """The modules with trainable weights of their own, in order. A layer and its adapters are one."""
    found = {}
    adapted_layer = None  # the latest
    for name, module in model.named_modules():
        if adapted_layer is not None and name.startswith(f"{adapted_layer}."):
            continue
        has_adapters = peft.is_layer(module)
        if any(weight.requires_grad for weight in module.parameters(recurse=has_adapters)):
            found[name] = module
            if has_adapters:
                adapted_layer = name
    return found


def _without_gradient(modules: dict[str, nn.Module]) -> dict[str, nn.Module]:
    """Those that still have trainable weights, of which none has a gradient."""
    trainable = {
        name: [weight for weight in module.parameters() if weight.requires_grad] for name, module in modules.items()
    }
    reached = optimizer.with_gradient(weight for weights in trainable.values() for weight in weights)
    return {name: modules[name] for name, weights in trainable.items() if weights and reached.isdisjoint(weights)}


def _conclude(run: Run, steps: int, by_rank: list[dict[str, int]]) -> Iterator[Incident]:
    """Each rank that has idle modules says in how many steps they ran. A module counts if it is idle on all ranks."""
    if len(by_rank) != run.world_size:
        return
    idle = [name for name in by_rank[0] if all(name in steps_run for steps_run in by_rank)]
    running = {name for name in idle if max(steps_run[name] for steps_run in by_rank) >= _FEWEST_PASSES}
    if idle:
        yield _finding(run, idle, running, steps)


def _finding(run: Run, idle: list[str], running: set[str], steps: int) -> Incident:
    model = run.model
    modules = _trainable_modules(model)
    unused = _unused_outputs(model, modules, set(idle))
    # The few rows that `trainable_token_indices` trains may belong to rare tokens.
    unused |= {name for name, module in modules.items() if name in idle and peft.trained_rows(module) is not None}
    suspects = [name for name in idle if name in running and name not in unused]
    cut_off = [name for name in suspects if not any(word in name for word in _IDLE_BY_DESIGN)]
    reported = cut_off or idle
    names = _outermost(reported, learning=[name for name in modules if name not in idle])
    finding = run.finding(
        "weights_without_gradient",
        f"{len(reported)} of {len(modules)} trainable modules got no gradient in any of {steps} steps: "
        f"{listed(names)}. {_explanation(model, cut_off)}",
        modules=names[:NAMED],
        steps=steps,
    )
    return finding if cut_off else finding.with_severity("info")


def _explanation(model: nn.Module, cut_off: list[str]) -> str:
    if not cut_off:
        return "This data or this loss may have no use for them. Freezing them saves memory."
    if any(peft.is_prefix(model, name) for name in cut_off):
        return (
            "The prefix will not learn.\nIt reaches the model through the cache, which activation checkpointing drops. "
            "Switch checkpointing off, or use another PEFT method."
        )
    return (
        "They take part in the forward pass, but will not learn.\nLook for detach(), no_grad() or a hook on the "
        "way to the loss. With checkpointing, pass use_reentrant=False or call model.enable_input_require_grads(). "
        "If they are to stay as they are, freeze them."
    )


def _unused_outputs(model: nn.Module, modules: dict[str, nn.Module], idle: set[str]) -> set[str]:
    """The last layers of a backbone whose earlier ones learn, and a head: a loss may read what comes before them."""
    unused = set()
    if (head := language_model.output_layer(model)) is not None:
        in_head = set(head.modules())
        unused = {name for name in idle if modules.get(name) in in_head}
    prefixes = [f"{name}.".lstrip(".") for name, module in model.named_modules() if isinstance(module, PreTrainedModel)]
    for prefix in prefixes:
        is_innermost = sum(other.startswith(prefix) for other in prefixes) == 1
        inside = [name for name in modules if name.startswith(prefix)]
        if is_innermost and not idle.issuperset(inside):
            unused.update(takewhile(lambda name: name in idle, reversed(inside)))
    return unused


def _outermost(names: list[str], learning: list[str]) -> list[str]:
    """For each of `names`, the largest module around it in which nothing learns."""
    partly_learning = {path for name in learning for path in _paths_to(name)}
    outermost = [next((path for path in _paths_to(name) if path not in partly_learning), name) for name in names]
    return list(dict.fromkeys(map(peft.short_name, outermost)))


def _paths_to(name: str) -> list[str]:
    """The names of the modules around this one, from the outside in, and its own."""
    parts = name.split(".")
    return [".".join(parts[: depth + 1]) for depth in range(len(parts))]
