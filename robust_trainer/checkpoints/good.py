"""The one rule for a good checkpoint, one from which training can go on. Rotation, rollback and the report all use it.

It imports no torch: the tensors were judged when they were saved, and that verdict holds while they are unchanged.
"""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from ..upstream import layout
from . import digests
from .record import Record, record_in

BAD_OPTIMIZER = "its optimizer state is not finite"


class Contents(NamedTuple):
    """A checkpoint, the guard's state in it, and the files that are no longer as they were saved."""

    path: Path
    record: Record
    changed: list[str]

    def defect(self) -> str | None:
        """Why it is incomplete. Files that are for a loader of the user's own may have any format."""
        trusted = self.record.own_loader and not self.changed
        return layout.unfinished(self.path) if trusted else layout.defect(self.path)

    def objection(self) -> str | None:
        """Why it is not good, or `None`."""
        if not self.record.weights_finite:
            return "its weights are not finite"
        if not self.record.optimizer_finite:
            return BAD_OPTIMIZER
        altered = (f"{name} has changed since it was saved" for name in self.changed if layout.holds_tensors(name))
        return self.record.failing or self.defect() or next(altered, None)


def contents(path: Path, thorough: bool = False, wanted: Callable[[str], bool] = lambda _: True) -> Contents:
    """Compares the `wanted` files with their digests. Another rank's file that is absent may be on another node."""
    record = record_in(path)
    known = {
        name: digest
        for name, digest in record.files.items()
        if wanted(name) and (layout.rank_of(name) is None or (path / name).exists())
    }
    return Contents(path, record, digests.changed(path, known, thorough))
