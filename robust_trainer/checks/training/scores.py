"""Scores the same rows before and after training, and says whether the model has beaten its baseline.

"Clearly" better means that chance would show as much in about 1 of 200 samples, or in 1 of 40 if a language model's
loss has fallen by a fifth. Rows are added until a time limit, so their number depends on the machine. With a collator
or a dataset class of the user's, copies of real batches are kept.

Training rows may only have been memorised, so after one and a half epochs they count only if the loss had fallen in the
first. A resumed run finds the scores of its start in the checkpoint.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass, field
from typing import Any

import msgspec

from ...curves.losses import no_better_than_baseline
from ...data.expectations import evaluation_name
from ...incidents import Incident, defaults
from ...messages.check_skipped import step_aside_on_error
from ...probes.forward import forward_passes
from ...probes.scoring import chance_loss
from ...scores import causes
from ...scores.labels import LabelScorer
from ...scores.language import ROWS_READ, LanguageScorer
from ...scores.preferences import PreferenceScorer
from ...scores.prose import prose_loss
from ...scores.rows import KeptBatches, stored_rows
from ...scores.scorer import Judgement, Scorer
from ...upstream import peft, user_code
from ...upstream.kinds import is_kto, is_preference, is_reward_model
from ...upstream.torch import optimizer
from ...upstream.transformers import collation, language_model, pretrained, saving, schedule
from ...upstream.transformers.seams import Argument, Seam, Seams
from ..base import Check, Run, Step
from .judges.loss_scale import is_scripts_loss

_FEWEST_STEPS = 10  # for any scores
_STEPS_FOR_NO_PROGRESS = 30  # a shorter run is a trial, of which nobody expects any
_SMOOTHING = 0.2
_EPOCHS_TO_MEMORISE = 1.5
_FIRST_EPOCH_GAIN = 0.05
_FLUENT = 0.6  # of the loss at chance
_FORGOTTEN = 0.5  # of the way from there to chance


@dataclass
class _State:
    """What checkpoints keep: the scores at the start, and a few smoothed values of the training loss."""

    before: list[float] = field(default_factory=list)
    prose: float | None = None
    first_loss: float | None = None
    highest_loss: float | None = None
    last_loss: float | None = None
    loss_after_first_epoch: float | None = None


class Scores(Check):
    """Runs on rank 0. Where the rows cannot be collated without the user's code, it keeps real batches."""

    name = "The scores before and after training"
    codes = defaults("scores", "not_learning", "forgetting")

    def __init__(self) -> None:
        self._state = _State()
        self._applies = False

    def on_start(self, run: Run, seams: Seams) -> None:
        self._state = _State()
        self._evaluated = KeptBatches()
        self._stored = stored_rows(run.trainer)
        self._kind = _kind(run)
        self._trained = KeptBatches(ROWS_READ) if self._kind == "language" else KeptBatches()
        is_possible = self._kind is not None and (self._stored is not None or self._kind != "preferences")
        self._applies = run.rank == 0 and is_possible and run.trainer.state.max_steps >= _FEWEST_STEPS
        self.follows_steps = self._applies
        if self._applies and self._kind == "labels" and not (self._stored and self._stored.held_out):
            seams.wrap(run.trainer, Seam.PREDICT.value, self._keep_evaluated)

    def before_training(self, run: Run) -> None:
        if self._applies and self._stored and not run.steps_done:
            self._score_start(run)

    def on_batch(self, run: Run, batch: Any) -> None:
        if self._stored is None:
            self._trained.add(batch)

    def on_gradients(self, run: Run) -> None:
        if self._stored is None and self._kind == "language" and not run.steps_done:
            self._score_start(run)

    def on_step(self, run: Run, step: Step) -> None:
        state = self._state
        if step.loss is None:
            return
        if state.last_loss is None:
            state.first_loss = state.highest_loss = state.last_loss = step.loss
        state.last_loss += _SMOOTHING * (step.loss - state.last_loss)
        state.highest_loss = max(state.highest_loss or 0.0, state.last_loss)
        if _epochs(run) <= 1:
            state.loss_after_first_epoch = state.last_loss

    def on_final_model(self, run: Run) -> Iterator[Incident]:
        if not self._applies or run.steps_done < _FEWEST_STEPS:
            return
        state = self._state
        with forward_passes(run.trainer) as forward:
            has_other_rows = self._evaluated.batches or (self._stored is None and run.resumed)
            before = [] if has_other_rows else state.before
            judgement = self._scorer(run).after(forward, before, run.steps_done)
            prose = prose_loss(run.trainer, forward) if state.prose else None
        if judgement is not None:
            yield from self._verdict(run, judgement, prose)
        if state.prose and prose:
            yield from _forgetting(run, state.prose, prose)

    def state_dict(self) -> Any:
        return asdict(self._state) if self._applies else None

    def load_state_dict(self, state: Any) -> None:
        with step_aside_on_error("the checkpoint's record of them is damaged"):
            self._state = msgspec.convert(state, _State)

    def _keep_evaluated(self, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._evaluated.add(Argument.INPUTS.of(args, kwargs))
        return call(*args, **kwargs)

    def _score_start(self, run: Run) -> None:
        with forward_passes(run.trainer) as forward:
            self._state.before = self._scorer(run).before(forward, run.trainer.state.max_steps)
            prose = prose_loss(run.trainer, forward)
        if prose is not None and prose < _FLUENT * chance_loss(run.model):
            self._state.prose = prose

    def _scorer(self, run: Run) -> Scorer:
        if self._kind == "preferences":
            assert self._stored is not None
            return PreferenceScorer(run.trainer, self._stored)
        if self._kind == "language":
            return LanguageScorer(run.trainer, self._batches(run, size=1))
        return LabelScorer(self._batches(run, size=run.args.per_device_train_batch_size))

    def _batches(self, run: Run, size: int) -> Iterable[Any]:
        if self._evaluated.batches and run.steps_done:
            return self._evaluated.batches
        if self._stored is not None:
            return self._stored.batches(run.trainer, size)
        return self._trained.batches

    def _verdict(self, run: Run, judgement: Judgement, prose: float | None) -> Iterator[Incident]:
        held_out = bool(self._evaluated.batches) or bool(self._stored and self._stored.held_out)
        held_out = held_out and not _evaluates_on_training_rows(run)
        figures = f"on {judgement.rows} {'evaluation' if held_out else 'training'} rows {judgement.figures}."
        circumstances = self._circumstances(run, held_out)
        has_failed = causes.is_failure(judgement, circumstances)
        outcome = "cannot tell"
        remark = ""
        if judgement.result == "better" and not held_out and self._may_have_memorised(run, judgement):
            remark = " It may only have memorised them: pass an eval_dataset to find out."
        elif judgement.result == "better":
            outcome = "learned"
        elif has_failed and self._kind != "labels" and _has_aim_of_its_own(run):
            remark = " Your own loss may aim at something else."
        elif has_failed and run.steps_done < _STEPS_FOR_NO_PROGRESS and not causes.is_evident(judgement, circumstances):
            remark = f" {run.steps_done} steps are too few to tell."
        elif has_failed:
            outcome = "did not learn"
            if not _is_explained(run):
                cause, advice = causes.likely_cause(judgement, circumstances)
                yield run.finding_from(no_better_than_baseline(judgement.result, figures, cause, advice))
        else:
            remark = " That is no clear sign that it has learned the task."
        if prose is not None:
            remark += f" On general prose its loss went from {self._state.prose:.3g} to {prose:.3g}."
        yield run.finding(
            "scores",
            figures + remark,
            outcome=outcome,
            rows=judgement.rows,
            held_out=held_out,
            measure=judgement.measure,
            before=judgement.before,
            after=judgement.after,
            baseline=judgement.baseline,
            prose_before=self._state.prose,
            prose_after=prose,
        )

    def _may_have_memorised(self, run: Run, judgement: Judgement) -> bool:
        """In the first epoch each batch is new to the model, so only that loss shows more than memory."""
        state = self._state
        level = judgement.baseline or state.first_loss
        if _epochs(run) < _EPOCHS_TO_MEMORISE:
            return False
        if level is None or state.loss_after_first_epoch is None:
            return True
        return state.loss_after_first_epoch > (1 - _FIRST_EPOCH_GAIN) * level

    def _circumstances(self, run: Run, held_out: bool) -> causes.Circumstances:
        weights = list(run.model.parameters())
        trained = sum(weight.numel() for weight in weights if weight.requires_grad)
        return causes.Circumstances(
            steps=run.steps_done,
            rate=saving.base_rate(run.trainer) or run.args.learning_rate,
            is_sgd="SGD" in type(optimizer.unwrapped(run.trainer.optimizer)).__name__,
            warmed_up=schedule.share_of_warm_up_done(run.trainer),
            warned_of=run.warned_of,
            is_pretrained=bool(pretrained.origin(run.model)),
            has_adapter=bool(peft.configs(run.model)),
            trainable_share=trained / sum(weight.numel() for weight in weights),
            held_out=held_out,
            first_loss=self._state.first_loss,
            highest_loss=self._state.highest_loss,
            last_loss=self._state.last_loss,
        )


def _kind(run: Run) -> str | None:
    """Which scorer fits the trainer and its model."""
    trainer = run.trainer
    target = language_model.target(run.model)
    if is_preference(trainer):
        has_pairs = not is_kto(trainer) and (is_reward_model(trainer) or target == "next token")
        return "preferences" if has_pairs else None
    if target is None or not collation.collates_labels(trainer):
        return None
    if target in ("class", "class of each token"):
        return "labels"
    return "language" if language_model.is_text_only(run.model) else None


def _evaluates_on_training_rows(run: Run) -> bool:
    """Whether most of a lone evaluation set are training rows. In a run that never evaluates, that is only a note."""
    overlaps = (each for each in vars(run.trainer)["incidents"] if each.is_a("eval_overlap"))
    return any(
        each.details.get("dataset") == evaluation_name(None) and each.details["share"] > 0.5 for each in overlaps
    )


def _is_explained(run: Run) -> bool:
    """Whether another warning has said why the run has failed."""
    return any(code in run.warned_of for code in ("diverged", "not_learning", "weights_unchanged"))


def _epochs(run: Run) -> float:
    return run.trainer.state.epoch or 0.0


def _has_aim_of_its_own(run: Run) -> bool:
    """Whether the loss may rightly leave the scores where they were, as distillation or unlearning does."""
    if is_preference(run.trainer):
        return user_code.overrides(run.trainer, "compute_loss")
    return is_scripts_loss(run)


def _forgetting(run: Run, before: float, after: float) -> Iterator[Incident]:
    chance = chance_loss(run.model)
    if after - before > _FORGOTTEN * (chance - before):
        yield run.finding(
            "forgetting",
            f"the loss on a page of general prose rose from {before:.3g} to {after:.3g}, where a uniform guess has "
            f"{chance:.3g}. The model has lost much of its language outside your task.\n"
            "If you need that, lower learning_rate, train fewer steps, or mix general text into the data.",
            before=before,
            after=after,
        )
