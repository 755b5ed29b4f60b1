import contextlib
import json
import pickle
import random
import socket
import warnings

import numpy as np
import pytest
import torch

import kit
from robust_trainer import TrainingFault
from robust_trainer.hardware.computations import COMPUTATIONS, Computation, tolerance
from robust_trainer.hardware.selfcheck import DTYPES, GROSS_ERROR, full_check, quick_check
from tests.hardware import faults
from tests.hardware.faults import Planted

pytestmark = pytest.mark.stackless

CPU, CUDA = torch.device("cpu"), torch.device("cuda", 0)
DEVICES = pytest.mark.parametrize("device", [CPU, pytest.param(CUDA, marks=pytest.mark.gpu)], ids=str)


@contextlib.contextmanager
def setting(owner, name, value):
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


@contextlib.contextmanager
def switched(setter, value, usual):
    setter(value)
    try:
        yield
    finally:
        setter(usual)


def share_of_tolerance(device, dtype, seeds, operations=COMPUTATIONS):
    """The largest error over these seeds, as a share of its tolerance."""
    runs = (full_check(name, device, dtype, repeats=1, seed=seed) for name in operations for seed in range(seeds))
    return max(each.worst.error / each.tolerance for run in runs for each in run)


@DEVICES
def test_a_thousand_seeds_raise_nothing(device):
    assert [failure for seed in range(1000) for failure in quick_check(device, seed=seed)] == []


@DEVICES
@pytest.mark.parametrize(
    ("kernel", "quantity", "operations"),
    [
        (faults.CROSS_ENTROPY, "value", ["cross_entropy", "two_class_cross_entropy"]),
        (faults.CROSS_ENTROPY_BACKWARD, "gradient", ["cross_entropy", "two_class_cross_entropy"]),
        (faults.SIGMOID_LOSS, "value", ["binary_cross_entropy", "multi_label_cross_entropy"]),
        (faults.PRODUCT, "value", ["matmul"]),
    ],
    ids=str,
)
def test_a_kernel_that_returns_zero_is_named(device, kernel, quantity, operations):
    with Planted(kernel, faults.zero):
        [incident] = faults.findings_on(device, rank=3)
    assert (incident.code, incident.severity) == ("device_mismatch", "error")
    expected = {"host": socket.gethostname(), "rank": 3, "device": str(device), "operations": operations, "found": 0}
    assert incident.details.items() >= (expected | {"quantity": quantity}).items()
    assert f"{device} on host {socket.gethostname()} (rank 3)" in incident.message
    assert "robust-trainer doctor" in incident.message


def test_a_nan_result_is_a_mismatch_with_strict_json_details():
    with Planted(faults.SIGMOID_LOSS, faults.nan):
        [incident] = faults.findings_on(CPU)
    assert json.loads(json.dumps(incident.details, allow_nan=False))["found"] == "nan"


def test_on_other_devices_a_mismatch_is_a_warning(monkeypatch):
    run = Computation.run  # there is no such device here, so the CPU computes in its place
    monkeypatch.setattr(Computation, "run", lambda probe, _: run(probe, CPU))
    with Planted(faults.CROSS_ENTROPY, faults.zero):
        [incident] = faults.findings_on(torch.device("xpu", 1))
    assert (incident.code, incident.severity, incident.details["device"]) == ("device_mismatch", "warning", "xpu:1")


def test_a_faulty_device_stops_a_trainer_before_its_first_step():
    trainer = kit.make()
    with Planted(faults.SIGMOID_LOSS, faults.zero), pytest.raises(TrainingFault, match="device_mismatch"):
        trainer.train()
    assert trainer.state.global_step == 0


def test_a_device_that_cannot_run_the_check_is_not_said_to_have_passed(monkeypatch):
    def findings():
        return [each for each in kit.make().check() if "self-check" in each.message]

    assert findings() == []
    with Planted(faults.PRODUCT, faults.raising(RuntimeError("out of memory"))):
        [incident] = findings()
    assert incident.code == "check_skipped"
    assert "out of memory" in incident.message
    run = Computation.run
    monkeypatch.setattr(Computation, "run", lambda probe, _: run(probe, torch.device("meta")))
    assert [incident.code for incident in findings()] == ["check_skipped"]


