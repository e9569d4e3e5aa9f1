"""The global random generators: NumPy's and Python's are saved, and MXNet's is seeded."""

from __future__ import annotations

import random
from typing import Any, Tuple

import mxnet as mx
import numpy as np

from ..stock import in_legacy_mode

#: NumPy's state and Python's, in built-in types, so that any NumPy reads what another has saved.
States = Tuple[Any, Any]


def get_states() -> States:
    name, key, *rest = np.random.get_state()
    version, words, spare = random.getstate()
    return (name, _packed(key), *rest), (version, _packed(words), spare)


def set_states(states: States) -> None:
    (name, key, *rest), (version, words, spare) = states
    numpys: Any = name, np.frombuffer(key, "<u4"), *rest
    np.random.set_state(numpys)
    random.setstate((version, tuple(np.frombuffer(words, "<u4").tolist()), spare))


@in_legacy_mode
def draw_seed() -> int:
    """From MXNet's generator, so that ``mx.random.seed`` still decides the run."""
    return int(mx.nd.random.randint(0, 2**31 - 1, 1, ctx=mx.cpu()).asscalar())


def seed_mxnet(*values: int) -> None:
    mx.random.seed(int(np.random.SeedSequence(values).generate_state(1)[0] >> 1))


def _packed(words: Any) -> bytes:
    return np.asarray(words, "<u4").tobytes()
