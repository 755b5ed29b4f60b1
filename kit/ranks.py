"""Real two-rank jobs on loopback, under any engine."""

import functools
import gc
import multiprocessing
import os
import socket
import sys
import time
import traceback
from contextlib import ExitStack
from multiprocessing.connection import wait

import torch
import torch.distributed as dist
from accelerate.state import AcceleratorState, GradientState, PartialState
from accelerate.utils import DistributedType
from torch.distributed.fsdp import FSDPModule, FullStateDictConfig, FullyShardedDataParallel
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

import kit
from robust_trainer.upstream.torch.tensors import local
from robust_trainer.upstream.versions import TRANSFORMERS_5

ZERO = ["zero0", "zero1", "zero2", "zero3"]
FSDP = ["fsdp2"] if TRANSFORMERS_5 else ["fsdp2", "fsdp1"]
ENGINES = ["ddp", *FSDP, *ZERO]
TIME_OUT = 120


@functools.cache
def preload():
    import deepspeed  # noqa: F401

    kit.make("GRPOTrainer", output_dir="preload", max_steps=1).train()
    gc.freeze()


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def launch(job):
    """Runs `job(rank)` in two processes, forked to spare them the imports. Returns their exit codes."""
    port = free_port()
    preload()

    def main(rank):
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo")
        try:
            reset()
            job(rank)
            dist.barrier()
        except BaseException:
            with open("failures.txt", "a") as file:
                file.write(f"rank {rank}: {traceback.format_exc()}")
            sys.exit(1)

    processes = [multiprocessing.get_context("fork").Process(target=main, args=(rank,)) for rank in range(2)]
    for process in processes:
        process.start()
    deadline = time.monotonic() + TIME_OUT
    while (alive := [each for each in processes if each.exitcode is None]) and time.monotonic() < deadline:
        if any(each.exitcode for each in processes):
            deadline = min(deadline, time.monotonic() + 2)
        wait([each.sentinel for each in alive], 0.5)
    for process in processes:
        process.kill()
        process.join()
    return [process.exitcode for process in processes]


def run(job):
    codes = launch(job)
    if codes != [0, 0]:
        failures = open("failures.txt").read() if os.path.exists("failures.txt") else "the ranks hung"  # noqa: SIM115
        raise AssertionError(f"exit codes {codes}\n{failures}")


def on_two_ranks(test):
    """Runs the body of a test on both ranks."""

    @functools.wraps(test)
    def wrapper(*args, **kwargs):
        run(lambda _: test(*args, **kwargs))

    return wrapper


def rank():
    return int(os.environ["RANK"])


def reset():
    unset_hf_deepspeed_config()
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    for name in [name for name in os.environ if name.startswith(("ACCELERATE_", "FSDP_"))]:
        del os.environ[name]
    os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"


def make(engine, kind="Trainer", *, deepspeed=None, **settings):
    """`kit.make` under an engine."""
    reset()
    settings |= {"ddp_backend": "gloo"}
    if engine in ZERO:
        from deepspeed.ops import __compatible_ops__

        __compatible_ops__["deepspeed_shm_comm"] = False  # or it compiles for minutes
        settings.setdefault("model", kit.causal_lm())
        settings["deepspeed"] = {
            "train_micro_batch_size_per_gpu": "auto",
            "gradient_accumulation_steps": "auto",
            "gradient_clipping": "auto",
            "bf16": {"enabled": "auto"},
            "zero_optimization": {
                "stage": ZERO.index(engine),
                "reduce_bucket_size": 10_000,
                "allgather_bucket_size": 10_000,
                "stage3_gather_16bit_weights_on_model_save": True,
            },
            **(deepspeed or {}),
        }
        return kit.make(kind, **settings)
    if engine == "ddp":
        return kit.make(kind, **settings)

    # On a CPU, accelerate would silently run DDP in FSDP's place.
    original = AcceleratorState.__init__

    def keep_fsdp(self, *args, fsdp_plugin=None, **kwargs):
        original(self, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if fsdp_plugin is not None:
            self.distributed_type, self.fsdp_plugin = DistributedType.FSDP, fsdp_plugin
            PartialState().distributed_type = DistributedType.FSDP

    AcceleratorState.__init__ = keep_fsdp
    FullStateDictConfig.offload_to_cpu = property(lambda _: False, lambda *_: None)  # FSDP1 on a CPU crashes on it
    os.environ["FSDP_VERSION"] = engine[-1]
    let_fsdp2_run_on_the_cpu()
    config = {"version": int(engine[-1]), "sync_module_states": False, "cpu_ram_efficient_loading": False}
    try:
        return kit.make(kind, fsdp=True if TRANSFORMERS_5 else "full_shard auto_wrap", fsdp_config=config, **settings)
    finally:
        AcceleratorState.__init__ = original


def let_fsdp2_run_on_the_cpu():
    """In torch 2.6, FSDP2 needs a GPU even under stock. This lends the CPU the three things that it lacks."""
    if hasattr(torch.cpu.Stream, "record_event"):
        return
    from torch.distributed.fsdp._fully_shard import _fsdp_param_group

    reduce_scatter = dist.reduce_scatter_tensor
    copy_out = _fsdp_param_group.foreach_all_gather_copy_out

    def reduce_scatter_or_average(output, input, op=dist.ReduceOp.SUM, group=None, async_op=False):
        if op != dist.ReduceOp.AVG:
            return reduce_scatter(output, input, op, group, async_op)
        reduce_scatter(output, input, dist.ReduceOp.SUM, group)
        output.div_(dist.get_world_size(group))
        return None

    def copy_out_unseen_by_autograd(result, weights, group):
        with ExitStack() as stack:
            for weight in weights:
                for output in weight.all_gather_outputs:
                    stack.enter_context(torch.autograd._unsafe_preserve_version_counter(output))
            copy_out(result, weights, group)

    torch.cpu.Stream.record_event = lambda _: torch.cpu.Event()
    torch.cpu.Stream.wait_event = lambda *_: None
    dist.reduce_scatter_tensor = reduce_scatter_or_average
    _fsdp_param_group.foreach_all_gather_copy_out = copy_out_unseen_by_autograd


def trained(engine, *args, resume=None, callbacks=(), **settings):
    trainer = make(engine, *args, **settings)
    for callback in callbacks:
        trainer.add_callback(callback)
    trainer.result = trainer.train(resume_from_checkpoint=resume)
    unset_hf_deepspeed_config()  # or ZeRO-3 would shard the next model while it is built
    assert active_engine(trainer) == engine
    return trainer


def active_engine(trainer):
    model = trainer.model_wrapped
    if type(model).__name__ == "DeepSpeedEngine":
        return f"zero{int(model.zero_optimization_stage())}"
    wrappers = {
        torch.nn.parallel.DistributedDataParallel: "ddp",
        FSDPModule: "fsdp2",
        FullyShardedDataParallel: "fsdp1",
    }
    return next(name for wrapper, name in wrappers.items() if isinstance(model, wrapper))


def shards(trainer):
    """This rank's part of the weights."""
    return [local(weight).detach().clone() for weight in trainer.model.parameters()]


def gathered(value):
    values = [None, None]
    dist.all_gather_object(values, value)
    return values
