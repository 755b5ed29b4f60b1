"""Judges a trained model's replies. A few replies only raise a suspicion, which an experiment must then confirm.

A fault counts only in a model that predicts the wanted answers well, and only if the run was long enough to teach
better, or the model did better before it.
"""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import mean
from typing import Literal, NamedTuple

from ..data.questions import Question
from ..probes import replies as probe
from ..probes.forward import Forward
from ..probes.replies import Written
from ..probes.scoring import chance_loss
from ..runtime.replies_file import Reply
from ..upstream import peft
from ..upstream.kinds import is_preference
from ..upstream.transformers import generation, pretrained
from .base import Run

_ENOUGH_STEPS = 50  # to learn the form of an answer
_FEWEST_PROMPTS = 8
_MOST_PROMPTS = 16
_SCORED_ROWS = 4
_UNLIKELY_STOP = 0.001  # less than a model gives that knows only how long answers are
_LEARNT_LOSS = 0.5  # of the loss of chance
_MOSTLY = 0.5
_COMMONEST_ANSWER = 0.75  # where one answer has this share, always giving it may be the best that can be done
_OVERRUN = 2  # times the length of the longest reply before training
_TOKENS_OF_NOTHING = 4  # it may be white space

_TOO_HARD = "Lower learning_rate or train for fewer steps, and compare the replies again."


class Fault(NamedTuple):
    """What is wrong with the replies, the evidence in words, and what to do."""

    kind: Literal["never stops", "repeats itself", "says nothing", "always the same"]
    problem: str
    remedy: str


