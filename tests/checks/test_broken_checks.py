"""A check that raises shows, and one that cannot judge a legitimate set-up steps aside quietly."""

import errno
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from datasets import Dataset
from PIL import Image

import kit
from kit.faults import trained
from robust_trainer import Check, TrainingFault
from robust_trainer.checks.machine.device import Device
from robust_trainer.incidents import finding
from robust_trainer.launch.check_only import vet

ROOT = Path(__file__).parents[2]


def raising(error):
    def hook(*_):
        raise error

    return hook


def own_check(error, hook="before_training"):
    return type("Mine", (Check,), {hook: raising(error)})()


def skips(incidents):
    return [(each.severity, each.details["broken"]) for each in incidents if each.code == "check_skipped"]


@pytest.mark.stackless
@pytest.mark.breaks_a_check
@pytest.mark.parametrize("strict", [False, True])
def test_a_broken_built_in_check_is_printed_and_never_stops_the_run(strict, monkeypatch, caplog):
    monkeypatch.setattr(Device, "before_wrapping", raising(KeyError("a bug")))
    trainer = kit.make(guard={"strict": strict})
    assert skips(trainer.check()) == [("warning", True)]
    assert trainer.train().global_step == 4
    assert skips(trainer.incidents) == [("warning", True)]
    assert "The self-check broke, and did not run: KeyError: 'a bug'" in caplog.text
    assert "in hook" in kit.incidents(trainer, "check_skipped")[0].details["traceback"]


@pytest.mark.stackless
@pytest.mark.breaks_a_check
@pytest.mark.parametrize("hook", ["before_training", "on_step", "state_dict"])
@pytest.mark.parametrize("error", [KeyError, NotImplementedError, FileNotFoundError])
def test_under_strict_a_broken_check_of_the_users_stops_the_run(hook, error):
    with pytest.raises(TrainingFault, match="Mine broke"):
        trained(checks=[own_check(error(), hook)], guard={"strict": True}, save_strategy="steps", save_steps=2)


@pytest.mark.stackless
@pytest.mark.breaks_a_check
@pytest.mark.parametrize(("strict", "severity"), [(False, "warning"), (True, "error")])
def test_a_preview_does_not_pass_with_a_broken_check(strict, severity, capsys):
    trainer = kit.make(checks=[own_check(KeyError())], guard={"strict": strict})
    assert skips(trainer.check()) == [(severity, True)]
    assert vet(trainer) == 1
    assert "Check failed: check_skipped." in capsys.readouterr().out


@pytest.mark.stackless
@pytest.mark.parametrize(
    "error",
    [
        OSError(errno.ESTALE, "Stale file handle"),
        NotImplementedError("no kernel for this backend"),
        torch.OutOfMemoryError("no room"),
    ],
    ids=lambda error: type(error).__name__,
)
def test_a_limit_of_the_machine_is_no_broken_check(error, monkeypatch, caplog):
    monkeypatch.setattr(Device, "before_wrapping", raising(error))
    assert skips(trained(guard={"strict": True}).incidents) == [("info", False)]
    assert "robust_trainer" not in caplog.text


def test_a_collator_that_only_works_in_training():
    def collate(rows):
        assert trainer.is_in_train
        return transformers.default_data_collator(rows)

    trainer = kit.make(init={"data_collator": collate})
    found = trainer.check()
    assert set(skips(found)) == {("info", False)}
    assert any("outside training (AssertionError" in each.message for each in found)


@pytest.mark.parametrize("kind_of_data", [list, lambda rows: stream_of(rows)], ids=["list", "stream"])
@pytest.mark.parametrize("extra", [Image.new("L", (2, 2)), object(), [1, "a"], {1: 2}, 2**70], ids=range(5))
def test_rows_may_hold_any_object(extra, kind_of_data):
    def collate(rows):
        return transformers.default_data_collator([{key: row[key] for key in ("input_ids", "labels")} for row in rows])

    rows = [row | {"extra": extra} for row in kit.dataset("Trainer")]
    trainer = kit.make(data=kind_of_data(rows), init={"data_collator": collate}, remove_unused_columns=False)
    assert [each.code for each in trainer.check() if each.severity != "info"] == []
    trainer.train()
    assert kit.alarms(trainer) == []


