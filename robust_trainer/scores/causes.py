"""The likely cause of a model that has not learned, as far as its run shows one."""

from dataclasses import dataclass

from .scorer import Judgement

# Adam moves a weight by about its rate in each step, and a pretrained weight has a size of about 0.03.
_LEAST_TRAVEL = 5e-4  # the rates of all steps together
_HIGH_RATE = 1e-3  # for all the weights of a pretrained model, as against those of an adapter
_HIGH_RATE_FOR_ANY = 2e-2
_OVERSHOOT = 1.5  # of the first loss
_FITTED = 0.7  # of the baseline's loss


@dataclass(frozen=True, kw_only=True)
class Circumstances:
    """What a run shows besides its scores.

    Attributes:
        rate: The peak learning rate, where the optimizer is Adam or its kin.
        trains_pretrained_weights: As against an adapter, a head, or a model from scratch.
        first_loss: The training loss of the first step; `highest_loss` and `last_loss` are smoothed.
    """

    steps: int
    rate: float | None
    trains_pretrained_weights: bool
    held_out: bool
    first_loss: float | None
    highest_loss: float | None
    last_loss: float | None


def likely_cause(judgement: Judgement, run: Circumstances) -> tuple[str, str]:
    """A name for the cause, and a sentence with its remedy."""
    if run.rate is not None and run.rate * run.steps / 2 < _LEAST_TRAVEL and judgement.result != "worse":
        return "rate too low", (
            f"Likely cause: a learning rate of {run.rate:.2g} is too low for {run.steps:,} steps. Raise learning_rate: "
            "2e-5 is usual for all weights, and 2e-4 for LoRA."
        )
    if _has_fitted_training_rows(judgement, run):
        return "does not carry over", (
            "Likely cause: it has fitted its training rows, and that does not carry over. Check that both sets have "
            "the same labels in the same order, and that the labels belong to their rows."
        )
    if _is_rate_high(run):
        rate = f" of {run.rate:.2g}" if run.rate else ""
        return "rate too high", f"Likely cause: the learning rate{rate} is too high. Try a tenth of it, with a warm-up."
    if judgement.result == "worse":
        return "worse", "Likely cause: a learning rate that is too high, or too many epochs for so few rows."
    if judgement.result == "format" or judgement.baseline is not None:
        return "labels", (
            "Likely cause: the labels do not follow from the inputs. Check the label column, that it was not shuffled "
            "apart from the inputs, and that truncation leaves what matters."
        )
    return "data", "Likely cause: the rows hold nothing that this model can learn at this learning rate."


def _is_rate_high(run: Circumstances) -> bool:
    if run.first_loss and run.highest_loss and run.highest_loss > _OVERSHOOT * run.first_loss:
        return True
    limit = _HIGH_RATE if run.trains_pretrained_weights else _HIGH_RATE_FOR_ANY
    return run.rate is not None and run.rate >= limit


def _has_fitted_training_rows(judgement: Judgement, run: Circumstances) -> bool:
    level = judgement.baseline or run.first_loss
    if not run.held_out or level is None or run.last_loss is None or judgement.result == "format":
        return False
    return run.last_loss < _FITTED * level
