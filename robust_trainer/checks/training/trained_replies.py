"""Has the model reply to a few prompts before and after training, keeps the replies, and warns of useless ones.

Checks are called in the order of their files. This one comes after those whose findings at the end may explain its own.
"""

import time
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from ...data import model_rows
from ...data.questions import Question, evaluation_rows, questions, rows_of_dataset
from ...data.rendering import decode
from ...data.sample import Document
from ...incidents import Code, Incident, defaults
from ...probes import replies as probe
from ...probes.forward import Forward, forward_passes
from ...probes.replies import Written
from ...runtime.replies_file import Reply, Sample
from ...runtime.text import quoted, shorten
from ...upstream.kinds import is_kto, is_rl
from ...upstream.transformers import generation
from .. import reply_records
from ..base import Check, Run
from ..reply_faults import Judge

_FEWEST_TOKENS = 32  # that a reply may have, like the next
_MOST_TOKENS = 128
_FEWEST_SECONDS = 1.0  # for one batch of replies, like the next two
_USUAL_SECONDS = 2.0
_MOST_SECONDS = 30.0
_SECONDS_TO_CONFIRM = 10.0  # these are spent only for as long as every single reply has the fault
_USUAL_STEPS = 50  # a shorter run gets less than the usual time before it begins
_SHARE_OF_SHORT_RUN = 0.05
_SHARE_OF_LONG_RUN = 0.003  # twice, with the experiments, this stays under 1%
_ROWS_FROM_BATCHES = 32

# Each of these names a cause of bad replies, with its remedy.
_CAUSES: tuple[Code, ...] = (
    "answers_unrelated",
    "attention_leak",
    "data_truncated",
    "diverged",
    "eos_not_supervised",
    "labels_mismatch",
    "labels_shifted",
    "not_learning",
    "nothing_to_learn",
    "padding_supervised",
    "policy_collapsed",
    "stop_token_mismatch",
    "template_drops_content",
    "template_mismatch",
    "tokenizer_mismatch",
    "tokens_untrainable",
    "weights_not_loaded",
    "weights_unchanged",
)


