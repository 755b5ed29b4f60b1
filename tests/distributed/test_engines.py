import contextlib
import json
import math
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from accelerate.utils import DDPCommunicationHookType, DistributedDataParallelKwargs
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel

import kit
from kit import ranks
from kit.counters import Collectives
from kit.faults import On, logged, poisoned, stop_at, stream, upstream_logs, with_scaler
from kit.numbered import numbered, rows_read
from kit.ranks import ENGINES, ZERO, gathered, make, on_two_ranks, rank, shards, trained
from robust_trainer import Check, TrainingFault
from robust_trainer.upstream.torch.tensors import local
from robust_trainer.upstream.versions import at_least

pytestmark = [pytest.mark.distributed, pytest.mark.skipif(torch.cuda.is_available(), reason="runs on CPU ranks")]
SAVING = {"save_strategy": "steps", "save_steps": 2, "max_steps": 6}
REPLAYING = ["ddp", "fsdp2"]


def agreed(trainer):
    """The warnings and errors, once it is certain that both ranks hold the same incidents."""
    first, second = gathered(trainer.incidents)
    assert first == second
    return kit.alarms(trainer)


def break_shard(step, on_rank=1):
    def damage(state, model, **_):
        if state.global_step == step and rank() == on_rank:
            next(shard for weight in reversed(list(model.parameters())) if (shard := local(weight)).numel()).data.view(
                -1
            )[0] = math.nan

    return On(step_end=damage)


@pytest.mark.parametrize("engine", ENGINES)
@on_two_ranks
def test_a_healthy_run_is_bit_identical_and_quiet(engine):
    def run(stock):
        init = {"eval_dataset": kit.dataset("Trainer", 16, seed=1)}
        trainer = trained(
            engine, stock=stock, init=init, gradient_accumulation_steps=2, eval_strategy="steps", eval_steps=3, **SAVING
        )
        if engine in ranks.FSDP:  # with a sharded state dict, which older releases default to, no model is written
            trainer.accelerator.state.fsdp_plugin.set_state_dict_type("FULL_STATE_DICT")
        trainer.save_model()
        return trainer, shards(trainer), upstream_logs(trainer)

    (_, *stock), (trainer, *ours) = run(True), run(False)
    assert kit.same(stock, ours)
    assert agreed(trainer) == []
    unavailable = [each.details["check"] for each in kit.incidents(trainer, "check_skipped")]
    assert unavailable.count("Replay") == (engine not in REPLAYING)


@pytest.mark.parametrize(
    ("engine", "bf16"), [*((engine, False) for engine in ENGINES), ("zero0", True), ("zero2", True), ("zero3", True)]
)
@on_two_ranks
def test_a_fault_on_one_rank_is_skipped_on_both(engine, bf16):
    states = []
    watch = On(step_end=lambda **_: states.append([shards(trainer), trainer.lr_scheduler.last_epoch]))
    trainer = make(engine, cls=poisoned("Trainer", {2}, rank=1), init={"callbacks": [watch]}, bf16=bf16)
    assert trainer.train().metrics["skipped_steps"] == 1
    assert ranks.active_engine(trainer) == engine
    assert kit.same(states[0], states[1]) and not kit.same(states[1][0], states[2][0])
    assert all(shard.isfinite().all() for shard in shards(trainer))
    assert logged(trainer, "frac_non_finite_loss") == [0, 0.5, 0, 0]
    assert logged(trainer, "frac_non_finite_grad") == [0, 1, 0, 0]
    assert logged(trainer, "loss")[1] == pytest.approx(logged(trainer, "loss")[0], rel=0.1)
    assert agreed(trainer) == ["step_skipped"]
    assert kit.said(trainer)[-1].details["ranks"] == [1]
    assert Path("out/incidents.jsonl").read_text().count('"step_skipped"') == 1


