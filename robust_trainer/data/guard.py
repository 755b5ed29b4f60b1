"""The data checks of one trainer, behind the few calls that the mixin makes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ..incidents import Incident


class DataGuard:
    """Runs the data checks of `trainer`. No method raises a finding: they are returned."""

    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer

    def prepare(self, upstream_prepare: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return upstream_prepare(*args, **kwargs)

    def check(
        self, rank: int = 0, world: int = 1, gather: Callable[[Any], list[Any]] = lambda x: [x]
    ) -> list[Incident]:
        return []

    def preview(self) -> list[Incident]:
        return []

    def start(self) -> None:
        """A training loop begins."""

    def watch(self, inputs: Any) -> list[Incident]:
        return []

    def finish(self) -> list[Incident]:
        return []
