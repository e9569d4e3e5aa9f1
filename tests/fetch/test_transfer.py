"""Messages between processes."""

import itertools
import os
import socket
import sys

import psutil
import pytest

from mxbridge.fetch import transfer


def interrupted_after(calls, function, *args):
    """Run a function with a Ctrl-C as that many C calls have returned. True if it got so far."""
    returns = itertools.count(1)

    def watch(frame, event, argument):
        if event == "c_return" and next(returns) == calls:
            raise KeyboardInterrupt

    sys.setprofile(watch)
    try:
        function(*args)
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    return False


@pytest.mark.skipif(
    not hasattr(os, "memfd_create"), reason="Ctrl-C can make tempfile itself lose a descriptor"
)
def test_ctrl_c_while_sending_loses_no_descriptor():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        before, calls = psutil.Process().num_fds(), 1
        while interrupted_after(calls, transfer.send, ours, [1, 2]):
            assert psutil.Process().num_fds() <= before
            calls += 1
        assert calls > 3
        assert transfer.receive(theirs) == [1, 2]
