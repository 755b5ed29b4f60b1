"""Documents, and small packers that write each of the boundary formats in use."""

import random

from robust_trainer.checks.data.conservation import checksums, is_conserved
from robust_trainer.checks.surveys import Survey, read_share
from robust_trainer.upstream.trl.preparing import Preparation

PAD, EOS = 0, 2
FORMATS = ["seq_lengths", "position_ids", "attention_mask"]


def documents(rng, count=None, shortest=2, longest=12, vocabulary=1000, eos=True):
    """Rows with a masked prompt of any length. Some are true duplicates."""
    rows = []
    for _ in range(count or rng.randint(4, 30)):
        ids = [rng.randrange(4, vocabulary) for _ in range(rng.randint(shortest, longest))]
        ids[-1:] = [EOS] if eos and ids else ids[-1:]
        prompt = rng.randint(0, max(len(ids) - 1, 0))
        rows.append({"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]})
    return rows + [dict(row) for row in rng.sample(rows, len(rows) // 4)]


def bins(rows, width, rng=None):
    """Whole documents, each in the first bin that has room."""
    rows, found = list(rows), []
    (rng or random.Random(0)).shuffle(rows)
    for row in rows:
        fits = (each for each in found if sum(len(doc["input_ids"]) for doc in each) + len(row["input_ids"]) <= width)
        if (chosen := next(fits, None)) is None:
            found.append(chosen := [])
        chosen.append(row)
    return found


def write(groups, boundaries, width=0, pad=PAD, padding_positions="zeros", labels=True):
    """One row for each group of documents, padded to `width`. `boundaries` of None writes a mask of all ones."""
    rows = []
    for group in groups:
        sizes = [len(doc["input_ids"]) for doc in group]
        gap = max(width - sum(sizes), 0)
        row = {"input_ids": [token for doc in group for token in doc["input_ids"]] + [pad] * gap}
        if labels:
            row["labels"] = [label for doc in group for label in doc["labels"]] + [-100] * gap
        tail = {"zeros": [0] * gap, "restart": range(gap), "continue": range(sizes[-1], sizes[-1] + gap)}
        row[boundaries or "attention_mask"] = {
            "seq_lengths": sizes,
            "position_ids": [index for size in sizes for index in range(size)] + list(tail[padding_positions]),
            "attention_mask": [number for number, size in enumerate(sizes, 1) for _ in range(size)] + [0] * gap,
            None: [1] * len(row["input_ids"]),
        }[boundaries]
        rows.append(row)
    return rows


def shares_balance(source, packed, strategy, max_length, world=1):
    """The trainer's own proof of a packing, as `world` ranks would divide it."""
    readers = checksums(Preparation("train", source, strategy, max_length, source, packed))
    shares = (read_share([Survey("proof", None, readers, None)], rank, world)["proof"] for rank in range(world))
    return is_conserved(*(values for share in shares for values in share))
