"""`GuardMixin`: the few overrides through which a trainer is guarded. Switched off, each just calls upstream."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import transformers.trainer

from . import session, signatures
from .config import GuardConfig
from .context import Context
from .data.guard import DataGuard
from .incidents import Incident
from .state.watch import WeightWatch
from .step import evaluation
from .step.meter import is_guard_key
from .upstream import contract, empty, loop, rl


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
            if loop.has_own_loop(type(self)):
                return
            contract.verify(
                self, ours=tuple(cls for cls in type(self).__mro__ if cls.__module__.startswith(__package__))
            )

        def __init_subclass__(cls, **kwargs):
            super().__init_subclass__(**kwargs)
            if transformers.trainer.Trainer in cls.__mro__[: cls.__mro__.index(GuardMixin)]:
                raise TypeError(f"GuardMixin guards the bases after it. Write `class {cls.__name__}(GuardMixin, ...)`.")
            signatures.adopt(cls, GuardMixin)

        def train(self, *args, **kwargs):
            if not self.guard.enabled or self._guard_session is not None:
                return super().train(*args, **kwargs)
            self._guard_session = session.Session(self, self._data_guard, self._guard_watch)
            try:
                return self._guard_session.train(super().train, args, kwargs)
            finally:
                self._guard_run, self._guard_session = self._guard_session.context.journal.run, None

        def _inner_training_loop(self, *args, **kwargs):
            upstream = functools.partial(super()._inner_training_loop, *args, **kwargs)
            if not self.guard.enabled:
                return upstream()
            active = self._guard_session or session.Session(self, self._data_guard, self._guard_watch)
            return active.loop(upstream, kwargs.get("trial"))

        def _prepare_dataset(self, dataset, *args, **kwargs):
            prepare = super()._prepare_dataset
            if isinstance(dataset, empty.StandIn):
                return dataset
            if not self.guard.enabled or not rl.derives_from(type(self), "SFTTrainer"):
                return prepare(dataset, *args, **kwargs)
            return self._data_guard.prepare(prepare, dataset, *args, **kwargs)

        def evaluation_loop(self, *args, **kwargs):
            upstream = functools.partial(super().evaluation_loop, *args, **kwargs)
            if not self.guard.enabled:
                return upstream()
            prefix = args[4] if len(args) > 4 else kwargs.get("metric_key_prefix", "eval")
            return evaluation.evaluate(self._guard_context(), upstream, prefix)

        def save_model(self, *args, **kwargs):
            save = functools.partial(super().save_model, *args, **kwargs)
            if not self.guard.enabled or self._guard_watch.vouched:
                return save()
            return self._guard_watch.save_if_finite(self._guard_context(), save)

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
