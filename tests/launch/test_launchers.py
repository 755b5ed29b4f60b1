import json
from pathlib import Path

import pytest

from tests.launch.processes import PYTHON, call, torchrun

pytestmark = pytest.mark.stackless


def outcomes():
    return [json.loads(path.read_text()) for path in sorted(Path().glob("rank*.json"))]


@pytest.mark.distributed
def test_under_torchrun_both_ranks_skip_the_step_that_one_spoils(job):
    result = call(*torchrun(), job, "bad step")
    assert result.returncode == 0, result.stderr
    assert outcomes() == [{"world": 2, "skipped": 1, "finite": True}] * 2


def test_under_accelerate_launch_a_bad_step_is_skipped(job):
    launch = [*PYTHON, "-m", "accelerate.commands.launch", "--cpu", "--num_processes", "1"]
    result = call(*launch, "-m", "robust_trainer", "run", job, "bad step")
    assert result.returncode == 0, result.stderr
    assert outcomes() == [{"world": 1, "skipped": 1, "finite": True}]
    assert "robust_trainer [step_skipped] step 2" in result.stderr