@pytest.mark.parametrize("engine", ENGINES)
@on_two_ranks
def test_errors_are_raised_on_every_rank(engine):
    with pytest.raises(TrainingFault, match=r"skip_limit\] step 3"):
        trained(engine, cls=poisoned("Trainer", {2, 3}, rank=0), guard={"max_consecutive_skips": 2})
    with pytest.raises(TrainingFault, match=r"non_finite_weights\] step 4") as raised:
        trained(engine, callbacks=[break_shard(4)], **SAVING)
    assert raised.value.incident.details["ranks"] == [1]
    assert not Path("out/checkpoint-4").exists()


@pytest.mark.parametrize("engine", ENGINES)
@on_two_ranks
def test_save_model_writes_no_bad_weights(engine):
    trainer = trained(engine)
    break_shard(4, on_rank=0).on_step_end(None, trainer.state, None, model=trainer.model)
    with contextlib.suppress(TrainingFault):
        trainer.save_model("final")
    dist.barrier()
    assert not list(Path().glob("final/*.safetensors"))


@pytest.mark.parametrize("engine", ENGINES)
@on_two_ranks
def test_weights_that_do_not_move_are_reported(engine):
    assert agreed(trained(engine, learning_rate=0.0)) == ["weights_unchanged"]
    assert agreed(trained(engine, learning_rate=1e-6, bf16=True)) == []


@pytest.mark.parametrize("engine", ENGINES)
def test_a_killed_job_resumes_bit_identically(engine):
    def job(folder, callbacks=(), **settings):
        model = kit.causal_lm(attention_dropout=0.1)
        return trained(engine, model=model, output_dir=folder, callbacks=callbacks, **SAVING, **settings)

    def kill_in_the_second_save(state, **_):
        if state.global_step == 4 and rank() == 0:
            sys.addaudithook(
                lambda event, args: (
                    event == "open"
                    and str(args[0]).endswith("trainer_state.json")
                    and os.kill(os.getpid(), signal.SIGKILL)
                )
            )

    def resume(_):
        # On CPU ranks stock's FSDP1 does not restore its optimizer exactly, so there the reference is stock's resume.
        expected = shards(job("whole", stock=True, resume="out/checkpoint-2" if engine == "fsdp1" else None))
        trainer = job("out", resume=True)
        assert kit.same(expected, shards(trainer))
        assert agreed(trainer) == ["checkpoint_unusable"]

    assert ranks.launch(lambda _: job("out", [On(step_end=kill_in_the_second_save)]))[0] == -signal.SIGKILL
    Path("failures.txt").unlink(missing_ok=True)
    ranks.run(resume)


@pytest.mark.parametrize(
    ("engine", "kind"), [("ddp", "SFTTrainer"), ("fsdp2", "SFTTrainer"), ("ddp", "GRPOTrainer"), ("ddp", "RLOOTrainer")]
)
@on_two_ranks
def test_a_transient_fault_on_one_rank_heals(engine, kind):
    def run(cls):
        trainer = trained(
            engine, kind, cls=cls, model=kit.causal_lm(attention_dropout=0.1), gradient_accumulation_steps=2
        )
        return trainer, shards(trainer), upstream_logs(trainer)

    (_, *stock), (trainer, *ours) = (
        run(kit.trainer_class(kind, True)),
        run(poisoned(kind, {2}, once=True, rank=1, micro_batch=0)),
    )
    assert kit.same(stock, ours)
    assert agreed(trainer) == ["step_retried"]
    assert kit.said(trainer)[-1].details["ranks"] == [1]


@pytest.mark.parametrize("engine", REPLAYING)
@on_two_ranks
def test_a_rollback_restores_every_rank(engine):
    begun = {}
    watch = On(step_begin=lambda state, **_: begun.update({state.global_step: shards(trainer)}))
    trainer = make(engine, init={"callbacks": [watch, break_shard(4)]}, guard={"max_rollbacks": 1}, **SAVING)
    trainer.train()
    assert kit.same(begun[2], begun[4])
    assert agreed(trainer) == ["non_finite_weights", "rolled_back"]


