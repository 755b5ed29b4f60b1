"""Calls the checks, and alone deals with ignored codes, exceptions, agreement between ranks and saved state.

A finding waits here until the ranks next meet, so that all of them record it, and raise for it, together. No hook makes
a collective, so ranks need not have the same checks. A single process never waits.
"""

import functools
import importlib
import inspect
import json
import pkgutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Literal, NamedTuple, get_args

from .. import checks
from ..incidents import Incident, as_json, check_skipped
from ..runtime.randomness import undisturbed
from ..runtime.ranks import Ranks
from ..upstream.transformers.seams import Seams
from .base import Check, Findings, Part, Resumed, Run
from .surveyor import Surveyor
from .surveys import Survey

EarlyHook = Literal["before_wrapping", "before_training", "on_preview"]
StepHook = Literal["on_batch", "on_rollout", "on_loss", "on_gradients", "on_step"]
Hook = Literal[EarlyHook, "on_start", StepHook, "on_log", "on_evaluate", "on_save", "on_model_saved", "on_end"]
_STEP_HOOKS = frozenset(get_args(StepHook))


@functools.cache
def built_in() -> list[type[Check]]:
    """The one list of built-in checks, for `check()` and `train()`: all in this package, in the order of files."""
    modules = (
        importlib.import_module(each.name) for each in pkgutil.walk_packages(checks.__path__, f"{checks.__name__}.")
    )
    defined = (each for module in modules for each in vars(module).values() if inspect.getmodule(each) is module)
    return [each for each in defined if isinstance(each, type) and issubclass(each, Check) and each.codes]


class _Member(NamedTuple):
    name: str
    check: Check
    run: Run
    user_check: bool


