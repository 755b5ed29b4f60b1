"""What the traceback of an exception shows of where it arose."""

import traceback
from types import FrameType
from typing import Literal


def frames_of(error: BaseException) -> list[FrameType]:
    """Outermost first, from where it was caught."""
    return [frame for frame, _ in traceback.walk_tb(error.__traceback__)]


def arose_in(error: BaseException, part: Literal["model", "DDP's model", "backward"]) -> bool:
    """Whether the exception came out of this part of a pass."""
    names = {"model": "_call_impl", "DDP's model": "_run_ddp_forward", "backward": "backward"}
    return any(frame.f_code.co_name == names[part] for frame in frames_of(error))


def rows_being_fetched(error: BaseException) -> list[int] | None:
    """The rows that a dataloader was reading or collating in this process."""
    rows = (frame.f_locals.get("possibly_batched_index") for frame in frames_of(error))
    return next((each for each in rows if isinstance(each, list) and {*map(type, each)} == {int}), None)
