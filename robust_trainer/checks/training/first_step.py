"""Watches the first real step, to see which token each position is taught, with what weight, and what it can see."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ...data.expectations import expectations
from ...data.table import IGNORED
from ...incidents import Incident, defaults
from ...messages.check_skipped import CannotCheck
from ...probes.batches import preview_batches
from ...probes.calls import CallWatcher, inputs_of_upstream, why_not_watchable
from ...probes.excerpts import Inputs
from ...probes.lessons import Lesson, LessonWatcher, lesson_of_labels
from ...upstream.transformers import collation, language_model
from ...upstream.transformers.seams import Seams
from ...upstream.trl import fused_head
from ..base import Check, Part, Run, Step
from .judges import label_shift, later_tokens, loss_scale

_MOST_STEPS = 16  # an fp16 scaler may pass over the first ten
_ENOUGH_TARGETS = 16


@dataclass(kw_only=True)
class _MicroBatch:
    """One micro-batch of the step, and what has been noted of its passes."""

    batch: dict[str, Any]
    call: CallWatcher
    watcher: LessonWatcher | None
    loss: Tensor | None = None
    num_items: Any = None

    def lessons(self, run: Run) -> list[Lesson]:
        """What its gradient has shown. A fused loss makes no logits, but is known to teach the next label."""
        lessons = self.watcher.lessons() if self.watcher else []
        if any(lesson.ids is not None for lesson in lessons):
            return lessons
        return lessons + _known_lessons(run, self.batch)


class FirstStep(Check):
    """Gathers the lessons of the first steps, and has `loss_scale`, `label_shift` and `later_tokens` judge them."""

    name = "The check of what the first step teaches"
    codes = defaults("loss_misscaled", "labels_shifted", "attention_leak")

    def on_start(self, run: Run, seams: Seams) -> None:
        self._hooks = seams.enter_context(ExitStack())
        self._micro_batches: list[_MicroBatch] = []
        self._steps = 0
        self._weighs = loss_scale.can_be_wrong(run)
        self._reads_targets = run.rank == 0 and _has_token_targets(run)
        self._obstacle = why_not_watchable(run.trainer)
        self.follows_steps = collation.collates_labels(run.trainer) and (self._weighs or self._reads_targets)
        if self.follows_steps and self._obstacle and not collation.has_upstream_loss(run.trainer):
            raise CannotCheck(self._obstacle)

    def on_batch(self, run: Run, batch: Any) -> None:
        self._hooks.close()
        entries = dict(batch) if isinstance(batch, Mapping) else {}
        watcher = None
        if not self._obstacle:
            labels = entries.get("labels") if self._weighs else None
            watcher = self._hooks.enter_context(LessonWatcher(language_model.without_wrappers(run.model), labels))
        call = self._hooks.enter_context(CallWatcher(run.trainer, batch))
        self._micro_batches.append(_MicroBatch(batch=entries, call=call, watcher=watcher))

    def on_loss(self, run: Run, loss: Tensor, num_items: Any) -> None:
        self._hooks.close()
        current = self._micro_batches[-1]
        if current.watcher and current.loss is None:
            current.watcher.note_loss(loss)
            current.loss = loss.detach().clone()
            current.num_items = num_items

    def on_step(self, run: Run, step: Step) -> Iterator[Incident | Part]:
        self._hooks.close()
        micro_batches = self._micro_batches
        self._micro_batches = []
        self._steps += 1
        self.follows_steps = self._steps < _MOST_STEPS
        if step.outcome != "applied" or not micro_batches:
            return
        lessons = [micro_batch.lessons(run) for micro_batch in micro_batches]

        if self._weighs and step.loss is not None:
            self._weighs = False
            weights = [_last_weight(own) for own in lessons]
            losses = [micro_batch.loss for micro_batch in micro_batches]
            yield loss_scale.evidence(run, weights, losses, micro_batches[0].num_items, micro_batches[0].batch)
        if self._reads_targets:
            richest = max(range(len(lessons)), key=lambda number: _count_targets(lessons[number]))
            every_lesson = [lesson for own in lessons for lesson in own]
            self._reads_targets = _count_targets(every_lesson) < _ENOUGH_TARGETS and self._steps < _MOST_STEPS // 4
            micro_batch = micro_batches[richest]
            for found in _judge_targets(
                run, every_lesson, lessons[richest], micro_batch.batch, micro_batch.call.inputs
            ):
                self._reads_targets = False
                yield found
        self.follows_steps &= self._weighs or self._reads_targets

    def on_preview(self, run: Run) -> Iterator[Incident]:
        if not _teaches_next_label(run):
            return
        batches = [batch for batch in preview_batches(run.trainer, count=4) if isinstance(batch, Mapping)]
        lessons = [_known_lessons(run, batch) for batch in batches]
        if any(lessons):
            richest = max(range(len(lessons)), key=lambda number: _count_targets(lessons[number]))
            batch = batches[richest]
            every_lesson = [lesson for own in lessons for lesson in own]
            yield from _judge_targets(
                run, every_lesson, lessons[richest], batch, inputs_of_upstream(run.trainer, batch)
            )


def _judge_targets(
    run: Run, every_lesson: list[Lesson], lessons: list[Lesson], batch: Mapping[str, Any], inputs: Inputs | None
) -> Iterator[Incident]:
    """`lessons` are those of the one `batch`, of which the model got `inputs`."""
    with_ids = [lesson for lesson in lessons if lesson.ids is not None]
    if not with_ids:
        return
    if shifted := label_shift.judge(run, every_lesson, with_ids[-1], batch):
        yield shifted
    elif run.wants("attention_leak"):
        yield from later_tokens.judge(run, with_ids[-1], inputs)


def _has_token_targets(run: Run) -> bool:
    return language_model.is_decoder(run.model) or language_model.target(run.model) in ("sequence", "masked token")


def _teaches_next_label(run: Run) -> bool:
    """Whether the loss is one of the libraries' that is known to compare each position with the next label."""
    if not collation.collates_labels(run.trainer):
        return False
    expected = expectations(run.trainer)
    return fused_head.computes_loss(run.trainer) or (expected.causal and expected.upstream_loss)


def _known_lessons(run: Run, batch: Mapping[str, Any]) -> list[Lesson]:
    lesson = lesson_of_labels(batch)
    if lesson is None or not _teaches_next_label(run):
        return []
    return [lesson]


def _count_targets(lessons: list[Lesson]) -> int:
    return sum(int(lesson.targets.ne(IGNORED).sum()) for lesson in lessons if lesson.ids is not None)


def _last_weight(lessons: list[Lesson]) -> Any:
    """That of the outermost logits, since a model may scale those of its head."""
    return next((lesson.weight for lesson in reversed(lessons) if lesson.weight), None)
