"""Reads the tensors in a checkpoint's files, to judge whether they load and are finite."""

from collections.abc import Collection, Iterable, Mapping
from functools import partial
from pathlib import Path

import torch

from ..guard.context import Context
from ..runtime.text import shorten
from ..upstream.torch.tensors import named_weights, packed_weights, saved_adapter_name
from ..upstream.transformers import layout, saving
from ..weights.scan import SCAN, Count, scan
from ..weights.tensor_files import DamagedFile, readers, reading, tensors_in

_MOMENTA = ("exp_avg", "momentum_buffer")  # an infinity elsewhere in an optimizer only stills that weight


def flaw(context: Context, files: Iterable[Path], known_finite: Collection[Path] = ()) -> str | None:
    """Why training cannot go on from these files, or `None`. Those that are `known_finite` are opened, but not read.

    If none is flawed but one could not be read, it raises that `OSError`.
    """
    model = context.trainer.model
    live: dict[str, torch.Tensor] = {}
    packed: set[str] = set()
    if model is not None:  # a search lets go of its model between trials
        live = named_weights(model)
        live |= {saved_adapter_name(name, model): weight for name, weight in live.items()}
        packed = packed_weights(model)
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
                    if name not in packed and _is_non_finite(context, name, saved, live):
                        return f"{name} in {file.name} holds NaN or Inf"
        except DamagedFile as error:
            if not own_loader and not layout.is_fsdp_file(file.name):  # those hold objects that only their loader knows
                return f"{file.name} is damaged, and does not load ({shorten(str(error), 120)})"
        except OSError as error:
            failed_read = error
    if failed_read is not None:
        raise failed_read
    return None


def _is_non_finite(context: Context, name: str, saved: torch.Tensor, live: Mapping[str, torch.Tensor]) -> bool:
    """Whether a saved tensor holds NaN or Inf that the live model does not hold by design."""
    with context.optional(SCAN):
        in_file = scan({name: saved}).get(name)
        if in_file is None:
            return False
        weight = live.get(name)
        if weight is None:  # it is the optimizer's
            return bool(in_file.nan or name.endswith(_MOMENTA))
        in_model = scan({name: weight}).get(name, Count())
        if in_file.nan:
            return weight.requires_grad or not in_model.nan
        is_whole = weight.numel() > 0 and not weight.is_meta and not context.engine.sharded
        return weight.requires_grad and is_whole and not in_model.inf  # a frozen weight may hold an infinity
    return False
