"""Reads what a loss teaches from its gradient with respect to the logits, while the real backward pass runs.

At each position, the gradient of a cross-entropy is `weight * (probabilities - target)`. Its lowest entry is therefore
the token that is taught, and the size of that entry gives the weight. It does not matter who computes the loss, and
nothing is computed again.
"""

import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..data.table import IGNORED
from ..messages.check_skipped import CannotCheck
from ..upstream.transformers import language_model
from .label_weights import LabelWeights, Weight

SEVERAL = -1  # the target of a position that is taught more than one token
_FAINT = 0.01  # of the largest gradient; a position with less is all but learnt, or only meets a penalty
_DOMINANT = 0.6  # of all that a position's gradient pulls up, the share of a token that is its one target


@dataclass(frozen=True, kw_only=True)
class Lesson:
    """What a loss asks of one tensor of logits.

    Attributes:
        ids: The tokens that the model read at those positions; `None` if the logits are not one for each token.
        targets: The token that each position is taught; -100 where it is taught none, and else `SEVERAL`.
        weight: The weight that the labels have in the loss; `None` if it was not asked for, or cannot be told.
    """

    ids: Tensor | None
    targets: Tensor
    weight: Weight | None = None


def lesson_of_labels(batch: Mapping[str, Any]) -> Lesson | None:
    """The lesson of a library's loss that is known to teach each position the next label. It needs no step."""
    ids = batch.get("input_ids")
    labels = batch.get("shift_labels", batch.get("labels"))
    if not isinstance(ids, Tensor) or not isinstance(labels, Tensor) or ids.ndim != 2 or ids.shape != labels.shape:
        return None
    if "shift_labels" not in batch:
        labels = nn.functional.pad(labels[:, 1:], (0, 1), value=IGNORED)
    return Lesson(ids=ids.cpu(), targets=labels.cpu())


class LessonWatcher(ExitStack):
    """Watches the passes of one micro-batch. Make it before the forward pass, and give it the loss before backward.

    It watches the logits that the model returns and those of its head, because either may be the ones that the loss
    reads. It keeps a few numbers a position, and never the logits. Given `labels`, it also measures their weight.
    """

    def __init__(self, model: nn.Module, labels: Any = None) -> None:
        super().__init__()
        self._labels = labels
        self._name_of_ids = "decoder_input_ids" if language_model.is_seq2seq(model) else "input_ids"
        self._ids: Tensor | None = None  # as they were last looked up
        self._given_ids: Any = None  # as the model got them; it may add some, or turn them
        self._latest: Callable[[], Tensor | None] = lambda: None
        self._loss_gradient: Tensor | None = None
        self._lessons: dict[int, Lesson] = {}  # by the order in which their logits were made
        self._watched = 0
        self._error: Exception | None = None
        self.enter_context(model.register_forward_pre_hook(self._note_given_ids, with_kwargs=True))
        for table in language_model.token_tables(model):
            self.enter_context(table.register_forward_pre_hook(self._note_ids))
        for module in (language_model.output_layer(model), model):
            if module is not None:
                self.enter_context(module.register_forward_hook(self._watch))

    def note_loss(self, loss: Tensor) -> None:
        """Ends the watch over the forward pass. A scaler may yet multiply this loss, which its own gradient shows."""
        self.close()
        if loss.requires_grad:
            loss.register_hook(self._note_loss_gradient)

    def lessons(self) -> list[Lesson]:
        """What the backward pass has shown, with the outermost logits last. Empty if none of them had a gradient."""
        if self._error is not None:
            raise CannotCheck("the logits or their gradient could not be read") from self._error
        return [self._lessons[number] for number in sorted(self._lessons)]

    def _note_ids(self, module: nn.Module, arguments: tuple[Any, ...]) -> None:
        if not torch.compiler.is_compiling() and arguments and isinstance(arguments[0], Tensor):
            self._ids = arguments[0]

    def _note_given_ids(self, module: nn.Module, arguments: Any, keywords: dict[str, Any]) -> None:
        if not torch.compiler.is_compiling():
            self._given_ids = keywords.get(self._name_of_ids)

    def _note_loss_gradient(self, gradient: Tensor) -> None:
        self._loss_gradient = gradient.detach()

    def _watch(self, module: nn.Module, arguments: Any, output: Any) -> None:
        if torch.compiler.is_compiling():
            return
        logits = output.get("logits") if isinstance(output, Mapping) else output
        if not isinstance(logits, Tensor) or not logits.requires_grad or logits is self._latest():
            return
        self._latest = weakref.ref(logits)
        self._watched += 1
        number = self._watched
        with self._harmless():
            ids = _fitting(logits, [self._ids, self._given_ids])
            weights = LabelWeights.of(logits.detach(), self._labels)
            logits.register_hook(lambda gradient: self._read(number, ids, weights, gradient))

    def _read(self, number: int, ids: Tensor | None, weights: LabelWeights | None, gradient: Tensor | None) -> None:
        if gradient is None or self._loss_gradient is None or number in self._lessons:
            return  # a backward pass of the script's own
        with self._harmless():
            lowest, targets = gradient.min(-1)
            pulled_up = torch.linalg.vector_norm(gradient, 1, dim=-1) / 2
            has_one_target = -lowest >= _DOMINANT * pulled_up
            weight = None
            if weights is not None:
                is_focused = bool(-lowest.float().sum() >= _DOMINANT * pulled_up.float().sum())
                weight = weights.read(gradient, float(self._loss_gradient), has_single_targets=is_focused)
            is_taught = pulled_up >= _FAINT * pulled_up.max()
            targets = targets.masked_fill(~has_one_target, SEVERAL).masked_fill(~is_taught | (lowest >= 0), IGNORED)
            if ids is not None:
                targets = targets.view(ids.shape)
            self._lessons[number] = Lesson(ids=ids, targets=targets.cpu(), weight=weight)

    @contextmanager
    def _harmless(self) -> Iterator[None]:
        """For the body of a hook, which runs inside the user's step and must not end it."""
        try:
            with torch.no_grad():
                yield
        except Exception as error:
            self._error = error.with_traceback(None)  # whose frames would hold the logits


def _fitting(logits: Tensor, candidates: list[Any]) -> Tensor | None:
    """A copy of the first ids that have a token for each position of the logits. Those may come in several streams."""
    for ids in candidates:
        if not isinstance(ids, Tensor):
            continue
        if ids.shape == logits.shape[:-1]:
            return ids.to("cpu", copy=True)
        if logits.ndim == 4 and ids.shape == (logits.shape[0], logits.shape[2]):
            return ids.cpu().repeat_interleave(logits.shape[1], dim=0)
    return None
