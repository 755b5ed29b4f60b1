import inspect
import tomllib
from pathlib import Path

import pytest
import transformers
import trl
from packaging.requirements import Requirement

import kit
from kit.faults import trained
from robust_trainer.upstream import contract, releases
from robust_trainer.upstream.transformers import seams
from robust_trainer.upstream.trl import rl

ON_THE_CLASS = [name for name in contract.TRAINER_NAMES if name.startswith("_") and name in vars(transformers.Trainer)]


def test_the_private_names_that_the_guard_relies_on():
    version_specific = {"_get_grad_norm", "_clip_grad_norm", "_rotate_checkpoints", "_sorted_checkpoints"}
    assert set(ON_THE_CLASS) - version_specific == {
        "_determine_best_metric",
        "_get_collator_with_removed_columns",
        "_get_dataloader",
        "_get_output_dir",
        "_inner_training_loop",
        "_load_best_model",
        "_load_from_checkpoint",
        "_load_optimizer_and_scheduler",
        "_load_scaler",
        "_maybe_log_save_evaluate",
        "_prepare_inputs",
        "_save",
        "_save_checkpoint",
        "_set_signature_columns_if_needed",
    }
    trainer = trained("SFTTrainer")
    assert "_total_train_tokens" in rl.running_values(trainer)
    assert "_is_overflow" in inspect.getsource(type(trainer.optimizer).step_was_skipped.fget)


@pytest.mark.parametrize(
    ("kind", "owner", "name"),
    [
        *(("Trainer", transformers.Trainer, name) for name in ON_THE_CLASS),
        *(("GRPOTrainer", trl.GRPOTrainer, seam.value) for seam in seams.RL_SEAMS),
    ],
)
def test_a_release_without_one_is_refused_at_once(kind, owner, name, monkeypatch):
    monkeypatch.delattr(owner, name)
    with pytest.raises(
        contract.UnsupportedRelease, match=rf"transformers \d.*{name} not found.*ROBUST_TRAINER_ENABLED=0"
    ):
        kit.make(kind)
    assert kit.make(kind, guard={"enabled": False}).incidents == []


def test_a_loop_that_bypasses_the_seams_is_not_guarded_in_silence():
    class Bypassing(kit.trainer_class("Trainer")):
        def get_batch_samples(self, *args):
            vars(self).pop("training_step", None)
            return super().get_batch_samples(*args)

    assert "unguarded" in kit.said(trained(cls=Bypassing))[0].message


@pytest.mark.parametrize(("release", "lines"), [("1.20.9", 0), ("1.9.0", 0), ("1.21.0.dev0", 1), ("2.0.0", 1)])
def test_a_newer_release_is_accepted_and_said_once_to_be_untested(release, lines, monkeypatch, caplog):
    monkeypatch.setattr(releases, "installed", lambda: releases.TESTED_STACKS[0] | {"trl": release})
    contract.say_if_untested.cache_clear()
    assert [kit.said(trained()) for _ in range(2)] == [[], []]
    assert caplog.text.count(f"untested, because it has trl {release}") == lines


def test_no_dependency_has_an_upper_bound():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert {each.operator for line in project["dependencies"] for each in Requirement(line).specifier} == {">="}
