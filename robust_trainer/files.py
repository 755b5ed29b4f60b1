"""Reading and writing on disks that may fail for a moment, in a process that may be killed at any time."""

import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")
_PAUSE_SECONDS = 0.1


def with_retry(read: Callable[[], T]) -> T:
    """Calls `read`, and once more if it raises `OSError`. Network disks have passing errors, such as `ESTALE`."""
    try:
        return read()
    except FileNotFoundError:
        raise
    except OSError:
        time.sleep(_PAUSE_SECONDS)
        return read()


@contextmanager
def replacing(file: Path, drafts: Path | None = None) -> Iterator[Path]:
    """Yields a path to write to, which then takes the place of `file`. A reader sees the old file or the new one.

    The draft lies in the folder `drafts`, or beside the file. Upstream never uploads a name with a leading underscore.
    """
    draft = (drafts or file.parent) / f"_{file.name}.{uuid.uuid4().hex}"
    try:
        yield draft
        draft.replace(file)
    finally:
        draft.unlink(missing_ok=True)
