import errno
import multiprocessing
import os
import resource
import signal
import sys
from pathlib import Path

import pytest
import torch
from transformers import EarlyStoppingCallback

import kit
from kit.faults import On, break_weights_at, stop_at, trained
from robust_trainer.upstream.transformers import layout

SAVING = {"save_strategy": "steps", "save_steps": 2, "max_steps": 6, "save_total_limit": 1}


def names(folder="out"):
    return [path.name for path in layout.checkpoints(Path(folder))]


def in_process(function):
    """Runs `function` in a real process of its own, forked so that it need not import the libraries again."""
    process = multiprocessing.get_context("fork").Process(target=function)
    process.start()
    process.join(120)
    process.kill()
    return process.exitcode


def job(folder, callbacks=()):
    resume = bool(names(folder))
    return trained(
        model=kit.causal_lm(attention_dropout=0.1), output_dir=folder, resume=resume, callbacks=callbacks, **SAVING
    )


def during_second_save(start, end=lambda: None):
    return On(
        step_end=lambda state, **_: state.global_step == 4 and start(),
        save=lambda state, **_: state.global_step == 4 and end(),
    )


@pytest.mark.skipif(torch.cuda.is_available(), reason="a process that has used CUDA cannot fork")
class TestKills:
    @pytest.fixture
    def expected(self):
        return kit.weights(job("whole"))

    def test_a_kill_before_any_file_operation_of_a_save_loses_nothing(self, expected):
        def run(folder, point):
            left = []

            def count(event, args):
                if (
                    left
                    and event in ("open", "os.mkdir", "os.remove", "os.rmdir", "os.rename")
                    and "/site-packages/" not in str(args[0])
                ):
                    left[0] -= 1
                    if left[0] < 0:
                        os.kill(os.getpid(), signal.SIGKILL)

            sys.addaudithook(count)
            job(folder, [during_second_save(lambda: left.append(point), left.clear)])

        resumed_from = []
        for point in range(0, 200, 2):
            folder = f"killed-{point}"
            if (code := in_process(lambda: run(folder, point))) == 0:  # noqa: B023
                break
            assert code == -signal.SIGKILL
            resumed = job(folder)
            assert kit.same(kit.weights(resumed), expected), point
            resumed_from.append(bool(kit.alarms(resumed)))
        assert code == 0 and len(resumed_from) > 10
        assert set(resumed_from) == {True, False}

    @pytest.mark.parametrize("limit", [1, 2_000, 20_000, 50_000])
    @pytest.mark.parametrize("killed", [True, False], ids=["killed", "disk full"])
    def test_a_file_that_is_cut_in_the_middle_loses_nothing(self, expected, limit, killed):
        def cap_file_size():
            signal.signal(signal.SIGXFSZ, signal.SIG_DFL if killed else signal.SIG_IGN)
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))

        def run():
            sys.stdout = sys.stderr = open(os.devnull, "w")  # noqa: SIM115
            job("out", [during_second_save(cap_file_size)])

        assert in_process(run) == (-signal.SIGXFSZ if killed else 1)
        assert layout.defect(Path("out/checkpoint-2")) is None
        assert kit.same(kit.weights(job("out")), expected)


def test_a_folder_that_cannot_be_written_loses_no_checkpoint(monkeypatch):
    def read_only(*args, **kwargs):  # permissions do not bind root, as which CI may run
        raise OSError(errno.EROFS, "Read-only file system")

    with pytest.raises(OSError, match="Read-only"), monkeypatch.context() as patch:
        job("out", [during_second_save(lambda: patch.setattr(os, "mkdir", read_only))])
    assert names() == ["checkpoint-2"]
    assert layout.defect(Path("out/checkpoint-2")) is None


def test_an_overwritten_checkpoint_is_incomplete_until_it_is_whole_and_comes_back_if_that_fails(monkeypatch):
    def files():
        return {file: file.read_bytes() for file in Path("out").rglob("*") if "checkpoint-4" in str(file.parent)}

    def fail(*_):
        meanwhile.append(layout.defect(Path("out/checkpoint-4")))
        raise ZeroDivisionError

    trained(**SAVING | {"save_total_limit": None})
    before, meanwhile = files(), []
    with pytest.raises(ZeroDivisionError):
        trained(
            model=kit.causal_lm(seed=1),
            callbacks=[during_second_save(lambda: monkeypatch.setattr(torch, "save", fail))],
            **SAVING | {"save_total_limit": None},
        )
    assert meanwhile == ["trainer_state.json is missing"]
    assert files() == before


@pytest.mark.parametrize(("stock", "good"), [(True, ["checkpoint-6"]), (False, ["checkpoint-6", "checkpoint-4"])])
def test_an_incomplete_checkpoint_does_not_count_towards_the_limit(stock, good):
    wreck = On(step_end=lambda state, **_: state.global_step == 5 and Path("out/checkpoint-5").mkdir())
    trained(stock=stock, callbacks=[wreck], **SAVING | {"save_total_limit": 2})
    assert [name for name in names() if layout.defect(Path("out", name)) is None] == good


def test_a_non_finite_checkpoint_does_not_count_towards_the_limit():
    trained(stock=True, callbacks=[break_weights_at(3)], **SAVING | {"save_total_limit": None})
    trained(resume=True, callbacks=[stop_at(4)], **SAVING | {"save_total_limit": 2})
    assert names() == ["checkpoint-6", "checkpoint-4", "checkpoint-2"]


class Scripted(kit.trainer_class("Trainer")):
    """Its evaluation at step n has the losses `script[n - 1]`, one for each batch."""

    def prediction_step(self, model, inputs, *args, **kwargs):
        return torch.tensor(self.script[self.state.global_step - 1].pop()), None, None


def best_of(script, patience=9):
    best = {
        "eval_strategy": "steps",
        "eval_steps": 1,
        "save_strategy": "steps",
        "save_steps": 1,
        "load_best_model_at_end": True,
    }
    init = {"eval_dataset": kit.dataset("Trainer", 16), "callbacks": [EarlyStoppingCallback(patience)]}
    trainer = kit.make(cls=Scripted, init=init, max_steps=len(script), **best)
    trainer.script = script
    trainer.train()
    return trainer.state


def test_an_evaluation_that_lost_batches_is_never_best_and_resets_no_patience():
    nan = float("nan")
    state = best_of([[3.0, 3.0], [nan, 1.0], [nan, 0.5], [2.0, 2.0]], patience=2)
    assert (state.best_global_step, state.best_metric, state.global_step) == (1, 3.0, 3)
    assert best_of([[3.0, 3.0], [nan, 1.0], [2.0, 2.0]]).best_global_step == 3


def test_a_whole_evaluation_beats_one_that_lost_batches():
    state = best_of([[float("nan"), 1.0], [3.0, 3.0], [4.0, 4.0]])
    assert (state.best_global_step, state.best_metric) == (2, 3.0)
