"""Surveys: checks over a whole dataset, which all share one pass over it. The ranks divide that pass."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any, NamedTuple

from ..data.table import Block, Table
from ..incidents import Incident
from ..messages.check_skipped import check_skipped


class BlockReader(NamedTuple):
    """A request to have `read` called on each block of a stored dataset.

    The block holds `input_ids`, these token `columns`, and these `cells` of any other type.
    """

    dataset: Any
    columns: Sequence[str]
    read: Callable[[Block], Any]
    cells: Sequence[str] = ()


class Survey(NamedTuple):
    """A request to have datasets read, which a check yields in place of a finding.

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


class _Request(NamedTuple):
    """One reader of a survey, and the list that collects its results."""

    title: str
    reader: BlockReader
    results: list[Any]


def read_share(surveys: list[Survey], rank: int, world: int) -> dict[str, Results]:
    """Reads this rank's share of each dataset once, and returns the results by the title of their survey."""
    results: dict[str, list[list[Any]]] = {survey.title: [[] for _ in survey.readers] for survey in surveys}
    failures: dict[str, Incident] = {}
    by_dataset: dict[int, list[_Request]] = {}
    for survey in surveys:
        for reader, collected in zip(survey.readers, results[survey.title], strict=True):
            if isinstance(reader, BlockReader):
                request = _Request(title=survey.title, reader=reader, results=collected)
                by_dataset.setdefault(id(reader.dataset), []).append(request)
            else:
                with _noting_failure(failures, [survey.title]):
                    collected.append(reader(rank, world))
    for requests in by_dataset.values():
        with _noting_failure(failures, [request.title for request in requests]):
            _read_dataset(requests, rank, world, failures)
    return {**results, **failures}


def _read_dataset(requests: list[_Request], rank: int, world: int, failures: dict[str, Incident]) -> None:
    columns = [name for request in requests for name in request.reader.columns]
    cells = [name for request in requests for name in request.reader.cells]
    table = Table(requests[0].reader.dataset).unshuffled()
    for block in table.blocks(columns, table.share(rank, world), "Checking the data", cells):
        for title, reader, results in requests:
            with _noting_failure(failures, [title]):
                results.append(reader.read(block.only(reader.columns)))


@contextmanager
def _noting_failure(failures: dict[str, Incident], titles: list[str]) -> Iterator[None]:
    """Turns an exception into the `check_skipped` of these surveys, so that the others go on."""
    try:
        yield
    except Exception as error:
        for title in titles:
            if title not in failures:
                failures[title] = check_skipped(title, error)


def verdict_of(survey: Survey, shares: list[Results]) -> list[Incident]:
    """The findings of a survey, from the results of all its shares. If one has failed, that is the only finding."""
    complete = []
    for share in shares:
        if isinstance(share, Incident):
            return [share]
        complete.append(share)
    try:
        by_reader = [list(chain.from_iterable(parts)) for parts in zip(*complete, strict=True)]
        return list(survey.conclude(*by_reader))
    except Exception as error:
        return [check_skipped(survey.title, error)]