class OwnConfig(transformers.PretrainedConfig):
    model_type = "own"


class OwnForCausalLM(transformers.PreTrainedModel):
    config_class = OwnConfig

    def __init__(self):
        super().__init__(OwnConfig())
        self.table = torch.nn.Parameter(torch.eye(64))
        self.post_init()

    def forward(self, input_ids, labels, position_ids=None, attention_mask=None):
        return {"loss": torch.nn.functional.cross_entropy(self.table[input_ids].flatten(0, 1), labels.flatten())}


def packed_rows_for_an_unknown_model():
    rows = kit.dataset("Trainer").map(lambda _: {"position_ids": [0, 1, 2, 3, 0, 1, 2, 3, 4]})
    return kit.make(model=OwnForCausalLM(), data=rows)


def rows_that_only_the_collator_understands():
    stored = kit.dataset("Trainer").to_list()
    rows = [{**row, 0: number, "text": {(1, 2): 3}} for number, row in enumerate(stored)]
    rows[-1]["input_ids"] = 7

    def collate(batch):
        return transformers.default_data_collator([stored[row[0]] for row in batch])

    return kit.make(data=rows, init={"data_collator": collate}, remove_unused_columns=False)


def messages_that_only_the_template_understands():
    tokenizer = kit.tokenizer()
    tokenizer.chat_template = "{% for m in messages %}{{ m.content.words }} {% endfor %}</s>"
    chats = [
        [{"role": role, "content": {"words": text}} for role in ("user", "assistant")] for text in kit.sentences(16)
    ]
    return kit.make("SFTTrainer", data=Dataset.from_dict({"messages": chats}), init={"processing_class": tokenizer})


def evaluation_sets_in_a_list():
    return kit.make(init={"eval_dataset": [kit.dataset("Trainer", seed=1)]})


@pytest.mark.parametrize(
    "build",
    [
        packed_rows_for_an_unknown_model,
        rows_that_only_the_collator_understands,
        messages_that_only_the_template_understands,
        evaluation_sets_in_a_list,
    ],
)
def test_an_unusual_set_up_breaks_no_check(build):
    trainer = build()
    assert trainer.train().global_step == 4
    assert kit.alarms(trainer) == []


def stream_of(rows):
    return type("Rows", (torch.utils.data.IterableDataset,), {"__iter__": lambda _: iter(rows)})()


INNER_TESTS = """
import os
from pathlib import Path

import pytest

from robust_trainer.messages.check_skipped import check_skipped

def test_here():
    check_skipped("Here", KeyError())

def test_forked():
    if not (child := os.fork()):
        check_skipped("Forked", KeyError())
        os._exit(0)
    os.waitpid(child, 0)

def test_launched():
    Path("incidents.jsonl").write_text('{"details": {"check": "Launched", "broken": true, "traceback": ""}}')

def test_stepping_aside():
    check_skipped("Aside", "it is a stream")

@pytest.mark.breaks_a_check
def test_on_purpose():
    check_skipped("On purpose", KeyError())
"""


@pytest.mark.stackless
def test_a_check_that_raises_fails_its_test():
    Path("conftest.py").write_text((ROOT / "tests/conftest.py").read_text())
    Path("test_inner.py").write_text(INNER_TESTS)
    environment = os.environ | {"PYTHONPATH": str(ROOT), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": ""}
    run = subprocess.run([sys.executable, "-m", "pytest", "-q"], env=environment, capture_output=True, text=True)
    assert "3 failed, 2 passed" in run.stdout
    assert all(f"{name} raised" in run.stdout for name in ("Here", "Forked", "Launched"))


@pytest.mark.breaks_a_check
def test_the_suite_notices_a_built_in_check_that_goes_round_run_finding(monkeypatch):
    monkeypatch.setattr(Device, "before_wrapping", lambda *_: [finding("device_mismatch", "made elsewhere")])
    (incident,) = (each for each in kit.make().check() if each.details.get("check") == Device.name)
    assert "device_mismatch without run.finding" in incident.message
