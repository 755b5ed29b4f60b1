"""Untidy and unusable input, and what the command prints and imports."""

import json
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest

from tests.report.folders import (
    INF,
    NAN,
    alarms,
    call,
    changed,
    history,
    report,
    rl_history,
    without,
    write_checkpoints,
    write_incident,
    write_log,
)

pytestmark = pytest.mark.stackless

DEAD = changed(history(), 200, loss=0.0, grad_norm=NAN)
SPELLINGS = {
    "numbers as strings": [{key: str(value) for key, value in row.items()} for row in DEAD],
    "steps as floats": [row | {"step": float(row["step"])} for row in DEAD],
    "None and other values": [row | {"learning_rate": None, "reward": None, "note": [{}]} for row in DEAD],
    "missing keys": without(DEAD, "learning_rate"),
    "no steps": without(DEAD, "step"),
    "every row twice": [row for row in DEAD for _ in range(2)],
    "a row for each metric": [{"step": row["step"], key: row[key]} for row in DEAD for key in row],
    "rows out of order": DEAD[::-1],
    "a first attempt before it": changed(history(600), 150, loss=9.0) + DEAD[10:],
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_untidy_logs_are_read_correctly(name):
    assert alarms(write_log(SPELLINGS[name], global_step=400, logging_steps=10)) == [("non_finite_weights", 200)]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_bare_history_under_any_name(encoding):
    Path("history.txt").write_text(json.dumps(DEAD), encoding=encoding)
    assert alarms("history.txt") == [("non_finite_weights", 200)]


def test_damaged_incident_lines_are_left_out_and_counted():
    write_incident("step_skipped", "7", norm=NAN)
    with open("out/incidents.jsonl", "ab") as file:
        file.write(b'\r\n[]\n{"format_version": 1, "run": "a", "code": "skip_limit", "message": "\xe2\x82')
    result = report()
    assert (alarms(), result["findings"][0]["details"]) == ([("step_skipped", 7)], {"norm": "nan"})
    assert result["notes"][0].startswith("2 damaged lines")


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("trainer_state.json", b"", "not valid JSON"),
        ("trainer_state.json", b'{"log_history": [{"loss": 1', "not valid JSON"),
        ("trainer_state.json", b"\x80\x02\xff", "not valid JSON"),
        pytest.param("trainer_state.json", b"[" * 100_000, "not valid JSON", id="deep"),
        ("trainer_state.json", b'{"model_type": "llama"}', "no log_history"),
        ("trainer_state.json", b'{"log_history": null}', "no log_history"),
        ("trainer_state.json", b"[1, 2]", "no training metrics"),
        ("trainer_state.json", b'{"global_step": 0, "log_history": [{"eval_loss": 1, "step": 0}]}', "evaluation only"),
        ("trainer_state.json", b'[{"step": 1, "loss": "1,25"}]', "'1,25'"),
        ("checkpoint-5/trainer_state.json", b"{", "not valid JSON"),
        ("incidents.jsonl", b'{"format_version": 2}', "Upgrade"),
        ("incidents.jsonl", b'{"format_ver', "1 damaged line"),
        ("config.json", b"{}", "save_state"),
        ("trainer_state.json/file", b"", "Is a directory"),
    ],
)
def test_unusable_input_gets_one_line(name, content, cause):
    Path("out", name).parent.mkdir(parents=True)
    Path("out", name).write_bytes(content)
    code, out, err = call("out")
    assert (code, out, err.count("\n")) == (2, "", 1)
    assert cause in err


def test_a_missing_path_gets_one_line():
    code, _, err = call("no\nwhere")
    assert (code, err.count("\n")) == (2, 1)
    assert "does not exist" in err


def test_no_mix_of_values_crashes():
    rng = random.Random(0)
    values = [None, NAN, INF, -INF, 0, 0.0, -1, 1, 1.0, 1e308, 10**400, "nan", "", True, [], {}, 5e-324]
    keys = [*rl_history()[0], "skipped_steps", "frac_non_finite_loss", "eval_loss", "completions/clipped_ratio"]
    for _ in range(300):
        rows = rng.choice([history, rl_history])()
        for _ in range(4):
            first = rng.randrange(40)
            edit = {rng.choice(keys): rng.choice(values)}
            for row in rows[first : first + rng.choice([1, 40])]:
                row.update(edit)
        assert report(write_log(rows, global_step=rng.choice(values)))["verdict"] in ("healthy", "warning", "error")


def test_the_text_gives_verdict_step_remedy_and_checkpoint():
    write_checkpoints(DEAD, (100, 200))
    code, out, _ = call("out")
    assert (code, out.splitlines()[1]) == (1, "ERROR: non_finite_weights")
    for part in ("[non_finite_weights] step 200", "bf16", f"Resume from: {Path('out/checkpoint-100')}"):
        assert part in out


def test_sample_text_cannot_drive_the_terminal():
    write_incident("step\x1b[2J", 1, message='row 2: "\x1b]0;title\x07\r\u202e\ud800 größe"')
    out = call("out")[1]
    assert out.replace("\n", "").isprintable()
    assert "\\x1b]0;title\\x07" in out
    assert "größe" in out


def test_the_report_imports_nothing_heavy():
    script = (
        "import sys; from robust_trainer.cli import main; code = main(['report', sys.argv[1]]); "
        "print(code, sorted({'torch', 'transformers', 'numpy', 'matplotlib', 'jinja2'} & set(sys.modules)))"
    )
    write_checkpoints(DEAD, (100, 200))
    command = [sys.executable, "-c", script, str(Path("out").resolve())]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.stdout.splitlines()[-1] == "1 []"


def test_a_reader_that_has_left_changes_neither_the_exit_code_nor_stderr():
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "robust_trainer", "report", str(write_log(history()).resolve())]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (0, b"")
