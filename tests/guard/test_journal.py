import json
import math
from pathlib import Path

import pytest
import torch

import kit
from kit.faults import poisoned, trained
from robust_trainer import GuardConfig, TrainingFault
from robust_trainer.guard.journal import Journal
from robust_trainer.incidents import finding
from robust_trainer.runtime.ranks import Ranks

pytestmark = pytest.mark.stackless
FILE = Path("out/incidents.jsonl")


def journal(**config):
    incidents, ranks = [], Ranks(torch.device("cpu"), distributed=False)
    return Journal(incidents, GuardConfig(**config), FILE.parent, is_main=True, ranks=ranks), incidents


def second_of_two(found_by_first=None, **config):
    """The journal of rank 1. A collective fails the test, unless rank 0 has something to bring to it."""
    book, incidents = journal(**config)
    book.is_main, book.ranks.rank, book.ranks.world = False, 1, 2
    book.ranks.gather = lambda own: [found_by_first, own] if found_by_first else pytest.fail("a collective")
    return book, incidents


def test_a_local_error_waits_until_the_ranks_meet():
    book, incidents = second_of_two(found_by_first=[finding("spike", "there")])
    book.record(finding("malformed_row", "here"), local=True)
    assert incidents == []
    with pytest.raises(TrainingFault, match="here"):
        book.exchange()
    assert [(each.code, each.details["ranks"]) for each in incidents] == [("spike", [0]), ("malformed_row", [1])]
    assert book.waiting == [] and not FILE.exists()


@pytest.mark.parametrize("code", ["stalled", "interrupted", "run_crashed"])
@pytest.mark.parametrize("local", [True, False])
def test_a_stall_or_a_death_neither_waits_nor_raises(code, local, caplog):
    book, incidents = second_of_two(severity={code: "error"})
    book.listener = lambda _: 1 / 0
    book.record(finding("malformed_row", "waits"), local=True)
    book.record(finding(code, "the end"), local=local)
    assert [(each.code, each.severity) for each in incidents] == [(code, "error")]
    assert FILE.exists() == ("the end" in caplog.text) == local  # what all ranks know is the first one's to write


def test_a_run_writes_strict_json_prints_once_and_ends_with_a_summary(caplog):
    trained("GRPOTrainer")
    assert not FILE.exists()
    trainer = trained(cls=poisoned("Trainer", {2, 3}))
    lines = [json.loads(line, parse_constant=pytest.fail) for line in FILE.read_text().splitlines()]
    assert [(line["format_version"], line["code"], line["step"]) for line in lines] == [
        (1, "data_summary", 0),
        (1, "step_skipped", 2),
        (1, "step_skipped", 3),
    ]
    assert [line["details"] for line in lines] == [each.details for each in trainer.incidents]
    first, summary = (record.getMessage() for record in caplog.records if record.name == "robust_trainer")
    assert first.startswith("robust_trainer [step_skipped] step 2: ")
    assert "step_skipped x2" in summary and "robust-trainer report out" in summary


def test_a_flood_stays_small(caplog):
    book, incidents = journal()
    incident = finding("step_skipped", "again")
    for _ in range(2**17):
        book.record(incident)
    assert len(incidents) == len(FILE.read_text().splitlines()) == 111
    assert incidents[-1].details["count"] == 2**17
    assert len(caplog.records) == 1


def test_severities_are_the_users():
    book, incidents = journal(severity={"spike": "error", "skip_limit": "info", "diverged": "ignore"})
    book.record(finding("diverged", ""))
    book.record(finding("skip_limit", ""))
    with pytest.raises(TrainingFault):
        book.record(finding("spike", "", value=math.inf))
    assert [(each.code, each.severity) for each in incidents] == [("skip_limit", "info"), ("spike", "error")]
    assert incidents[1].details == {"value": "inf"}


def test_a_line_after_a_cut_one_is_whole():
    FILE.parent.mkdir()
    FILE.write_text('{"format_version": 1, "co')
    journal()[0].record(finding("spike", ""))
    assert json.loads(FILE.read_text().splitlines()[1])["code"] == "spike"


def test_terminal_escapes_stay_text():
    assert "\x1b" not in str(finding("spike", "row \x1b[2J"))


def test_a_file_that_cannot_be_written_does_not_stop_training(caplog):
    FILE.mkdir(parents=True)
    trainer = trained(cls=poisoned("Trainer", {2, 3}))
    assert trainer.state.global_step == 4
    assert kit.alarms(trainer) == ["step_skipped"] * 2
    assert caplog.text.count("cannot write") == 1
