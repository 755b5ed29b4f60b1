"""`run --checks FILE`."""

import json
from pathlib import Path

import pytest

from robust_trainer.cli import main
from robust_trainer.launch.checks_file import ChecksFiles
from tests.launch.processes import RUN, call, write

pytestmark = pytest.mark.stackless
TEAM = """
    from limits import CEILING
    from robust_trainer import Check

    class Ceiling(Check):
        codes = {"loss_ceiling": "warning"}

        def before_training(self, run):
            yield run.finding("loss_ceiling", "the ceiling is low.")

        def on_step(self, run, step):
            if step.loss > CEILING:
                yield run.finding("loss_ceiling", "the loss is over it.")
"""


@pytest.fixture
def team():
    write("team/limits.py", "CEILING = 1.0")
    return write("team/checks.py", TEAM)


def test_the_checks_reach_an_unedited_script_that_still_imports_torch_first(job, team):
    write("main.py", f"import sys, runpy; assert 'torch' not in sys.modules; runpy.run_path({job!r})")
    result = call(*RUN, "--checks", team, "main.py", "nothing", ROBUST_TRAINER_SEVERITY="loss_ceiling=info")
    assert result.returncode == 0, result.stderr
    records = [json.loads(line) for line in Path("out/incidents.jsonl").read_text().splitlines()]
    found = [(each["step"], each["severity"]) for each in records if each["code"] == "loss_ceiling"]
    assert found == [(step, "info") for step in range(4)]


def test_they_vet_a_job_too(job, team):
    result = call(*RUN, f"--checks={team}", "--check", job, "nothing")
    assert result.returncode == 1 and result.stdout.endswith("Check failed: loss_ceiling.\n")


def test_a_file_gives_its_own_and_its_imported_checks_but_no_mere_base(team):
    source = """
        from robust_trainer import Check
        from robust_trainer.checks.machine.disk import *
        from checks import Ceiling

        class Helper(Check):
            pass

        class Limit(Helper):
            codes = {"limit": "warning"}

            def __init__(self, limit):
                self.limit = limit

        class Low(Limit):
            def __init__(self):
                super().__init__(1)

        class Lower(Low):
            pass

        Alias = Low
    """
    files = ChecksFiles([Path(write("team/all", source))] * 2)
    first, second = files.new_checks(), files.new_checks()
    assert [type(check).__name__ for check in first] == ["Ceiling", "Low", "Lower"]
    assert [type(check) for check in second] == [type(check) for check in first] and first[0] is not second[0]


@pytest.mark.parametrize(("source", "complaint"), [(None, "cannot read"), ("def (", "is not valid Python")])
def test_a_file_that_cannot_run_is_refused_before_the_script_starts(source, complaint, capsys):
    if source:
        write("checks.py", source)
    assert main(["run", "--checks", "checks.py", write("train.py", "raise SystemExit(7)")]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert complaint in line


@pytest.mark.parametrize(
    ("source", "complaint"),
    [
        ("", "has no subclass"),
        ("class Mine(Check):\n    def __init__(self, limit): ...", "Give each of them a default"),
    ],
)
def test_so_is_one_without_a_check_that_can_be_made(source, complaint, capsys):
    files = ChecksFiles([Path(write("checks.py", f"from robust_trainer import Check\n{source}"))])
    with pytest.raises(SystemExit, match=r"^2$"):
        files.new_checks()
    assert complaint in capsys.readouterr().err