@pytest.mark.parametrize("engine", ["ddp", *ranks.FSDP])
@on_two_ranks
def test_a_spike_is_skipped_on_both_ranks(engine):
    cls = poisoned("Trainer", {102}, spoil=lambda loss: loss * 1000, rank=1)
    trainer = trained(engine, cls=cls, guard={"on_spike": "skip"}, max_steps=103, logging_steps=50)
    assert (agreed(trainer), trainer.result.metrics["skipped_steps"]) == (["step_skipped"], 1)


@pytest.mark.parametrize("scaler", [False, True])
@on_two_ranks
def test_gradients_damaged_after_the_reduction_keep_the_replicas_together(scaler):
    class Damaged(kit.trainer_class("Trainer")):
        def training_step(self, *args, **kwargs):
            loss = super().training_step(*args, **kwargs)
            if rank() == 1 and self.state.global_step == 1:
                self.model.lm_head.weight.grad[0, 0] = math.nan
            return loss

    trainer = make("ddp", cls=Damaged)
    (with_scaler(trainer, init_scale=64.0) if scaler else trainer).train()
    assert kit.same(*gathered(shards(trainer)))
    assert agreed(trainer) == ["step_skipped"]
    assert kit.said(trainer)[-1].details["ranks"] == [1]


@pytest.mark.parametrize("engine", REPLAYING)
@on_two_ranks
def test_gradients_that_a_callback_damages_on_one_rank_are_withheld_on_both(engine):
    def edit(state, model, **_):
        model.lm_head.weight.grad.mul_(math.nan if (rank(), state.global_step) == (1, 1) else 1)

    trainer = trained(engine, callbacks=[On(pre_optimizer_step=edit)])
    assert agreed(trainer) == ["step_skipped"]
    assert kit.said(trainer)[-1].details["ranks"] == [1]


@on_two_ranks
def test_an_infinite_reward_on_one_rank_is_repaired_across_ranks():
    def run(stock, worst):
        def reward(completions, **_):
            return [[0.2, 0.9], [worst, 0.5]][rank()]

        return trained(
            "ddp",
            "GRPOTrainer",
            stock=stock,
            init={"reward_funcs": reward},
            per_device_train_batch_size=2,
            num_generations=4,
        )

    stock, ours = run(True, 0.2), run(False, -math.inf)
    assert kit.same(shards(stock), shards(ours))
    assert logged(ours, "frac_non_finite_reward") == [0.25] * 4
    assert agreed(ours) == ["non_finite_reward"] * 4
    assert kit.said(ours)[0].details["ranks"] == [1]


@on_two_ranks
def test_a_finding_of_one_rank_rides_on_the_step():
    def collate(rows):
        ids = torch.tensor([[kit.BOS] * (1 + rank()) + row["input_ids"][rank() :] for row in rows])
        return {"input_ids": ids, "labels": ids}

    with pytest.raises(TrainingFault, match="double_bos") as raised:
        trained("ddp", init={"data_collator": collate}, guard={"severity": {"double_bos": "error"}}, max_steps=12)
    assert raised.value.incident.details["ranks"] == [1]


@on_two_ranks
def test_packing_is_audited_and_an_empty_stream_ends_cleanly():
    trainer = trained("ddp", "SFTTrainer", packing=True, max_length=32)
    assert agreed(trainer) == []
    assert [each.details["before"]["rows"] for each in kit.incidents(trainer, "data_summary")] == [32]
    with pytest.raises(TrainingFault, match="no_training_steps"):
        trained("ddp", data=stream(kit.dataset("Trainer", 0)))


