"""A read that fails says nothing against the file, and a file that cannot be read is not known to be good."""

import contextlib
import errno
import itertools
import os
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers

import kit
from kit.faults import stop_at, trained
from kit.mishaps import at, saved_steps
from robust_trainer.checkpoints.inspect import inspect
from robust_trainer.checkpoints.state_file import STATE_FILE, SavedState
from robust_trainer.weights import tensor_files
from tests.checkpoints.test_resume_identity import SAVING, resumed
from tests.report.folders import report


def refuse(number):
    def refusal(*_, **__):
        raise OSError(number, os.strerror(number))

    return refusal


@contextlib.contextmanager
def no_mmap():
    """A mount that refuses `mmap`, with the error that torch and safetensors give there."""

    def from_file(name, *_, **__):
        raise RuntimeError(f"unable to mmap 1 bytes from file <{name}>: No such device (19)")

    with mock.patch.object(torch.UntypedStorage, "from_file", from_file):
        yield


def test_without_mmap_a_save_is_still_proved():
    with no_mmap():
        trainer = trained(save_total_limit=1, **SAVING)
        trainer.save_model()
    assert (kit.said(trainer), saved_steps(), list(Path("out").glob("unsaved*"))) == ([], [12], [])


def test_without_mmap_a_resume_takes_the_newest_checkpoint():
    def until_upstream_loads(call):
        return lambda *args, **kwargs: (mount.close(), call(*args, **kwargs))[1]

    trained(stock=True, callbacks=[stop_at(4)], **SAVING)
    loader = until_upstream_loads(transformers.Trainer._load_from_checkpoint)
    with contextlib.ExitStack() as mount, mock.patch.object(transformers.Trainer, "_load_from_checkpoint", loader):
        mount.enter_context(no_mmap())
        trainer, began = resumed()
    assert (began, kit.alarms(trainer)) == (4, []) and "mmap" in kit.incidents(trainer, "check_skipped")[0].message


def test_a_model_that_cannot_be_read_back_is_not_called_damaged(monkeypatch):
    monkeypatch.setattr(tensor_files, "safe_open", refuse(errno.EIO))
    trainer = trained(save_total_limit=1, **SAVING | {"max_steps": 4})
    trainer.save_model()
    assert {(each.code, each.severity) for each in kit.said(trainer)} == {("check_skipped", "info")}
    assert (saved_steps(), list(Path("out").glob("unsaved*"))) == ([4], [])


@pytest.mark.parametrize("times", [1, 2], ids=["once", "also when it is tried again"])
@pytest.mark.parametrize("method", ["open", "stat"])
def test_a_stale_read_at_any_point_of_a_resume_loses_no_checkpoint(monkeypatch, method, times):
    trained(callbacks=[stop_at(4)], **SAVING)
    real = getattr(Path, method)

    def stale(path, *args, **kwargs):
        if "checkpoint-4" in str(path) and 0 <= next(calls) - point < times:
            refuse(errno.ESTALE)()
        return real(path, *args, **kwargs)

    monkeypatch.setattr(Path, method, stale)
    monkeypatch.setattr("robust_trainer.runtime.files._PAUSE_SECONDS", 0)
    for point in itertools.count(step=1 if method == "open" else 7):
        calls = itertools.count()
        trainer, began = resumed(save_strategy="no", max_steps=5)
        assert (began, kit.alarms(trainer)) == (4, []), point
        if next(calls) <= point:
            break
    monkeypatch.setattr(Path, method, real)  # the folder is searched after the test
    assert point > 10


def test_a_checkpoint_whose_state_cannot_be_read_replaces_no_other_and_is_not_offered():
    cut = at("step_begin", 4, lambda: Path("out/checkpoint-4", STATE_FILE).write_text('{"format_version": 1, "fail'))
    trained(callbacks=[cut, stop_at(5)], save_total_limit=1, **SAVING)
    assert not inspect(Path("out/checkpoint-4")).is_good and not inspect(Path("out/checkpoint-4")).objection
    assert (saved_steps(), report()["resume_from"]) == ([2, 4], "out/checkpoint-2")
    trainer, began = resumed(save_strategy="no")
    assert began == 4 and "not known whether" in kit.incidents(trainer, "check_skipped")[0].message


def test_a_write_of_the_state_that_fails_leaves_the_old_file_and_the_folders_time(monkeypatch):
    trained(**SAVING | {"max_steps": 2})
    folder = Path("out/checkpoint-2")
    before = SavedState.read(folder), sorted(Path("out").rglob("*")), folder.stat().st_mtime_ns

    def write_half(path, text):
        path.write_bytes(text[:20].encode())
        refuse(errno.ENOSPC)()

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(Path, "write_text", write_half)
        SavedState(failing="it diverged").write(folder)
    before[0].write(folder)
    assert (SavedState.read(folder), sorted(Path("out").rglob("*")), folder.stat().st_mtime_ns) == before
