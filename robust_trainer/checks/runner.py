"""Calls the checks, and alone deals with ignored codes, exceptions, evidence from several ranks and saved state.

Findings go to the journal, which keeps them until the ranks next meet. No hook makes a collective, so ranks need not
have the same checks.
"""

import functools
import importlib
import inspect
import json
import pkgutil
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, get_args

from .. import checks
from ..guard.journal import Journal
from ..incidents import Incident, as_json
from ..messages.check_skipped import check_skipped
from ..runtime.randomness import undisturbed
from ..upstream.transformers.seams import Seams
from .base import Check, Findings, Part, Resumed, Run
from .surveyor import Surveyor
from .surveys import Survey

EarlyHook = Literal["before_wrapping", "before_training", "on_preview"]
StepHook = Literal["on_batch", "on_rollout", "on_loss", "on_gradients", "on_step"]
EvaluationHook = Literal["on_predictions", "on_evaluate"]
EndHook = Literal["on_end", "on_final_model"]
Hook = Literal[EarlyHook, "on_start", StepHook, "on_log", EvaluationHook, "on_save", "on_model_saved", EndHook]
_STEP_HOOKS = frozenset(get_args(StepHook))


@functools.cache
def built_in() -> list[type[Check]]:
    """The one list of built-in checks, for `check()` and `train()`: all in this package, in the order of files."""
    found = []
    for module_info in pkgutil.walk_packages(checks.__path__, f"{checks.__name__}."):
        module = importlib.import_module(module_info.name)
        for value in vars(module).values():
            is_check = isinstance(value, type) and issubclass(value, Check)
            if is_check and value.codes and inspect.getmodule(value) is module:
                found.append(value)
    return found


@dataclass
class _ActiveCheck:
    """A check that is being called, with its unique name and its own view of the run."""

    name: str
    check: Check
    run: Run
    is_users: bool


class _Evidence(NamedTuple):
    """What a check has yielded that becomes findings only together with that of the other ranks."""

    source: _ActiveCheck
    step: int
    item: Part | Survey


