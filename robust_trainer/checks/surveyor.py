"""Carries out the checks' surveys: divides the reading among the ranks, and remembers the verdicts."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from ..incidents import Incident
from ..runtime.ranks import Ranks
from .base import Part
from .surveys import Results, Survey, read_share, verdict_of


class _Contribution(NamedTuple):
    """What one rank has for a survey: its verdict or, failing that, the results of its share."""

    identity: object
    verdict: list[Incident] | None
    results: Results


class Surveyor:
    """Carries out surveys, and remembers the last verdict of each, so that the same data is not read twice."""

    def __init__(self) -> None:
        self._known: dict[str, _Contribution] = {}

    def parts(self, items: Sequence[Part | Survey], ranks: Ranks) -> list[Part]:
        """Turns each survey among `items` into this rank's part of it.

        Without an identity, the ranks cannot tell that they hold the same data, so each reads all of it.
        """
        surveys = [item for item in items if isinstance(item, Survey)]
        shared = [survey for survey in surveys if survey.identity is not None and not self._knows(survey)]
        unshared = [survey for survey in surveys if survey.identity is None]
        results = read_share(shared, ranks.rank, ranks.world) | read_share(unshared, rank=0, world=1)

        def part(survey: Survey) -> Part:
            if self._knows(survey):
                own = self._known[survey.title]
            elif survey.identity is None:
                own = _Contribution(identity=None, verdict=verdict_of(survey, [results[survey.title]]), results=[])
            else:
                own = _Contribution(identity=survey.identity, verdict=None, results=results[survey.title])
            return Part(key=survey.title, value=own, conclude=partial(self._conclude, survey, own, ranks.world))

        return [part(item) if isinstance(item, Survey) else item for item in items]

    def _knows(self, survey: Survey) -> bool:
        known = self._known.get(survey.title)
        return known is not None and survey.identity is not None and known.identity == survey.identity

    def _conclude(self, survey: Survey, own: _Contribution, world: int, by_rank: list[_Contribution]) -> list[Incident]:
        peers = [other for other in by_rank if other.identity == own.identity]
        verdicts = [peer.verdict for peer in (own, *peers) if peer.verdict is not None]
        if verdicts:
            verdict = verdicts[0]
        elif len(peers) == world:
            verdict = verdict_of(survey, [peer.results for peer in peers])
        else:  # ranks that hold different data cannot share the work
            verdict = verdict_of(survey, [read_share([survey], rank=0, world=1)[survey.title]])
        if not any(found.is_a("malformed_row") for found in verdict):  # its severity depends on the steps to come
            self._known[survey.title] = _Contribution(identity=survey.identity, verdict=verdict, results=[])
        return verdict
