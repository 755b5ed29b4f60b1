"""The verdict on a run: whether the model that it ships has learned. `train()` and `report` both ask here."""

from collections.abc import Sequence

from ..incidents import Code, Incident
from .evidence import Verdict, from_log
from .log import Log

# Warnings that leave the evidence as it is: recoveries, the machine, and mere settings. Any other code undermines it.
_HARMLESS: tuple[Code, ...] = (
    "check_skipped",
    "checkpoint_unusable",
    "disk_space_low",
    "evaluation_empty",
    "loss_misscaled",
    "non_finite_reward",
    "out_of_memory",
    "rolled_back",
    "setting_ineffective",
    "stalled",
    "step_retried",
    "step_skipped",
)
_UNDONE_BY_ROLLBACK: tuple[Code, ...] = ("diverged", "non_finite_weights", "skip_limit")
_REFUTING: tuple[Code, ...] = ("not_learning", "weights_unchanged")


def judge(incidents: Sequence[Incident], log: Log, *, is_unfinished: bool = False) -> Verdict:
    """Weighs the scores of the shipped model, or else the log, against the run's warnings and errors.

    Args:
        is_unfinished: The run is known to be going on still, or to have been ended before its time.
    """
    scored = _from_scores(incidents, log)
    evidence = scored or from_log(log)
    faults = [incident for incident in incidents if _bears_on_verdict(incident, incidents, log)]
    refuting = [fault for fault in faults if fault.is_a(*_REFUTING)]
    if refuting and not evidence.is_learned:
        return Verdict("did not learn", f"{evidence.figures}. See {_codes(refuting)}")
    if is_unfinished:
        return Verdict("cannot tell", f"the run has not finished; so far, {evidence.figures}")
    undermining = [fault for fault in faults if fault.severity == "error" or not (scored and fault in refuting)]
    if undermining and evidence.is_learned:
        return Verdict("cannot tell", f"{evidence.figures}. That is no proof, because of {_codes(undermining)}")
    return evidence


def _from_scores(incidents: Sequence[Incident], log: Log) -> Verdict | None:
    """What the rows that were scored before and after show. Scores from before the run went on are out of date."""
    for incident in reversed(incidents):
        outcome = incident.details.get("outcome")
        is_current = incident.is_a("scores") and incident.step == log.last_step
        if is_current and outcome in ("learned", "did not learn", "cannot tell"):
            return Verdict(outcome, " ".join(incident.message.split("\n")).removesuffix("."))
    return None


def _bears_on_verdict(incident: Incident, incidents: Sequence[Incident], log: Log) -> bool:
    if incident.severity != "warning":
        return incident.severity == "error"
    if incident.is_a(*_UNDONE_BY_ROLLBACK):
        return not any(other.is_a("rolled_back") and other.step >= incident.step for other in incidents)
    if incident.is_a("not_learning") and incident.details.get("cause") == "loss":  # it speaks of the last model
        return log.shipped_step == log.last_step
    return not incident.is_a(*_HARMLESS)


def _codes(incidents: list[Incident]) -> str:
    return ", ".join(dict.fromkeys(incident.code for incident in incidents))
