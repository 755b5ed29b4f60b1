"""Reading and writing on disks that may fail for a moment, in a process that may be killed at any time."""

import math
import shutil
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

# Upstream never uploads a name that begins with an underscore, not even from a stock trainer.
STATUS_FILE = "_robust_trainer_status.json"
LOG_FILE = "_robust_trainer_log.jsonl"

T = TypeVar("T")
_LARGEST_NUMBER = 2**33  # beyond any step, process id or time in seconds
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


def free_bytes(folder: Path) -> float:
    """The space on the disk that holds this folder, or will. It is infinite for a mounted bucket that has no size."""
    folder = folder.absolute()
    try:
        usage = shutil.disk_usage(next(path for path in (folder, *folder.parents) if path.exists()))
    except OSError:
        return math.inf
    return usage.free if usage.total else math.inf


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


def decode(stored: Any, kind: type[T], format_version: int) -> T:
    """The dataclass that a parsed JSON file holds. Raises `ValueError` for one that this release cannot use."""
    import msgspec  # not at the top: `run` imports no library before the script does

    if not isinstance(stored, dict) or stored.get("format_version") != format_version:
        raise ValueError(f"it is not in format {format_version}; if a newer release wrote it, upgrade")
    try:
        record = msgspec.convert(stored, kind)
    except msgspec.ValidationError as error:
        raise ValueError(f"it is damaged: {error}") from None
    for name, value in vars(record).items():
        if isinstance(value, int | float) and not 0 <= value < _LARGEST_NUMBER:
            raise ValueError(f"its {name} is out of range")
    return record
