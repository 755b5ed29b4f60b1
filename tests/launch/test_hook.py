"""Which trainers `run` guards. One process runs `many_trainers.py` for all of these tests."""

import contextlib
import inspect
import json
from pathlib import Path

import pytest
import transformers
import trl

from tests.launch.processes import RUN, call


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    with contextlib.chdir(tmp_path_factory.mktemp("hook")):
        result = call(*RUN, str(Path(__file__).with_name("many_trainers.py")))
        assert result.returncode == 0, result.stderr
        return json.loads(Path("seen.json").read_text()) | {"stderr": result.stderr}


def test_every_trainer_is_guarded_exactly_once(seen):
    guarded = {"skips": [2], "finite": True, "mixins": 1, "instance": True, "named_alike": True}
    assert seen["runs"] == dict.fromkeys(seen["runs"], guarded)
    assert len(seen["runs"]) == 10


def test_the_classes_are_still_upstreams(seen):
    assert seen["upstream_class"] == trl.GRPOTrainer.__module__
    assert seen["hierarchy"] == [True, True, False, False]
    for cls in (transformers.Trainer, trl.GRPOTrainer):
        assert seen["signatures"][cls.__name__] == list(inspect.signature(cls).parameters)


def test_a_scripts_own_constructors_run_once_with_their_arguments(seen):
    assert seen["constructions"] == 1
    assert seen["keywords_seen"] == ["args", "model", "processing_class", "train_dataset"]


def test_a_scripts_own_check_method_is_not_shadowed(seen):
    assert seen["checked"] == "before training"


def test_a_trainer_can_be_copied_and_pickled(seen):
    assert seen["copies"] == [True, True]


def test_a_trainer_in_a_forked_child_counts_as_used(seen):
    assert "nothing was guarded" not in seen["stderr"]
