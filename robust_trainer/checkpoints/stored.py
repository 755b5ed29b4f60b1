"""Judges whether the tensors of a checkpoint load and are finite."""

from collections.abc import Collection, Iterable, Mapping
from functools import partial
from pathlib import Path

import torch

from ..guard.context import Context
from ..incidents import shorten
from ..upstream.torch.tensors import named_weights, packed_weights, saved_adapter_name
from ..upstream.transformers import layout, saving
from ..weights.scan import SCAN, scan
from ..weights.tensor_files import DamagedFile, readers, reading, tensors_in

_MOMENTA = ("exp_avg", "momentum_buffer")  # an infinity elsewhere in an optimizer only stills that weight


def flaw(context: Context, files: Iterable[Path], known_finite: Collection[Path] = ()) -> str | None:
    """Why training cannot go on from these files, or `None`. Those that are `known_finite` are opened, but not read.

    If none is flawed but one could not be read, it raises that `OSError`.
    """
    model = context.trainer.model
    live = {} if model is None else named_weights(model)  # a search lets go of its model between trials
    live |= {saved_adapter_name(name, model): each for name, each in live.items()}
    packed = set() if model is None else packed_weights(model)
    own_loader = saving.has_own_reader(context.trainer)
    failed_read = None
    for file in files:
        try:
            if layout.is_random_state(file.name):  # loading it takes a change to torch's list of safe types
                reading(file, partial(torch.serialization.get_unsafe_globals_in_checkpoint, file))
            elif file in known_finite:
                next(readers(file), None)
            else:
                for name, saved in tensors_in(file):
                    if name not in packed and _bad(context, name, saved, live):
                        return f"{name} in {file.name} holds NaN or Inf"
        except DamagedFile as error:
            if not own_loader and not layout.is_engines(file.name):  # those hold objects that only their loader knows
                return f"{file.name} is damaged, and does not load ({shorten(str(error), 120)})"
        except OSError as error:
            failed_read = error
    if failed_read is not None:
        raise failed_read
    return None


def _bad(context: Context, name: str, saved: torch.Tensor, live: Mapping[str, torch.Tensor]) -> bool:
    """What the model holds by design, a checkpoint may hold too. So may any weight that is not trained, an infinity."""
    with context.checks.optional(SCAN):
        weight, count = live.get(name), scan({name: saved}).get(name)
        if count is None:
            return False
        if weight is None:
            return bool(count.nan or name.endswith(_MOMENTA))
        own = scan({name: weight}).get(name)
        if count.nan:
            return weight.requires_grad or not (own and own.nan)
        visible = weight.numel() and not weight.is_meta and not context.engine.sharded
        return bool(weight.requires_grad and visible and not (own and own.inf))
    return False
