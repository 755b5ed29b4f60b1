"""How a run ended, and what its recorded incidents mean now that the rest of the run is known.

The guard writes an incident when it happens. Only the report can see that the run was resumed afterwards, that it
died without a word, or which rank a stalled one waits for.
"""

from dataclasses import replace

from ..curves.log import count
from ..incidents import Incident
from ..messages import endings as messages
from ..monitor.status import DEATHS, State, Status
from ..runtime.text import listed
from .runs import RunFiles

_MOST_RANKS = 1 << 16  # a damaged status file may name any number


def state_of(run: RunFiles) -> State:
    """Whether the run is going on, has finished or has died.

    A rank that crashed says more than the first rank's status, since the launcher may then have ended that rank.
    """
    if run.status is None:
        log = run.log
        if log.series("train_loss") or (log.max_steps and log.last_step >= log.max_steps):
            return "finished"
        return "unknown"
    latest = [incident for incident in run.incidents if incident.details.get("attempt") == run.status.attempt]
    state = run.status.now()
    if state == "crashed" or any(incident.is_a("run_crashed") for incident in latest):
        return "crashed"
    if any(incident.is_a("interrupted") for incident in latest):
        return "interrupted"
    return state


def recorded_incidents(run: RunFiles, state: State) -> list[Incident]:
    """The run's incidents, each once. One that it got past is lowered, and a death that left none gets one."""
    incidents = run.incidents
    if run.status is not None:
        incidents = [_lowered_if_restarted(incident, run.status) for incident in incidents]
        incidents = _with_awaited_ranks(incidents, run.status.world_size)
        if _is_unexplained_death(state, incidents):
            incidents = [*incidents, _death(state, run.status, run.log.last_step)]
    # A resumed run repeats some.
    distinct = {(incident.code, incident.step, incident.message): incident for incident in incidents}
    return [_lowered_if_passed(incident, run.log.last_step) for incident in distinct.values()]


def _lowered_if_restarted(incident: Incident, status: Status) -> Incident:
    if incident.is_a("run_crashed", "interrupted", "stalled") and incident.details.get("attempt") != status.attempt:
        return replace(incident, severity="info", message=f"{incident.message}\nThe run was started again after this.")
    return incident


def _lowered_if_passed(incident: Incident, last_step: int) -> Incident:
    if incident.severity == "error" and 0 < incident.step < last_step and not incident.is_a("run_crashed"):
        message = f"{incident.message}\nThe run was resumed and got past this step."
        return replace(incident, severity="warning", message=message)
    return incident


def _is_unexplained_death(state: State, incidents: list[Incident]) -> bool:
    if state not in DEATHS:
        return False
    if state == "crashed" and any(incident.severity == "error" for incident in incidents):
        return False
    deaths = [incident for incident in incidents if incident.is_a("run_crashed", "interrupted")]
    return all(death.severity == "info" for death in deaths)


def _death(state: State, status: Status, last_logged_step: int) -> Incident:
    step = max(status.step, last_logged_step)
    if state == "killed":
        return messages.killed(step)
    return messages.from_status(status.cause, step=step, by_signal=state == "interrupted")


def _with_awaited_ranks(incidents: list[Incident], world_size: int) -> list[Incident]:
    """Puts first the stall of the rank that the others wait for, with a line that names that rank."""
    current = [incident for incident in incidents if incident.is_a("stalled") and incident.severity != "info"]
    stalls = {rank: stall for stall in current if (rank := count(stall.details.get("rank"))) is not None}
    if world_size < 2 or not stalls:
        return incidents
    awaited, line = _awaited_ranks(stalls, world_size)
    shown = next(stalls[rank] for rank in (*awaited, *stalls) if rank in stalls)
    explained = replace(
        shown,
        step=min(stall.step for stall in current),
        message=f"{line}\n{shown.message}",
        details=shown.details | {"awaited_ranks": awaited},
    )
    return [explained, *(incident for incident in incidents if incident is not shown)]


def _awaited_ranks(stalls: dict[int, Incident], world_size: int) -> tuple[list[int], str]:
    """The ranks that hold the others up, and the sentence that says so."""
    collectives = {rank: count(stall.details.get("collectives")) or 0 for rank, stall in stalls.items()}
    fewest = min(collectives.values())
    if fewest < max(collectives.values()):
        behind = [rank for rank in collectives if collectives[rank] == fewest]
        return behind, f"The other ranks wait for rank {_listed(behind)}, which has made the fewest collectives."
    silent = [rank for rank in range(min(world_size, _MOST_RANKS)) if rank not in stalls]
    if silent:
        return silent, f"The ranks may be waiting for rank {_listed(silent)}, which wrote nothing here."
    return [], "All ranks have made the same collectives, so none is known to wait for another."


def _listed(ranks: list[int]) -> str:
    return listed([str(rank) for rank in ranks])
