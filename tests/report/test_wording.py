"""A report of a real run says each thing once, and gives no advice that does not apply."""

import logging
import re
import shutil

import pytest

import kit
from kit.faults import poisoned, trained
from kit.mishaps import broken_off
from robust_trainer.data.origins import with_rows
from robust_trainer.incidents import finding
from tests.report.folders import call, history, write_log

pytestmark = pytest.mark.stackless
SAVING = {"save_strategy": "steps", "save_steps": 2}


def test_only_a_run_that_has_not_ended_well_is_told_where_to_resume():
    trained(**SAVING)
    assert "Resume from" not in call("out")[1]
    broken_off(kit.make(output_dir="broken", **SAVING), 3)
    assert "Resume from: broken/checkpoint-3" in call("broken")[1]


def test_only_a_lone_log_is_sent_to_its_output_folder():
    trained(cls=poisoned("Trainer", {2}), **SAVING)
    whole = call("out")[1]
    assert "output folder" not in whole and re.findall(r"^\w+ \[(\w+)\]", whole, re.MULTILINE) == ["step_skipped"]
    shutil.copy("out/checkpoint-4/trainer_state.json", "copy.json")
    assert call("copy.json")[1].count("output folder") == 1


def test_a_fall_of_the_loss_has_one_pair_of_figures():
    falling = [row | {"loss": 3.87654 * 0.95 ** (row["step"] / 10)} for row in history(mean_token_accuracy=0.5)]
    text = call(write_log(falling))[1]
    first, second = re.findall(r"training loss (?:went from )?([\d.]+) (?:to|->) ([\d.]*\d)", text)
    assert first == second


def test_a_verdict_that_passes_over_step_0_says_so():
    rows = [row | {"eval_loss": 9.0 - row["step"] / 50} for row in history(mean_token_accuracy=0.5)]
    text = call(write_log([{"step": 0, "eval_loss": 11.0}, *rows]))[1]
    assert "leaving out the evaluation at step 0, eval_loss went from 8.8 to 1." in text and "11 -> 1" in text


def test_the_rows_that_are_listed_are_counted_for_what_they_are():
    prompts = ["w5 " * 9] + ["w5 w6"] * 11
    data = kit.Dataset.from_dict({"prompt": prompts, "completion": [" w7" * 8] * 8 + [" w7"] * 4})
    (found,) = [each for each in kit.make("SFTTrainer", data=data, max_length=8).check() if each.is_a("data_truncated")]
    assert "1 of 12 rows" in found.message and "8 rows were cut in part or in whole. In the" in found.message


def test_a_signal_is_followed_by_one_summary(capfd, monkeypatch):
    monkeypatch.setattr(logging.getLogger("robust_trainer"), "handlers", [logging.StreamHandler()])
    broken_off(kit.make(**SAVING), 3)
    assert capfd.readouterr().err.count("Full report") == 1


def test_rows_are_named_once_and_an_empty_list_not_at_all():
    rows = kit.dataset("Trainer", 8).to_list()
    rows[5]["input_ids"][2] = 99
    (found,) = kit.said(kit.make(data=rows).check())
    assert found.message.count("row 5") == 1 and found.details["dataset_rows"] == [5]
    assert with_rows(finding("data_truncated", "rows were lost."), "the training set", []).message == "rows were lost."
