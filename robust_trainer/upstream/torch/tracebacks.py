"""Finds the rows on which a dataset or a collator has failed, in the traceback of its exception.

Only the dataloader's fetcher ever holds both a batch's indices and its failure: a collator gets rows, not indices, and
a sampler runs ahead of the batch that is being made. To note them earlier, the guard would have to put an object of its
own into every healthy run's dataloader. So this reads one local variable of torch's, after the run has crashed, and
knows nothing if that variable is gone.
"""

import traceback


def rows_being_fetched(error: BaseException) -> list[int] | None:
    """The rows that a dataloader was reading or collating in this process."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        indices = frame.f_locals.get("possibly_batched_index")
        if isinstance(indices, list) and {type(index) for index in indices} == {int}:
            return indices
    return None
