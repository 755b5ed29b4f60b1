"""Plays a log back to the live guard's detectors. Unlike the guard, the report also sees how each episode ended."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from dataclasses import replace
from math import isfinite
from statistics import median

from ..curves.curve import Curve, curve_of
from ..curves.divergence import ORDINARY_RL_NORM, Detector
from ..curves.log import Log, count, number
from ..curves.noise import RARE
from ..curves.rewards import is_improving, signal_share, waste
from ..curves.rollouts import Rollout, RolloutHealth
from ..incidents import Incident

# A log has shares but no counts, so every step is taken for a small rollout.
_GROUPS, _COMPLETIONS = 2, 8
_LEVEL_STEPS, _LEVEL_ROWS = 24, 3
_RECOVERED = {"loss": 0.1, "reward": 0.1, "grad_norm": 2}  # by this multiple of its old level, it may still be worse
_ENDING, _MOST = 0.1, 0.5
_BAD_THROUGHOUT = 0.8  # a share of bad cases at which the rest of a run is no better than its episodes
_TINY = 1e-12


class Levels:
    """The local level of a log's loss, gradient norm and reward."""

    def __init__(self, log: Log, rl: bool) -> None:
        self._log, self._rl = log, rl
        self._series: dict[str, list[tuple[int, float]]] = {}

    def recovered(self, diverged: Incident, step: int) -> bool:
        """Whether by `step` the run was as good again as before it `diverged`."""
        onset, verdicts = count(diverged.details.get("onset")) or diverged.step, []
        for key in ("reward" if self._rl else "loss", *["grad_norm"] * (diverged.details.get("signal") != "loss")):
            before, after = self._level(key, 0, onset - 1), self._level(key, diverged.step + 1, step)
            if key == diverged.details.get("signal"):  # the log's last rows may be steps that a rollback gave up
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
            usable = ((at, value) for at, value in self._log.series(key) if isfinite(value))
            self._series[key] = [(at, value) for at, value in usable if value or key == "reward"]
        points = self._series[key]
        earliest, stop = bisect_left(points, (first,)), bisect_right(points, last, key=lambda point: point[0])
        start = max(earliest, min(stop - _LEVEL_ROWS, bisect_left(points, (last + 1 - _LEVEL_STEPS,))))
        return median(value for _, value in points[start:stop]) if start < stop else None


def divergence(log: Log, rl: bool) -> Iterator[Incident]:
    rows, detector, levels = log.training(), Detector(judge_loss=not rl), Levels(log, rl)
    steps, incidents = [step for step, _ in rows], []
    has_signal = True
    for step, row in rows:
        norm = row.get("grad_norm")
        if (share := signal_share(row)) is not None:  # a rollout that serves several steps is logged with the first
            has_signal = share > 0
        if rl and norm and norm <= ORDINARY_RL_NORM and not has_signal:
            norm = None  # the KL term alone, which is no measure for the steps that have reward signal
        if found := detector.observe(step, norm, row.get("loss")):
            incidents.append(found)
    for found in filter(None, (*incidents, detector.cut_short())):
        if not found.is_a("diverged"):
            yield found
            continue
        row_before = bisect_left(steps, found.details["onset"]) - 1
        found = replace(found, details=found.details | {"last_good": steps[row_before] if row_before >= 0 else 0})
        yield _over(found) if levels.recovered(found, steps[-1]) else found


def blow_up(log: Log, rl: bool, before: int) -> int | None:
    """The step of the spike from which the run had not come back by the step `before`."""
    detector = Detector(judge_loss=not rl)
    for step, row in log.training():
        if step <= before:
            detector.observe(step, row.get("grad_norm"), row.get("loss"))
    return detector.blow_up()


def rollouts(log: Log) -> Iterator[Incident]:
    cut = [row for row in log.rows.values() if row.get("completions/clipped_ratio", 0) > 0]
    health = RolloutHealth(count(cut[-1].get("completions/max_length")) if cut else None)
    found, previous = [], None
    for step, row in log.training():
        share, clipped = signal_share(row), row.get("completions/clipped_ratio")
        if share is None and clipped is None:
            continue
        steps, previous = max(1, step - (previous or 0)), step
        groups, completions = (0 if share is None else _GROUPS * steps), _COMPLETIONS * steps
        truncated = clipped * completions if clipped is not None and 0 <= clipped <= 1 else None
        found += health.observe(step, Rollout(groups, (share or 0) * groups, completions, truncated), rollouts=steps)
    last = {incident.code: incident for incident in found}
    for episode in found:
        lasts = last[episode.code] is episode and health.lasts(episode)
        if _stands_out(log, episode, until=log.last_step if lasts else episode.step):
            yield episode if lasts else _as_it_ended(log, episode)
    yield from health.finish(previous or 0)


def _bad_shares(log: Log, episode: Incident) -> Curve:
    return waste(log) if episode.is_a("no_reward_signal") else curve_of(log, "completions/clipped_ratio")


def _stands_out(log: Log, episode: Incident, until: int) -> bool:
    """Whether the episode is worse than the rest of the run, by more than chance explains.

    The size of a rollout is only assumed. Where it is smaller, a run of bad luck would pass for an episode.
    """
    shares = _bad_shares(log, episode)
    onset = episode.details["onset"]
    during = shares.between(onset, until)
    rest = Curve([each for each in shares.points if not onset <= each.step <= until], shares.noise)
    if not during or len(rest) < _LEVEL_ROWS or rest.mean - rest.margin() > _BAD_THROUGHOUT:
        return True
    looks = shares.steps / during.steps
    chance = min(abs(rest.mean), 1)
    error = Curve(rest.points).noise.error(len(during))
    draws = chance * (1 - chance) / max(error**2, _TINY)  # as many as would make a share as noisy as this one is
    return looks * chance ** max(draws, len(during)) < RARE or during.exceeds(rest, looks=looks)


def _as_it_ended(log: Log, episode: Incident) -> Incident:
    """An episode is over once the bad cases are the minority, or the reward has risen in spite of them."""
    is_silence = episode.is_a("no_reward_signal")
    share = _bad_shares(log, episode).last(_ENDING).mean
    if share <= _MOST:
        return _over(episode)
    observation, _, remedy = episode.message.partition("\n")
    rose = is_silence and is_improving(log)
    ending = f"At the end, {share:.0%} of them {'had no signal' if is_silence else 'were still cut off'}"
    message = f"{observation}\n{ending}{', but the reward had risen.' if rose else f'. {remedy}'}"
    return replace(episode, severity="info" if rose else episode.severity, message=message)


def _over(incident: Incident) -> Incident:
    observation = incident.message.partition("\n")[0]
    return replace(incident, severity="info", message=f"{observation}\nThe run recovered by itself.")
