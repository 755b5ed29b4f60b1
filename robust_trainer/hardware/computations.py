"""Small computations whose values and gradients are known, and how far a sound device may be off them.

The references are closed forms in numpy's float64, so they share no kernel with torch, on the CPU either. They start
from the inputs as the device holds them, already rounded, so only the device's own arithmetic counts as error.
"""

import math
import os
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional

Array = NDArray[np.float64]

_EPSILON = {"ieee": 2.0**-23, "none": 2.0**-23, "tf32": 2.0**-10, "bf16": 2.0**-7}
_FORMAT_BY_PRECISION = {"highest": "ieee", "high": "tf32", "medium": "bf16"}
_LABELS = 8  # of a row with several


@dataclass(frozen=True)
class Computation:
    """One computation with its inputs.

    Attributes:
        inputs: What is differentiated.
        compute: The computation in torch, on the device and in the dtype of its arguments.
        seed_gradient: What the backward pass starts from. For a mean it is the count, which undoes the division
            as a loss scaler would, so that float16 gradients do not underflow.
        expected: The value, then the gradient of each input.
        terms: The length of the longest sum.
    """

    inputs: tuple[torch.Tensor, ...]
    compute: Callable[..., torch.Tensor]
    seed_gradient: torch.Tensor
    expected: tuple[Array, ...]
    terms: int

    def run(self, device: torch.device) -> list[Array]:
        """The device's answers, in the order of `expected`, whatever gradient or autocast mode the caller is in."""
        with torch.inference_mode(False), torch.enable_grad(), _without_autocast(device):
            inputs = [tensor.to(device, copy=True).requires_grad_() for tensor in self.inputs]
            value = self.compute(*inputs)
            gradients = torch.autograd.grad((value * self.seed_gradient.to(device, copy=True)).sum(), inputs)
        return [_as_float64(tensor) for tensor in (value, *gradients)]


def _without_autocast(device: torch.device) -> AbstractContextManager[object]:
    """`torch.autocast` raises for a backend that has no autocast, even when it is asked to turn it off."""
    if torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type):
        return torch.autocast(device.type, enabled=False)
    return nullcontext()


def _as_float64(tensor: torch.Tensor) -> Array:
    return tensor.detach().cpu().double().numpy()


def _rounded(values: Array | float, dtype: torch.dtype) -> torch.Tensor:
    return torch.from_numpy(np.asarray(values, dtype=np.float64)).to(dtype)


def _softmax_loss(rng: np.random.Generator, dtype: torch.dtype, batch: int, classes: int) -> Computation:
    logits = _rounded(rng.standard_normal((batch, classes)), dtype)
    labels = rng.integers(classes, size=batch)
    odds = np.exp(_as_float64(logits))
    probabilities = odds / odds.sum(axis=1, keepdims=True)
    chosen = labels[:, None] == np.arange(classes)
    return Computation(
        inputs=(logits,),
        compute=lambda x: functional.cross_entropy(x, torch.from_numpy(labels).to(x.device, copy=True)),
        seed_gradient=_rounded(batch, dtype),
        expected=(np.asarray(-np.log(probabilities[chosen]).mean()), probabilities - chosen),
        terms=max(batch, classes),
    )


def _sigmoid_loss(rng: np.random.Generator, dtype: torch.dtype, *shape: int) -> Computation:
    logits = _rounded(rng.standard_normal(shape), dtype)
    labels = rng.integers(2, size=shape).astype(np.float64)
    exact = _as_float64(logits)
    loss = (np.log1p(np.exp(exact)) - labels * exact).mean()
    gradient = 1 / (1 + np.exp(-exact)) - labels
    return Computation(
        inputs=(logits,),
        compute=lambda x: functional.binary_cross_entropy_with_logits(x, _rounded(labels, dtype).to(x.device)),
        seed_gradient=_rounded(labels.size, dtype),
        expected=(np.asarray(loss), gradient),
        terms=labels.size,
    )


def _product(rng: np.random.Generator, dtype: torch.dtype, batch: int, width: int) -> Computation:
    left = _rounded(rng.standard_normal((batch, width)), dtype)
    right = _rounded(rng.standard_normal((width, width // 2)), dtype)
    seed_gradient = _rounded(rng.standard_normal((batch, width // 2)), dtype)
    exact_left = _as_float64(left)
    exact_right = _as_float64(right)
    exact_seed = _as_float64(seed_gradient)
    return Computation(
        inputs=(left, right),
        compute=torch.matmul,
        seed_gradient=seed_gradient,
        expected=(exact_left @ exact_right, exact_seed @ exact_right.T, exact_left.T @ exact_seed),
        terms=max(batch, width),
    )


# Each takes a generator, a dtype, a batch size and a width.
COMPUTATIONS: dict[str, Callable[[np.random.Generator, torch.dtype, int, int], Computation]] = {
    "cross_entropy": _softmax_loss,
    "two_class_cross_entropy": lambda rng, dtype, batch, _: _softmax_loss(rng, dtype, batch, 2),
    "binary_cross_entropy": lambda rng, dtype, batch, _: _sigmoid_loss(rng, dtype, batch),
    "multi_label_cross_entropy": lambda rng, dtype, batch, _: _sigmoid_loss(rng, dtype, batch, _LABELS),
    "matmul": _product,
}


def tolerance(operation: str, device: torch.device, dtype: torch.dtype, terms: int) -> float:
    """The largest error of a sound device, as a share of the result's largest element (or of 1, if that is more).

    Two things add up. Operands and intermediate results are rounded a handful of times, by at most an epsilon each,
    which eight epsilons cover. A sum of n terms then gathers roundings as a random walk does, with a deviation under
    0.3 * sqrt(n) epsilons of the accumulator in any order of summation; 2 * sqrt(n) is over six deviations.
    """
    operand = torch.finfo(dtype).eps
    accumulator = _EPSILON["ieee"]
    if operation == "matmul" and dtype == torch.float32:
        operand = _EPSILON[matmul_precision(device)]
    if operation == "matmul" and dtype == torch.float16 and _accumulates_in_float16(device):
        accumulator = operand
    return 8 * operand + 2 * math.sqrt(terms) * accumulator


def matmul_precision(device: torch.device) -> str:
    """The format to which `device` may round the operands of a float32 matrix product, as things are set now."""
    if device.type not in ("cpu", "cuda"):
        return "bf16"  # torch cannot tell, and some accelerators go this low by default
    if device.type == "cuda" and os.environ.get("NVIDIA_TF32_OVERRIDE") == "1":
        return "tf32"
    if not hasattr(torch.backends, "fp32_precision"):  # older releases have one setting for all devices
        return _FORMAT_BY_PRECISION[torch.get_float32_matmul_precision()]
    if device.type == "cuda":
        return str(torch.backends.cuda.matmul.fp32_precision)
    return str(torch.backends.mkldnn.matmul.fp32_precision)  # type: ignore[attr-defined]


def _accumulates_in_float16(device: torch.device) -> bool:
    """Whether float16 products may be summed in float16. torch 2.6 has no such setting."""
    return device.type == "cuda" and getattr(torch.backends.cuda.matmul, "allow_fp16_accumulation", False)
