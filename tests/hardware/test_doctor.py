import json

import pytest
import torch

from robust_trainer.cli import main
from robust_trainer.hardware import doctor
from robust_trainer.hardware.computations import COMPUTATIONS
from robust_trainer.upstream import releases
from tests.hardware import faults
from tests.hardware.faults import Planted

NEW, OLD, *_ = releases.TESTED_STACKS


@pytest.fixture
def examine(capsys):
    """Runs `doctor` on the CPU and gives its exit code and output."""

    def run(*options, repeats=1):
        code = main(["doctor", "--device", "cpu", "--repeats", str(repeats), *options])
        output = capsys.readouterr().out
        return code, json.loads(output, parse_constant=pytest.fail) if "--json" in options else output

    return run


def not_ok(result):
    checks = result["devices"][0]["checks"]
    return {(row["operation"], row["dtype"]): row for row in checks if row["status"] != "ok"}


def test_a_sound_machine_passes(examine):
    code, text = examine()
    assert code == 0
    assert text.count("0/4  ok") == 3 * len(COMPUTATIONS)
    assert f"torch {releases.installed()['torch']}" in text
    assert text.splitlines()[-1].startswith("Passed: cpu on host")


def test_the_stack_under_test_is_listed_as_tested(examine):
    code, result = examine("--json")
    assert (code, result["ok"], result["tested_stack"]) == (0, True, True), result["nearest_tested"]
    assert {64, 1024, 2048} <= set(result["batch_sizes"])


@pytest.mark.stackless
class TestFaultyDevice:
    def test_a_fault_at_one_batch_size_is_located(self, examine):
        with Planted(faults.CROSS_ENTROPY, faults.zero, when=lambda logits: len(logits) == 1024):
            code, text = examine()
        assert code == 1
        assert text.count("1/4  wrong\n    At batch size 1024; at worst a value of 0 where") == 6
        assert text.splitlines()[-1].startswith("FAILED: cpu on host")

    def test_a_slightly_wrong_kernel_fails(self, examine):
        with Planted(faults.PRODUCT, faults.slightly_off):
            code, result = examine("--json")
        assert (code, result["ok"]) == (1, False)
        assert list(not_ok(result)) == [("matmul", "float32")]

    def test_a_fault_that_comes_and_goes_fails(self, examine):
        with Planted(faults.SIGMOID_LOSS, faults.one_time_in_ten()):
            code, result = examine("--json", repeats=5)
        assert code == 1
        assert [(row["wrong"], row["runs"]) for row in not_ok(result).values()] == [(2, 20)] * 6

    def test_nan_results_leave_the_json_strict(self, examine):
        with Planted(faults.PRODUCT, faults.nan):
            code, result = examine("--json")
        assert code == 1
        assert [row["error"] for row in not_ok(result).values()] == [None] * 3

    def test_a_crash_fails(self, examine):
        with Planted(faults.PRODUCT, faults.raising(RuntimeError("uncorrectable ECC error"))):
            code, text = examine()
        assert code == 1
        assert text.count("crashed\n    RuntimeError: uncorrectable ECC error") == 3

    def test_a_missing_dtype_is_shown_and_does_not_fail(self, examine):
        missing = faults.raising(NotImplementedError("not implemented for 'Half'"))
        with Planted(faults.PRODUCT, missing, when=lambda left: left.dtype == torch.float16):
            code, result = examine("--json")
        assert code == 0
        assert {key: row["status"] for key, row in not_ok(result).items()} == {("matmul", "float16"): "unsupported"}


@pytest.mark.stackless
class TestStack:
    def test_every_accelerator_is_visible(self, monkeypatch):
        monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("cuda"))
        monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
        monkeypatch.setattr(torch.accelerator, "device_count", lambda: 2)
        assert list(map(str, doctor.visible_devices())) == ["cpu", "cuda:0", "cuda:1"]

    def test_an_unknown_device_gets_one_line(self, capsys):
        assert main(["doctor", "--device", "cuda:99"]) == 2
        [line] = capsys.readouterr().err.splitlines()
        assert "no device 'cuda:99' here; choose from cpu" in line

    def test_a_stack_is_tested_as_a_whole_in_any_build(self):
        assert releases.untested(OLD | {"torch": f"{OLD['torch']}+cu124"}) == {}
        assert releases.untested(NEW | {"peft": OLD["peft"]}) == {"peft": NEW["peft"]}

    @pytest.mark.parametrize(
        ("release", "affected"),
        [("0.29.1", False), ("1.0.0", True), ("1.7.0.dev0", True), ("1.13.0", True), ("1.14.0", False)],
    )
    def test_a_bug_is_listed_for_its_releases_only(self, release, affected):
        assert any("Wrapped packing" in bug.effect for bug in releases.known_bugs({"trl": release})) == affected

    def test_an_untested_stack_with_a_bug_is_named_but_passes(self, examine, monkeypatch):
        monkeypatch.setattr(releases, "installed", lambda: NEW | {"trl": "1.5.0"})
        code, text = examine()
        assert code == 0
        assert f"This stack is untested. The nearest tested one has trl {NEW['trl']}." in text
        assert "Known bug in trl 1.5.0: Wrapped packing" in text


@pytest.mark.gpu
def test_every_gpu_passes_and_the_driver_is_named(capsys):
    code = main(["doctor", "--json"])
    result = json.loads(capsys.readouterr().out)
    assert code == 0, result
    gpus = result["devices"][1:]
    assert [gpu["name"] for gpu in gpus] == [torch.cuda.get_device_name(i) for i in range(torch.cuda.device_count())]
    assert {row["status"] for gpu in gpus for row in gpu["checks"]} == {"ok"}
    assert result["versions"]["driver"][0].isdigit()
