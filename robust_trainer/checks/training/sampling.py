"""Finds groups of GRPO or RLOO whose completions are copies because of how they are sampled.

It asks the policy how likely the copies are, so a policy that is sure of its answers is not blamed. Only the
completions of the first rank are compared.
"""

from collections.abc import Iterator
from statistics import median
from typing import Any

import numpy as np

from ...curves.rollouts import Rollout
from ...incidents import Incident, defaults
from ...messages.check_skipped import CannotCheck
from ...probes.forward import forward_passes
from ...probes.scoring import answered, token_losses
from ...upstream.kinds import RlTrainer, is_rl
from ...upstream.transformers import language_model
from ...upstream.transformers.seams import Seams
from ...upstream.trl import rl
from ..base import Check, Run

_FEWEST_GROUPS = 4
_MOST_ROLLOUTS = 16  # the settings do not change, so later copies are the policy's
_SHARE_OF_COPIES = 0.75
# The policy itself would repeat the completion less than half of the time, and fill the group less than once in 100.
_SURPRISE = 0.7
_GROUP_SURPRISE = 4.6
_COLD = 0.05  # a temperature


class Sampling(Check):
    """Asks the policy how likely the copies are. One that is sure of its answer gives copies under any settings."""

    name = "The check of the sampling"
    codes = defaults("completions_identical")
    follows_steps = False

    def on_start(self, run: Run, seams: Seams) -> None:
        self.follows_steps = is_rl(run.trainer) and run.rank == 0
        self._rollouts = 0
        self._groups = 0
        self._copies: list[rl.Group] = []

    def on_preview(self, run: Run) -> Iterator[Incident]:
        if is_rl(run.trainer) and _is_greedy(rl.sampling_settings(run.trainer)):
            yield _finding(run, run.trainer, "the completions of each prompt will be copies of each other")

    def on_rollout(self, run: Run, rollout: Rollout) -> Iterator[Incident]:
        trainer = run.trainer
        if not is_rl(trainer):
            return
        self._rollouts += 1
        if 2 * rollout.groups_with_signal > rollout.groups:  # copies get equal rewards, so these need no reading
            self._groups += rollout.groups
        else:
            groups = [group for group in rl.latest_groups(trainer) if len(group.completions) > 1]
            self._groups += len(groups)
            self._copies += [group for group in groups if len(set(group.completions)) == 1]
        if self._groups < _FEWEST_GROUPS and self._rollouts < _MOST_ROLLOUTS:
            return
        self.follows_steps = False
        if len(self._copies) < _SHARE_OF_COPIES * max(self._groups, _FEWEST_GROUPS):
            return
        if _is_due_to_sampling(trainer, self._copies[:_FEWEST_GROUPS]):
            seen = (
                f"in {len(self._copies)} of the first {self._groups} groups, the completions are copies of each other"
            )
            yield _finding(run, trainer, seen, groups=self._groups, copies=len(self._copies))


def _is_due_to_sampling(trainer: RlTrainer, copies: list[rl.Group]) -> bool:
    """Whether the policy is unsure of these completions. If it cannot be asked, only plain settings are blamed."""
    try:
        surprises = _surprises(trainer, copies)
    except CannotCheck:
        settings = rl.sampling_settings(trainer)
        if _is_greedy(settings) or settings.get("seed") is not None:
            return True
        raise
    of_groups = [each * (len(group.completions) - 1) for each, group in zip(surprises, copies, strict=True)]
    return median(surprises) > _SURPRISE and median(of_groups) > _GROUP_SURPRISE


def _surprises(trainer: RlTrainer, copies: list[rl.Group]) -> list[float]:
    """Minus the log-probability that the policy, at a temperature of 1, begins as each group does."""
    if not language_model.is_causal(trainer.model) or not language_model.is_text_only(trainer.model):
        raise CannotCheck("the model takes more than text")
    with forward_passes(trainer) as forward:
        rows = [answered(forward.model, np.array(group.prompt), np.array(group.completions[0])) for group in copies]
        return [sum(token_losses(forward, row)) for row in rows]


def _is_greedy(settings: dict[str, Any]) -> bool:
    temperature = settings.get("temperature")
    is_cold = temperature is not None and temperature < _COLD
    return is_cold or settings.get("top_k") == 1 or settings.get("do_sample") is False


def _narrowing(settings: dict[str, Any]) -> list[str]:
    """The settings that leave less to chance than the policy does."""
    names = [name for name in ("temperature", "top_p", "typical_p") if settings.get(name) not in (None, 1)]
    names += [name for name in ("top_k", "min_p") if (settings.get(name) or 0) > 0]
    if settings.get("do_sample") is False:
        names.append("do_sample")
    if settings.get("seed") is not None:
        names.append("seed")
    return [f"{name}={settings[name]}" for name in names]


def _finding(run: Run, trainer: RlTrainer, seen: str, **details: int) -> Incident:
    settings = _narrowing(rl.sampling_settings(trainer))
    how = f"how they are sampled ({', '.join(settings)})"
    remedy = "Sample with temperature=1.0, and remove the other settings, also from generation_kwargs."
    if not settings:
        how = "how they are sampled, although the arguments do not show why"
        remedy = "Look for code that sets a seed for each completion, or that changes the generation_config."
    return run.finding(
        "completions_identical",
        f"{seen}, because of {how}. Copies get equal rewards, which teach nothing.\n{remedy}",
        settings=settings,
        **details,
    )
