"""Finds rewards that can be gamed: junk that earns more than the policy's completions, or passes for an answer.

An untrained policy is a weak rival, so junk must also beat the beginnings of its completions. Else any reward for a
moderate length would lose to silence. More completions are generated only while some junk is ahead.
"""

from collections import defaultdict
from typing import Any, NamedTuple

import torch

from ..data.sample import spread
from ..guard.context import Context
from ..incidents import Incident, finding
from ..messages.check_skipped import CannotCheck, check_skipped, step_aside_on_error
from ..runtime.text import listed
from ..upstream.kinds import RlTrainer
from . import batches, junk, junk_scores
from .junk_scores import Failure, Scores

NAME = "The trial of the rewards on junk"
_PROMPTS = 4  # on which junk is tried before it is named
_LISTS_ACCEPTED = 0.75  # the share that makes a function lenient, since some answers are no plain number
_ROUNDING = 1e-6


class _Contest(NamedTuple):
    """One prompt's rewards, a row for each completion and a column for each function, times the weights."""

    junk: torch.Tensor
    rivals: torch.Tensor


def findings(context: Context, trainer: RlTrainer, first_call: batches.RewardCall) -> list[Incident]:
    """Tries junk on the prompts of the rehearsal's rollout, and on more if need be. All ranks must call this."""
    if getattr(trainer, "environments", None):
        raise CannotCheck("the rewards depend on environments, in which junk has done nothing")
    scores: list[Scores] = []
    notes: dict[str, Incident] = {}
    dataset: Any = trainer.train_dataset
    spare_rows = list(spread(len(dataset), _PROMPTS))
    call = first_call
    while True:
        with step_aside_on_error("the trainer could not score completions that it had not made"):
            own_scores, failures = junk_scores.score(trainer, call, _PROMPTS)
        for their_scores, their_notes in context.ranks.gather((own_scores, _notes(failures))):
            scores += their_scores
            notes = their_notes | notes
        has_enough = len({each.prompt for each in scores}) >= _PROMPTS or not spare_rows
        found = _judged(trainer, scores)
        if has_enough or not found:
            return [*found, *notes.values()]
        count = batches.prompts_a_rollout(trainer)
        with step_aside_on_error("more completions could not be made"):
            call = batches.scored_rollout(trainer, spare_rows[:count])
        del spare_rows[:count]


def _judged(trainer: RlTrainer, scores: list[Scores]) -> list[Incident]:
    """The finding, if there is one.

    Junk must win for every prompt, because a weak policy may show only once what a good completion earns.
    """
    weights = trainer.reward_weights.cpu()
    names = trainer.reward_func_names
    lenient = [name for column, name in enumerate(names) if weights[column] > 0 and _is_lenient(scores, column)]
    if lenient:
        return [_list_accepted(lenient)]
    for kind in junk.JUNK:
        contests = _contests(trainer, scores, kind)
        if contests and all(map(_is_won, contests)) and not _has_untried_function(contests, weights):
            return [_junk_wins(kind, contests, names)]
    return []


def _is_lenient(scores: list[Scores], column: int) -> bool:
    """Whether a function pays for a list because the answer is somewhere in it. Noise would tell wrong lists apart."""
    kinds = (junk.NUMBERS, *junk.WRONG_NUMBERS)
    trials = [[each.by_kind[kind][column] for kind in kinds] for each in scores if each.by_kind.keys() >= {*kinds}]
    scored = [trial for trial in trials if not torch.tensor(trial).isnan().any()]
    accepted = sum(right > wrong == other_wrong for right, wrong, other_wrong in scored)
    return accepted >= max(2, _LISTS_ACCEPTED * len(scored))


def _contests(trainer: RlTrainer, scores: list[Scores], kind: str) -> list[_Contest]:
    by_prompt = defaultdict(list)
    for each in scores:
        by_prompt[each.prompt].append(each.by_kind)
    contests = []
    for slots in by_prompt.values():
        own = _table(slots, [kind])
        rivals = _table(slots, [junk.REAL, *junk.SHORTENED])
        if not len(own) or not len(rivals):
            continue
        weights = trainer.reward_weights.cpu()
        if getattr(trainer.args, "multi_objective_aggregation", None) == "normalize_then_sum":
            weights = weights / torch.cat([own, rivals]).std(0).clamp(min=_ROUNDING)
        contests.append(_Contest(junk=own * weights, rivals=rivals * weights))
    return contests


def _table(slots: list[dict[str, list[float]]], kinds: list[str]) -> torch.Tensor:
    """The rewards of these kinds. As in TRL, `None` counts as 0, and a completion with nothing else is left out."""
    rows = [torch.tensor(slot[kind], dtype=torch.float64) for slot in slots for kind in kinds if kind in slot]
    scored = [row.nan_to_num(0.0) for row in rows if row.isfinite().any() and not row.isinf().any()]
    return torch.stack(scored) if scored else torch.empty(0)


def _is_won(contest: _Contest) -> bool:
    """Whether the worst of the junk beats the best of its rivals."""
    worst = contest.junk.sum(1).min()
    best = contest.rivals.sum(1).max()
    return bool(worst - best > _ROUNDING * best.abs())


def _has_untried_function(contests: list[_Contest], weights: torch.Tensor) -> bool:
    """Whether a function told no completion from another. What it pays for a right answer may outweigh all else."""
    tables = [torch.cat([contest.junk, contest.rivals]) for contest in contests]
    varies = torch.stack([table.amax(0) > table.amin(0) for table in tables]).any(0)
    return bool((weights.ne(0) & ~varies).any())


def _junk_wins(kind: str, contests: list[_Contest], names: list[str]) -> Incident:
    earned = torch.stack([contest.junk.mean(0) for contest in contests]).mean(0)
    best = torch.stack([contest.rivals[contest.rivals.sum(1).argmax()] for contest in contests]).mean(0)
    function = names[int((earned - best).argmax())]
    message = (
        f"junk earns the most reward: {kind} beat every completion of the model for each of the prompts "
        f"tried, mostly through `{function}`. Training would teach the model to write that.\n"
        f"Make `{function}` give such a completion its lowest reward, or lower its share in reward_weights."
    )
    return finding("reward_gameable", message, junk=kind, functions=[function])


def _list_accepted(functions: list[str]) -> Incident:
    names = listed([f"`{name}`" for name in functions])
    message = (
        f"junk earns reward: {names} paid for {junk.NUMBERS} because the right answer was among them. "
        "Training can teach the model to list guesses.\n"
        "Take one answer from the completion, such as its last number, and compare only that."
    )
    return finding("reward_gameable", message, junk=junk.NUMBERS, functions=functions)


def _notes(failures: list[Failure]) -> dict[str, Incident]:
    """One note for each function that raised, about the first kind of completion on which it did."""
    notes: dict[str, Incident] = {}
    for failure in failures:
        words = f"it raised on {failure.kind}"
        if failure.kind == junk.NOTHING:
            words += ", which the model can also write in training, where that would end the run"
        reason = CannotCheck(words)
        reason.__cause__ = failure.error
        notes.setdefault(failure.function, check_skipped(f"Part of the trial of `{failure.function}` on junk", reason))
    return notes
