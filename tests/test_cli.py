import json
import sys
from pathlib import Path

import pytest

from robust_trainer.cli import main
from tests.launch.processes import PYTHON, call, write

pytestmark = pytest.mark.stackless


def imports(*arguments):
    """The result of a command, and the top-level packages that it imported."""
    result = call(*PYTHON, "-X", "importtime", "-m", "robust_trainer", *arguments)
    return result, {line.rpartition("|")[2].strip().partition(".")[0] for line in result.stderr.splitlines()}


@pytest.mark.parametrize(
    "command", [[], ["run"], ["report"], ["explain"], ["doctor"]], ids=lambda words: "".join(words) or "top"
)
def test_help_imports_no_torch(command):
    result, packages = imports(*command, "--help")
    assert result.returncode == 0
    assert result.stdout.startswith(" ".join(["usage: robust-trainer", *command]))
    assert "robust_trainer" in packages
    assert not packages & {"torch", "transformers", "trl", "numpy"}


@pytest.mark.parametrize(("rate", "code"), [(1e-4, 0), (0.0, 1)])
def test_report_is_reached_without_torch_and_sets_the_exit_code(rate, code):
    rows = [{"step": step, "loss": 2.0, "grad_norm": 1.0, "learning_rate": rate} for step in range(1, 41)]
    write("trainer_state.json", json.dumps({"global_step": 40, "max_steps": 40, "log_history": rows}))
    result, packages = imports("report", "trainer_state.json")
    assert result.returncode == code
    assert "torch" not in packages


def test_the_command_is_installed():
    result = call(str(Path(sys.executable).with_name("robust-trainer")), "--help")
    assert result.returncode == 0
    assert "{run,report,explain,doctor}" in result.stdout


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ([], "required: {run,report,explain,doctor}"),
        (["train.py"], "invalid choice"),
        (["run"], "required: SCRIPT. See `robust-trainer run --help`"),
        (["run", "-m"], "required: SCRIPT"),
        (["run", "--chekc", "train.py"], "unrecognized arguments: --chekc"),
        (["doctor", "--repeats", "0"], "must be an integer of 1 or more, not '0'"),
    ],
)
def test_bad_usage_gets_one_line(arguments, complaint, capsys):
    with pytest.raises(SystemExit, match=r"^2$"):
        main(arguments)
    [line] = capsys.readouterr().err.splitlines()
    assert complaint in line


def test_a_missing_script_gets_one_line(capsys):
    assert main(["run", "absent.py"]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert "cannot read 'absent.py'" in line


def test_a_bad_setting_gets_one_line_before_the_script_starts():
    result = call(*PYTHON, "-m", "robust_trainer", "run", write("a.py", "print(1)"), ROBUST_TRAINER_ON_SPIKE="stop")
    assert (result.returncode, result.stdout) == (2, "")
    [line] = result.stderr.splitlines()
    assert "ROBUST_TRAINER_ON_SPIKE" in line
