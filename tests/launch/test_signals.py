"""Real signals to real launchers, in the middle of a step that outlasts the grace."""

import signal
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from signal import SIGHUP, SIGINT, SIGTERM
from typing import NamedTuple

import psutil
import pytest
import torch

import kit
from kit import ranks
from kit.faults import trained
from kit.mishaps import saved_steps
from tests.launch import slow_job
from tests.launch.processes import PYTHON, environment

GRACE = 5  # seconds from the signal to SIGKILL, which is all that `accelerate launch` gives
START_UP = 240


class Launch(NamedTuple):
    """A way to start a job, and to signal it.

    Attributes:
        target: `"launcher"` for the process that was started, or `"everyone"` for its descendants too.
        exit_code: The launcher's, as measured with stock's trainer.
        workers: How many workers each rank's dataloader has.
    """

    launcher: str
    ranks: int
    number: signal.Signals
    target: str
    exit_code: int
    workers: int = 0


def case(launch, *marks):
    if launch.ranks > 1:
        marks += (pytest.mark.distributed, pytest.mark.skipif(torch.cuda.is_available(), reason="runs on CPU ranks"))
    name = f"{launch.launcher}-{launch.ranks}-{launch.number.name}-{launch.target}-{launch.workers}"
    return pytest.param(launch, marks=marks, id=name)


STACKLESS = pytest.mark.stackless
LAUNCHES = [
    case(Launch("python", 1, SIGTERM, "everyone", exit_code=-SIGTERM, workers=2)),
    case(Launch("python", 1, SIGINT, "launcher", exit_code=-SIGINT), STACKLESS),
    case(Launch("python", 1, SIGHUP, "everyone", exit_code=-SIGHUP, workers=2), STACKLESS),
    case(Launch("accelerate", 1, SIGTERM, "launcher", exit_code=143), STACKLESS),
    case(Launch("accelerate", 1, SIGINT, "everyone", exit_code=130, workers=2), STACKLESS),
    case(Launch("accelerate", 1, SIGHUP, "everyone", exit_code=-SIGHUP), STACKLESS),
    case(Launch("accelerate", 2, SIGINT, "launcher", exit_code=130), STACKLESS),
    case(Launch("accelerate", 2, SIGTERM, "everyone", exit_code=143), STACKLESS),
    case(Launch("torchrun", 1, SIGTERM, "everyone", exit_code=1), STACKLESS),
    case(Launch("torchrun", 1, SIGHUP, "launcher", exit_code=1), STACKLESS),
    case(Launch("torchrun", 2, SIGTERM, "launcher", exit_code=1)),
    case(Launch("torchrun", 2, SIGINT, "everyone", exit_code=1, workers=1), STACKLESS),
]


def command(launch):
    job = ["-m", slow_job.__name__, str(launch.workers)]
    if launch.launcher == "python":
        return [*PYTHON, *job]
    port = ranks.free_port()
    if launch.launcher == "torchrun":
        options = (
            f"-m torch.distributed.run --nproc_per_node {launch.ranks} --master_addr 127.0.0.1 --master_port {port}"
        )
    elif launch.ranks == 1:
        options = "-m accelerate.commands.launch --cpu --num_processes 1"
    else:
        options = f"-m accelerate.commands.launch --multi_gpu --num_processes 2 --main_process_port {port}"
    return [*PYTHON, *options.split(), *job]


def restore_default_handlers():
    """A shell's background jobs ignore SIGINT, and `nohup` ignores SIGHUP."""
    for number in (SIGINT, SIGHUP):
        signal.signal(number, signal.SIG_DFL)


@contextmanager
def in_the_slow_step(launch):
    """Starts the job, and yields its launcher and all of its processes once every rank is in the slow step."""
    variables = environment(TORCH_ELASTIC_SHUTDOWN_TIMEOUT=str(GRACE), ACCELERATE_TORCH_DEVICE="cpu")
    launcher = subprocess.Popen(command(launch), env=variables, preexec_fn=restore_default_handlers)
    everyone = [psutil.Process(launcher.pid)]
    try:
        deadline = time.monotonic() + START_UP
        while len(list(Path().glob("pid-*"))) < launch.ranks:
            assert launcher.poll() is None and time.monotonic() < deadline, "the job never reached its slow step"
            time.sleep(0.05)
        everyone += everyone[0].children(recursive=True)
        yield launcher, everyone
    finally:
        with suppress(psutil.NoSuchProcess):
            everyone += everyone[0].children(recursive=True)
        send(signal.SIGKILL, everyone)
        launcher.wait()


def send(number, processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def all_end_before(deadline, processes):
    while time.monotonic() < deadline:
        if not any(map(is_running, processes)):
            return True
        time.sleep(0.02)
    return False


def assert_ranks_ended_as_under_stock(launch):
    """Ctrl-C raises `KeyboardInterrupt`, and the other signals end the process with no exception."""
    raised = [path.read_text() for path in Path().glob("raised-*")]
    if launch.number != SIGINT:
        assert raised == []
    elif launch.launcher == "accelerate" and launch.ranks == 1:  # its SIGTERM races with the exception
        assert raised in ([], ["KeyboardInterrupt"])
    else:
        assert raised == ["KeyboardInterrupt"] * launch.ranks


def assert_a_resume_gives_the_unbroken_run(launch):
    def compare(train):
        resumed = train(resume=True, **slow_job.settings(launch.workers))
        unbroken = train(stock=True, output_dir="unbroken", **slow_job.settings(launch.workers))
        assert kit.same(kit.weights(resumed), kit.weights(unbroken))
        assert kit.same(resumed.optimizer.state_dict(), unbroken.optimizer.state_dict())

    if launch.ranks == 1:
        compare(trained)
    else:
        ranks.run(lambda _: compare(lambda **settings: ranks.trained("ddp", **settings)))


@pytest.mark.parametrize("launch", LAUNCHES)
def test_the_last_finished_step_is_saved_within_the_grace(launch):
    with in_the_slow_step(launch) as (launcher, everyone):
        trainers = [psutil.Process(int(path.read_text())) for path in Path().glob("pid-*")]
        assert all(len(each.children()) >= launch.workers for each in trainers)
        deadline = time.monotonic() + GRACE
        send(launch.number, everyone if launch.target == "everyone" else everyone[:1])
        assert all_end_before(deadline, trainers), "SIGKILL would have ended a rank"
        assert launcher.wait(60) == launch.exit_code
    assert_ranks_ended_as_under_stock(launch)
    assert saved_steps() == [slow_job.SCHEDULED_STEP, slow_job.LAST_QUICK_STEP]
    assert_a_resume_gives_the_unbroken_run(launch)
