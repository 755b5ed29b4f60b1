"""Puts SIGTERM, SIGHUP and Ctrl-C off until the last finished step has been saved, and counts each SIGUSR1.

Python runs a handler only when the main thread is back from native code. So a process that hangs in a collective call
does not notice these signals, and takes SIGKILL, which every launcher sends in the end.
"""

import functools
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import FrameType
from typing import Any, NoReturn

from ..upstream.torch import dataloader

logger = logging.getLogger("robust_trainer")

_DEFAULTS: dict[int, Any] = {signal.SIGTERM: signal.SIG_DFL, signal.SIGINT: signal.default_int_handler}
if hasattr(signal, "SIGHUP"):
    _DEFAULTS[signal.SIGHUP] = signal.SIG_DFL
_SAVE_REQUEST = getattr(signal, "SIGUSR1", None)
_ECHO_SECONDS = 1.0  # within which a program such as `timeout` or `uv run` passes on a Ctrl-C that the run has got


class Interrupt(BaseException):
    """A signal has cut an `interruptible` block short."""


class Signals:
    """Handles the signals from `take` to `release`. A script's own handler keeps its signal, and is only overheard.

    Launchers repeat a signal, or follow it with another. So only a second Ctrl-C ends the run before it is saved, and
    not even that `under_launcher`, where it cannot come from the keyboard.

    Attributes:
        defers: Whether a signal waits for the run to act on it. If not, it ends the run at once.
        received: The signal that is waiting.
        heard: The first signal of all, also if a handler of the script's took it.
        has_ended_run: `end` was called, so a `KeyboardInterrupt` is not the script's own.
        passed_on: A signal that a handler of the script's has passed on to ours, which it had replaced.
        saves_asked: How often SIGUSR1 has come.
    """

    def __init__(self, under_launcher: bool, before_death: Callable[[int], None], takes_save_requests: bool) -> None:
        self.defers = False
        self.received: int | None = None
        self.heard: int | None = None
        self.has_ended_run = False
        self.passed_on: int | None = None
        self.saves_asked = 0
        self._takes_save_requests = takes_save_requests
        self._under_launcher = under_launcher
        self._before_death: Callable[[int], None] | None = before_death
        self._replaced: dict[int, tuple[Any, Any]] = {}  # the handler that was there, and the one that we put there
        self._received_at = 0.0
        self._fatal: int | None = None  # a signal that came while Ctrl-C was waiting, and that no script can catch
        self._is_interruptible = False

    def has_come(self) -> bool:
        """Whether a signal is waiting to be acted on."""
        return self.received is not None

    def take(self) -> None:
        """Installs the handlers. Python allows that in the main thread only."""
        if self._replaced or threading.current_thread() is not threading.main_thread():
            return
        _protect_children()
        _ACTIVE.append(self)
        for number, default in _DEFAULTS.items():
            handler = signal.getsignal(number)
            if handler == default:
                self._replace(number, self._handle)
            elif callable(handler):
                self._replace(number, functools.partial(self._overhear, handler))
        if self._takes_save_requests and _SAVE_REQUEST and _is_unhandled(_SAVE_REQUEST):
            self._replace(_SAVE_REQUEST, self._note_save_request)

    def takes_signal(self, number: int | None) -> bool:
        """Whether the handler of this signal is ours now."""
        return number in self._replaced and signal.getsignal(number) is self._replaced[number][1]

    def release(self) -> None:
        """Puts back each handler, unless the script has installed another since."""
        for number, (original, ours) in self._replaced.items():
            if signal.getsignal(number) is ours:
                signal.signal(number, original)
        self._replaced = {}
        if self in _ACTIVE:
            _ACTIVE.remove(self)

    def close(self) -> None:
        self.release()
        self._before_death = None  # it refers back to this, and would keep a deleted trainer's memory

    @contextmanager
    def interruptible(self, is_allowed: bool) -> Iterator[None]:
        """Lets a signal raise `Interrupt` in the block, which may be waiting for workers that the signal has killed."""
        self._is_interruptible = is_allowed
        try:
            yield
        finally:
            self._is_interruptible = False

    def accept(self, number: int) -> None:
        """Makes this the signal that waits for the rescue."""
        self.received = number
        self._received_at = time.monotonic()
        if hasattr(signal, "SIGCHLD") and dataloader.watches_workers(signal.getsignal(signal.SIGCHLD)):
            self._replace(signal.SIGCHLD, signal.SIG_DFL)  # or the death of a worker would spoil the save
        with suppress(Exception):  # the terminal may be closed, or in the middle of a write
            hint = " Press Ctrl-C again to end it at once." if self._may_be_repeated(number) else ""
            name = signal.Signals(number).name
            logger.warning("robust_trainer: got %s. The run ends once its last finished step is saved.%s", name, hint)

    def end(self, number: int) -> NoReturn:
        """Ends the run as this signal would have without the guard."""
        number = self._fatal or number
        self.has_ended_run = True
        if number == signal.SIGINT:
            self.received = None
            self.defers = False
            raise KeyboardInterrupt
        try:
            if self._before_death is not None:
                self._before_death(number)
        finally:
            for stream in (sys.stdout, sys.stderr):
                with suppress(Exception):
                    stream.flush()
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
            os._exit(128 + number)  # the first process of a container is immune to it

    def _replace(self, number: int, handler: Any) -> None:
        self._replaced[number] = signal.getsignal(number), handler
        signal.signal(number, handler)

    def _note_save_request(self, number: int, frame: FrameType | None) -> None:
        self.saves_asked += 1

    def _overhear(self, handler: Callable[..., Any], number: int, frame: FrameType | None) -> None:
        self.heard = self.heard or number
        handler(number, frame)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        self.heard = self.heard or number
        if number not in self._replaced:  # a script has kept this handler beyond the run, or in a child
            self._before_death = None
            self.end(number)
        elif number != signal.SIGINT and signal.getsignal(number) is not self._replaced[number][1]:
            self.passed_on = number
        elif not self.defers:
            self.end(number)
        elif self.received is None:
            self.accept(number)
            if self._is_interruptible:
                raise Interrupt
        elif number != signal.SIGINT:
            self._fatal = self._fatal or number
        elif self._may_be_repeated(self.received) and time.monotonic() - self._received_at > _ECHO_SECONDS:
            self.end(number)

    def _may_be_repeated(self, number: int) -> bool:
        return number == signal.SIGINT and not self._under_launcher


