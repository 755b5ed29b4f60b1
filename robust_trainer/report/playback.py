"""Plays a log back to the live guard's detectors. Unlike the guard, the report also sees how each episode ended."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from dataclasses import replace
from statistics import median

from ..curves.curve import Curve, curve_of
from ..curves.divergence import ORDINARY_RL_NORM, Detector
from ..curves.log import Log, Row, Series, count, number
from ..curves.noise import RARE
from ..curves.rewards import is_improving, signal_share, wasted_shares
from ..curves.rollouts import Rollout, RolloutHealth
from ..incidents import Incident

# A level is the median over so many steps, and at least so many rows.
_LEVEL_STEPS = 24
_LEVEL_ROWS = 3
_RECOVERED = {"loss": 0.1, "reward": 0.1, "grad_norm": 2}  # by this multiple of its old level, it may still be worse

# A log has shares but no counts, so every step is taken for a small rollout.
_GROUPS = 2
_COMPLETIONS = 8

_ENDING = 0.1  # of the steps
_MAJORITY = 0.5
_BAD_THROUGHOUT = 0.8  # a share of bad cases at which the rest of a run is no better than its episodes
_TINY = 1e-12


def onset_of(incident: Incident) -> int:
    """The step at which the incident's trouble began; its own step where it names no other."""
    return count(incident.details.get("onset")) or incident.step


class Levels:
    """The local level of a log's loss, gradient norm and reward."""

    def __init__(self, log: Log) -> None:
        self._log = log
        self._quality = "reward" if log.is_rl() else "loss"
        self._series: dict[str, Series] = {}

    def has_recovered(self, diverged: Incident, step: int) -> bool:
        """Whether by `step` the run was as good again as before it `diverged`."""
        signal = diverged.details.get("signal")
        keys = [self._quality]
        if signal != "loss":
            keys.append("grad_norm")
        verdicts = []
        for key in keys:
            before = self._level(key, 0, onset_of(diverged) - 1)
            after = self._level(key, diverged.step + 1, step)
            if key == signal:  # the log's last rows may be steps that a rollback gave up
                before = number(diverged.details.get("usual")) or before
            if before is None:
                continue
            if after is None:
                return False
            worse_by = before - after if key == "reward" else after - before
            verdicts.append(worse_by <= abs(before) * _RECOVERED[key])
        return bool(verdicts) and all(verdicts)

    def _level(self, key: str, first: int, last: int) -> float | None:
        """The median over the end of the steps from `first` to `last`."""
        if key not in self._series:
            self._series[key] = [(at, value) for at, value in self._log.finite_series(key) if value or key == "reward"]
        points = self._series[key]
        stop = bisect_right(points, last, key=lambda point: point[0])
        start = min(stop - _LEVEL_ROWS, bisect_left(points, (last + 1 - _LEVEL_STEPS,)))
        start = max(start, bisect_left(points, (first,)))
        if start >= stop:
            return None
        return median(value for _, value in points[start:stop])


def divergences(log: Log, is_rl: bool) -> Iterator[Incident]:
    """The spikes and divergences in a log. A divergence from which the run recovered is a note."""
    rows = log.training()
    steps = [step for step, _ in rows]
    levels = Levels(log)
    for incident in _detected(rows, is_rl):
        if not incident.is_a("diverged"):
            yield incident
            continue
        rows_before = bisect_left(steps, incident.details["onset"])
        last_good = steps[rows_before - 1] if rows_before else 0
        diverged = replace(incident, details=incident.details | {"last_good": last_good})
        if levels.has_recovered(diverged, steps[-1]):
            diverged = _as_recovered(diverged)
        yield diverged


def _detected(rows: list[tuple[int, Row]], is_rl: bool) -> Iterator[Incident]:
    detector = Detector(judge_loss=not is_rl)
    has_signal = True
    for step, row in rows:
        norm = row.get("grad_norm")
        if (share := signal_share(row)) is not None:  # a rollout that serves several steps is logged with the first
            has_signal = share > 0
        if is_rl and norm and norm <= ORDINARY_RL_NORM and not has_signal:
            norm = None  # the KL term alone, which is no measure for the steps that have reward signal
        if incident := detector.observe(step, norm, row.get("loss")):
            yield incident
    if incident := detector.cut_short():
        yield incident


