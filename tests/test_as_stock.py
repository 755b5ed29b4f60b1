"""What a user sees of a guarded run, and what leaves the machine, is as under stock."""

import logging
from concurrent.futures import Future
from pathlib import Path

import pytest
from huggingface_hub.utils import filter_repo_objects

import kit
from kit.faults import poisoned, trained
from kit.hub import route_uploads
from robust_trainer import cli


@pytest.fixture
def uploads(monkeypatch):
    """The files of each upload, by name. Nothing is sent."""
    sent = []

    def upload(*_, folder_path, ignore_patterns=None, **__):
        names = [file.relative_to(folder_path).as_posix() for file in Path(folder_path).rglob("*") if file.is_file()]
        kept = filter_repo_objects(names, ignore_patterns=ignore_patterns)
        sent.append({name: Path(folder_path, name).read_bytes() for name in kept})
        done = Future()
        done.set_result(None)
        return done

    route_uploads(monkeypatch, upload)
    return sent


@pytest.mark.parametrize("strategy", ["every_save", "all_checkpoints", "end"])
def test_no_row_is_uploaded_during_a_run_or_after_it(uploads, strategy):
    settings = {"push_to_hub": True, "hub_strategy": strategy, "save_strategy": "steps", "save_steps": 2}
    trainer = trained("SFTTrainer", cls=poisoned("SFTTrainer", {1}), **settings)
    trainer.push_to_hub()
    Path("out/trial").mkdir()
    Path("out/trial/incidents.jsonl").write_bytes(Path("out/incidents.jsonl").read_bytes())
    kit.make(push_to_hub=True).save_model()

    sample = kit.incidents(trainer, "step_skipped")[0].details["samples"][0].encode()
    assert sample in Path("out/incidents.jsonl").read_bytes()
    assert len(uploads) >= 2 and all("model.safetensors" in files for files in uploads)
    assert [name for files in uploads for name, content in files.items() if sample in content] == []
    assert not any(name.startswith("checkpoint-") for files in uploads for name in files)


@pytest.mark.stackless
def test_a_page_of_the_report_is_not_uploaded_and_the_users_own_page_is(uploads):
    trainer = trained("SFTTrainer", cls=poisoned("SFTTrainer", {1}), push_to_hub=True)
    for page in ("out/report.html", "out/notes/run [1].htm"):
        cli.main(["report", "out", "--html", page])
        assert kit.incidents(trainer, "step_skipped")[0].details["samples"][0][:10] in Path(page).read_text()
    Path("out/index.html").write_text("<!doctype html><title>My model</title>")
    trainer.push_to_hub()
    assert [name for name in uploads[-1] if ".htm" in name] == ["index.html"]


def test_the_notebooks_table_has_stocks_columns(monkeypatch):
    from transformers.utils import notebook

    def columns(stock):
        lines = []
        monkeypatch.setattr(notebook.NotebookProgressBar, "display", lambda _: None)
        monkeypatch.setattr(notebook.NotebookTrainingTracker, "display", lambda _: None)
        monkeypatch.setattr(notebook.NotebookTrainingTracker, "write_line", lambda _, line: lines.append(list(line)))
        init = {"eval_dataset": kit.dataset("Trainer", 8), "callbacks": [notebook.NotebookProgressCallback()]}
        trainer = trained(
            stock=stock, cls=None if stock else poisoned("Trainer", {1}), init=init, eval_strategy="steps", eval_steps=2
        )
        return lines, trainer

    (theirs, _), (ours, trainer) = columns(True), columns(False)
    assert ours == theirs and len(ours) == 2
    assert any("eval_frac_non_finite_loss" in entry for entry in trainer.state.log_history)


def test_the_loss_is_the_last_key_that_ends_in_loss():
    metrics = kit.make().evaluate(kit.dataset("Trainer", 8))
    assert [key for key in metrics if key.endswith("_loss")] == ["eval_frac_non_finite_loss", "eval_loss"]


@pytest.mark.parametrize("stock", [True, False])
def test_a_missing_checkpoint_is_refused_in_stocks_words(stock):
    with pytest.raises(ValueError, match="Can't find a valid checkpoint at nowhere"):
        trained(stock=stock, resume="nowhere")


@pytest.mark.parametrize(
    ("guard", "settings"),
    [
        ({"max_rollbacks": 1}, {}),
        ({"max_rollbacks": 1}, {"save_strategy": "steps", "save_only_model": True}),
        ({"max_rollbacks": 1, "severity": {"setting_ineffective": "ignore"}}, {}),
        ({"severity": {"nobodys_code": "info"}}, {}),
    ],
)
def test_check_refuses_what_train_refuses(guard, settings):
    trainer = kit.make(guard=guard, **settings)
    (incident,) = kit.said(trainer.check())
    with pytest.raises(ValueError) as raised:
        trainer.train()
    assert (incident.code, incident.severity, incident.message) == ("setting_ineffective", "error", str(raised.value))


def test_check_passes_a_rollback_that_can_work():
    assert kit.said(kit.make(guard={"max_rollbacks": 1}, save_strategy="steps").check()) == []


def test_a_warning_is_printed_once_however_often_the_script_evaluates(caplog):
    trainer = kit.make()
    trainer.model.lm_head.weight.data[0, 0] = float("nan")
    with caplog.at_level(logging.WARNING, "robust_trainer"):
        for _ in range(3):
            trainer.evaluate(kit.dataset("Trainer", 4))
    assert len(kit.incidents(trainer, "non_finite_eval")) == 3
    assert caplog.text.count("[non_finite_eval]") == 1