def _is_unhandled(number: int) -> bool:
    """Python does not know of a handler in native code, such as `faulthandler`'s. Linux lists them all."""
    with suppress(OSError):
        for line in Path("/proc/self/status").read_text(errors="replace").splitlines():
            if line.startswith("SigCgt:") and int(line.split()[1], 16) >> (number - 1) & 1:
                return False
    return signal.getsignal(number) == signal.SIG_DFL


def _spare_workers(number: int, frame: FrameType | None) -> None:
    """A scheduler signals every process of a job. The run goes on only if its loader's workers do."""
    if not dataloader.is_worker():
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)


_ACTIVE: list[Signals] = []
_FORKING = threading.local()


@functools.cache
def _protect_children() -> None:
    """Gives a forked child the handlers that it would have under stock. Without an active run, the hooks do nothing.

    A child inherits our handlers, and would lose a signal that came before it has put the defaults back. So the signals
    are blocked across the fork, and wait.
    """
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=_block, after_in_parent=_unblock, after_in_child=_reset_child)


def _block() -> None:
    _FORKING.mask = signal.pthread_sigmask(signal.SIG_BLOCK, _DEFAULTS) if _ACTIVE else None


def _unblock() -> None:
    if (mask := getattr(_FORKING, "mask", None)) is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _reset_child() -> None:
    takes_save_requests = any(each.takes_signal(_SAVE_REQUEST) for each in _ACTIVE)
    for each in reversed(_ACTIVE[:]):
        each.close()
    if takes_save_requests and _SAVE_REQUEST:
        signal.signal(_SAVE_REQUEST, _spare_workers)
    _unblock()
