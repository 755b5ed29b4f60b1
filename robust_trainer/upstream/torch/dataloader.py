"""What torch's dataloader shows of its failures: the rows that it was fetching, and a worker's death."""

import traceback
from typing import Any


def watches_workers(handler: Any) -> bool:
    """Whether this is torch's handler of SIGCHLD, which raises wherever the main thread is when a worker dies."""
    return getattr(handler, "__module__", None) == "torch.utils.data._utils.signal_handling"


def rows_being_fetched(error: BaseException) -> list[int] | None:
    """The rows that a dataloader was reading or collating in this process when it raised `error`.

    Only the dataloader's fetcher ever holds both a batch's indices and its failure: a collator gets rows, not indices,
    and a sampler runs ahead of the batch that is being made. To note them earlier, the guard would have to put an
    object of its own into every healthy run's dataloader. So this reads one local variable of torch's, after the run
    has crashed, and knows nothing if that variable is gone.
    """
    for frame, _ in traceback.walk_tb(error.__traceback__):
        indices = frame.f_locals.get("possibly_batched_index")
        if isinstance(indices, list) and {type(index) for index in indices} == {int}:
            return indices
    return None
