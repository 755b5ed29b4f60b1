import shutil

import pytest

import kit
from kit.faults import trained
from robust_trainer.upstream.torch.sizes import checkpoint_bytes


@pytest.mark.parametrize(
    ("room", "settings", "warns"),
    [
        (3.5, {}, True),
        (4.5, {}, False),
        (1.5, {"save_total_limit": 1}, True),
        (2.5, {"save_total_limit": 1}, False),
        (1.5, {"save_steps": 500}, False),
        (1.5, {"save_only_model": True}, False),
        (0.1, {"save_strategy": "no"}, False),
        (1.5, {"save_strategy": "epoch", "max_steps": -1, "num_train_epochs": 2}, True),
        (2.5, {"save_strategy": "epoch", "max_steps": -1, "num_train_epochs": 2}, False),
    ],
)
def test_the_disk_must_hold_the_checkpoints_that_are_kept(room, settings, warns, monkeypatch):
    """`room` is in whole checkpoints."""
    usage = shutil.disk_usage(".")._replace(free=int(room * checkpoint_bytes(kit.make())))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    settings = {"save_strategy": "steps", "save_steps": 1} | settings
    found = kit.incidents(trained(**settings), "disk_space_low")
    assert [each.step for each in found] == [0] * warns
    assert any(each.code == "disk_space_low" for each in kit.make(output_dir="new", **settings).check()) == warns
