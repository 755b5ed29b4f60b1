"""Runs compiled modules eagerly for a while."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

_LOCK = threading.Lock()
_STANCE = ExitStack()
_blocks = 0


@contextmanager
def uncompiled() -> Iterator[None]:
    """A block in which compiled modules run eagerly, so that a probe's shapes do not enter their caches.

    The setting is the whole process's. Blocks in several threads may end in any order, so the last one puts it back.
    """
    global _blocks
    with _LOCK:
        if not _blocks:
            _STANCE.enter_context(torch.compiler.set_stance("force_eager"))
        _blocks += 1
    try:
        yield
    finally:
        with _LOCK:
            _blocks -= 1
            if not _blocks:
                _STANCE.close()
