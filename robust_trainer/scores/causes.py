"""The likely cause of a model that has not learned, as far as its run shows one."""

from collections.abc import Collection
from dataclasses import dataclass

from ..incidents import Code
from .scorer import Judgement

# Adam moves a weight by about its rate in each step, and a pretrained weight has a size of about 0.03.
_LEAST_TRAVEL = 5e-4  # the rates of all steps together
_LEAST_TRAVEL_OF_ADAPTER = 2e-3  # which starts from 0
_LEAST_TRAVEL_OF_SGD = 5e-2  # whose steps are also as small as the gradients
_HEAD_ONLY = 0.01  # of the weights
_HIGH_RATE = 1e-3  # for all the weights of a pretrained model, as against those of an adapter
_HIGH_RATE_FOR_ANY = 2e-2
_OVERSHOOT = 1.5  # of the first loss
_FITTED = 0.7  # of the baseline's loss

# Warnings of a fault that keeps a model from learning at any rate.
_FAULTS: tuple[Code, ...] = ("nothing_to_learn", "labels_shifted", "labels_mismatch", "tokenizer_mismatch")


@dataclass(frozen=True, kw_only=True)
class Circumstances:
    """What a run shows besides its scores.

    Attributes:
        rate: The peak learning rate.
        is_sgd: The optimizer is SGD, and not Adam or its kin.
        warmed_up: The share of that rate which the warm-up has reached.
        warned_of: The codes of the run's warnings.
        is_pretrained: The model came from a checkpoint.
        first_loss: The training loss of the first step; `highest_loss` and `last_loss` are smoothed.
    """

    steps: int
    rate: float
    is_sgd: bool
    warmed_up: float
    warned_of: Collection[str]
    is_pretrained: bool
    has_adapter: bool
    trainable_share: float
    held_out: bool
    first_loss: float | None
    highest_loss: float | None
    last_loss: float | None


# The results that show their own cause.
_EVIDENT = {
    "renumbered": "Likely cause: the classes are numbered differently in the two sets. Encode both with one label2id.",
    "reversed": "Likely cause: chosen and rejected are swapped in one of the two sets.",
    "one answer": (
        "All the rows that were scored have the same answer. Check the code that fills it in, and that truncation "
        "leaves the part that differs."
    ),
    "copy": "The labels of each row are a copy of its input. Make them from the column of the targets.",
}


def is_evident(judgement: Judgement, run: Circumstances) -> bool:
    """Whether the failure is more than a lack of progress, so that more steps would not have mended it."""
    if judgement.result == "renumbered":  # an untrained head may split the classes too, and number them by chance
        return _has_fitted_training_rows(judgement, run)
    return judgement.result in (*_EVIDENT, "worse")


def is_failure(judgement: Judgement, run: Circumstances) -> bool:
    """Whether the model has not learned. On hard text a slight gain is all there is, so that needs a low rate too."""
    if judgement.result == "slight":
        return _is_rate_low(run)
    return judgement.result not in ("better", "unclear")


def likely_cause(judgement: Judgement, run: Circumstances) -> tuple[str, str]:
    """A name for the cause, and a sentence with its remedy."""
    result = judgement.result
    if result in _EVIDENT and is_evident(judgement, run):
        return result, _EVIDENT[result]
    for code in _FAULTS:
        if code in run.warned_of:
            return code, f"Likely cause: the fault that {code} has reported. Mend that first."
    if _is_rate_low(run) and run.warmed_up < 1 and result != "worse":
        return "warm-up", (
            f"Likely cause: the run ended within its warm-up, at {run.warmed_up:.1%} of learning_rate. "
            "Shorten the warm-up to a tenth of the run."
        )
    if _is_rate_low(run) and result != "worse":
        usual = "SGD needs about 1e-2" if run.is_sgd else "2e-5 is usual for all weights, and 2e-4 for LoRA"
        return "rate too low", (
            f"Likely cause: a learning rate of {run.rate:.2g} is too low for {run.steps:,} steps. Raise learning_rate, "
            f"or train for longer: {usual}."
        )
    if _has_fitted_training_rows(judgement, run):
        return "does not carry over", (
            "Likely cause: it has fitted its training rows, and that does not carry over. Check that both sets are "
            "prepared alike, and that the labels belong to their rows."
        )
    if _is_rate_high(run):
        return "rate too high", (
            f"Likely cause: the learning rate of {run.rate:.2g} is too high. Try a tenth of it, with a warm-up."
        )
    if run.trainable_share < _HEAD_ONLY and not run.has_adapter:
        return "frozen", (
            f"Likely cause: only {100 * run.trainable_share:.2g}% of the weights are trained, and the rest are frozen. "
            "Set requires_grad on more of them, or train the head at a rate such as 1e-3."
        )
    if result == "worse":
        return "worse", "Likely cause: a learning rate that is too high, or too many epochs for so few rows."
    if result == "format" or judgement.baseline is not None:
        return "labels", (
            "Likely cause: the labels do not follow from the inputs. Check the label column and the input column, "
            "that neither was shuffled by itself, and that truncation leaves what matters."
        )
    return "data", "Likely cause: the rows hold nothing that this model can learn at this learning rate."


def _is_rate_low(run: Circumstances) -> bool:
    least = _LEAST_TRAVEL_OF_ADAPTER if run.has_adapter else _LEAST_TRAVEL
    if run.is_sgd:
        least = _LEAST_TRAVEL_OF_SGD
    return run.rate * run.warmed_up * run.steps / 2 < least


def _is_rate_high(run: Circumstances) -> bool:
    if run.first_loss and run.highest_loss and run.highest_loss > _OVERSHOOT * run.first_loss:
        return True
    trains_pretrained_weights = run.is_pretrained and run.trainable_share > 0.5
    limit = _HIGH_RATE if trains_pretrained_weights else _HIGH_RATE_FOR_ANY
    return not run.is_sgd and run.rate * run.warmed_up >= limit


def _has_fitted_training_rows(judgement: Judgement, run: Circumstances) -> bool:
    level = judgement.baseline or run.first_loss
    if not run.held_out or level is None or run.last_loss is None or judgement.result == "format":
        return False
    return run.last_loss < _FITTED * level