class Runner:
    """The checks of one `train()` or `check()`. `added` is the trainer's own list, which may grow at any time."""

    def __init__(
        self,
        run: Run,
        ranks: Ranks,
        record: Callable[[Iterable[Incident]], None],
        added: list[Check],
        surveyor: Surveyor,
    ) -> None:
        self._run, self._ranks, self._record, self._added, self._surveyor = run, ranks, record, added, surveyor
        self._members: dict[str, _Member] = {}
        self._names: list[str] = []
        self._adopted: int | None = None  # how many of the added checks
        self._listeners: dict[Hook, list[_Member]] = {}
        self._past: list[EarlyHook] = []
        self._saved: Mapping[str, Any] = {}
        self._findings: list[Incident] = []
        self._unsettled: list[tuple[_Member, int, Part | Survey]] = []

    @property
    def pending(self) -> bool:
        """Whether this rank has something for `exchange`."""
        return bool(self._findings or self._unsettled)

    def call_once(self, hook: EarlyHook) -> None:
        """Calls a hook that comes before training, unless that was done. Every rank must call this."""
        if hook not in self._past:
            with undisturbed(self._ranks.device):
                self._ask(hook, 0)
                self._run.readings.clear()
                self._past.append(hook)
                self.exchange()

    def start(self, seams: Seams, resumed: Resumed | None, saved: Mapping[str, Any]) -> None:
        self._run = replace(self._run, resumed=resumed)
        self._enlist(each._replace(run=replace(each.run, resumed=resumed)) for each in self._members.values())
        self.call("on_start", 0, seams)
        self.load(saved)

    def call(self, hook: Hook, step: int, *args: Any) -> None:
        """Calls a hook on this rank. Its findings are dated to `step`."""
        if self.wants(hook):
            self._ask(hook, step, *args)
            if self._ranks.world == 1 and self.pending:
                self.exchange()

    def wants(self, hook: Hook) -> bool:
        """Whether any check may have to be called for this hook now."""
        return self._adopted != len(self._added) or bool(self._listeners.get(hook))

    def post(self, findings: Iterable[Incident], step: int) -> None:
        """Hands in findings that the core made on this rank."""
        self._findings += [replace(each, step=step) for each in findings]
        if self._ranks.world == 1:
            self.exchange()

    @contextmanager
    def optional(self, title: str, *, user_check: bool = False) -> Iterator[None]:
        """For work that the run can do without: an exception in the block becomes `check_skipped`."""
        try:
            yield
        except Exception as error:
            self.post([check_skipped(title, error, user_check=user_check)], self._run.steps_done)

    def exchange(self) -> None:
        """Settles and records what the ranks have found. Every rank must call this."""
        unsettled, self._unsettled = self._unsettled, []
        parts = self._surveyor.parts([each for _, _, each in unsettled], self._ranks)
        values = self._ranks.gather({part.key: part.value for part in parts})
        for (member, step, _), part in zip(unsettled, parts, strict=True):
            self._collect(member, step, part.conclude, [each[part.key] for each in values if part.key in each])

        findings, self._findings = self._findings, []
        finders: dict[tuple[str, int, str], tuple[Incident, set[int]]] = {}
        for rank, (found, failed) in enumerate(self._ranks.gather((findings, set(self._names) - set(self._members)))):
            self._enlist(each for each in self._members.values() if each.name not in failed)
            for each in found:
                finders.setdefault((each.code, each.step, each.message), (each, set()))[1].add(rank)
        self._record(
            replace(each, details=each.details | {"ranks": sorted(ranks)}) if self._ranks.world > 1 else each
            for each, ranks in finders.values()
        )

    def states(self) -> dict[str, Any]:
        """What each check wants a checkpoint to keep, by its name."""
        states = {}
        for member in list(self._members.values()):
            with self.optional(f"Saving the state of {member.name}", user_check=member.user_check):
                states[member.name] = json.loads(json.dumps(member.check.state_dict()))
        return {name: state for name, state in states.items() if state is not None}

    def load(self, saved: Mapping[str, Any]) -> None:
        self._saved = saved
        for member in list(self._members.values()):
            self._load(member)

    def _load(self, member: _Member) -> None:
        if member.name in self._saved:
            with self.optional(f"Restoring the state of {member.name}", user_check=member.user_check):
                member.check.load_state_dict(self._saved[member.name])

    def _ask(self, hook: Hook, step: int, *args: Any) -> None:
        if self._adopted != len(self._added):
            self._adopt(step)
        for member in self._listeners.get(hook, ()):
            if member.check.follows_steps or hook not in _STEP_HOOKS:
                self._collect(member, step, getattr(member.check, hook), member.run, *args)

    def _adopt(self, step: int) -> None:
        """Takes on the checks that are new. One that comes late still gets its state, and the hooks that it missed."""
        everyone, self._adopted = [*(cls() for cls in built_in()), *self._added], len(self._added)
        for check in everyone[len(self._names) :]:
            name = check.name or type(check).__name__
            self._names.append(name := f"{name} #{len(self._names) - len(built_in())}" if name in self._names else name)
            if check.codes and not any(map(self._run.config.wants, check.codes)):
                continue
            run = replace(self._run, codes=check.codes)
            member = _Member(name=name, check=check, run=run, user_check=type(check) not in built_in())
            self._enlist([*self._members.values(), member])
            self._load(member)
            for hook in self._past:
                self._collect(member, step, getattr(check, hook), member.run)

    def _enlist(self, members: Iterable[_Member]) -> None:
        self._members = {each.name: each for each in members}
        self._listeners = {
            hook: [each for each in self._members.values() if _may_listen(each.check, hook)] for hook in get_args(Hook)
        }

    def _collect(self, member: _Member, step: int, produce: Callable[..., Findings], *args: Any) -> None:
        followed = member.check.follows_steps
        try:
            made = produce(*args)
            for item in [made] if isinstance(made, Incident) else made or ():
                if isinstance(item, Incident):
                    self._findings.append(replace(item, step=step, details=as_json(item.details)))
                elif isinstance(item, Part | Survey):
                    self._unsettled.append((member, step, item))
                else:
                    raise TypeError(f"it yielded a {type(item).__name__}, where run.finding(...) is expected")
        except Exception as error:
            skipped = check_skipped(member.name, error, user_check=member.user_check)
            self._findings.append(replace(skipped, step=step))
            self._enlist(each for each in self._members.values() if each.name != member.name)
        if member.check.follows_steps != followed:
            self._enlist(self._members.values())


def _may_listen(check: Check, hook: Hook) -> bool:
    """A built-in check begins to follow the steps only in a hook of its own. A user's may be told to at any time."""
    if hook in _STEP_HOOKS and not check.follows_steps and type(check) in built_in():
        return False
    return getattr(getattr(check, hook), "__func__", None) is not getattr(Check, hook)
