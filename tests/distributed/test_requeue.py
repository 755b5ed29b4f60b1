"""Automatic resumes, exact resumes and saves by the clock, on two ranks."""

import signal
from pathlib import Path

import pytest
import torch
import transformers

import kit
from kit import ranks
from kit.faults import On, stream, upstream_logs
from kit.mishaps import RARELY, at, first_step, saved_steps, sender
from kit.ranks import FSDP, gathered, on_two_ranks, rank, shards, trained
from tests.checkpoints.test_exact import BY_LENGTH, masking
from tests.launch.processes import PYTHON, call

pytestmark = [pytest.mark.distributed, pytest.mark.skipif(torch.cuda.is_available(), reason="runs on CPU ranks")]
JOB = {"max_steps": 8, "save_strategy": "steps", "save_steps": 3}


@pytest.mark.stackless
@pytest.mark.parametrize("engine", ["ddp", "fsdp2"])
def test_torchrun_finishes_a_job_in_which_one_rank_is_killed(engine):
    options = f"--nproc_per_node 2 --max-restarts 1 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:{ranks.free_port()}"
    script = Path(__file__).with_name("requeued_job.py")
    launcher = [*PYTHON, "-m", "torch.distributed.run", *options.split(), "--local-addr", "127.0.0.1"]
    result = call(*launcher, script, engine, "1", TORCH_DISABLE_SHARE_RDZV_TCP_STORE="1")
    assert result.returncode == 0, result.stderr[-3000:]
    for found in (torch.load(f"result-{each}.pt") for each in range(2)):
        assert found["began"] >= 4 and found["restarts"] == 1 and found["is_unbroken_run"]


def scaled(outputs, labels, num_items_in_batch):
    return transformers.loss.loss_utils.ForCausalLMLoss(outputs.logits, labels, 64, num_items_in_batch)


@pytest.mark.parametrize(
    ("engine", "kind", "init"),
    [
        ("ddp", "GRPOTrainer", {}),
        ("ddp", "Trainer", {"compute_loss_func": scaled}),
        ("fsdp2", "SFTTrainer", {}),
        ("zero2", "Trainer", {}),
        ("zero3", "Trainer", {}),
    ],
)
def test_the_same_script_goes_on_after_sigterm(engine, kind, init):
    def first(_):
        trained(engine, kind, init=init, callbacks=[at("step_begin", 4, sender())], **JOB)

    def second(_):
        ours = trained(engine, kind, init=init, **JOB)
        assert [each.step for each in kit.incidents(ours, "resumed")] == [4], ours.incidents
        assert kit.same(shards(ours), shards(trained(engine, kind, init=init, stock=True, output_dir="stock", **JOB)))

    assert ranks.launch(first) == [-signal.SIGTERM] * 2
    ranks.run(second)


def test_an_exception_on_one_rank_is_no_ending_from_outside():
    def first(_):
        trained("ddp", callbacks=[at("step_begin", 4, lambda: rank() and 1 / 0)], **JOB)

    def second(_):
        trainer = ranks.make("ddp", **JOB)
        began = first_step(trainer)
        trainer.train()
        assert began == [0] and "an exception" in kit.incidents(trainer, "earlier_attempt")[0].message

    assert any(ranks.launch(first))
    ranks.run(second)


SETTINGS = {
    "by length": lambda: {"kind": "SFTTrainer", "data": kit.dataset("SFTTrainer", 32)} | BY_LENGTH,
    "a collator that draws": lambda: {"init": {"data_collator": masking}},
    "a stream": lambda: {"data": stream(kit.dataset("Trainer", 32))},
}


@on_two_ranks
def test_a_resume_in_a_later_epoch_is_exact():
    for name, settings in SETTINGS.items():
        whole = trained("ddp", max_steps=10, save_strategy="steps", save_steps=6, output_dir=name, **settings())
        torch.distributed.barrier()
        resumed = trained("ddp", max_steps=10, resume=f"{name}/checkpoint-6", **settings())
        assert kit.same(shards(whole), shards(resumed)), name


@pytest.mark.parametrize("engine", ["ddp", *FSDP, "zero2"])
@on_two_ranks
def test_all_ranks_save_when_the_clock_or_the_signal_of_one_asks(engine):
    seen = []
    watch = On(step_end=lambda **_: seen.extend(saved_steps()))
    asking = at("step_begin", 4, lambda: rank() and sender(signal.SIGUSR1)())
    check = at("step_end", 7, lambda: seen.append(len(list(Path("out/checkpoint-5").glob("rng_state_*")))))
    ours = trained(engine, callbacks=[asking, watch, check], **RARELY)
    stock = trained(engine, stock=True, output_dir="stock", **RARELY)
    assert gathered(set(seen)) == [{5, 2}] * 2 and saved_steps() == [12]
    assert kit.same(shards(ours), shards(stock)) and upstream_logs(ours) == upstream_logs(stock)


@on_two_ranks
def test_a_save_by_the_clock_may_fail_on_one_rank():
    trainer = ranks.make("ddp", guard={"save_seconds": 1e-9}, **RARELY | {"max_steps": 3})
    write = trainer._save_optimizer_and_scheduler
    trainer._save_optimizer_and_scheduler = lambda folder: (
        write(folder) if rank() or "-3" in folder else Path("a/b").touch()
    )
    trainer.train()
    assert saved_steps() == [3] and "FileNotFoundError" in kit.incidents(trainer, "check_skipped")[-1].message
