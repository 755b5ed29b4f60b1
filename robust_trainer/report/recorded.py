"""How a run ended, and which rank a stalled one waits for."""

from dataclasses import replace

from ..curves.log import count
from ..incidents import Incident, listed
from ..messages import endings as messages
from ..monitor.status import DEATHS, State
from .runs import RunFiles


def status_of(run: RunFiles) -> State:
    """A rank that crashed says more than the first rank, which the launcher may then have ended."""
    if run.status is None:
        is_done = run.log.series("train_loss") or (run.log.max_steps and run.log.last_step >= run.log.max_steps)
        return "finished" if is_done else "unknown"
    latest = [each for each in run.incidents if each.details.get("attempt") == run.status.attempt]
    if any(each.is_a("run_crashed") for each in latest):
        return "crashed"
    state = run.status.now()
    return "interrupted" if state != "crashed" and any(each.is_a("interrupted") for each in latest) else state


def with_ending(run: RunFiles, state: State) -> list[Incident]:
    """The run's incidents. A death that it was resumed from is a note, and one that left no incident gets one."""
    if run.status is None:
        return run.incidents
    status, incidents = run.status, []
    for each in run.incidents:
        is_past = each.is_a("run_crashed", "interrupted", "stalled") and each.details.get("attempt") != status.attempt
        resumed = replace(each, severity="info", message=f"{each.message}\nThe run was started again after this.")
        incidents.append(resumed if is_past else each)
    incidents = _with_awaited_rank(incidents, status.world_size)
    is_told = any(each.is_a("run_crashed", "interrupted") and each.severity != "info" for each in incidents)
    if state not in DEATHS or is_told or (state == "crashed" and any(each.severity == "error" for each in incidents)):
        return incidents
    step = max(status.step, run.log.last_step)
    if state == "killed":
        return [*incidents, messages.killed(step)]
    return [*incidents, messages.from_status(status.cause, step=step, by_signal=state == "interrupted")]


def _with_awaited_rank(incidents: list[Incident], world: int) -> list[Incident]:
    current = [each for each in incidents if each.is_a("stalled") and each.severity != "info"]
    stalls = {rank: each for each in current if (rank := count(each.details.get("rank"))) is not None}
    if world < 2 or not stalls:
        return incidents
    begun = {rank: count(each.details.get("collectives")) or 0 for rank, each in stalls.items()}
    behind = [rank for rank in begun if begun[rank] < max(begun.values())]
    silent = [rank for rank in range(min(world, 1 << 16)) if rank not in stalls]
    if behind:
        awaited = [rank for rank in behind if begun[rank] == min(begun.values())]
        line = (
            f"The other ranks wait for rank {listed(list(map(str, awaited)))}, which has made the fewest collectives."
        )
    elif awaited := silent:
        line = f"The ranks may be waiting for rank {listed(list(map(str, silent)))}, which wrote nothing here."
    else:
        line = "All ranks have made the same collectives, so none is known to wait for another."
    shown = next(stalls[rank] for rank in (*awaited, *stalls) if rank in stalls)
    first_step = min(each.step for each in current)
    named = replace(
        shown, step=first_step, message=f"{line}\n{shown.message}", details=shown.details | {"awaited_ranks": awaited}
    )
    return [named, *(each for each in incidents if each is not shown)]
