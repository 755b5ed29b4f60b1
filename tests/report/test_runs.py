"""Which run a folder stands for, what its incidents decide, and where to resume."""

import os
import resource
import subprocess
import sys
from pathlib import Path

import pytest

from tests.report.folders import (
    DAY,
    GUARDED,
    NAN,
    alarms,
    call,
    changed,
    history,
    report,
    write_checkpoints,
    write_incident,
    write_log,
)

pytestmark = pytest.mark.stackless

SFT, OURS, SAVES = history(), history(**GUARDED), (100, 200, 300, 400)
DEAD = changed(SFT, 250, loss=0.0, grad_norm=NAN)


def resume_step(path="out"):
    chosen = report(path)["resume_from"]
    return chosen and int(chosen.rpartition("-")[2])


@pytest.mark.parametrize(
    ("rows", "step"),
    [
        (SFT, 400),
        (DEAD, 200),
        (changed(SFT, 210, loss=0.0, grad_norm=NAN), 200),
        (changed(SFT, 200, loss=0.0, grad_norm=NAN), 100),
        (changed(SFT, 10, loss=0.0, grad_norm=NAN), None),
        (changed(SFT, 190, loss=9.0), 100),
        (changed(SFT, 190, 250, loss=9.0), 400),
    ],
)
def test_the_checkpoint_offered_precedes_any_lasting_fault(rows, step):
    write_checkpoints(rows, SAVES)
    assert resume_step() == step


def test_incomplete_checkpoints_are_passed_over_with_their_reason():
    write_checkpoints(SFT, SAVES)
    Path("out/checkpoint-400/trainer_state.json").write_text('{"log_history": [')
    Path("out/checkpoint-300/model.safetensors").unlink()
    result = report()
    assert (result["verdict"], result["last_step"], resume_step()) == ("healthy", 300, 200)
    assert "Not checkpoint-300: its weights are missing." in call("out")[1]


def test_a_checkpoint_is_judged_up_to_its_step(monkeypatch):
    write_checkpoints(DEAD, SAVES)
    assert not alarms("out/checkpoint-200")
    assert alarms("out/checkpoint-300/trainer_state.json") == [("non_finite_weights", 250)]
    assert resume_step("out/checkpoint-100") == 100
    monkeypatch.chdir("out/checkpoint-300")
    assert resume_step(".") == 200


def test_a_checkpoint_takes_the_incidents_that_bear_on_it():
    write_checkpoints(OURS, SAVES, run="a")
    write_incident("diverged", 215, onset=195)
    assert alarms("out/checkpoint-200") == [("diverged", 215)]
    assert not alarms("out/checkpoint-100")
    assert "after this checkpoint" in report("out/checkpoint-100")["notes"][0]


def test_the_log_that_goes_furthest_is_read():
    write_checkpoints(DEAD, (100, 200))
    write_log(DEAD, "out")
    assert (report()["last_step"], resume_step()) == (400, 200)
    write_log(DEAD[:10], "out")
    assert report()["last_step"] == 200
    assert report("out/trainer_state.json")["last_step"] == 100


def test_incidents_do_not_switch_off_the_reading_of_the_log():
    write_checkpoints(changed(OURS, 200, loss=9.0), SAVES, run="a")
    write_incident("data_summary", 0, "info", message="32 rows.")
    assert (alarms(), resume_step()) == ([("diverged", 220)], 100)
    assert report()["data_summary"][0]["message"] == "32 rows."


@pytest.mark.parametrize(
    "values", [{"loss": 0.0, "grad_norm": NAN}, {"loss": 0.0, "grad_norm": 0.0}, {"learning_rate": 0.0}, {"loss": 9.0}]
)
def test_what_is_a_fault_in_a_stock_log_is_one_in_a_guarded_log(values):
    write_checkpoints(changed(SFT, 210, **values), SAVES)
    stock = alarms()
    write_checkpoints(changed(OURS, 210, **values), SAVES, run="a")
    write_incident("data_summary", 0, "info")
    assert alarms() == stock != []


def test_what_was_recorded_is_said_once_at_its_own_severity_and_a_later_divergence_too():
    write_checkpoints(changed(OURS, 100, 150, loss=9.0), SAVES, run="a")
    write_incident("diverged", 115, "info", onset=95)
    assert [(each["code"], each["count"]) for each in report()["findings"] if each["code"] != "spike"] == [
        ("diverged", 1)
    ]
    write_checkpoints(changed(changed(OURS, 100, 150, loss=9.0), 380, loss=40.0), SAVES, run="a")
    assert alarms() == [("diverged", 400)]


def test_after_a_blow_up_the_remedy_is_not_about_fp16():
    write_checkpoints(changed(DEAD, 230, 240, loss=80.0, grad_norm=1e4), SAVES)
    assert "spiked at step 230" in report()["findings"][0]["message"] and "fp16" not in call("out")[1]
    write_checkpoints(DEAD, SAVES)
    assert "fp16" in report()["findings"][0]["message"]


@pytest.mark.parametrize("damage", ["half written", "state file"])
def test_a_damaged_first_checkpoint_hides_no_incident(damage):
    write_incident("data_truncated", 0, day=1)
    write_checkpoints(OURS, (100,), run="a", day=2)
    if damage == "half written":
        for name in ("trainer_state.json", "robust_trainer_state.json"):
            Path("out/checkpoint-100", name).unlink()
    else:
        Path("out/checkpoint-100/robust_trainer_state.json").write_text("{")
    assert alarms() == alarms("out/checkpoint-100") == [("data_truncated", 0)]


