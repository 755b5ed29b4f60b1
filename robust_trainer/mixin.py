"""`GuardMixin`: the few overrides through which a trainer is guarded. Switched off, each just calls upstream."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from . import session
from .config import GuardConfig
from .context import Context
from .data.guard import DataGuard
from .incidents import Incident
from .state.watch import WeightWatch
from .step import evaluation
from .step.meter import is_guard_key
from .upstream import contract, empty, rl
from .upstream.seams import Seams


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
    _data_guard: DataGuard
    _guard_config: GuardConfig
    _guard_session: session.Session | None = None
    _guard_watch: WeightWatch
    _guard_run: str | None = None

    @property
    def guard(self) -> GuardConfig:
        return self._guard_config

    @guard.setter
    def guard(self, config: GuardConfig) -> None:
        if not isinstance(config, GuardConfig):
            raise TypeError(f"guard must be a GuardConfig, such as GuardConfig(replay=False), not {config!r}.")
        self._guard_config = config

    def check(self) -> list[Incident]:
        """Runs the checks that need no training step, and returns their incidents without raising or recording them."""
        return session.check(self, self._data_guard) if self.guard.enabled else []

    def _guard_context(self) -> Context:
        """That of the `train()` under way. Outside one, incidents still count towards the latest run."""
        if self._guard_session is not None:
            return self._guard_session.context
        context = Context(self)
        self._guard_run = context.journal.run = self._guard_run or context.journal.run
        return context

    # Type checkers and editors are to see upstream's signatures, not these.
    if not TYPE_CHECKING:

        def __init__(self, *args, guard=None, **kwargs):
            self.guard = GuardConfig() if guard is None else guard
            self.incidents, self._data_guard, self._guard_watch = [], DataGuard(self), WeightWatch()
            if not self.guard.enabled:
                super().__init__(*args, **kwargs)
                return
            empty.construct(self, super().__init__, args, kwargs)
            contract.verify(
                self, ours=tuple(cls for cls in type(self).__mro__ if cls.__module__.startswith(__package__))
            )

        def __init_subclass__(cls, **kwargs):
            super().__init_subclass__(**kwargs)
            _adopt_signatures(cls)

        def train(self, *args, **kwargs):
            if not self.guard.enabled or self._guard_session is not None:
                return super().train(*args, **kwargs)
            self._guard_session = session.Session(self, self._data_guard, self._guard_watch)
            try:
                return self._guard_session.train(super().train, args, kwargs)
            finally:
                self._guard_run, self._guard_session = self._guard_session.context.journal.run, None

        def _inner_training_loop(self, *args, **kwargs):
            loop = functools.partial(super()._inner_training_loop, *args, **kwargs)
            if not self.guard.enabled:
                return loop()
            active = self._guard_session or session.Session(self, self._data_guard, self._guard_watch)
            return active.loop(loop, kwargs.get("trial"))

        def _prepare_dataset(self, dataset, *args, **kwargs):
            prepare = super()._prepare_dataset
            if isinstance(dataset, empty.StandIn):
                return dataset
            if not self.guard.enabled or not rl.derives_from(type(self), "SFTTrainer"):
                return prepare(dataset, *args, **kwargs)
            return self._data_guard.prepare(prepare, dataset, *args, **kwargs)

        def evaluation_loop(self, *args, **kwargs):
            loop = functools.partial(super().evaluation_loop, *args, **kwargs)
            if not self.guard.enabled:
                return loop()
            prefix = args[4] if len(args) > 4 else kwargs.get("metric_key_prefix", "eval")
            return evaluation.evaluate(self._guard_context(), loop, prefix)

        def save_model(self, *args, **kwargs):
            save = functools.partial(super().save_model, *args, **kwargs)
            if not self.guard.enabled or self._guard_watch.vouched:
                return save()
            return _save_if_finite(self._guard_context(), self._guard_watch, save)

        @property
        def compute_objective(self):
            """Upstream's default objective adds up every key that it does not know, so ours are kept from it."""
            objective = vars(self).get("compute_objective")
            return objective and functools.partial(_without_guard_keys, objective)

        @compute_objective.setter
        def compute_objective(self, objective):
            vars(self)["compute_objective"] = objective


def _without_guard_keys(objective: Callable[[dict[str, float]], Any], metrics: dict[str, float]) -> Any:
    return objective({key: value for key, value in metrics.items() if not is_guard_key(key)})


def _save_if_finite(context: Context, watch: WeightWatch, save: Callable[[], Any]) -> Any:
    """Users call `save_model` on one rank, so nothing here may wait for the others."""

    def write(call: Callable[..., Any], output_dir: Any = None, state_dict: Any = None) -> Any:
        if incident := watch.scan_alone(context, state_dict):
            return context.journal.record(incident)
        return call(output_dir, state_dict=state_dict)

    if context.engine.sharded:  # all ranks must first get through upstream's gathering of the weights
        with Seams(context.trainer) as seams:
            seams.around("write_model", write)
            return save()
    incident = watch.scan_alone(context)
    return save() if incident is None else context.journal.record(incident)


def _adopt_signatures(cls: type) -> None:
    """Gives the class that joins the mixin to a trainer that trainer's signatures and docstrings."""
    if any(
        "_inner_training_loop" in vars(base) and not issubclass(base, GuardMixin)
        for base in cls.__mro__[: cls.__mro__.index(GuardMixin)]
    ):
        raise TypeError(f"GuardMixin guards only the bases after it. Write `class {cls.__name__}(GuardMixin, ...)`.")
    following = cls.__mro__[cls.__mro__.index(GuardMixin) + 1 :]
    for name in ("__init__", "train", "evaluation_loop", "save_model"):
        theirs = next((vars(base)[name] for base in following[:-1] if name in vars(base)), None)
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
