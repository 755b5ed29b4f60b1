"""Wrong kernels, planted below torch's Python functions and autograd, where a faulty device's would be."""

import itertools
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from robust_trainer.checks.base import Run
from robust_trainer.checks.machine.device import Device

aten = torch.ops.aten
CROSS_ENTROPY = aten.nll_loss_forward.default
CROSS_ENTROPY_BACKWARD = aten._log_softmax_backward_data.default
SIGMOID_LOSS = aten.binary_cross_entropy_with_logits.default
PRODUCT = aten.mm.default


class Planted(TorchDispatchMode):
    """Passes the first output of `kernel` through `damage`, for the inputs that `when` accepts."""

    def __init__(self, kernel, damage, when=lambda first_input: True):
        super().__init__()
        self.kernel, self.damage, self.when = kernel, damage, when

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if func is not self.kernel or not self.when(args[0]):
            return result
        return (self.damage(result[0]), *result[1:]) if isinstance(result, tuple) else self.damage(result)


def zero(result):
    return torch.zeros_like(result)


def nan(result):
    return result * torch.nan


def slightly_off(result):
    return result * 1.001


def one_time_in_ten():
    calls = itertools.count(1)
    return lambda result: result if next(calls) % 10 else zero(result)


def raising(error):
    def damage(_):
        raise error

    return damage


def findings_on(device, rank=0):
    """What the check before training makes of this device."""
    trainer = SimpleNamespace(args=SimpleNamespace(device=device))
    unused = dict.fromkeys(["config", "world_size", "engine", "preparations", "given"])
    return list(Device().before_wrapping(Run(trainer=trainer, rank=rank, codes=Device.codes, **unused)))
