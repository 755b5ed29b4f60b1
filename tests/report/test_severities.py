"""The report grades what it finds itself as the run would have."""

from pathlib import Path

import pytest

from robust_trainer.monitor.status import Status
from tests.report.folders import GUARDED, alarms, call, changed, history, report, write_checkpoints, write_incident

pytestmark = pytest.mark.stackless

HEALTHY = history(**GUARDED)
DIVERGED = changed(HEALTHY, 250, loss=9.0)


def write_status(state, **settings):
    Status(run="a", attempt="last", status=state, step=400, **settings).write(Path("out"))


def in_the_log(**settings):
    write_checkpoints(DIVERGED, [200, 400], run="a", **settings)
    return "diverged"


def in_a_checkpoint(**settings):
    write_checkpoints(HEALTHY, [400], run="a", weights_finite=False, **settings)
    return "non_finite_weights"


def in_the_ending(**settings):
    write_checkpoints(HEALTHY, [400], run="a")
    write_status("interrupted", **settings)
    return "interrupted"


@pytest.mark.parametrize("level", ["ignore", "info", "warning", "error"])
@pytest.mark.parametrize("write_fault", [in_the_log, in_a_checkpoint, in_the_ending])
def test_the_verdict_follows_the_severity_of_the_run(write_fault, level):
    code = write_fault()
    assert [each for each, _ in alarms()] == [code]

    write_fault(severity={code: level})
    result = report()
    shown = [each["severity"] for each in result["findings"] if each["code"] == code]
    assert shown == [level] * (level != "ignore")
    assert result["verdict"] == {"ignore": "healthy", "info": "healthy"}.get(level, level)


def test_the_text_and_the_page_leave_out_an_ignored_code():
    in_the_log(severity={"diverged": "ignore"})
    status, text, _ = call("out", "--html", "page.html")
    assert status == 0 and text.splitlines()[1].startswith("HEALTHY")
    assert "diverged" not in text + Path("page.html").read_text()


@pytest.mark.parametrize(("write_fault", "verdict"), [(in_the_log, "error"), (in_the_ending, "warning")])
def test_strict_makes_an_error_of_all_but_a_recovery(write_fault, verdict):
    write_fault(strict=True)
    assert report()["verdict"] == verdict


def test_a_silenced_code_makes_no_checkpoint_sound():
    in_the_log(severity={"diverged": "ignore"})
    assert report()["resume_from"].endswith("checkpoint-200")


def test_a_resumed_run_silences_what_its_first_attempt_recorded():
    write_incident("data_truncated", 0)
    write_checkpoints(HEALTHY, [400], run="a", severity={"data_truncated": "info"})
    assert alarms() == []


def test_an_error_that_the_run_got_past_is_not_raised_again():
    write_incident("data_truncated", 100, severity="error")
    write_checkpoints(HEALTHY, [400], run="a", strict=True)
    assert report()["verdict"] == "warning"


def test_the_environment_of_the_report_has_no_say(monkeypatch):
    monkeypatch.setenv("ROBUST_TRAINER_SEVERITY", "diverged=ignore")
    monkeypatch.setenv("ROBUST_TRAINER_REPLAY", "perhaps")
    in_the_log()
    assert report()["verdict"] == "warning"
