import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [pytest.mark.network, pytest.mark.stackless]
DEMO = Path(__file__).parents[1] / "examples" / "demo"
EXPECTED = {  # what stock ends with, and what the guard does; `nan_step` trains a real model, and takes minutes
    "long_prompts": ("learns from 16 of 64 rows", "[data_truncated]"),
    "unsaved_head": ("10.8 as loaded", "[weights_not_saved, saved_model_differs]"),
    "wrong_best": ("keeps the model with", "the lowest [best_model_wrong]"),
    "dead_reward": ("`correct` gave 0", "reward_function_dead"),
    "torn_checkpoint": ("the resume raises", "ends at step 30 [checkpoint_unusable]"),
    "interruption": ("keeps 10 steps", "keeps 19 steps [interrupted]"),
}


def test_the_demo_shows_each_fault_side_by_side():
    result = subprocess.run([sys.executable, DEMO, "--only", *EXPECTED], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    shown = result.stdout.partition("Side by side")[2].split("\n\n")[1:-1]
    for block, (stock, guarded) in zip(shown, EXPECTED.values(), strict=True):
        _, first, second = block.splitlines()
        assert stock in first and guarded in second
