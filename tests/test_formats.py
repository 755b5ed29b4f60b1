"""Files as each released format version wrote them, from a GRPO run that skipped two steps and a run that crashed."""

import json
import shutil
from pathlib import Path

import pytest

from kit.faults import stop_at, trained
from robust_trainer.checkpoints.state_file import STATE_FILE, SavedState
from robust_trainer.checks.runner import built_in
from robust_trainer.cli import main

VERSIONS = sorted(Path(__file__).with_name("formats").iterdir())


@pytest.mark.parametrize("files", VERSIONS, ids=lambda path: path.name)
def test_stored_files_still_open(files, capsys):
    settings = {"max_steps": 6, "save_strategy": "steps", "save_steps": 4}
    trained("GRPOTrainer", stock=True, callbacks=[stop_at(4)], **settings)
    shutil.copy(files / "robust_trainer_state.json", "out/checkpoint-4")
    shutil.copy(files / "incidents.jsonl", "out")
    resumed = trained("GRPOTrainer", resume=True, **settings)
    assert (resumed.incidents, resumed.result.metrics["skipped_steps"]) == ([], 2)

    capsys.readouterr()
    assert main(["report", "out", "--json"]) == 1
    assert [each["code"] for each in json.loads(capsys.readouterr().out)["findings"]] == ["step_skipped"]


@pytest.mark.parametrize("files", VERSIONS, ids=lambda path: path.name)
def test_the_status_and_the_log_of_a_run_that_crashed_still_open(files, capsys):
    shutil.copytree(files, "out", ignore=shutil.ignore_patterns("[!_]*"))
    assert main(["report", "out", "--json"]) == 1
    said = json.loads(capsys.readouterr().out)
    assert (said["status"], said["last_step"]) == ("crashed", 3) and "ZeroDivisionError" in str(said["findings"])


@pytest.mark.parametrize("name", ["robust_trainer_state.json", "robust_trainer_state.0.2.0.json"])
def test_the_states_that_earlier_releases_kept_in_fields_of_their_own_reach_their_checks(name):
    stored = json.loads((VERSIONS[0] / name).read_text()) | {"progress_judged": True}
    Path(STATE_FILE).write_text(json.dumps(stored))
    state = SavedState.read(Path())
    states = state.check_states()
    assert states.keys() <= {check.name for check in built_in()}
    assert stored["rollouts"] and states["The check of the rollouts"] == stored["rollouts"]
    assert states["The check that the weights move"] is True and states.items() >= stored.get("checks", {}).items()
    assert (state.run, state.detector) == (stored["run"], stored["detector"])
    assert {name: list(digest) for name, digest in state.files.items()} == stored.get("files", {})