class Runner:
    """The checks of one `train()` or `check()`.

    It agrees with the ranks of its `journal`. `added` is the trainer's own list of checks, which may grow at any time.
    """

    def __init__(self, run: Run, journal: Journal, added: list[Check], surveyor: Surveyor) -> None:
        self._run = run
        self._ranks = journal.ranks
        self._journal = journal
        self._added = added
        self._surveyor = surveyor
        self._names: list[str] = []  # of all the checks so far, also those that are ignored or have raised
        self._active: list[_ActiveCheck] = []
        self._by_hook: dict[Hook, list[_ActiveCheck]] = {}
        self._early_hooks_done: list[EarlyHook] = []
        self._saved_states: Mapping[str, Any] = {}
        self._evidence: list[_Evidence] = []

    @property
    def pending(self) -> bool:
        """Whether this rank has something for `exchange`."""
        return bool(self._journal.waiting or self._evidence)

    def call_once(self, hook: EarlyHook) -> None:
        """Calls a hook that comes before training, unless that was done. Every rank must call this."""
        if hook in self._early_hooks_done:
            return
        with undisturbed(self._ranks.device):
            found = self._call_checks(hook, 0)
            self._run.cache.clear()
            self._early_hooks_done.append(hook)
            self._exchange_with(found)

    def start(self, seams: Seams, resumed: Resumed | None, saved: Mapping[str, Any]) -> None:
        """Tells the checks that a training loop begins, and then gives them their `saved` states."""
        self._run = replace(self._run, resumed=resumed)
        for active in self._active:
            active.run = replace(active.run, resumed=resumed)
        self.call("on_start", 0, seams)
        self.load(saved)

    def call(self, hook: Hook, step: int, *args: Any) -> None:
        """Calls a hook on this rank. Its findings are dated to `step`."""
        found = self._call_checks(hook, step, *args)
        if self._ranks.world == 1 and self._evidence:
            found += self._conclude_evidence()
        if found:
            self._journal.record(*found, local=True)

    def exchange(self) -> None:
        """The ranks meet: they pool their evidence, drop the checks that have raised on any, and record together."""
        self._exchange_with([])

    def states(self) -> dict[str, Any]:
        """What each check wants a checkpoint to keep, by its name."""
        states = {}
        for active in self._active:
            with self._optional(f"Saving the state of {active.name}", user_check=active.is_users):
                state = json.loads(json.dumps(active.check.state_dict()))
                if state is not None:
                    states[active.name] = state
        return states

    def load(self, saved: Mapping[str, Any]) -> None:
        """Gives the checks their `states` back, also those that are added later."""
        self._saved_states = saved
        for active in self._active:
            self._load_state(active)

    def _load_state(self, active: _ActiveCheck) -> None:
        if self._saved_states.get(active.name) is not None:
            with self._optional(f"Restoring the state of {active.name}", user_check=active.is_users):
                active.check.load_state_dict(self._saved_states[active.name])

    @contextmanager
    def _optional(self, title: str, *, user_check: bool) -> Iterator[None]:
        """An exception in the block becomes `check_skipped`, and the check goes on."""
        try:
            yield
        except Exception as error:
            skipped = check_skipped(title, error, user_check=user_check)
            self._journal.record(skipped.at_step(self._run.steps_done), local=True)

    def _exchange_with(self, found: list[Incident]) -> None:
        concluded = self._conclude_evidence()
        dropped_here = set(self._names) - {active.name for active in self._active}
        self._drop(set().union(*self._ranks.gather(dropped_here)))
        self._journal.record(*found, *concluded, local=True)
        self._journal.exchange()

    def _call_checks(self, hook: Hook, step: int, *args: Any) -> list[Incident]:
        found = []
        if len(self._names) < len(built_in()) + len(self._added):
            found += self._activate_new_checks(step)
        for active in self._by_hook.get(hook, ()):
            if active.check.follows_steps or hook not in _STEP_HOOKS:
                found += self._collect(active, step, getattr(active.check, hook), active.run, *args)
            if hook == "on_final_model":
                self._run.found_at_end[:] = found
        return found

    def _collect(self, active: _ActiveCheck, step: int, produce: Callable[..., Findings], *args: Any) -> list[Incident]:
        """Calls a check's code, keeps the evidence that it yields and returns the findings. If it raises, it goes."""
        found = []
        try:
            result = produce(*args)
            if isinstance(result, Incident):
                result = [result]
            for item in result or ():
                if isinstance(item, Incident):
                    found.append(replace(item, step=step, details=as_json(item.details)))
                elif isinstance(item, Part | Survey):
                    self._evidence.append(_Evidence(source=active, step=step, item=item))
                else:
                    raise TypeError(f"it yielded a {type(item).__name__}, where run.finding(...) is expected")
        except Exception as error:
            found.append(check_skipped(active.name, error, user_check=active.is_users).at_step(step))
            self._drop({active.name})
        return found

    def _conclude_evidence(self) -> list[Incident]:
        """Gathers the evidence of all ranks, and has each check draw its findings from it."""
        own_evidence = self._evidence
        self._evidence = []
        parts = self._surveyor.parts([evidence.item for evidence in own_evidence], self._ranks)
        by_rank = self._ranks.gather({part.key: part.value for part in parts})
        found = []
        for evidence, part in zip(own_evidence, parts, strict=True):
            values = [by_key[part.key] for by_key in by_rank if part.key in by_key]
            found += self._collect(evidence.source, evidence.step, part.conclude, values)
        return found

    def _activate_new_checks(self, step: int) -> list[Incident]:
        """A check that is added late still gets its state, and the early hooks that it missed."""
        all_checks = [*(cls() for cls in built_in()), *self._added]
        new = [(self._register_name(check), check) for check in all_checks[len(self._names) :]]
        wanted = [
            _ActiveCheck(
                name=name,
                check=check,
                run=replace(self._run, codes=check.codes),
                is_users=type(check) not in built_in(),
            )
            for name, check in new
            if not check.codes or any(map(self._run.config.wants, check.codes))
        ]
        self._set_active(self._active + wanted)
        found = []
        for active in wanted:
            self._load_state(active)
            for hook in self._early_hooks_done:
                found += self._collect(active, step, getattr(active.check, hook), active.run)
        return found

    def _register_name(self, check: Check) -> str:
        """A name that is taken gets the check's place among the added ones."""
        name = check.name or type(check).__name__
        if name in self._names:
            name = f"{name} #{len(self._names) - len(built_in())}"
        self._names.append(name)
        return name

    def _drop(self, names: Collection[str]) -> None:
        if any(active.name in names for active in self._active):
            self._set_active([active for active in self._active if active.name not in names])

    def _set_active(self, active_checks: list[_ActiveCheck]) -> None:
        """The lists are replaced and never edited, because a call further up may be going through one."""
        self._active = active_checks
        self._by_hook = {
            hook: [active for active in active_checks if _overrides(active.check, hook)] for hook in get_args(Hook)
        }


def _overrides(check: Check, hook: Hook) -> bool:
    function = getattr(getattr(check, hook), "__func__", None)
    return function is not getattr(Check, hook)
