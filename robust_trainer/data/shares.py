"""Shares long passes over the data among the ranks, with one exchange for all of them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from ..incidents import Incident, check_skipped

Gather = Callable[[Any], list[Any]]


class Job(Protocol):
    """A check of the dataset `name`, split into a pass that can be shared and a verdict on the shares."""

    @property
    def check(self) -> str: ...

    @property
    def name(self) -> str: ...

    @property
    def identity(self) -> object:
        """Equal for jobs with the same verdict, on any rank; `None` where that cannot be told."""

    def measure(self, rank: int, world: int) -> Any: ...

    def conclude(self, shares: list[Any]) -> list[Incident]: ...


class _Report(NamedTuple):
    """What one rank has for one job: its verdict or, failing that, its share."""

    identity: object
    verdict: list[Incident] | None
    share: Any = None


class Verdicts:
    """Runs jobs, and remembers the last verdict of each."""

    def __init__(self) -> None:
        self._known: dict[tuple[str, str], _Report] = {}

    def reach(
        self, jobs: Sequence[Job], rank: int, world: int, gather: Gather
    ) -> dict[tuple[str, str], list[Incident]]:
        """The verdict of each job, by check and name. Calls `gather` once, whatever fails."""
        mine = {(job.check, job.name): self._report(job, rank, world) for job in jobs}
        everyone = gather(mine)
        verdicts = {}
        for job, (key, own) in zip(jobs, mine.items(), strict=True):
            peers = [each[key] for each in everyone if key in each and each[key].identity == own.identity]
            verdicts[key] = (
                own.verdict if own.identity is None and own.verdict is not None else _settle(job, peers, world)
            )
            self._known[key] = _Report(own.identity, verdicts[key])
        return verdicts

    def _report(self, job: Job, rank: int, world: int) -> _Report:
        identity = None
        try:
            identity, known = job.identity, self._known.get((job.check, job.name))
            if identity is None:
                return _Report(None, job.conclude([job.measure(0, 1)]))
            if known is not None and known.identity == identity:
                return known
            return _Report(identity, None, job.measure(rank, world))
        except Exception as error:
            return _Report(identity, [_skipped(job, error)])


def _settle(job: Job, peers: list[_Report], world: int) -> list[Incident]:
    for peer in peers:
        if peer.verdict is not None:
            return peer.verdict
    try:
        # Ranks that hold different data cannot share the work.
        return job.conclude([peer.share for peer in peers] if len(peers) == world else [job.measure(0, 1)])
    except Exception as error:
        return [_skipped(job, error)]


def _skipped(job: Job, error: Exception) -> Incident:
    return check_skipped(f"{job.check} of {job.name}", error)
