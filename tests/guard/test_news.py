"""What the real clients of four trackers hear of a run, offline. `make test-trackers` has MLflow's and trackio's."""

import os
import signal
import time
from importlib.util import find_spec
from pathlib import Path

import pytest

import kit
from kit.faults import logged, poisoned, trained
from kit.mishaps import ends_once, forked

JOB = {"max_steps": 12, "save_strategy": "steps", "save_steps": 500}


def tensorboard():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    texts = []
    for file in Path().rglob("events.out.*"):
        events = EventAccumulator(str(file), size_guidance={"tensors": 0}).Reload()
        tags = [tag for tag in events.Tags()["tensors"] if tag.startswith("robust_trainer/")]
        texts += [event.tensor_proto.string_val[0].decode() for tag in tags for event in events.Tensors(tag)]
    return texts


def wandb():
    """The alerts. They are the only records in which a title is followed by the text."""
    records = b"".join(file.read_bytes() for file in Path().rglob("*.wandb")).decode(errors="replace")
    return [each[:700] for each in records.split("robust_trainer: ")[1:]]


def mlflow():
    import mlflow

    runs = mlflow.MlflowClient().search_runs(["0"])
    assert sorted(run.info.status for run in runs) == ["FINISHED", "KILLED"]
    return [text for run in runs for name, text in run.data.tags.items() if name.startswith("robust_trainer.")]


def trackio():
    import sqlite3

    (file,) = Path("trackio").glob("*.db")
    return [text for (text,) in sqlite3.connect(file).execute("select text from alerts")]


@pytest.mark.parametrize("heard_by", [tensorboard, wandb, mlflow, trackio], ids=lambda reader: reader.__name__)
def test_the_tracker_hears_the_whole_story_and_no_row(heard_by, monkeypatch):
    name = heard_by.__name__
    if not find_spec(name):
        pytest.skip(f"needs {name}")
    folders = {"WANDB_DIR": ".", "WANDB_CACHE_DIR": "cache", "WANDB_CONFIG_DIR": "config", "TRACKIO_DIR": "trackio"}
    for variable, folder in folders.items():
        monkeypatch.setenv(variable, os.path.abspath(folder))
    monkeypatch.setenv("WANDB_CONSOLE", "off")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{os.path.abspath('mlflow.db')}")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")

    def attempt():
        settings = {"cls": poisoned("SFTTrainer", {3}), "data": kit.dataset("SFTTrainer", 16), "report_to": [name]}
        trainer = trained("SFTTrainer", callbacks=[ends_once(6)], **JOB, **settings)
        if name == "wandb":
            __import__(name).finish()  # as its exit handler would, which a forked process does not run
        assert trainer.state.global_step == 12

    assert [forked(attempt), forked(attempt)] == [-signal.SIGTERM, 0]
    heard = "\n".join(heard_by())
    for words in ("[step_skipped] step 3", "SIGTERM ended the run", "goes on from out/checkpoint-6", "Full report"):
        assert words in heard
    assert not any(row in heard for row in kit.dataset("SFTTrainer", 16)["text"])


def test_a_mend_and_a_warning_from_before_the_first_step_arrive():
    model = kit.causal_lm()
    trained(model=model, learning_rate=0.0, report_to=["tensorboard"], warmup_steps=500, **JOB)
    stopped = {"resume_from_checkpoint": "out/checkpoint-12", "max_steps": 14, "report_to": ["tensorboard"]}
    trained(model=kit.causal_lm(seed=1), **JOB | stopped)
    heard = "\n".join(tensorboard())
    assert "[weights_unchanged]" in heard and "Mended:" in heard


def test_an_exception_arrives_without_its_text():
    def collate(rows):
        raise KeyError("a private row")

    with pytest.raises(KeyError):
        trained(report_to=["tensorboard"], init={"data_collator": collate})
    (text,) = [each for each in tensorboard() if "[run_crashed]" in each]
    assert "KeyError" in text and "private" not in text


def test_a_tracker_that_is_down_does_not_hold_up_a_step(monkeypatch):
    from robust_trainer.upstream.transformers import tracker_runs

    def tell(self, story):
        while not Path("trained").exists():
            time.sleep(0.01)
        raise ConnectionError

    monkeypatch.setattr(tracker_runs._TensorBoard, "tell", tell)
    done = kit.faults.On(step_end=lambda state, **_: state.global_step == 4 and Path("trained").touch())
    trainer = trained(cls=poisoned("Trainer", {1}), report_to=["tensorboard"], callbacks=[done])
    assert kit.alarms(trainer) == ["step_skipped"]


def test_the_counters_are_there_from_the_first_log():
    trainer = trained(cls=poisoned("Trainer", {3}))
    assert logged(trainer, "skipped_steps") == logged(trainer, "guard_warnings") == [0, 0, 1, 1, 1]
    assert logged(trainer, "guard_errors") == [0] * 5