AMBIENT = {
    "autocast": lambda device: torch.autocast(device.type, torch.bfloat16),
    "no_grad": lambda _: torch.no_grad(),
    "inference_mode": lambda _: torch.inference_mode(),
    "default_device": lambda _: torch.device("meta"),
    "default_dtype": lambda _: switched(torch.set_default_dtype, torch.bfloat16, torch.float32),
    "deterministic": lambda _: switched(torch.use_deterministic_algorithms, True, False),
    "bf16_products": lambda _: setting(torch.backends.mkldnn.matmul, "fp32_precision", "bf16"),
    "numpy_errors": lambda _: np.errstate(all="raise"),
}


@DEVICES
@pytest.mark.parametrize("mode", AMBIENT)
def test_the_callers_modes_do_not_matter(device, mode):
    with AMBIENT[mode](device), warnings.catch_warnings(action="error"):
        assert quick_check(device) == []
        assert share_of_tolerance(device, torch.float32, seeds=1) < 1
        with Planted(faults.CROSS_ENTROPY, faults.zero):
            assert [incident.code for incident in faults.findings_on(device)] == ["device_mismatch"]


@DEVICES
def test_no_generator_or_setting_moves(device):
    def state():
        generators = torch.get_rng_state(), *([torch.cuda.get_rng_state(device)] if device == CUDA else [])
        modes = torch.is_grad_enabled(), torch.is_autocast_enabled(device.type), torch.backends.fp32_precision
        return [each.tolist() for each in generators], pickle.dumps(np.random.get_state()), random.getstate(), modes

    with torch.no_grad(), torch.autocast(device.type, torch.bfloat16):
        before = state()
        assert quick_check(device) == []
        assert state() == before


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_sound_cpu_stays_well_inside_the_tolerances(dtype):
    assert share_of_tolerance(CPU, dtype, seeds=10) < 0.5


@DEVICES
@pytest.mark.parametrize(
    ("kernel", "operation"),
    [
        (faults.CROSS_ENTROPY, "cross_entropy"),
        (faults.CROSS_ENTROPY_BACKWARD, "two_class_cross_entropy"),
        (faults.SIGMOID_LOSS, "multi_label_cross_entropy"),
        (faults.PRODUCT, "matmul"),
    ],
    ids=str,
)
def test_a_slightly_wrong_kernel_fails_the_long_form_only(device, kernel, operation):
    with Planted(kernel, faults.slightly_off):
        assert [each.wrong for each in full_check(operation, device, torch.float32, repeats=2)] == [2, 2, 2, 2]
        assert quick_check(device) == []


@DEVICES
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_kernel_that_is_wrong_one_time_in_ten_is_counted(device, dtype):
    with Planted(faults.CROSS_ENTROPY, faults.one_time_in_ten()):
        measurements = full_check("two_class_cross_entropy", device, dtype, repeats=20)
    assert {each.batch_size: each.wrong for each in measurements} == {7: 2, 64: 2, 1024: 2, 2048: 2}


def test_one_wrong_element_is_enough():
    def last_element(result):
        result[-1, -1] += 0.01
        return result

    with Planted(faults.CROSS_ENTROPY_BACKWARD, last_element):
        assert all(each.wrong for each in full_check("cross_entropy", CPU, torch.float32, repeats=1))


def test_tf32_widens_the_tolerance_of_float32_products_only(monkeypatch):
    monkeypatch.delenv("NVIDIA_TF32_OVERRIDE", raising=False)

    def tolerances():
        return [tolerance(name, CUDA, torch.float32, 2048) for name in ("matmul", "cross_entropy")]

    strict = tolerances()
    assert max(strict) < 2**-16
    with setting(torch.backends, "fp32_precision", "tf32"):  # what `TrainingArguments(tf32=True)` sets
        wide = tolerances()
    assert 2**-10 < wide[0] < GROSS_ERROR
    assert wide[1] == strict[1]
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "1")
    assert tolerances() == wide


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("precision", ["ieee", "tf32"])
def test_a_sound_gpu_stays_well_inside_the_tolerances(dtype, precision):
    with setting(torch.backends.cuda.matmul, "fp32_precision", precision):
        shares = {name: share_of_tolerance(CUDA, dtype, seeds=100, operations=[name]) for name in COMPUTATIONS}
        assert [failure for seed in range(100) for failure in quick_check(CUDA, seed=seed)] == []
    print(f"{dtype}, {precision}: largest share of the tolerance {shares}")
    assert max(shares.values()) < 0.5, shares


@pytest.mark.gpu
def test_float16_accumulation_is_allowed_for():
    with setting(torch.backends.cuda.matmul, "allow_fp16_accumulation", True):
        assert share_of_tolerance(CUDA, torch.float16, seeds=50, operations=["matmul"]) < 0.5
