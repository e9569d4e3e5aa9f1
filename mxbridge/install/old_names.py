"""The standard library's names that old scripts use, and that Python has since removed."""

from __future__ import annotations

import base64
import collections
import collections.abc
import fractions
import inspect
import math
import threading
import time

ArgSpec = collections.namedtuple("ArgSpec", "args varargs keywords defaults")


def restore() -> None:
    """Add each old name that this Python lacks."""
    # Reading ByteString warns on Python 3.12, and no training script needs it.
    abstract = [name for name in collections.abc.__all__ if name != "ByteString"]
    old: list[tuple[object, dict[str, object]]] = [
        (collections, {name: getattr(collections.abc, name) for name in abstract}),
        (base64, {"encodestring": base64.encodebytes, "decodestring": base64.decodebytes}),
        (fractions, {"gcd": math.gcd}),
        (inspect, {"getargspec": lambda function: ArgSpec(*inspect.getfullargspec(function)[:4])}),
        (threading.Thread, {"isAlive": threading.Thread.is_alive}),
        (time, {"clock": time.process_time}),
    ]
    for home, names in old:
        for name in names.keys() - vars(home).keys():
            setattr(home, name, names[name])