class TrainedReplies(Check):
    """A check of rank 0. Its prompts are the evaluation set's, the training set's, or else the first batches'."""

    name = "The check of the model's replies"
    codes = defaults("replies_degenerate")
    follows_steps = False
    _questions: Sequence[Question] = ()

    def before_training(self, run: Run) -> None:
        trainer = run.trainer
        has_answers = not is_rl(trainer) and not is_kto(trainer)  # KTO's answers need not be wanted ones
        if not has_answers or not reply_records.are_wanted(run) or not generation.writes_text(run.model):
            return
        self._began = time.monotonic()
        self._record = reply_records.so_far(run)
        self._rows: list[Document] = []
        self._read(run, evaluation_rows(trainer))
        self._record.held_out = bool(self._questions)
        if not self._questions:
            rows = rows_of_dataset(trainer, trainer.train_dataset)
            self.follows_steps = rows is None
            self._read(run, rows or [])
        self._ask_before(run)

    def on_batch(self, run: Run, batch: Any) -> None:
        """Only the first batch finds the model untrained and without gradients. The others give prompts for later."""
        rows = model_rows.rows_in(batch, run.model)
        is_first = not self._rows
        self._rows += [Document(ids=row.ids.copy(), labels=row.labels.copy()) for row in rows]
        self.follows_steps = bool(rows) and len(self._rows) < _ROWS_FROM_BATCHES
        if is_first:
            self._read(run, self._rows)
            self._ask_before(run)

    def on_final_model(self, run: Run) -> Iterator[Incident]:
        if run.steps_done < reply_records.FEWEST_STEPS or not self._questions:
            return
        if self._rows:
            self._read(run, self._rows)
        known = {sample.key for sample in self._record.samples}
        self._questions = sorted(self._questions, key=lambda each: each.key not in known)
        seconds = _seconds_after(time.monotonic() - self._began)
        with forward_passes(run.trainer) as forward:
            written = self._ask(run, forward, seconds)
            for question, reply in zip(self._questions, written, strict=False):
                self._sample_of(run, question).after = _reply(run, reply)
            reply_records.keep(run, self._record)
            found = list(self._judge(run, forward, written, max(seconds, _SECONDS_TO_CONFIRM)))
        yield from found
        reply_records.send(run, self._record)

    def _read(self, run: Run, rows: Sequence[Document]) -> None:
        if rows:
            self._questions = probe.askable(run.model, questions(run.trainer, rows, probe.stop_tokens(run.model)))

    def _ask_before(self, run: Run) -> None:
        if run.resumed or not self._questions:
            return
        seconds = _USUAL_SECONDS * min(run.trainer.state.max_steps / _USUAL_STEPS, 1)
        with forward_passes(run.trainer) as forward:
            written = self._ask(run, forward, max(seconds, _FEWEST_SECONDS))
        for question, reply in zip(self._questions, written, strict=False):
            self._sample_of(run, question).before = _reply(run, reply)
        reply_records.keep(run, self._record)

    def _ask(self, run: Run, forward: Forward, seconds: float) -> list[Written]:
        """The replies to the first questions. A token costs less than a step, and a short run gets few of them."""
        new_tokens = min(max(run.trainer.state.max_steps // 2, _FEWEST_TOKENS), _MOST_TOKENS)
        batch = probe.one_batch(run.trainer, self._questions, new_tokens)
        return probe.write(run.trainer, forward, batch, new_tokens=new_tokens, seconds=seconds)

    def _sample_of(self, run: Run, question: Question) -> Sample:
        """The record's sample for this question, which is added if it is new."""
        samples = self._record.samples
        sample = next((each for each in samples if each.key == question.key), None)
        if sample is None:
            sample = Sample(key=question.key, prompt="", wanted="")
            samples.append(sample)
        sample.prompt = reply_records.end_of_prompt(decode(question.prompt.tolist(), run.tokenizer))
        sample.wanted = _text(run, question.answer.tolist())
        return sample

    def _judge(self, run: Run, forward: Forward, written: list[Written], seconds: float) -> Iterator[Incident]:
        warnings = {*run.warned_of, *(each.code for each in run.found_at_end if each.severity != "info")}
        if any(code in warnings and run.wants(code) for code in _CAUSES):
            return
        judge = Judge(
            run=run,
            forward=forward,
            questions=self._questions,
            before=[each.before for each in self._record.samples if each.before],
            after=written,
            is_empty=partial(_is_empty, run),
            deadline=time.monotonic() + seconds,
        )
        fault = judge.fault()
        if fault is None:
            return
        reply = _text(run, written[0].tokens)
        example = f" One reply is {quoted(reply)}." if reply.strip() else ""
        message = f"{fault.problem}{example}\n{fault.remedy}"
        yield run.finding("replies_degenerate", message, fault=fault.kind, held_out=self._record.held_out)


def _seconds_after(run_seconds: float) -> float:
    """The time for the replies after a run of this length."""
    if_short = min(_SHARE_OF_SHORT_RUN * run_seconds, _USUAL_SECONDS)
    if_long = min(_SHARE_OF_LONG_RUN * run_seconds, _MOST_SECONDS)
    return max(_FEWEST_SECONDS, if_short, if_long)


def _reply(run: Run, written: Written) -> Reply:
    return Reply(
        text=_text(run, written.tokens),
        tokens=len(written.tokens),
        stopped=written.stopped,
        is_empty=_is_empty(run, written),
        loops=not written.stopped and probe.loops(written.tokens),
    )


def _text(run: Run, tokens: list[int]) -> str:
    return shorten(decode(tokens, run.tokenizer), reply_records.LONGEST_TEXT)


def _is_empty(run: Run, written: Written) -> bool:
    """A decoder's start token does not count as a reply. Other special tokens may be one, as classes are."""
    start = getattr(run.tokenizer, "bos_token_id", None)
    return written.stopped and not _text(run, [token for token in written.tokens if token != start]).strip()