@on_two_ranks
def test_nodes_with_their_own_disks_take_the_newest_step_that_all_accept():
    settings = SAVING | {"output_dir": "out", "save_on_each_node": True}
    expected = shards(trained("ddp", **settings))
    dist.barrier()
    shutil.copytree("out", f"node{rank()}/out")
    os.chdir(f"node{rank()}")
    if rank() == 0:
        shutil.rmtree("out/checkpoint-6")
    else:
        Path("out/checkpoint-4/rng_state_1.pth").unlink()
    trainer = trained("ddp", resume=True, max_steps=6)
    assert kit.same(expected, shards(trainer))
    assert agreed(trainer) == ["checkpoint_unusable"]
    assert kit.said(trainer)[0].details["checkpoint"] == "out/checkpoint-2"


@pytest.mark.parametrize("engine", ["ddp", "fsdp2", "zero0", "zero2"])
@on_two_ranks
def test_a_step_adds_one_collective(engine):
    def count(stock):
        counts = []
        with Collectives() as collectives:
            trained(
                engine, stock=stock, callbacks=[On(step_end=lambda **_: counts.append(collectives.count))], max_steps=6
            )
        return counts[5] - counts[2]

    its_own_check = engine == "zero2" and not at_least("deepspeed", "0.20.3")  # off in stock, which then corrupts
    assert count(False) == count(True) + 3 * (1 + its_own_check)


@on_two_ranks
def test_what_users_call_on_one_rank_holds_no_collective():
    trainer = trained("ddp", "SFTTrainer", packing=True, max_length=32)
    if rank() == 0:
        with Collectives() as collectives:
            trainer.save_model()
            trainer.log({"mine": 1.0})
            trainer.check()
        assert collectives.count == 0


@pytest.mark.parametrize("own_hook", [False, True])
@on_two_ranks
def test_nan_safe_allreduce(own_hook):
    calls = []

    def hook(state, bucket):
        calls.append(1)
        return allreduce_hook(state, bucket)

    def run(steps, **guard):
        register = On(train_begin=lambda **_: own_hook and trainer.model_wrapped.register_comm_hook(None, hook))
        trainer = make("ddp", cls=poisoned("Trainer", steps, rank=1), init={"callbacks": [register]}, guard=guard)
        with Collectives():
            trainer.train()
        return trainer

    assert kit.same(shards(run(set(), enabled=False)), shards(run(set(), nan_safe_allreduce=True)))
    assert agreed(run({2}, nan_safe_allreduce=True)) == ["step_skipped"]
    assert len(calls) == 13 * own_hook


@on_two_ranks
def test_nan_safe_allreduce_precedes_accelerates_hook_and_leaves_no_patch():
    class Compressing(poisoned("Trainer", {2}, rank=1)):
        def _wrap_model(self, *args, **kwargs):
            model = super()._wrap_model(*args, **kwargs)
            self.accelerator.ddp_handler = DistributedDataParallelKwargs(comm_hook=DDPCommunicationHookType.FP16)
            return model

    register = DistributedDataParallel.register_comm_hook
    seen = []
    look = On(step_end=lambda **_: seen.append(DistributedDataParallel.register_comm_hook))
    trainer = make("ddp", cls=Compressing, init={"callbacks": [look]}, guard={"nan_safe_allreduce": True})
    with Collectives():
        trainer.train()
    assert agreed(trainer) == ["step_skipped"] and set(seen) == {register}
    assert "register_comm_hook" not in vars(trainer.model_wrapped)
    assert trainer.accelerator.ddp_handler.to_kwargs() == {}


def test_without_it_such_a_device_fails():
    def job(_):
        with Collectives():
            trained("ddp", cls=poisoned("Trainer", {2}, rank=1))

    with pytest.raises(AssertionError, match="cannot sum a NaN"):
        ranks.run(job)


@pytest.mark.parametrize("engine", ZERO[::2])
@on_two_ranks
def test_deepspeed_says_what_it_cannot_do(engine):
    guard = {"max_rollbacks": 1, "on_spike": "skip", "nan_safe_allreduce": True}
    trainer = trained(engine, guard=guard, callbacks=[stop_at(2)], **SAVING)
    assert sum("not available under DeepSpeed" in each.message for each in kit.said(trainer)) == 4


