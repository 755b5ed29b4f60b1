"""Finds the checkpoints that an earlier run left in a folder, at higher steps than the latest run has reached."""

from pathlib import Path

from ..upstream import layout
from .record import record_in


def ahead_of_latest_run(checkpoints: list[Path]) -> list[Path]:
    """A copy changes the times of files, so only the time in the guard's own file can make a lower step the latest."""
    complete = [each for each in checkpoints if (each / layout.TRAINER_STATE).is_file()]
    stamps = {each: record_in(each).saved_at for each in complete}
    latest = max(complete, key=stamps.__getitem__, default=None)
    if latest is None or not stamps[latest]:
        return []
    ahead = [each for each in complete if (layout.step_of(each) or 0) > (layout.step_of(latest) or 0)]
    return [each for each in ahead if (stamps[each] or (each / layout.TRAINER_STATE).stat().st_mtime) < stamps[latest]]