def blow_up(log: Log, is_rl: bool, until: int) -> int | None:
    """The step of the spike from which the run had not come back by the step `until`."""
    detector = Detector(judge_loss=not is_rl)
    for step, row in log.training():
        if step <= until:
            detector.observe(step, row.get("grad_norm"), row.get("loss"))
    return detector.blow_up()


def rollout_episodes(log: Log) -> Iterator[Incident]:
    """The episodes without reward signal or with truncated completions, each as it ended."""
    health = RolloutHealth(_completion_limit(log))
    episodes = []
    previous = 0
    for step, row in log.training():
        if signal_share(row) is None and "completions/clipped_ratio" not in row:
            continue
        steps = max(1, step - previous)
        previous = step
        episodes += health.observe(step, _assumed_rollout(row, steps), rollouts=steps)
    latest = {episode.code: episode for episode in episodes}
    for episode in episodes:
        if latest[episode.code] is episode and health.lasts(episode):
            if _stands_out(log, episode, until=log.last_step):
                yield episode
        elif _stands_out(log, episode, until=episode.step):
            yield _as_it_ended(log, episode)
    yield from health.finish(previous)


def _completion_limit(log: Log) -> int | None:
    """`max_completion_length`, which shows as the longest completion of a row that had truncated ones."""
    for row in reversed(log.rows.values()):
        if row.get("completions/clipped_ratio", 0) > 0:
            return count(row.get("completions/max_length"))
    return None


def _assumed_rollout(row: Row, steps: int) -> Rollout:
    """The counts that a row's shares stand for, over the steps that it covers."""
    share = signal_share(row)
    groups = 0 if share is None else _GROUPS * steps
    completions = _COMPLETIONS * steps
    clipped = row.get("completions/clipped_ratio")
    truncated = None
    if clipped is not None and 0 <= clipped <= 1:
        truncated = clipped * completions
    return Rollout(
        groups=groups, groups_with_signal=(share or 0) * groups, completions=completions, truncated=truncated
    )


def _bad_shares(log: Log, episode: Incident) -> Curve:
    if episode.is_a("no_reward_signal"):
        return wasted_shares(log)
    return curve_of(log, "completions/clipped_ratio")


def _stands_out(log: Log, episode: Incident, until: int) -> bool:
    """Whether the episode is worse than the rest of the run, by more than chance explains.

    The size of a rollout is only assumed. Where it is smaller, a run of bad luck would pass for an episode.
    """
    shares = _bad_shares(log, episode)
    onset = episode.details["onset"]
    during = shares.between(onset, until)
    rest = Curve([point for point in shares.points if not onset <= point.step <= until], shares.noise)
    if not during or len(rest) < _LEVEL_ROWS or rest.mean - rest.margin() > _BAD_THROUGHOUT:
        return True
    looks = shares.steps / during.steps
    chance = min(abs(rest.mean), 1)
    error = rest.alone().noise.error(len(during))
    draws = chance * (1 - chance) / max(error**2, _TINY)  # as many as would make a share as noisy as this one is
    return looks * chance ** max(draws, len(during)) < RARE or during.exceeds(rest, looks=looks)


def _as_it_ended(log: Log, episode: Incident) -> Incident:
    """Adds the run's end to an episode. It is over once bad cases are the minority, or the reward has risen anyway."""
    share = _bad_shares(log, episode).last(_ENDING).mean
    if share <= _MAJORITY:
        return _as_recovered(episode)
    observation, _, remedy = episode.message.partition("\n")
    seen = f"{observation}\nAt the end, {share:.0%} of them"
    if not episode.is_a("no_reward_signal"):
        return replace(episode, message=f"{seen} were still cut off. {remedy}")
    if is_improving(log):
        return replace(episode, severity="info", message=f"{seen} had no signal, but the reward had risen.")
    return replace(episode, message=f"{seen} had no signal. {remedy}")


def _as_recovered(incident: Incident) -> Incident:
    observation = incident.message.partition("\n")[0]
    return replace(incident, severity="info", message=f"{observation}\nThe run recovered by itself.")
