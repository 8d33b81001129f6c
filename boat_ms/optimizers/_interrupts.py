"""Holds Ctrl-C back until the state is whole."""

from __future__ import annotations

import contextlib
import importlib
import os
import signal
import threading
from collections.abc import Iterator
from typing import Any

#: What `signal` wraps. Its search for each handler among the enums is a tenth of a small step.
_raw: Any = importlib.import_module("_signal")


class _Fit(threading.local):
    #: Whether `noted` has the signals, and whether it must not raise just now.
    noting = holding = False
    #: The thread's signal mask from before a fork.
    mask: Any = None


_fit = _Fit()
#: The signals that are taken over, each with the handler that it had.
_replaced: list[tuple[int, Any]] = []


def _before_fork() -> None:
    _fit.mask = signal.pthread_sigmask(signal.SIG_BLOCK, {number for number, _ in _replaced})


def _after_fork() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _fit.mask)


def _in_child() -> None:
    """Give a forked process the user's handlers. With ours, its pool could not terminate it."""
    for number, handler in reversed(_replaced):
        _raw.signal(number, handler)
    _fit.noting = False
    _after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)


@contextlib.contextmanager
def _handling(number: int, handler: Any) -> Iterator[None]:
    main = threading.current_thread() is threading.main_thread()
    # None: a handler that Python did not install, and so could not put back.
    if not main or _raw.getsignal(number) in (None, signal.SIG_IGN):
        yield
        return
    _replaced.append((number, _raw.signal(number, handler)))
    try:
        yield
    finally:
        _raw.signal(*_replaced.pop())


def _as_ctrl_c(number: int, frame: Any) -> None:
    handler = _raw.getsignal(signal.SIGINT)
    (handler if callable(handler) else signal.default_int_handler)(signal.SIGINT, frame)


@contextlib.contextmanager
def survivable() -> Iterator[None]:
    """Keep Ctrl-C from ending the process: a graph takes SIGINT over, and sends SIGTERM for it."""
    if _fit.noting or _raw.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    own = _raw.getsignal(signal.SIGINT)  # to be put back, which MindSpore does not do
    with _handling(signal.SIGTERM, _as_ctrl_c), _handling(signal.SIGINT, own):
        yield


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    """Let no Ctrl-C raise within the block."""
    if _fit.noting:
        before, _fit.holding = _fit.holding, True
        try:
            yield
        finally:
            _fit.holding = before
        return
    caught: list[int] = []
    try:
        with _handling(signal.SIGINT, lambda number, frame: caught.append(number)), survivable():
            yield
    finally:
        if caught:
            signal.raise_signal(signal.SIGINT)


@contextlib.contextmanager
def noted() -> Iterator[list[int]]:
    """Put the first Ctrl-C in a list for the block to act on. A second one raises at once."""
    caught: list[int] = []

    def handler(number: int, frame: Any) -> None:
        if caught and not _fit.holding:
            raise KeyboardInterrupt
        caught.append(number)

    with contextlib.ExitStack() as stack:
        stack.enter_context(_handling(signal.SIGINT, handler))
        # Each run of a MindSpore graph takes SIGINT over, and turns it into SIGTERM.
        if _raw.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            stack.enter_context(_handling(signal.SIGTERM, handler))
        stack.callback(setattr, _fit, "noting", _fit.noting)
        _fit.noting = True
        yield caught
