"""Signals, exceptions, memory and stalls on two ranks."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import psutil
import pytest
import torch
from transformers import TrainerState

import kit
from kit import ranks
from kit.faults import On, logged
from kit.mishaps import RARELY, at, saved_steps, sender, small_device
from kit.ranks import ENGINES, gathered, make, on_two_ranks, rank, shards, trained
from robust_trainer.checkpoints.state_file import Digest
from robust_trainer.upstream.versions import TRANSFORMERS_5
from tests.guard.test_stop import fail
from tests.launch.processes import environment
from tests.report.folders import report
from tests.step.test_oom_split import SGD, assert_close

pytestmark = [pytest.mark.distributed, pytest.mark.skipif(torch.cuda.is_available(), reason="runs on CPU ranks")]
KILLED = [-signal.SIGTERM] * 2


def on_rank(number, action):
    return lambda: rank() == number and action()


def assert_resumes_exactly(engine, **settings):
    """The same weights as an unbroken run."""

    def job(_):
        step = saved_steps()[-1]
        resumed = shards(trained(engine, resume=True, **RARELY | settings))
        stock = RARELY | settings | {"stock": True, "output_dir": "stock", "save_steps": step}
        expected = trained(engine, **stock)
        if not TRANSFORMERS_5 and engine == "fsdp1":  # where no resume is exact
            expected = trained(engine, resume=f"stock/checkpoint-{step}", **stock)
        assert kit.same(resumed, shards(expected))

    ranks.run(job)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(("who", "event", "saved"), [(1, "step_begin", 3), (0, "step_end", 3)])
def test_all_ranks_save_the_same_step_if_one_is_signalled(engine, who, event, saved):
    callbacks = [at(event, 2, on_rank(who, sender()))]
    assert ranks.launch(lambda _: trained(engine, callbacks=callbacks, **RARELY)) == KILLED
    said = report()
    assert (saved_steps(), said["status"]) == ([saved], "interrupted")
    assert [each["count"] for each in said["findings"] if each["code"] == "interrupted"] == [1]
    assert_resumes_exactly(engine)


@pytest.mark.parametrize("engine", ENGINES)
def test_ranks_that_are_all_signalled_do_not_wait_for_the_step(engine):
    settings = {"gradient_accumulation_steps": 2}
    callbacks = [at("substep_end", 1, sender())]
    assert ranks.launch(lambda _: trained(engine, callbacks=callbacks, **RARELY, **settings)) == KILLED
    assert (saved_steps(), report()["status"]) == ([1], "interrupted")
    assert_resumes_exactly(engine, **settings)


@pytest.mark.parametrize("kind", ["Trainer", "SFTTrainer"], ids=["free", "in lockstep"])
def test_a_rank_that_hears_a_micro_batch_later_is_caught_up_with(kind):
    def signal_after(micro_batches):
        seen = []

        def count(state, **_):
            seen.extend([1] * (state.global_step == 1))
            if len(seen) == micro_batches:
                sender()()

        return On(substep_end=count)

    def job(number):
        settings = {"gradient_accumulation_steps": 6, "data": kit.dataset(kind, 160)}
        trained("ddp", kind, callbacks=[signal_after(1 + number)], **RARELY, **settings)

    assert (ranks.launch(job), saved_steps()) == (KILLED, [1])


@pytest.mark.parametrize("engine", ["ddp", "fsdp2", "zero2"])
def test_ranks_stop_within_an_evaluation_and_make_up_for_it(engine):
    settings = {"eval_strategy": "steps", "eval_steps": 3, "per_device_eval_batch_size": 2, "save_steps": 3}
    settings["init"] = {"eval_dataset": kit.dataset("Trainer", 16, 1)}
    callbacks = [at("prediction_step", 3, sender()), at("evaluate", 3, Path("evaluated").touch)]
    assert ranks.launch(lambda _: trained(engine, callbacks=callbacks, **RARELY | settings)) == KILLED
    assert saved_steps() == [3] and not Path("evaluated").exists()

    def job(_):
        resumed = trained(engine, resume=True, **RARELY | settings)
        unbroken = trained(engine, stock=True, output_dir="stock", **RARELY | settings)
        assert logged(resumed, "eval_loss") == logged(unbroken, "eval_loss") and kit.alarms(resumed) == []

    ranks.run(job)
    assert saved_steps() == saved_steps("stock")


def test_a_callback_may_end_the_ranks_group_when_training_ends():
    def job(_):
        trained("ddp", callbacks=[On(train_end=lambda **_: torch.distributed.destroy_process_group())])
        os._exit(0)  # before the barrier with which the kit ends a job

    assert ranks.launch(job) == [0, 0]


@on_two_ranks
def test_on_a_shared_disk_one_rank_hashes_each_file():
    trained("ddp", **RARELY | {"max_steps": 2})
    torch.distributed.barrier()
    with mock.patch.object(Digest, "of", wraps=Digest.of) as hashing:
        trained("ddp", resume=True)
    hashed = [name for names in gathered([call.args[0].name for call in hashing.call_args_list]) for name in names]
    assert len(hashed) == len(set(hashed)) and {"model.safetensors", "rng_state_0.pth", "rng_state_1.pth"} <= {*hashed}


@pytest.mark.parametrize(("event", "step", "saved"), [("step_begin", 3, 4), ("prediction_step", 5, 5), ("save", 6, 7)])
def test_at_the_end_of_an_epoch_in_an_evaluation_and_in_a_save(event, step, saved):
    settings = {"eval_strategy": "steps", "eval_steps": 5, "init": {"eval_dataset": kit.dataset("Trainer", 8, 1)}}
    callbacks = [at(event, step, on_rank(1, sender()))]
    assert (
        ranks.launch(lambda _: trained("ddp", callbacks=callbacks, **RARELY | {"save_steps": 6}, **settings)) == KILLED
    )
    assert saved_steps()[-1] == saved
    assert_resumes_exactly("ddp", **settings)


@pytest.mark.parametrize(("engine", "target"), [("ddp", "launcher"), ("fsdp2", "everyone"), ("zero2", "launcher")])
def test_under_torchrun(engine, target):
    options = f"--nproc_per_node=2 --master_addr=127.0.0.1 --master_port={ranks.free_port()}".split()
    command = [sys.executable, "-m", "torch.distributed.run", *options, "-m", "tests.distributed.long_job", engine]
    with subprocess.Popen(command, env=environment()) as launcher:
        while launcher.poll() is None and not Path("under way").exists():
            time.sleep(0.05)
        for process in psutil.Process(launcher.pid).children() if target == "everyone" else ():
            process.terminate()
        launcher.terminate()
    said = report()
    assert said["status"] == "interrupted" and said["resume_from"].endswith(f"checkpoint-{said['last_step']}")


@pytest.mark.parametrize("engine", ["ddp", "fsdp2", "zero2"])
def test_an_exception_on_all_ranks_is_rescued_together(engine):
    assert ranks.launch(lambda _: trained(engine, callbacks=[at("step_begin", 3, fail)], **RARELY)) == [1, 1]
    assert (saved_steps(), report()["status"]) == ([3], "crashed")
    assert_resumes_exactly(engine)


@pytest.mark.parametrize(("engine", "who", "saved"), [("ddp", 0, [3]), ("ddp", 1, None), ("fsdp2", 0, [])])
def test_an_exception_on_one_rank_hangs_nobody(engine, who, saved):
    callbacks = [at("step_begin", 3, on_rank(who, fail))]
    codes = ranks.launch(lambda _: trained(engine, callbacks=callbacks, **RARELY))
    said = report()
    assert codes[who] == 1 and said["status"] == "crashed" and "the judge is away" in str(said["findings"])
    assert saved in (None, saved_steps())
    if saved:
        ranks.run(lambda _: trained(engine, resume=True, **RARELY))


def test_the_first_rank_saves_alone_after_a_best_step():
    best = {"eval_strategy": "steps", "eval_steps": 2, "save_steps": 2, "metric_for_best_model": "loss"}
    settings = RARELY | best | {"init": {"eval_dataset": kit.dataset("Trainer", 8, 1)}}
    ranks.launch(lambda _: trained("ddp", callbacks=[at("step_begin", 3, on_rank(0, fail))], **settings))
    state = TrainerState.load_from_json("out/checkpoint-3/trainer_state.json")
    assert (state.best_global_step, state.best_model_checkpoint) == (2, "out/checkpoint-2")


def short_of_memory(kind, phase, engine="ddp", micro_batches=range(99), **settings):
    trainer, calls = make(engine, kind, **SGD | settings), []

    def is_short():
        calls.append(trainer.state.global_step)
        is_due = trainer.state.global_step == 1 and calls.count(1) - 1 in micro_batches
        return rank() == 1 and is_due and torch.is_grad_enabled() | (phase == "backward")

    small_device(trainer.model, 24, phase, is_short)
    return trainer


@pytest.mark.parametrize("kind", kit.KINDS)
@on_two_ranks
def test_one_rank_splits_a_forward_pass(kind):
    trainer = short_of_memory(kind, "forward", gradient_accumulation_steps=2)
    trainer.train()
    assert set(kit.alarms(trainer)) == {"out_of_memory"}
    assert_close(trainer, trained("ddp", kind, stock=True, gradient_accumulation_steps=2, **SGD))


@on_two_ranks
def test_one_rank_splits_a_backward_pass_that_reduces_nothing():
    trainer = short_of_memory("SFTTrainer", "backward", micro_batches=[0], gradient_accumulation_steps=2)
    trainer.train()
    assert set(kit.alarms(trainer)) == {"out_of_memory"}
    assert_close(trainer, trained("ddp", "SFTTrainer", stock=True, gradient_accumulation_steps=2, **SGD))


@pytest.mark.parametrize(("engine", "phase", "reason"), [("ddp", "backward", "for ever"), ("fsdp2", "forward", "FSDP")])
def test_where_ranks_could_deadlock_it_is_not_split(engine, phase, reason):
    assert ranks.launch(lambda _: short_of_memory("Trainer", phase, engine).train())[1] == 1
    assert reason in str(report()["findings"])


@on_two_ranks
def test_one_rank_splits_an_evaluation():
    def loss(stock):
        model = small_device(kit.causal_lm(), 20, when=lambda: rank() == 1 and not stock)
        return make("ddp", stock=stock, model=model).evaluate(kit.dataset("Trainer"))["eval_loss"]

    assert loss(False) == pytest.approx(loss(True), rel=1e-5)


@pytest.mark.parametrize("who", [0, 1])
def test_the_report_names_the_rank_that_the_others_wait_for(who):
    def waits_for_a_judge():
        time.sleep(4)

    callbacks = [at("step_begin", 2, on_rank(who, waits_for_a_judge))]
    ranks.run(lambda _: trained("ddp", callbacks=callbacks, guard={"stall_seconds": 1.5}))
    [found] = [each for each in report()["findings"] if each["code"] == "stalled"]
    assert found["count"] == 2 and f"wait for rank {who}" in found["message"] and "a_judge" in found["message"]


@pytest.mark.parametrize("part", ["weight", "buffer", "both ranks"])
@on_two_ranks
def test_replicas_that_differ_by_one_bit(part):
    def nudge():
        tensor = trainer.model.model.rotary_emb.inv_freq if part == "buffer" else trainer.model.lm_head.weight
        tensor.data.view(torch.int32).view(-1)[1] ^= rank() == 1 or part == "both ranks"

    trainer = make("ddp", save_strategy="steps", save_steps=2)
    trainer.add_callback(at("step_end", 2, nudge))
    trainer.train()
    assert [each.details["tensors"] for each in kit.incidents(trainer, "replicas_diverged")] == [["lm_head.weight"]] * (
        part == "weight"
    )


@pytest.mark.parametrize("kind", ["SFTTrainer", "GRPOTrainer"])
@on_two_ranks
def test_a_rehearsal(kind):
    trainer = make("ddp", kind, init={"eval_dataset": kit.dataset(kind, 16, 1)})
    assert [each.code for each in kit.said(trainer.check(rehearse=True))] == ["rehearsal"]
    trainer.train()
    assert kit.same(shards(trainer), shards(trained("ddp", kind, stock=True)))


@on_two_ranks
def test_a_rehearsal_agrees_on_junk_though_a_reward_raises_on_one_rank():
    def brevity(completions, **_):
        if rank() == 1 and completions[0].startswith("the the"):
            raise ValueError("unreadable")
        return [-float(len(text.split())) for text in completions]

    found = kit.said(make("ddp", "GRPOTrainer", init={"reward_funcs": brevity}).check(rehearse=True))
    assert [each.code for each in found] == ["rehearsal", "reward_gameable", "check_skipped"]
