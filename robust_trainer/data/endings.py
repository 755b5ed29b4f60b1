"""Counts how the answers of some documents end: with a stop token that is learnt, one that is masked, or none."""

from dataclasses import dataclass, field

import numpy as np

from .special_tokens import SpecialTokens
from .table import Array

_SHORTEST_PROMPT = 2  # tokens without a label; a single one may be a start token or a separator


@dataclass
class Endings:
    """The endings seen so far.

    Attributes:
        max_length: The length at which documents are cut, if known.
        documents: How many have a label.
        learnt: How many of those teach a stop token, or end with a marker of their format.
        masked: How many end with a stop token that has no label.
        last_tokens: The last labels of all of them.
    """

    tokens: SpecialTokens
    max_length: int | None
    documents: int = 0
    learnt: int = 0
    masked: int = 0
    last_tokens: set[int] = field(default_factory=set)
    _whole_without_stop: int = 0
    _lengths_without_stop: list[int] = field(default_factory=list)
    _longest: int = 0

    def add(self, ids: Array, labels: Array, is_target: bool = False) -> None:
        """Takes in a document of a causal model or, if it `is_target`, the labels of a seq2seq model."""
        self._longest = max(self._longest, len(ids))
        (labelled,) = np.nonzero(labels >= 0)
        if not len(labelled):
            return
        self.documents += 1
        stops = self.tokens.stops
        learnt = labels[labelled].tolist()
        self.last_tokens.update(learnt[-2:])
        predicted = learnt if is_target and len(learnt) == 1 else labels[labelled[labelled > 0]].tolist()
        # A packed row may hold several answers, each of which ends where a prompt follows.
        ends = [*labelled[:-1][np.diff(labelled) > _SHORTEST_PROMPT], labelled[-1]]
        before_ends = {token for end in ends for token in labels[max(end - 1, 1) : end + 1].tolist()}
        around_ends = {token for end in ends for token in ids[max(end - 1, 1) : end + 2].tolist()}
        if not stops.isdisjoint(predicted) or not self.tokens.markers.isdisjoint(before_ends):
            self.learnt += 1
        elif not stops.isdisjoint(around_ends):
            self.masked += 1
        elif len(labelled) == 1:  # a class, written as a token
            return
        elif is_target or len(ends) > 1:
            self._whole_without_stop += 1
        elif labelled[0] >= _SHORTEST_PROMPT:  # an answer, and so no chunk
            self._whole_without_stop += len(ids) != self.max_length
        else:
            self._lengths_without_stop.append(len(ids))

    def absent(self) -> int:
        """How many lack a stop token. A text as long as the longest may be a chunk, which rightly has no end."""
        limit = min(self._longest, self.max_length or self._longest)
        return self._whole_without_stop + sum(length < limit for length in self._lengths_without_stop)
