"""A resume belongs to its run."""

import shutil

import pytest

import kit
from kit.faults import On, stop_at, stream, trained
from kit.mishaps import saved_steps
from tests.report.folders import report

SAVING = {"save_strategy": "steps", "save_steps": 2, "max_steps": 12}
DATA = kit.dataset("Trainer", 48)


def resumed(resume=True, **settings):
    began = []
    note = On(train_begin=lambda state, **_: began.append(state.global_step))
    return trained(resume=resume, callbacks=[note], **SAVING | settings), began[0]


@pytest.mark.parametrize("earlier_is_stock", [False, True])
@pytest.mark.parametrize("limit", [None, 1, 2])
def test_the_latest_run_is_resumed_and_a_leftover_rotates_nothing_of_it_away(earlier_is_stock, limit):
    trained(stock=earlier_is_stock, seed=1, callbacks=[stop_at(10)], save_total_limit=limit, **SAVING)
    trained(callbacks=[stop_at(4)], save_total_limit=limit, **SAVING)
    assert 4 in saved_steps() and report()["resume_from"].endswith("checkpoint-4")
    trainer, began = resumed(save_total_limit=limit)
    assert began == 4 and not kit.alarms(trainer)
    assert kit.same(kit.weights(trainer), kit.weights(trained(stock=True, max_steps=12)))


def test_a_leftover_that_is_named_is_resumed():
    trained(callbacks=[stop_at(10)], **SAVING)
    trained(callbacks=[stop_at(4)], **SAVING)
    assert resumed("out/checkpoint-10")[1] == 10


def test_a_copied_folder_resumes_at_its_highest_step():
    trained(callbacks=[stop_at(6)], **SAVING)
    for step in (6, 4, 2):
        shutil.copytree(f"out/checkpoint-{step}", f"moved/checkpoint-{step}", copy_function=shutil.copy)
    trainer, began = resumed(output_dir="moved")
    assert began == 6 and not kit.alarms(trainer)


@pytest.mark.parametrize("stop", [4, 12], ids=["half done", "finished"])
@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"data": kit.dataset("Trainer", 48, 1)}, "other rows"),
        ({"data": DATA.shuffle(1)}, "another order"),
        ({"data": DATA.select(range(40))}, "now has 40"),
        ({"seed": 7}, "seed was 42"),
        ({"data_seed": 7}, "data_seed"),
    ],
)
def test_other_data_or_another_seed_is_a_mismatch(change, words, stop):
    trained(data=DATA, callbacks=[stop_at(stop)], **SAVING)
    [incident] = kit.incidents(resumed(**{"data": DATA} | change)[0], "resume_mismatch")
    assert incident.severity == "warning" and words in incident.message


@pytest.mark.parametrize("kind", kit.KINDS)
def test_the_same_rows_from_elsewhere_are_no_mismatch(kind):
    data = kit.dataset(kind)
    trained(kind, data=data, callbacks=[stop_at(4)], **SAVING)
    data.save_to_disk("stored")
    assert not kit.alarms(resumed(kind=kind, data=data.load_from_disk("stored"))[0])


def test_more_rows_with_ignore_data_skip_are_meant():
    trained(data=DATA.select(range(32)), callbacks=[stop_at(4)], **SAVING)
    assert not kit.alarms(resumed(data=DATA, ignore_data_skip=True, max_steps=14)[0])


@pytest.mark.parametrize("stop", [2, 4, 6, 8])
def test_a_stream_resumes_at_the_right_row_or_says_that_it_did_not(stop):
    data = lambda: stream(kit.dataset("Trainer", 16))  # noqa: E731
    trained(data=data(), callbacks=[stop_at(stop)], **SAVING)
    trainer, _ = resumed(data=data())
    is_exact = kit.same(kit.weights(trainer), kit.weights(trained(stock=True, data=data(), max_steps=12)))
    assert is_exact or "stream" in kit.incidents(trainer, "resume_incomplete")[0].message
    assert stop > 2 or (is_exact and not kit.alarms(trainer))
