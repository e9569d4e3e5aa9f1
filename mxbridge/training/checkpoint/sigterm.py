"""Holds SIGTERM back until a checkpoint has been saved."""

from __future__ import annotations

import os
import signal
import threading
from typing import Any

from ...fetch import stock_pool


class Sigterm:
    def __init__(self) -> None:
        self.pending = False
        self._pid = os.getpid()
        self._theirs: Any = None

    def __enter__(self) -> Sigterm:
        self._hold()
        return self

    def __exit__(self, *exception: object) -> None:
        self._give_back()
        if self.pending:
            _raise()

    def deliver(self) -> None:
        """Do what the signal would have done. If the user's handler returns, the job goes on."""
        self._give_back()
        self.pending = False
        _raise()
        self._hold()

    def _hold(self) -> None:
        # Python can set a handler only in the main thread, and can't put back one that C code set.
        in_main = threading.current_thread() is threading.main_thread()
        if in_main and signal.getsignal(signal.SIGTERM) is not None:
            self._theirs = signal.signal(signal.SIGTERM, self._note)

    def _give_back(self) -> None:
        if signal.getsignal(signal.SIGTERM) == self._note:  # A callback may have set another.
            signal.signal(signal.SIGTERM, self._theirs)

    def _note(self, number: int, frame: Any) -> None:
        if os.getpid() == self._pid:
            self.pending = True
        else:  # A forked worker, which its pool is ending.
            self._give_back()
            signal.raise_signal(number)


def _raise() -> None:
    # A container's first process ignores a signal that it has no handler for, and goes on.
    if signal.getsignal(signal.SIGTERM) is signal.SIG_DFL and os.getpid() != 1:
        stock_pool.end_pools()
    signal.raise_signal(signal.SIGTERM)