@pytest.mark.parametrize("index", ["[]", '{"weight_map": []}', '{"weight_map": {"a": 1}}', "[" * 100_000])
def test_a_malformed_index_spoils_its_checkpoint_only(index):
    write_checkpoints(SFT, SAVES)
    Path("out/checkpoint-400/model.safetensors").unlink()
    (file := Path("out/checkpoint-400/model.safetensors.index.json")).write_text(index)
    assert resume_step() == 300
    code, out, err = call(file)
    assert (code, out, err.count("\n")) == (2, "", 1)


@pytest.mark.parametrize("name", ["model.safetensors", "weights", "trainer_state.json", "incidents.jsonl"])
def test_a_huge_file_is_refused_in_one_line_without_being_read(name):
    def cap():
        resource.setrlimit(resource.RLIMIT_AS, (2 << 30, 2 << 30))

    with open(name, "wb") as file:
        file.truncate(8 << 30)
    command = [sys.executable, "-m", "robust_trainer", "report", name]
    result = subprocess.run(command, capture_output=True, text=True, preexec_fn=cap)
    Path(name).unlink()  # or the search for broken checks would read it
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert "memory" not in result.stderr


def test_a_run_that_died_early_leaves_only_incidents():
    write_incident("step_skipped", 3)
    write_incident("skip_limit", 12, "error")
    assert alarms() == alarms("out/incidents.jsonl") == [("skip_limit", 12), ("step_skipped", 3)]
    assert (report()["verdict"], resume_step()) == ("error", None)


def test_repeated_steps_count_once_and_thinned_incidents_in_full():
    for step in (5, 7, 5, 7):
        write_incident("step_retried", step)
    for step in range(1, 101):
        write_incident("step_skipped", step)
    write_incident("step_skipped", 600, count=512)
    assert {each["code"]: each["count"] for each in report()["findings"]} == {"step_retried": 2, "step_skipped": 512}


def test_an_error_that_a_resumed_run_got_past_is_a_warning():
    write_checkpoints(OURS, (100,), run="a")
    write_incident("skip_limit", 150, "error")
    assert report()["verdict"] == "error"
    write_checkpoints(OURS, SAVES, run="a")
    assert (report()["verdict"], resume_step()) == ("warning", 400)


def test_a_recorded_divergence_rules_out_checkpoints_until_a_rollback():
    write_checkpoints(changed(OURS, 190, loss=9.0), SAVES, run="a")
    write_incident("diverged", 210, onset=190, signal="loss")
    assert resume_step() == 100
    write_incident("rolled_back", 210)
    assert resume_step() == 400


def test_a_rollback_that_did_not_help_clears_no_checkpoint():
    write_checkpoints(changed(OURS, 190, loss=9.0), SAVES, run="a")
    write_incident("diverged", 220, onset=190, signal="loss", usual=1.5)
    write_incident("rolled_back", 220)
    write_incident("diverged", 240, onset=221, signal="loss", usual=1.5)
    assert resume_step() == 100


def test_a_checkpoint_with_non_finite_weights_is_never_offered():
    write_checkpoints(OURS, (100,), run="a")
    write_checkpoints(OURS, (200,), run="a", weights_finite=False)
    assert (alarms(), resume_step()) == ([("non_finite_weights", 200)], 100)


@pytest.mark.parametrize("run", ["b", None])
def test_a_fresh_run_without_incidents_does_not_inherit_old_ones(run):
    write_checkpoints(OURS, (400,), run="a", day=1)
    write_incident("skip_limit", 410, "error", day=1)
    write_checkpoints(OURS if run else SFT, (100,), run=run, day=2)
    assert (report()["verdict"], resume_step()) == ("healthy", 100)
    assert "earlier run" in report()["notes"][0]


@pytest.mark.parametrize("run", ["a", None])
def test_a_fresh_run_that_died_does_not_inherit_old_files(run):
    write_checkpoints(OURS, SAVES, run=run, day=1)
    os.utime(write_log(OURS, "out"), (DAY, DAY))
    write_incident("step_retried", 7, day=1)
    write_incident("skip_limit", 12, "error", run="b", day=2)
    assert (alarms(), resume_step(), report()["log"]) == ([("skip_limit", 12)], None, None)


def test_a_fresh_stock_run_is_told_from_an_older_longer_one():
    write_checkpoints(DEAD, SAVES, day=1)
    write_checkpoints(history(seed=1), (100,), day=2)
    assert (alarms(), resume_step()) == ([], 100)


def test_a_guarded_run_keeps_the_stock_checkpoint_that_it_resumed_from():
    write_checkpoints(SFT, (100,), day=1)
    write_incident("skip_limit", 120, "error", day=2)
    assert (alarms(), resume_step()) == ([("skip_limit", 120)], 100)


def test_a_half_written_checkpoint_does_not_pass_for_a_new_run():
    write_checkpoints(OURS, (100,), run="a", day=1)
    write_incident("step_skipped", 120, day=2)
    Path("out/checkpoint-200").mkdir()
    assert (alarms(), resume_step()) == ([("step_skipped", 120)], 100)
    assert len(report()["passed_over"]) == 1