@pytest.mark.stackless
def test_all_three_engines_under_torchrun():
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc_per_node=2", "--master_addr=127.0.0.1"]
    root = str(Path(__file__).parents[2])
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": root}
    subprocess.run(
        [*command, f"--master_port={ranks.free_port()}", "-m", "tests.distributed.job"],
        env=environment,
        check=True,
        timeout=300,
    )
    for engine in ("ddp", "fsdp2", "zero2"):
        lines = map(json.loads, Path(engine, "incidents.jsonl").read_text().splitlines())
        assert [line["details"]["ranks"] for line in lines if line["code"] == "step_skipped"] == [[1]]


class Tripwire(Check):
    codes = {"tripped": "error"}

    def __init__(self, at=None, fails_at=None):
        self.at, self.fails_at, self.steps = at, fails_at, []

    def on_step(self, run, step):
        self.steps.append(step)
        assert step.step != self.fails_at
        if step.step == self.at:
            yield run.finding("tripped", "only this rank sees it.")


@pytest.mark.parametrize("engine", ["ddp", "fsdp2", "zero2"])
@pytest.mark.parametrize("step", [2, 4], ids=["in the run", "at its end"])
@on_two_ranks
def test_an_error_that_a_check_finds_on_one_rank_stops_both(engine, step):
    trainer = make(engine, checks=[Tripwire(step)] * rank())
    with pytest.raises(TrainingFault, match=rf"tripped\] step {step}"):
        trainer.train()
    assert (agreed(trainer), kit.said(trainer)[-1].details["ranks"]) == (["tripped"], [1])


@pytest.mark.breaks_a_check
@on_two_ranks
def test_a_check_that_raises_on_one_rank_steps_aside_on_both():
    check = Tripwire(at=4, fails_at=2 if rank() else None)
    trainer = trained("ddp", checks=[check])
    assert agreed(trainer) == ["check_skipped"] and kit.said(trainer)[-1].details["check"] == "Tripwire"
    first, second = gathered(check.steps)
    assert first == second and len(first) == 2


class Tallying(Check):
    def __init__(self):
        self.total = 0

    def on_step(self, run, step):
        self.total += 1 + run.rank

    def state_dict(self):
        return self.total

    def load_state_dict(self, state):
        self.total = state


def on_rank_0(action, event, step=None):
    def handle(state, **kwargs):
        if step in (None, state.global_step):
            action(**kwargs)

    return [On(**{event: handle})] * (rank() == 0)


@pytest.mark.parametrize("engine", REPLAYING)
@on_two_ranks
def test_ranks_need_not_have_the_same_callbacks_checks_or_settings(engine):
    def add_more(**_):
        trainer.add_callback(On(pre_optimizer_step=lambda **_: None, step_begin=lambda **_: None))
        trainer.add_check(Tallying())

    expected = shards(trained(engine, stock=True, output_dir="whole", **SAVING))
    for callbacks in (on_rank_0(lambda **_: None, "step_begin"), on_rank_0(add_more, "step_end", 2)):
        guard = {"severity": {"malformed_row": "ignore"}, "max_rollbacks": 1} if rank() else None
        trainer = make(engine, init={"callbacks": callbacks}, guard=guard, **SAVING)
        trainer.train()
        assert kit.same(shards(trainer), expected) and agreed(trainer) == []


@pytest.mark.parametrize("loading", [{}, {"split_batches": True}, {"dispatch_batches": True}], ids=str)
@on_two_ranks
def test_a_malformed_row_stops_both_ranks_only_if_one_reaches_it(loading):
    settings = {"max_steps": 2, "accelerator_config": loading}
    first, second = gathered(rows_read(make("ddp", stock=True, data=numbered(40), **settings)))
    unread = {*range(40)} - first - second
    trainer = trained("ddp", data=numbered(40, bad=unread), **settings)
    assert agreed(trainer) == ["malformed_row"] and trainer.state.global_step == 2
    for row in first | second:
        with pytest.raises(TrainingFault, match=f"row {row} of the training set"):
            trained("ddp", data=numbered(40, bad=[row]), **settings)


