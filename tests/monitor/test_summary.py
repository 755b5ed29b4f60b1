"""The lines with which `train()` ends, in real runs."""

import logging
import os
import signal
import sys
from pathlib import Path

import pytest

import kit
from kit.faults import On, poisoned, trained
from robust_trainer.incidents import finding
from tests.report.folders import call, report

COMMAND = "Full report: robust-trainer report out"


def logged(caplog):
    return [record.getMessage() for record in caplog.records if COMMAND in record.getMessage()]


def test_a_healthy_run_ends_on_stderr_with_the_verdict_of_the_report(capsys, caplog):
    trained(max_steps=12)
    out, err = capsys.readouterr()
    assert f"robust_trainer: {call('out')[1].splitlines()[0]}\n  {COMMAND}\n" in err
    assert err.count(COMMAND) == 1 and COMMAND not in out and not logged(caplog)


@pytest.mark.stackless
def test_a_silenced_logger_and_a_missing_stderr_get_nothing(capsys, caplog, monkeypatch):
    with caplog.at_level(logging.ERROR, "robust_trainer"):
        trained(max_steps=1)
    monkeypatch.setattr(sys, "stderr", None)
    trained(max_steps=1)
    assert COMMAND not in "".join(capsys.readouterr())


@pytest.mark.stackless
def test_it_lists_only_this_runs_mends_and_warnings_and_quotes_no_row(capsys, caplog):
    def speak(**_):
        if not said:
            said.append(True)
            trainer._guard_session.context.journal.record(
                finding("loss_misscaled", "too large.").as_mended("done."),
                finding("scores", 'it always says "secret".', step=4, outcome="learned"),
            )

    said = []
    trainer = kit.make(cls=poisoned("Trainer", {2}), init={"callbacks": [On(train_end=speak)]})
    trainer.train()
    assert logged(caplog)[0].split("\n  ") == [
        'robust_trainer: Learned: it always says "[left out]".',
        "Mended: loss_misscaled.",
        "Needs attention: step_skipped x1.",
        COMMAND,
    ]
    assert COMMAND not in capsys.readouterr().err
    trainer.train()
    assert "Mended" not in "".join([*logged(caplog)[1:], capsys.readouterr().err])


@pytest.mark.stackless
def test_an_exception_is_raised_after_one_summary(caplog):
    with pytest.raises(ZeroDivisionError):
        trained(callbacks=[On(step_end=lambda **_: 1 / 0)])
    [summary] = logged(caplog)
    assert "Cannot tell: the run has not finished" in summary and "run_crashed x1" in summary
    assert report()["figures"].startswith("the run has not finished")


@pytest.mark.stackless
def test_a_signal_whose_handler_exits_gets_one_summary(caplog):
    before = signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    try:
        with pytest.raises(SystemExit):
            trained(callbacks=[On(step_end=lambda **_: os.kill(os.getpid(), signal.SIGTERM))])
    finally:
        signal.signal(signal.SIGTERM, before)
    [summary] = logged(caplog)
    assert "Cannot tell: the run has not finished" in summary and "interrupted x1" in summary


@pytest.mark.stackless
def test_a_log_that_cannot_be_read_does_not_break_the_run():
    spoil = On(train_end=lambda **_: trainer.state.log_history.append({"loss": "1,5"}))
    trainer = kit.make(max_steps=1, init={"callbacks": [spoil]})
    assert trainer.train().global_step == 1


def test_a_tie_that_ships_an_early_model():
    def run(**settings):
        rows = kit.dataset("Trainer", 4)
        init = {"eval_dataset": rows, "compute_metrics": lambda _: {"accuracy": 0.0}}
        usual = {"eval_strategy": "steps", "eval_steps": 4, "save_strategy": "steps", "save_steps": 4, "max_steps": 12}
        usual |= {"load_best_model_at_end": True, "metric_for_best_model": "accuracy", "learning_rate": 3e-2}
        return trained(data=rows, init=init, guard={"severity": {"eval_overlap": "ignore"}}, **usual | settings)

    tied = run()
    [warning] = kit.incidents(tied, "best_model_wrong")
    assert (warning.severity, warning.details["kept_step"], warning.details["better_step"]) == ("warning", 4, 12)
    assert (report()["shipped_step"], report()["learned"]) == (4, False)

    assert 'Set metric_for_best_model="eval_loss" and greater_is_better=False' in warning.message
    mended = run(output_dir="mended", metric_for_best_model="eval_loss", greater_is_better=False)
    assert kit.alarms(mended) == [] and Path(mended.state.best_model_checkpoint).name == "checkpoint-12"
    assert mended.state.log_history[-1]["train_loss"] == tied.state.log_history[-1]["train_loss"]

    assert kit.alarms(run(output_dir="last", load_best_model_at_end=False)) == []
    assert report("last")["verdict"] == "healthy"
