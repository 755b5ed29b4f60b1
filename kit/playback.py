"""Plays a simulated run to the rules over curves: as a guarded run applies them, and as `report` does."""

from pathlib import Path
from types import SimpleNamespace

from robust_trainer.checks.training.review import Review
from robust_trainer.curves.divergence import ORDINARY_RL_NORM, Detector
from robust_trainer.curves.log import Log, rows_by_step
from robust_trainer.curves.rollouts import RolloutHealth
from robust_trainer.report.diagnosis import diagnose
from robust_trainer.report.runs import RunFiles
from robust_trainer.upstream import engines


def alarms(incidents):
    return {each.code for each in incidents if each.severity != "info"}


def in_the_report(simulated):
    """The findings of `report` on the run's log alone."""
    rows = rows_by_step(simulated.log_history(), simulated.logging_steps, simulated.steps)
    log = Log(rows, global_step=simulated.steps, max_steps=simulated.steps)
    return [each.first for each in diagnose(RunFiles(Path("simulated"), log)).findings]


def while_training(simulated):
    """The incidents of a guarded run: its detectors see every step, and its reviews the log so far."""
    rows = rows_by_step(simulated.log_history(), simulated.logging_steps, simulated.steps)
    run = stand_in(simulated.steps, rows)
    detector = Detector(judge_loss=not simulated.rollouts)
    health = RolloutHealth()
    review = Review()
    review.on_start(run, None)
    incidents = []

    def record(found):
        for each in filter(None, found or ()):
            incidents.append(each)
            run.warned_of |= alarms([each])

    has_signal = True
    values = zip(simulated.metrics["grad_norm"].tolist(), simulated.metrics["loss"].tolist(), strict=True)
    for step, (norm, loss) in enumerate(values, 1):
        run.steps_done = step
        if rollout := simulated.rollouts.get(step):
            has_signal = rollout.groups_with_signal > 0
            record(health.observe(step, rollout))
        record([detector.observe(step, norm if has_signal or norm > ORDINARY_RL_NORM else None, loss)])
        if step in rows:
            record(review.on_log(run, rows[step]))
    record([detector.cut_short(), *health.finish(simulated.steps)])
    record(list(review.on_end(run)))
    return incidents


def stand_in(steps, rows):
    """As much of a `Run` as the review reads, for a run with 4 accumulation steps that keeps its last model."""
    run = SimpleNamespace(
        trainer=SimpleNamespace(state=SimpleNamespace(max_steps=steps)),
        args=SimpleNamespace(gradient_accumulation_steps=4, load_best_model_at_end=False, save_strategy="steps"),
        engine=SimpleNamespace(steps_in_backward=False, features={engines.SKIP}),
        rank=0,
        world_size=1,
        steps_done=0,
        warned_of=set(),
        finding_from=lambda verdict: verdict,
    )
    run.log = lambda: Log({step: row for step, row in rows.items() if step <= run.steps_done}, run.steps_done, steps)
    return run
