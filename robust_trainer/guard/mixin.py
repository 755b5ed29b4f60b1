"""`GuardMixin`: the few overrides through which a trainer is guarded. Switched off, each just calls upstream.

The overrides are attached from a table, and not written in the class, so that editors and type checkers see upstream's
signatures. A guarded class also shows those to `inspect`, `help` and argument parsers.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, cast

import transformers.trainer

from ..checks.base import Check, validate
from ..config import GuardConfig
from ..curves.guard_keys import is_guard_key
from ..data import origins
from ..incidents import Incident
from ..mends import packed_labels
from ..messages.check_skipped import unguarded
from ..preflight import check as preflight
from ..runtime.ranks import Ranks
from ..upstream import contract, engines
from ..upstream.kinds import Trainer, is_preference, is_sft
from ..upstream.transformers import training_loop
from ..upstream.trl import chat, preparing
from .context import Context, Memory
from .session import Session


class GuardMixin:
    """Guards any `transformers.Trainer` subclass: `class Mine(GuardMixin, TheirTrainer)`.

    The constructor takes the trainer's own arguments, plus the keyword-only `guard`, a `GuardConfig`.

    Attributes:
        guard (`GuardConfig`):
            The settings. A new value takes effect at the next `train()`.
        incidents (`list[Incident]`):
            What the guard has found and done for this trainer, in order, the same on every rank.
    """

    incidents: list[Incident]
    _guard_config: GuardConfig
    _guard_memory: Memory
    _guard_session: Session | None = None
    _guard_launched_checks: Sequence[Check] = ()  # `run --checks` sets them before the constructor runs

    @property
    def guard(self) -> GuardConfig:
        return self._guard_config

    @guard.setter
    def guard(self, config: GuardConfig) -> None:
        if not isinstance(config, GuardConfig):
            raise TypeError(f"guard must be a GuardConfig, such as GuardConfig(replay=False), not {config!r}.")
        self._guard_config = config

    def check(self, rehearse: bool = False) -> list[Incident]:
        """Runs the checks that need no training step, and returns their incidents without raising or recording them.

        With `rehearse`, it also runs the longest batch, one evaluation batch, each reward function, and a save and a
        load, and changes nothing. Every rank must then call it.
        """
        trainer = cast("Guarded", self)
        found = preview(trainer, rehearse)
        if is_sft(trainer) or is_preference(trainer):
            return found
        return [incident for incident in found if not incident.is_a("data_summary")]  # the manual shows `check() == []`

    def add_check(self, check: Check) -> None:
        """Adds an instance of your own subclass of `Check`, for this run and later ones."""
        validate(check)
        self._guard_memory.checks.append(check)

    @property
    def compute_objective(self) -> Any:
        """Upstream's default objective adds up every key that it does not know, so ours are kept from it."""
        objective = vars(self).get("compute_objective")
        return objective and functools.partial(_without_guard_keys, objective)

    @compute_objective.setter
    def compute_objective(self, objective: Any) -> None:
        vars(self)["compute_objective"] = objective

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if transformers.trainer.Trainer in cls.__mro__[: cls.__mro__.index(GuardMixin)]:
            raise TypeError(f"GuardMixin guards the bases after it. Write `class {cls.__name__}(GuardMixin, ...)`.")
        _observe_own_save(cls)
        _show_upstreams_signatures(cls)


if TYPE_CHECKING:

    class Guarded(GuardMixin, Trainer):
        """Any guarded trainer, as this package sees it."""


def _observe_own_save(cls: Any) -> None:
    """Wraps a subclass's `save_model`. What it writes after upstream's is a part of the save that is proved."""
    own = cls.save_model
    is_inherited = "save_model" not in vars(cls)
    if not inspect.isfunction(own) or own.__globals__.get("__package__") == __package__:
        return

    @functools.wraps(own)
    def save_model(self: Guarded, /, *args: Any, **kwargs: Any) -> Any:
        call = super(cls, self).save_model if is_inherited else functools.partial(own, self)
        is_guarded = "_guard_memory" in vars(self) and self.guard.enabled
        if not is_guarded or engines.why_unguarded(self):
            return call(*args, **kwargs)
        return _session(self).own_save_model(call, args, kwargs)

    cls.save_model = save_model


def preview(trainer: Guarded, rehearse: bool) -> list[Incident]:
    """All that can be known without a training step, with the summary of the data."""
    if not trainer.guard.enabled:
        return []
    return preflight.check(_session(trainer).context, with_rehearsal=rehearse)


def _session(trainer: Guarded) -> Session:
    """The session of the `train()` under way, or a new one whose incidents count towards the latest run."""
    return trainer._guard_session or Session(Context(trainer, trainer.guard, trainer.incidents, trainer._guard_memory))


def _construct(trainer: Guarded, call: Callable[..., None], /, *args: Any, guard: Any = None, **kwargs: Any) -> None:
    """Builds the trainer, notes where its rows came from, and refuses a release that lacks what the guard needs."""
    trainer.guard = GuardConfig() if guard is None else guard
    trainer.incidents = []
    trainer._guard_memory = Memory()
    for check in trainer._guard_launched_checks:
        GuardMixin.add_check(trainer, check)
    if not trainer.guard.enabled:
        return call(*args, **kwargs)
    preparing.construct(trainer, call, args, kwargs)
    named = dict(zip(inspect.signature(call).parameters, args, strict=False)) | kwargs
    trainer._guard_memory.given = chat.templated_dataset(trainer, named)
    origins.complete_records(trainer, trainer._guard_memory.preparations, named)
    if not training_loop.has_own_loop(type(trainer)):
        contract.verify(trainer)


