"""Judges which token each position is taught: the next one, or for a masked language model the one that is hidden.

It speaks only where nearly all positions are taught the token at one and the same wrong place. A loss that teaches
several tokens, or a teacher's distribution, has no such place.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ....data.table import IGNORED
from ....incidents import Incident
from ....messages import loss as messages
from ....probes.lessons import Lesson
from ....upstream.transformers import language_model
from ...base import Run
from .loss_scale import is_scripts_loss

_OFFSETS = (0, 2, -1, 3, -2, 4)
_FEWEST = 6  # positions
_FEWEST_UNMASKED = 24  # a low rate of masking may leave a few tokens as they are
_MOST = 0.75  # a row's last labels may be its end token, and follow no input
_NEARLY_ALL = 0.95  # a denoising loss also teaches most positions their own token
_MASKED = 0.6  # of the positions that are taught, usually 80% hold the mask token
_OWN_LOSS = "Compute the cross-entropy in a compute_loss of your own"


class _Fit(NamedTuple):
    """At how many of the positions that could tell a rule holds."""

    hits: int
    positions: int

    @property
    def share(self) -> float:
        return self.hits / max(self.positions, 1)


def judge(run: Run, lessons: list[Lesson], lesson: Lesson, batch: Mapping[str, Any]) -> Incident | None:
    """The finding from all the `lessons`, if there is one. `lesson` is that of `batch`, which shows the cause."""
    if "labels_shifted" in run.warned_of:
        return None
    pairs = [(each.ids, each.targets) for each in lessons if each.ids is not None]
    if language_model.target(run.model) == "masked token":
        return _judge_masked(run, pairs, lesson, batch)
    for offset in _OFFSETS:
        fit = _fit(pairs, offset, unlike=1)
        needed = _NEARLY_ALL if offset == 0 else _MOST
        if fit.hits >= _FEWEST and fit.share >= needed:
            cause, remedy = _cause(run, offset, lesson, batch)
            return run.finding_from(messages.wrong_token_taught(offset, fit.share, cause, remedy))
    return None


def _judge_masked(
    run: Run, pairs: list[tuple[Tensor, Tensor]], lesson: Lesson, batch: Mapping[str, Any]
) -> Incident | None:
    unchanged = _fit(pairs, 0, unlike=1)
    if unchanged.hits >= _FEWEST_UNMASKED and unchanged.share == 1:
        return run.finding_from(messages.nothing_masked())
    hidden = _hidden_positions(run, lesson, batch)
    is_taught = lesson.targets != IGNORED
    if hidden is None or is_taught.sum() < _FEWEST:
        return None
    shares = {offset: float(_moved(hidden, offset, False)[is_taught].float().mean()) for offset in (1, *_OFFSETS)}
    offset = max(shares, key=shares.__getitem__)
    # A head that is taught the next token at every position is judged by what it sees.
    if shares[offset] >= _MASKED and shares[offset] > 2 * shares[0]:
        return run.finding_from(messages.masks_missed(offset, shares[offset]))
    return None


def _hidden_positions(run: Run, lesson: Lesson, batch: Mapping[str, Any]) -> Tensor | None:
    """Where the inputs are masked or, if the mask token is not known, where the batch has labels."""
    mask = getattr(run.tokenizer, "mask_token_id", None)
    if mask is not None and lesson.ids is not None:
        return lesson.ids.eq(mask)
    labels = _labels_beside(lesson, batch)
    return None if labels is None else labels != IGNORED


def _fit(pairs: list[tuple[Tensor, Tensor]], offset: int, *, unlike: int | None = None) -> _Fit:
    """How often a target is the token at `offset` from it. Where that equals the one at `unlike`, it cannot tell."""
    hits = 0
    positions = 0
    for ids, targets in pairs:
        there = _moved(ids, offset, IGNORED)
        can_tell = (targets != IGNORED) & (there != IGNORED)
        if unlike is not None:
            can_tell &= there != _moved(ids, unlike, IGNORED)
        hits += int((can_tell & (targets == there)).sum())
        positions += int(can_tell.sum())
    return _Fit(hits=hits, positions=positions)


def _moved(values: Tensor, offset: int, filler: int | bool) -> Tensor:
    """For each position, the value that stands `offset` places after it."""
    margin = abs(offset)
    padded = torch.nn.functional.pad(values, (margin, margin), value=filler)
    return padded[..., margin + offset : margin + offset + values.shape[-1]]


def _labels_beside(lesson: Lesson, batch: Mapping[str, Any]) -> Tensor | None:
    labels = batch.get("shift_labels", batch.get("labels"))
    if isinstance(labels, Tensor) and labels.shape == lesson.targets.shape:
        return labels.cpu()
    return None


def _offset_of_labels(lesson: Lesson, batch: Mapping[str, Any]) -> int | None:
    """How far ahead of the tokens that the model reads the batch's labels are."""
    labels = _labels_beside(lesson, batch)
    if labels is None or lesson.ids is None:
        return None
    shares = {offset: _fit([(lesson.ids, labels)], offset).share for offset in (1, *_OFFSETS)}
    offset = max(shares, key=shares.__getitem__)
    return offset if shares[offset] >= _MOST else None


def _cause(run: Run, taught: int, lesson: Lesson, batch: Mapping[str, Any]) -> tuple[str, str]:
    """Whether the data or the loss is at fault, and the remedy."""
    in_data = _offset_of_labels(lesson, batch)
    name = type(language_model.base_model(run.model)).__name__
    is_own = is_scripts_loss(run)

    if language_model.is_seq2seq(run.model):
        if in_data not in (1, None):
            return (
                "The decoder's inputs are not the labels moved right by one",
                "Leave decoder_input_ids out of the batch",
            )
        if is_own:
            return "Your loss shifts labels that need no shift", "Compare logits with labels, position by position"
        return f"The loss of {name} shifts labels that need no shift", _OWN_LOSS
    if "shift_labels" in batch:
        return "shift_labels are not the inputs moved left by one", "Leave shift_labels out of the batch"
    if in_data not in (0, None) and taught - in_data == 1:
        return (
            "The labels are shifted already, and the loss shifts them again",
            "Pass labels that line up with input_ids",
        )
    if is_own:
        cause = "Your loss does not shift the labels" if taught == 0 else "Your loss does not shift the labels by one"
        return cause, "With labels that line up with input_ids, compare logits[:, :-1] with labels[:, 1:]"
    if taught == in_data:
        remedy = "Shift them in the collator: labels = torch.nn.functional.pad(input_ids[:, 1:], (0, 1), value=-100)"
        return f"The loss of {name} does not shift the labels", remedy
    return f"The loss of {name} does not shift the labels by one", _OWN_LOSS
