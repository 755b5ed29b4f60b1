"""The loss on a page of general prose, which shows how much a pretrained decoder has forgotten."""

from statistics import fmean

import numpy as np

from ..data.sample import Document
from ..data.table import IGNORED
from ..probes.forward import Forward
from ..probes.scoring import MOST_SCORED, longest_row, token_losses
from ..upstream.kinds import Trainer, tokenizer_of
from ..upstream.transformers import language_model, pretrained

PAGE = (
    "The town stands where the river leaves the hills and slows down. For most of its history people lived there by "
    "farming and by trade, and the old market is still held every Saturday in the square. In the spring the water "
    "rises, so the oldest houses were built on higher ground, close to the church and the school. A railway came "
    "about a hundred and fifty years ago. It brought coal, newspapers and visitors, and it took many young people "
    "away to work in the cities.\n\n"
    "Today the library is the busiest building in the town. Children do their homework there in the afternoon, while "
    "older people come to read or simply to talk. Last winter a doctor gave a lecture on sleep. She explained that "
    "the body needs regular hours, that light in the morning helps, and that a short walk is often better than "
    "another cup of coffee. Nobody was surprised, but several people said afterwards that they would try it."
)


def prose_loss(trainer: Trainer, forward: Forward) -> float | None:
    """The mean loss of tokens from all over the page; `None` for a model that is not meant to read it."""
    model = trainer.model
    tokenizer = tokenizer_of(trainer)
    if tokenizer is None or not language_model.is_causal(model) or not pretrained.origin(model):
        return None
    ids = np.array(tokenizer.encode(PAGE, verbose=False))
    ids = ids[: int(min(len(ids), longest_row(model)))]
    if ids.max() >= (language_model.vocabulary(model) or 0) or np.mean(ids == tokenizer.unk_token_id) > 0.1:
        return None
    is_scored = np.isin(np.arange(len(ids)), np.linspace(1, len(ids) - 1, MOST_SCORED).astype(int))
    return fmean(token_losses(forward, Document(ids=ids, labels=np.where(is_scored, ids, IGNORED))))