def _prepare_dataset(trainer: Guarded, call: Callable[..., Any], /, dataset: Any, *args: Any, **kwargs: Any) -> Any:
    if isinstance(dataset, preparing.StandIn):
        return dataset
    if not is_sft(trainer) and not is_preference(trainer):
        return call(dataset, *args, **kwargs)
    prepare = packed_labels.prepare if trainer.guard.mend else preparing.prepare
    return prepare(trainer, trainer._guard_memory.preparations, call, dataset, *args, **kwargs)


def _train(trainer: Guarded, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Begins a run, and gives it a session until it ends."""
    if trainer._guard_session is not None:
        return call(*args, **kwargs)
    memory = trainer._guard_memory
    memory.begin_run()
    if reason := engines.why_unguarded(trainer):
        _check_and_step_aside(trainer, reason)
        return call(*args, **kwargs)
    # The settings decide which collectives a step makes, so the first rank's hold for all.
    ranks = Ranks(trainer.args.device, trainer.args.world_size > 1)
    config, memory.history = ranks.from_first((trainer.guard, memory.history))
    trainer._guard_session = session = Session(Context(trainer, config, trainer.incidents, memory))
    try:
        return session.train(call, args, kwargs)
    finally:
        trainer._guard_session = None


def _check_and_step_aside(trainer: Guarded, reason: str) -> None:
    """Records that the loop is unguarded, and the findings of the checks that need no step and no other rank."""
    context = Context(trainer, trainer.guard, trainer.incidents, trainer._guard_memory)
    context.journal.record(unguarded(trainer, reason))
    context.journal.record(*preflight.check(context, with_rehearsal=False))
    context.memory.release()


def _in_session(method: Callable[..., Any]) -> Callable[..., Any]:
    """A handler that passes the call on to a method of `Session`."""
    return lambda trainer, call, /, *args, **kwargs: method(_session(trainer), call, args, kwargs)


def _if_guarded(method: Callable[..., Any]) -> Callable[..., Any]:
    """Like `_in_session`, for a method that is left to upstream on a device or engine that rules the guard out."""

    def handler(trainer: Guarded, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if engines.why_unguarded(trainer):
            return call(*args, **kwargs)
        return method(_session(trainer), call, args, kwargs)

    return handler


def _without_guard_keys(objective: Callable[[dict[str, float]], Any], metrics: dict[str, float]) -> Any:
    return objective({key: value for key, value in metrics.items() if not is_guard_key(key)})


def _override(name: str, handler: Callable[..., Any]) -> None:
    """Gives the mixin a method that hands the trainer, upstream's method and the arguments to `handler`."""

    def method(self: GuardMixin, /, *args: Any, **kwargs: Any) -> Any:
        call = getattr(super(GuardMixin, self), name)
        if name == "__init__" or self.guard.enabled:
            return handler(self, call, *args, **kwargs)
        return call(*args, **kwargs)

    method.__name__ = name
    method.__qualname__ = f"GuardMixin.{name}"
    setattr(GuardMixin, name, method)


_OVERRIDES: dict[str, Callable[..., Any]] = {
    "__init__": _construct,
    "_prepare_dataset": _prepare_dataset,
    "train": _train,
    "_inner_training_loop": _if_guarded(Session.loop),
    "evaluation_loop": _if_guarded(Session.evaluation_loop),
    "evaluate": _if_guarded(Session.evaluate),
    "push_to_hub": _in_session(Session.upload),
    "_push_from_checkpoint": _in_session(Session.upload),
    "save_model": _if_guarded(Session.save_model),
    "_save": _if_guarded(Session.write_model),
    "_save_checkpoint": _in_session(Session.save_checkpoint),
}
for _name, _handler in _OVERRIDES.items():
    _override(_name, _handler)


def _show_upstreams_signatures(cls: type) -> None:
    """Presents each override that `cls` inherits from the mixin as the method of the trainer behind the mixin."""
    following = cls.__mro__[cls.__mro__.index(GuardMixin) + 1 : -1]
    for name in _OVERRIDES:
        theirs = next((vars(base)[name] for base in following if name in vars(base)), None)
        if theirs is None or getattr(cls, name) is not getattr(GuardMixin, name):
            continue
        method = _delegate(cls, name, theirs)
        if name == "__init__":
            method.__signature__ = _with_guard(inspect.signature(theirs))
        setattr(cls, name, method)


def _delegate(cls: type, name: str, theirs: Callable[..., Any]) -> Any:
    @functools.wraps(theirs)
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        return getattr(super(cls, self), name)(*args, **kwargs)

    return method


def _with_guard(signature: inspect.Signature) -> inspect.Signature:
    guard = inspect.Parameter("guard", inspect.Parameter.KEYWORD_ONLY, default=None, annotation=GuardConfig | None)
    return signature.replace(parameters=sorted([*signature.parameters.values(), guard], key=lambda each: each.kind))
