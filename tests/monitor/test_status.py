"""What a run leaves of how it stands, and what the report makes of it."""

import json
import signal
import time
from pathlib import Path

import pytest

import kit
from kit.faults import stop_at, trained
from kit.mishaps import RARELY, at, forked, sender
from robust_trainer.guard.context import Context, Memory
from robust_trainer.monitor.watchdog import Watchdog
from robust_trainer.runtime.files import STATUS_FILE
from tests.report.folders import call, history, report, write_log

STATUS = Path("out", STATUS_FILE)


def edit(**fields):
    STATUS.write_text(json.dumps(json.loads(STATUS.read_text()) | fields))


def test_a_run_is_running_and_then_finished():
    during = []
    trained(callbacks=[at("step_end", 3, lambda: during.append(report()))])
    assert [(each["status"], each["verdict"]) for each in (*during, report())] == [
        ("running", "healthy"),
        ("finished", "healthy"),
    ]


def test_an_early_stop_is_a_finish():
    trained(callbacks=[stop_at(2)])
    assert report()["status"] == "finished"


def test_a_killed_run_that_never_saved_has_its_curves():
    assert forked(lambda: trained(callbacks=[at("step_begin", 9, sender(signal.SIGKILL))], **RARELY)) == -9
    said = report()
    assert (said["status"], said["last_step"], said["achieved"][0]["metric"]) == ("killed", 9, "loss")
    assert call("out", "--html", "page.html")[0] == 1 and "<figcaption>Loss" in Path("page.html").read_text()


@pytest.mark.parametrize(("silence", "status"), [(20, "running"), (600, "killed")])
def test_on_another_machine_the_heartbeat_decides(silence, status):
    trained()
    edit(status="running", host="another", heartbeat=time.time() - silence)
    assert report()["status"] == status


def test_the_heartbeat_goes_on_in_a_long_step(monkeypatch):
    def beats():
        first, deadline = STATUS.read_text(), time.monotonic() + 20
        while STATUS.read_text() == first and time.monotonic() < deadline:
            time.sleep(0.05)
        seen.append(json.loads(STATUS.read_text()))

    monkeypatch.setattr("robust_trainer.monitor.watchdog.HEARTBEAT_SECONDS", 0.1)
    seen = []
    trained(callbacks=[at("step_begin", 3, beats)])
    assert (seen[0]["step"], seen[0]["status"]) == (3, "running")


@pytest.mark.parametrize(("planned", "status"), [(400, "finished"), (900, "unknown")])
def test_a_stock_log_cannot_tell_a_death(planned, status):
    said = report(write_log(history(), max_steps=planned))
    assert (said["status"], said["verdict"]) == (status, "healthy")


@pytest.mark.parametrize("fields", [{"format_version": 99}, {"status": "asleep"}, {"pid": "1"}, {"step": 1e400}])
def test_a_status_that_cannot_be_read_is_left_out(fields):
    trained(**RARELY)
    edit(**fields)
    said = report()
    assert said["status"] == "finished" and STATUS_FILE in said["notes"][0]


def test_a_later_stock_run_is_not_judged_by_the_status_of_an_earlier_one():
    forked(lambda: trained(callbacks=[at("step_begin", 3, sender(signal.SIGKILL))], **RARELY))
    trained(stock=True, **RARELY)
    assert (report()["status"], report()["guarded"]) == ("finished", False)


def stalls(seconds, event="step_begin", step=2, **settings):
    def waits_for_a_judge():
        time.sleep(seconds)

    trainer = trained(guard={"stall_seconds": 1}, callbacks=[at(event, step, waits_for_a_judge)], **settings)
    assert trainer.state.global_step == 4
    return kit.incidents(trainer, "stalled")


def test_a_stall_gives_its_phase_and_stack_once_and_kills_nothing():
    [incident] = stalls(3)
    assert (incident.step, incident.details["phase"], incident.details["rank"]) == (3, "callbacks", 0)
    assert "waits_for_a_judge" in incident.message


@pytest.mark.parametrize(("event", "step"), [("step_begin", 0), ("prediction_step", 2)])
def test_a_long_first_step_or_evaluation_is_no_stall(event, step):
    init = {"eval_dataset": kit.dataset("Trainer", 4, 1)}
    assert stalls(2, event, step, init=init, eval_strategy="steps", eval_steps=2) == []


@pytest.mark.parametrize(
    ("world", "timeout", "limits"),
    [
        (1, 1800, (600, 1500)),
        (2, 1800, (600, 1500)),
        (2, 7200, (2400, 6000)),
        (2, 300, (250, 250)),
        (1, 300, (600, 1500)),
    ],
)
def test_the_limits_follow_ddp_timeout(world, timeout, limits):
    trainer = kit.make(ddp_timeout=timeout)
    context = Context(trainer, trainer.guard, [], Memory())
    context.ranks.world = world
    watchdog = Watchdog(context, heartbeat=lambda: None)
    watchdog.stop()
    assert (watchdog.limit(is_slow=False), watchdog.limit(is_slow=True)) == pytest.approx(limits)


def test_an_evaluation_that_hangs_is_a_stall():
    init = {"eval_dataset": kit.dataset("Trainer", 4, 1)}
    [incident] = stalls(7, "prediction_step", init=init, eval_strategy="steps", eval_steps=2)
    assert incident.details["phase"] == "evaluation"
