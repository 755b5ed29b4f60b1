"""Compares what two models compute from one batch, and names the weights and the settings in which they differ.

Outputs may differ by 0.035% in float32, by 3.1% in float16, and by 8.8% in bfloat16, with quantized weights, or after a
save of the user's. Where a weight or a buffer differs too, the last two limits are 0.1% and 0.8%.
"""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from ..messages.check_skipped import CannotCheck
from ..probes.forward import Forward, forward_passes
from ..upstream import peft
from ..upstream.kinds import Trainer, is_preference, is_rl
from ..upstream.transformers import language_model, reloading, saving
from ..upstream.trl import batch_formats

_MOST_TOKENS = 1024  # of the one row that a language model reads
_OUTPUT_VALUES = 1 << 20  # kept of each output, like the next of each weight
_WEIGHT_VALUES = 1 << 12
_MASKED = 1e30  # a logit of this size rules a token out
_SEED = 0
# Settings that a save, a load or the trainer sets, and that change no output.
_BOOKKEEPING = (
    "architectures",
    "dtype",
    "quantization_config",
    "transformers_version",
    "use_cache",
    "bos_token_id",
    "eos_token_id",
)


class Snapshot(NamedTuple):
    """A sample of a model's outputs and weights on the CPU, by name, and its configuration."""

    outputs: dict[str, torch.Tensor]
    weights: dict[str, torch.Tensor]
    settings: dict[str, Any]


class Difference(NamedTuple):
    """How far the outputs are apart, as a share of their size, and the names of what differs between the models."""

    share: float
    weights: list[str]
    settings: list[str]


def inputs_from(trainer: Trainer, batch: Mapping[str, Any]) -> dict[str, Any]:
    """The model's inputs: the batch, or its longest row where the trainer has a layout of its own or logits are big."""
    is_plain_text = language_model.is_causal(trainer.model) and language_model.is_text_only(trainer.model)
    rows = batch_formats.token_rows(batch)
    if rows is None or not (is_plain_text or is_rl(trainer) or is_preference(trainer)):
        return dict(batch)
    ids, attended = rows
    longest = attended.sum(dim=1).argmax()
    row = ids[longest][attended[longest]][None, :_MOST_TOKENS]
    return {"input_ids": row, "attention_mask": torch.ones_like(row)}


def snapshot(trainer: Trainer, inputs: Mapping[str, Any], model: nn.Module | None = None) -> Snapshot:
    """Runs the trainer's model, or `model` in the same way."""
    with forward_passes(trainer, is_rehearsal=True) as forward:
        if model is not None:
            forward = Forward(trainer, model)
        weights = {name: _sample(each, _WEIGHT_VALUES) for name, each in reloading.tensors(forward.model).items()}
        torch.default_generator.manual_seed(_SEED)  # some models draw masks even in evaluation
        output = forward.output(inputs)
        outputs = {name: _sample(each, _OUTPUT_VALUES) for name, each in _results(output)}
    config = getattr(language_model.base_model(forward.model), "config", None)
    settings = config.to_dict() if config is not None and hasattr(config, "to_dict") else {}
    return Snapshot(outputs=outputs, weights=weights, settings=settings)


def difference(trainer: Trainer, live: Snapshot, loaded: Snapshot) -> Difference | None:
    """`None` if rounding explains how the outputs differ."""
    names = live.outputs.keys() & loaded.outputs.keys()
    if not names or any(live.outputs[name].isnan().any() for name in names):
        raise CannotCheck("the model gives no finite output to compare")
    share = max(_distance(live.outputs[name], loaded.outputs[name]) for name in names)
    rounding = _rounding(trainer)
    weights = [
        name
        for name, values in live.weights.items()
        if name in loaded.weights and not peft.is_replaced(name) and _distance(values, loaded.weights[name]) > rounding
    ]
    # Other kernels round in other places, and the layers amplify that. A weight that differs needs no such allowance.
    tolerance = rounding**0.5
    if weights:
        tolerance = max(rounding, torch.finfo(torch.float32).eps ** 0.5)
    if share <= tolerance:
        return None
    settings = [
        name
        for name, value in live.settings.items()
        if loaded.settings.get(name, value) != value and name not in _BOOKKEEPING and not name.startswith("_")
    ]
    return Difference(share=share, weights=weights, settings=settings)


def _rounding(trainer: Trainer) -> float:
    """The relative step of the coarsest type in use. Quantized weights are the same in both, and compute in 16 bits."""
    dtypes = {weight.dtype for weight in trainer.model.parameters()} | {torch.float32}
    if trainer.args.fp16:
        dtypes.add(torch.float16)
    is_quantized = any(not dtype.is_floating_point or dtype.itemsize < 2 for dtype in dtypes)
    if trainer.args.bf16 or is_quantized or saving.has_own_writer(trainer):  # a script may save in 16 bits
        return float(torch.finfo(torch.bfloat16).eps)
    return float(max(torch.finfo(dtype).eps for dtype in dtypes))


def _results(output: Any) -> Iterator[tuple[str, torch.Tensor]]:
    """The logits, or else every tensor of real numbers that the model returns."""
    if isinstance(output, Mapping):
        named = dict(output)
    elif isinstance(output, tuple | list):
        named = {str(place): value for place, value in enumerate(output)}
    else:
        named = {"logits": output}
    if torch.is_tensor(named.get("logits")):
        named = {"logits": named["logits"]}
    return ((name, value) for name, value in named.items() if torch.is_tensor(value) and value.is_floating_point())


def _sample(tensor: torch.Tensor, count: int) -> torch.Tensor:
    """About `count` values, at a stride that is odd, so that it meets all columns."""
    stride = tensor.numel() // count | 1
    values = tensor.data.reshape(-1)[::stride]
    return values.to("cpu", copy=True).to(torch.complex64 if values.is_complex() else torch.float32)


def _distance(live: torch.Tensor, loaded: torch.Tensor) -> float:
    """The size of the difference over that of the larger one. It is 1 where they cannot be compared."""
    is_counted = live.abs() < _MASKED
    if live.shape != loaded.shape or not torch.equal(is_counted, loaded.abs() < _MASKED):
        return 1.0
    live = live[is_counted]
    loaded = loaded[is_counted]
    if torch.equal(live, loaded):
        return 0.0
    return float((live - loaded).norm() / max(live.norm(), loaded.norm()))
