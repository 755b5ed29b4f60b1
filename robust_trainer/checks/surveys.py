"""Checks over a whole dataset: all share one pass over it, the ranks divide that pass, and verdicts are remembered."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

from ..data.table import Block, Table
from ..incidents import Incident, check_skipped
from ..runtime.ranks import Ranks
from .base import Part


class BlockReader(NamedTuple):
    """Has `read` called on each block of `dataset`, as stored, with `input_ids`, these token `columns` and `cells`."""

    dataset: Any
    columns: Sequence[str]
    read: Callable[[Block], Any]
    cells: Sequence[str] = ()


class Survey(NamedTuple):
    """What a check yields to have datasets read.

    Attributes:
        title: Names the survey, also in `check_skipped`.
        identity: Equal for surveys with the same verdict, on any rank; `None` where that cannot be told.
        readers: A `BlockReader` each, or a function of the rank and their number that does that rank's share itself.
        conclude: Gets one list for each reader, with its results over all blocks and ranks.
    """

    title: str
    identity: object
    readers: Sequence[BlockReader | Callable[[int, int], Any]]
    conclude: Callable[..., Iterable[Incident]]


Results = list[list[Any]] | Incident  # for each reader; or the `check_skipped` of a survey that failed


class _Contribution(NamedTuple):
    """What one rank has for a survey: its verdict or, failing that, the results of its share."""

    identity: object
    verdict: list[Incident] | None
    results: Results


class Surveyor:
    """Carries out surveys, and remembers the last verdict of each."""

    def __init__(self) -> None:
        self._known: dict[str, _Contribution] = {}

    def parts(self, items: Sequence[Part | Survey], ranks: Ranks) -> list[Part]:
        """Turns each survey among `items` into this rank's part of it."""
        surveys = [each for each in items if isinstance(each, Survey)]
        unsharable = [each for each in surveys if each.identity is None]
        fresh = [each for each in surveys if each.identity is not None and not self._knows(each)]
        results = read_share(fresh, ranks.rank, ranks.world) | read_share(unsharable, 0, 1)

        def part(survey: Survey) -> Part:
            if self._knows(survey):
                own = self._known[survey.title]
            elif survey.identity is None:
                own = _Contribution(None, _conclude(survey, [results[survey.title]]), [])
            else:
                own = _Contribution(survey.identity, None, results[survey.title])
            return Part(survey.title, own, partial(self._settle, survey, own, ranks.world))

        return [part(each) if isinstance(each, Survey) else each for each in items]

    def _knows(self, survey: Survey) -> bool:
        known = self._known.get(survey.title)
        return known is not None and survey.identity is not None and known.identity == survey.identity

    def _settle(self, survey: Survey, own: _Contribution, world: int, everyone: list[_Contribution]) -> list[Incident]:
        peers = [each for each in everyone if each.identity == own.identity]
        verdict = next((each.verdict for each in (own, *peers) if each.verdict is not None), None)
        if verdict is None:  # ranks that hold different data cannot share the work
            shares = [each.results for each in peers] if len(peers) == world else read_share([survey], 0, 1).values()
            verdict = _conclude(survey, list(shares))
        if not any(each.is_a("malformed_row") for each in verdict):  # its severity depends on the steps to come
            self._known[survey.title] = _Contribution(survey.identity, verdict, [])
        return verdict


def read_share(surveys: list[Survey], rank: int, world: int) -> dict[str, Results]:
    """This rank's results by title, from one pass over its share of each dataset."""
    results: dict[str, list[list[Any]]] = {each.title: [[] for _ in each.readers] for each in surveys}
    failures: dict[str, Incident] = {}
    by_dataset: dict[int, list[tuple[str, BlockReader, list[Any]]]] = {}

    @contextmanager
    def attempt(*titles: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            failures.update({title: check_skipped(title, error) for title in titles if title not in failures})

    for survey in surveys:
        for reader, into in zip(survey.readers, results[survey.title], strict=True):
            if isinstance(reader, BlockReader):
                by_dataset.setdefault(id(reader.dataset), []).append((survey.title, reader, into))
            else:
                with attempt(survey.title):
                    into.append(reader(rank, world))
    for wishes in by_dataset.values():
        columns = [name for _, reader, _ in wishes for name in reader.columns]
        cells = [name for _, reader, _ in wishes for name in reader.cells]
        with attempt(*(title for title, _, _ in wishes)):
            table = Table(wishes[0][1].dataset).unshuffled()
            for block in table.blocks(columns, table.share(rank, world), "Checking the data", cells):
                for title, reader, into in wishes:
                    with attempt(title):
                        into.append(reader.read(block.only(reader.columns)))
    return {**results, **failures}


def _conclude(survey: Survey, shares: list[Results]) -> list[Incident]:
    whole = [share for share in shares if not isinstance(share, Incident)]
    if len(whole) < len(shares):
        return [share for share in shares if isinstance(share, Incident)][:1]
    try:
        return list(survey.conclude(*([each for part in parts for each in part] for parts in zip(*whole, strict=True))))
    except Exception as error:
        return [check_skipped(survey.title, error)]
