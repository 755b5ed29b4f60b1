"""Rows that tell their own number, to find out which of them a run reads."""

from datasets import Dataset

import kit

_FIRST = 4  # the tokens before it are special


def numbered(count, bad=()):
    """The rows in `bad` hold a token that the kit's model lacks."""
    rows = [[_FIRST + row, 999 if row in bad else 6, kit.EOS] for row in range(count)]
    return Dataset.from_dict({"input_ids": rows, "labels": [[first, 6, last] for first, _, last in rows]})


def rows_read(trainer, resume=None):
    """Trains, and gives the numbers of the rows that reached the model on this rank."""
    read, step = set(), trainer.training_step

    def note(model, inputs, *args):
        read.update((inputs["input_ids"][:, 0] - _FIRST).tolist())
        return step(model, inputs, *args)

    trainer.training_step = note
    trainer.train(resume_from_checkpoint=resume)
    return read