@dataclass(kw_only=True)
class Judge:
    """Looks for one fault in the replies `after` training, which are those to the first of the `questions`.

    Attributes:
        before: The replies before training; none if they are not known.
        is_empty: Tells whether a reply has stopped without a visible character.
        deadline: The `time.monotonic()` after which no more prompts are tried.
    """

    run: Run
    forward: Forward
    questions: Sequence[Question]
    before: Sequence[Reply]
    after: Sequence[Written]
    is_empty: Callable[[Written], bool]
    deadline: float

    def fault(self) -> Fault | None:
        """The first fault that is confirmed."""
        if len(self.questions) < _FEWEST_PROMPTS or any(each.is_plain_text for each in self.questions[:_MOST_PROMPTS]):
            return None  # plain text has no end, and any model may loop in it
        found = self._says_nothing() or self._always_the_same() or self._repeats_itself() or self._never_stops()
        if found and self._predicts_the_answers():
            return found
        return None

    def _says_nothing(self) -> Fault | None:
        spoke = self._was_pretrained() and not any(each.is_empty for each in self.before)
        if not (spoke or self._has_had_time()):
            return None
        count = self._confirmed(self.is_empty, _TOKENS_OF_NOTHING)
        if not count:
            return None
        short = (each.answer.tolist() for each in self.questions if len(each.answer) < _TOKENS_OF_NOTHING)
        empty = sum(self.is_empty(Written(tokens=answer, stopped=True)) for answer in short)
        if empty >= _MOSTLY * len(self.questions):
            return None
        problem = f"the trained model says nothing: it stops at once after each of {count} prompts."
        if empty:
            problem += f" Of {len(self.questions)} sampled answers, {empty} are empty too."
            return Fault("says nothing", problem, "Filter out the rows whose answer is empty.")
        return Fault("says nothing", problem, f"Look for empty answers in the training set. {self._other_remedy()}")

    def _always_the_same(self) -> Fault | None:
        first = self.after[0]
        has_had_time = self._has_had_time() or (is_preference(self.run.trainer) and self._was_pretrained())
        if not first.stopped or self.is_empty(first) or not has_had_time:
            return None
        if _commonest_share(self.questions) >= _COMMONEST_ANSWER:
            return None
        count = self._confirmed(lambda reply: reply == first, len(first.tokens) + 1)
        asked = self.questions[:count]
        if not count or _commonest_share(asked) >= _COMMONEST_ANSWER:
            return None
        answers = {tuple(each.answer) for each in asked}
        problem = (
            f"the trained model gives the same reply to each of {count} prompts, "
            f"whose rows want {len(answers)} different answers."
        )
        remedy = (
            "Print a few training rows: one answer may outnumber the others, or the prompts may lack what decides it."
        )
        return Fault("always the same", problem, remedy)

    def _never_stops(self) -> Fault | None:
        model = self.forward.model
        if any(each.stopped for each in self.after) or generation.stop_strings(model) or not probe.stop_tokens(model):
            return None
        whole = [each for each in self.questions if not each.may_be_cut and probe.can_be_scored(model, each)]
        rows = whole[:_SCORED_ROWS]
        if len(rows) < _SCORED_ROWS or not (self._has_had_time() or self._runs_past_earlier_replies()):
            return None
        is_taught = any(each.ends for each in rows)
        if not is_taught and not self.run.wants("eos_not_supervised"):  # the user has said that it is meant so
            return None
        if any(probe.stop_probability(self.forward, each) >= _UNLIKELY_STOP for each in rows):
            return None
        problem = (
            f"the trained model does not stop: at the end of each of {len(rows)} wanted answers, it gives its stop "
            f"tokens a probability under {_UNLIKELY_STOP:.1%}."
        )
        if not is_taught:
            problem += " The labels of those answers have no stop token."
            return Fault("never stops", problem, "End each answer with tokenizer.eos_token, and keep it in the labels.")
        if peft.configs(model) and not is_preference(self.run.trainer):
            remedy = (
                "An adapter can hardly teach a token that the base model never wrote. Train the head too, with "
                "LoraConfig(modules_to_save=['lm_head']), or end the answers with the base model's own stop token."
            )
            return Fault("never stops", problem, remedy)
        return Fault("never stops", problem, self._other_remedy())

    def _repeats_itself(self) -> Fault | None:
        if any(probe.loops(each.answer.tolist()) for each in self.questions[:_MOST_PROMPTS]):
            return None
        if not self._was_pretrained() or any(each.loops for each in self.before):
            return None
        # A reply that was cut off before training may have been about to loop, so no more of the new ones counts.
        length = min((each.tokens for each in self.before if not each.stopped), default=None)
        length = length or max(len(each.tokens) for each in self.after)
        count = self._confirmed(lambda reply: not reply.stopped and probe.loops(reply.tokens[:length]), length)
        if not count:
            return None
        problem = (
            f"the trained model repeats itself: its reply to each of {count} prompts ends in a loop. "
            "The wanted answers have none, nor had its replies before training."
        )
        return Fault("repeats itself", problem, f"Look for training rows that repeat themselves. {_TOO_HARD}")

    def _confirmed(self, has_fault: Callable[[Written], bool], new_tokens: int) -> int:
        """To how many prompts the model has replied, if these are enough and every reply has the fault; else 0."""
        replies = list(self.after)
        while all(map(has_fault, replies)):
            waiting = self.questions[len(replies) : _MOST_PROMPTS]
            seconds = self.deadline - time.monotonic()
            if not waiting or seconds <= 0:
                return len(replies) if len(replies) >= _FEWEST_PROMPTS else 0
            batch = probe.one_batch(self.run.trainer, waiting, new_tokens)
            more = probe.write(self.run.trainer, self.forward, batch, new_tokens=new_tokens, seconds=seconds)
            if time.monotonic() < self.deadline:  # replies that ran out of time say nothing either way
                replies += more
        return 0

    def _predicts_the_answers(self) -> bool:
        """A model that does not has learnt too little for the form of its replies to mean anything."""
        model = self.forward.model
        rows = [each for each in self.questions if len(each.answer) and probe.can_be_scored(model, each)]
        losses = [loss for each in rows[:_SCORED_ROWS] for loss in probe.answer_losses(self.forward, each)]
        return bool(losses) and mean(losses) < _LEARNT_LOSS * chance_loss(model)

    def _has_had_time(self) -> bool:
        """Whether the run should have taught the form of its answers. Preferences do not teach that."""
        return self.run.steps_done >= _ENOUGH_STEPS and not is_preference(self.run.trainer)

    def _was_pretrained(self) -> bool:
        """Whether the replies before training are known, and mean something."""
        return bool(self.before and pretrained.origin(self.forward.model))

    def _runs_past_earlier_replies(self) -> bool:
        if not self._was_pretrained() or not all(each.stopped and not each.is_empty for each in self.before):
            return False
        return min(len(each.tokens) for each in self.after) > _OVERRUN * max(each.tokens for each in self.before)

    def _other_remedy(self) -> str:
        if is_preference(self.run.trainer):
            return "Raise beta or lower learning_rate, which keeps the model nearer to its reference."
        return "Check that the training rows have the form of these prompts and end as their answers do."


def _commonest_share(questions: Sequence[Question]) -> float:
    """The share of these questions that want the commonest of their answers."""
    counts = Counter(tuple(each.answer) for each in questions)
    return max(counts.values()) / len(questions)
