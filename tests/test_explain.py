"""`robust-trainer explain`, and what becomes of a misspelt code."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import kit
from kit.faults import trained
from kit.mishaps import broken_off
from robust_trainer import GuardConfig, Incident
from robust_trainer.cli import main
from robust_trainer.explain import families
from robust_trainer.incidents import DEFAULT_SEVERITY, finding

pytestmark = pytest.mark.stackless
ENTRIES = [(code, entry) for entries in families().values() for code, entry in entries.items()]


def test_every_code_has_one_entry_and_is_in_use():
    assert sorted(code for code, _ in ENTRIES) == sorted(DEFAULT_SEVERITY)
    files = (Path(__file__).parents[1] / "robust_trainer").rglob("*.py")
    source = "".join(file.read_text() for file in files if file.stem != "incidents")
    assert [code for code in DEFAULT_SEVERITY if f'"{code}"' not in source] == []
    assert [key for _, entry in ENTRIES for key in entry.details if key not in source] == []


def test_each_message_ends_with_the_command_that_explains_it(capsys):
    for code, entry in ENTRIES:
        command = str(finding(code, "it happened.")).rpartition("\n  More: robust-trainer ")[2]
        assert main(shlex.split(command)) == 0
        printed = " ".join(capsys.readouterr().out.split())
        assert printed.startswith(f"{code} ({DEFAULT_SEVERITY[code]} by default) {entry.meaning} What to do: ")
        assert entry.remedy in printed
    assert str(Incident("a_users_code", "warning", 1, "it happened.")).endswith("it happened.")


def test_without_a_code_it_lists_them(capsys):
    assert main(["explain"]) == 0
    rows = [line.split() for line in capsys.readouterr().out.splitlines() if line.startswith("  ")]
    assert {code: severity for code, severity, *_ in rows} == DEFAULT_SEVERITY


@pytest.mark.parametrize(
    ("given", "meant"), [("data_truncted", "data_truncated"), ("overfit", "overfitting"), ("eos", "eos_not_supervised")]
)
def test_a_misspelt_code_gets_a_guess(given, meant, capsys):
    assert main(["explain", given]) == 2
    out, err = capsys.readouterr()
    assert not out and err.count("\n") == 1 and f"Did you mean {meant!r}?" in err
    with pytest.raises(ValueError, match=f"Did you mean {meant!r}"):
        trained(guard={"severity": {given: "ignore"}})


def test_a_code_like_no_other_stays_text(capsys):
    assert main(["explain", "\x1b[2Jzzz"]) == 2
    assert "\x1b" not in (err := capsys.readouterr().err) and "Did you mean" not in err and "lists the codes" in err
    assert main(["explain", "[SPIKE]"]) == 0


def test_a_misspelt_code_is_no_crash_and_costs_no_automatic_resume():
    job = {"max_steps": 6, "save_strategy": "steps"}
    broken_off(kit.make(**job), 3)
    before = {file: file.read_bytes() for file in Path("out").iterdir() if file.is_file()}
    trainer = kit.make(**job)
    trainer.guard = GuardConfig(severity={"overfit": "ignore"})
    with pytest.raises(ValueError, match="overfitting"):
        trainer.train()
    assert trainer.incidents == [] and all(file.read_bytes() == content for file, content in before.items())
    assert kit.incidents(trained(**job), "resumed")[0].step == 3


def test_a_pipe_that_closes_early_gets_no_traceback():
    reader, writer = os.pipe()
    os.close(reader)
    result = subprocess.run([sys.executable, "-m", "robust_trainer", "explain"], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (result.returncode, result.stderr) == (0, b"")