@pytest.mark.parametrize("engine", ["ddp", "fsdp2", "zero2"])
@on_two_ranks
def test_a_row_that_was_only_warned_of_stops_both_ranks_when_one_gets_it(engine):
    def read(steps):
        return gathered(rows_read(make(engine, stock=True, data=numbered(56), max_steps=steps, **settings)))[1]

    settings = {"gradient_accumulation_steps": 2, "save_strategy": "steps", "save_steps": 100}
    data = numbered(56, bad=[max(read(3) - read(2))])
    trainer = trained(engine, data=data, callbacks=[stop_at(2)], output_dir="short", **settings)
    assert agreed(trainer) == ["malformed_row"] and trainer.state.global_step == 2

    trainer = make(engine, data=data, init={"callbacks": [stop_at(3)]}, output_dir="long", **settings)
    with pytest.raises(TrainingFault, match="Every finished step is in long/checkpoint-2"):
        trainer.train()
    assert agreed(trainer) == ["malformed_row", "malformed_row"]
    mended = trained(engine, data=numbered(56), resume=True, output_dir="long", **settings)
    assert kit.same(shards(mended), shards(trained(engine, stock=True, data=numbered(56), **settings)))


@on_two_ranks
def test_ranks_with_windows_of_unequal_length_go_on_after_a_row_was_warned_of():
    settings = {"gradient_accumulation_steps": 4, "max_steps": 1, "accelerator_config": {"even_batches": False}}
    settings["init"] = {"eval_dataset": numbered(10, bad=[8])}
    settings |= {"data": numbered(20), "eval_strategy": "steps", "eval_steps": 1, "eval_delay": 5}
    assert [len(each) for each in gathered(rows_read(make("ddp", stock=True, **settings)))] == [12, 8]
    trainer = trained("ddp", **settings)
    assert "malformed_row" in agreed(trainer)
    assert kit.same(shards(trainer), shards(trained("ddp", stock=True, **settings)))


@pytest.mark.parametrize("by", ["control", "call"])
@on_two_ranks
def test_a_checkpoint_that_only_the_first_rank_saves(by):
    def save(control, **_):
        control.should_save = by == "control"
        if by == "call":
            trainer._save_checkpoint(trainer.model, trial=None)

    trainer = make("ddp", init={"callbacks": on_rank_0(save, "step_end", 3)}, save_total_limit=1)
    trainer.store_flos = lambda: None  # the one collective in stock's own save
    trainer.train()
    assert agreed(trainer) == []
    resumed = trained("ddp", resume=True)
    assert agreed(resumed) == [] and kit.same(shards(resumed), shards(trainer))


@pytest.mark.parametrize("engine", ["ddp", "zero2"])
@on_two_ranks
def test_each_ranks_files_have_digests_and_each_ranks_checks_their_state(engine):
    trained(engine, checks=[Tallying()], callbacks=[stop_at(4)], save_total_limit=1, **SAVING)
    dist.barrier()
    assert [path.name for path in Path("out").glob("*checkpoint*")] == ["checkpoint-4"]
    dist.barrier()
    if rank() == 1:
        torch.save(torch.load(file := "out/checkpoint-4/rng_state_1.pth", weights_only=False) | {"note": 1}, file)
    dist.barrier()
    resumed = trained(engine, checks=[check := Tallying()], resume=True, **SAVING)
    assert agreed(resumed) == ["resume_mismatch"] and check.total == 6 * (1 + rank())
    assert kit.incidents(resumed, "resume_mismatch")[0].details["files"] == ["rng_state_1.pth"]
