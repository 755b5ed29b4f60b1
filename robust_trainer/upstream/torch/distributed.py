"""What torch.distributed knows, but does not make public."""

from contextlib import suppress
from typing import Any

import torch.distributed as dist

GENERATED_MODULES = "_remote_module_"  # how the files begin that it writes to a temporary folder, and imports


def collectives_begun() -> int | None:
    """How many collective calls this rank has entered. The rank that the others wait for has the fewest."""
    with suppress(Exception):
        group: Any = dist.group.WORLD
        return int(group._get_sequence_number_for_group())
    return None


def is_lost_rank(error: BaseException) -> bool:
    """Whether a collective call has failed because another rank is gone. gloo says so in a plain `RuntimeError`."""
    return isinstance(error, dist.DistError) or (isinstance(error, RuntimeError) and "gloo/transport" in str(error))


def default_store() -> Any:
    """The key-value store through which the ranks found each other."""
    return dist.distributed_c10d._get_default_store()
