"""What a checkpoint holds of the training data: a fingerprint, and the order of the epoch."""

from __future__ import annotations

import collections
import contextlib
import copy
import itertools
import random
import re
import zlib
from numbers import Integral, Number
from typing import Any, Callable, Iterator, Mapping, Sequence, Tuple

import mxnet as mx
import numpy as np
from mxnet.base import _as_list
from mxnet.io import DataBatch, NDArrayIter, PrefetchingIter
from mxnet.rnn import BucketSentenceIter

from ...batch.arrays import DENSE, as_numpy, csr_parts, is_csr
from ...datasets.hdf5 import HDF5Dataset
from ...datasets.recordio import RecordFile
from ...fetch.datasets import Layers, Unknown, columns_of, encoded_images
from ...sources.base import len_of
from ...sources.inspection import held_by, nested_in
from ..sources import OpenSource
from ..stock import in_legacy_mode

#: The states of NumPy's and Python's global generators.
Generators = Tuple[Any, Any]
_IN_MEMORY = NDArrayIter, BucketSentenceIter
#: Datasets that run none of the user's code, and give the same samples each time.
_STORED = list, tuple, HDF5Dataset, RecordFile
_GENERATORS = np.random.RandomState, np.random.Generator, random.Random


def get_generators() -> Generators:
    (name, key, *rest), (version, words, spare) = np.random.get_state(), random.getstate()
    packed = [np.asarray(each, "<u4").tobytes() for each in (key, words)]
    return (name, packed[0], *rest), (version, packed[1], spare)


def set_generators(states: Generators) -> None:
    (name, key, *rest), (version, words, spare) = states
    np.random.set_state((name, np.frombuffer(key, "<u4"), *rest))  # type: ignore
    random.setstate((version, tuple(np.frombuffer(words, "<u4").tolist()), spare))


class DataOrder:
    """An epoch is begun again as it was. Then an adapter seeks, and a plain DataIter is read on."""

    def __init__(self, train: OpenSource) -> None:
        self._train, self._batches, self._stream = train, train.batches, train.stream
        if self._stream:
            self._batches.peek()  # As a resumed job will, to check the adapter's state.
        seeks = self._stream and self._stream.state_is_complete
        self._iterators = [] if seeks else held_by(train.innermost, resized=True)
        #: How this epoch began. Format 1 knows no iterator's order, but has every earlier epoch.
        self.starts: list[dict[str, Any]] = []
        #: An adapter's positions before the last two reads. The first is before the last trained
        #: batch, so loading that position reads no batch that is still to be trained.
        self._positions: collections.deque[Any] = collections.deque([None], maxlen=2)

    def start_epoch(self, reset: bool) -> None:
        orders = list(map(_order_of, self._iterators))
        self.starts = [{"generators": get_generators(), "orders": orders, "reset": reset}]
        self._positions.extend([None, None])
        if reset:
            self._batches.reset()

    def state(self, trained: int) -> dict[str, Any]:
        adapter = self._stream and self._stream.state_dict(self._positions[0])
        return {"starts": self.starts, "adapter": adapter, "passed": max(0, trained - 1)}

    def go_to_start(self, seed: Callable[[int], None]) -> None:
        """``seed`` seeds MXNet's generator as at the start of the epoch that many epochs back."""
        source, kinds = self._train.source, set(map(type, self._iterators))
        restarts = kinds and (hasattr(source, "reset") or not hasattr(source, "__next__"))
        # An adapter holds its first batch already. Only these iterators can give that batch again.
        rewinds = self._stream and kinds <= {*_IN_MEMORY, PrefetchingIter}
        for back, start in zip(reversed(range(len(self.starts))), self.starts):
            anew = start["reset"] or (rewinds and start["orders"])
            if anew and restarts:
                next(iter(self._batches), None)  # A pass that has given nothing isn't begun again.
                if self._stream:
                    self._batches.reset()  # The adapter leaves its iterators until the next read.
            for iterator, order in zip(self._iterators, start["orders"]):
                if anew and not start["reset"] and type(iterator) in _IN_MEMORY:
                    iterator.reset()
                if anew or not self._stream:
                    _set_order(iterator, order)
            set_generators(start["generators"])
            seed(back)
            if start["reset"]:
                self._batches.reset()

    def rest_of_pass(self, adapter: Any = None, passed: int = 0, trained: int = 0) -> Any:
        """The batches after those trained, or None if the pass is not in the order that it had.

        :param adapter: An adapter's state, from after ``passed`` batches.
        """
        if self._stream:
            try:
                if adapter:
                    self._batches.load_state_dict(adapter)
            except ValueError:
                return None
            self._batches.peek()  # Only now is the adapter's position that of the pass it gives.
            batches = self._noting_positions(iter(self._batches))
        else:
            _, first, rest = self._train.start_pass()
            fields = [array.data if is_csr(array) else array for array in _as_list(first)[0].data]
            checksum = zlib.crc32(b"".join(as_numpy(field).tobytes() for field in fields))
            if self.starts[-1].setdefault("checksum", checksum) != checksum:
                return None
            # The chain would call iter() again, which may reset the iterator.
            batches, passed = itertools.chain([first], iter(lambda: next(rest, None), None)), 0
        passed += sum(1 for _ in itertools.islice(batches, trained - passed))
        return batches if passed == trained else None

    def _noting_positions(self, batches: Iterator[DataBatch]) -> Iterator[DataBatch]:
        while True:
            self._positions.append(self._stream.position)
            if (batch := next(batches, None)) is None:
                return
            yield batch


def _order_of(iterator: Any) -> dict[str, Any]:
    """What decides an iterator's next shuffle, besides the global generators.

    Iterators shuffle the order that they have, and MXNet's shuffle the rows themselves. A row is
    then known by its rank among all rows, which doesn't depend on any order.
    """
    own, shuffles = getattr(iterator, "__dict__", {}), getattr(iterator, "shuffle", True)
    tables = _tables_of(iterator) if shuffles else []
    return {
        "generators": {n: _state_of(own[n]) for n in own if type(own[n]) in _GENERATORS},
        "indices": {n: copy.copy(own[n]) for n in own if shuffles and _is_index(iterator, n)},
        "ranks": [_row_keys(table)[0].argsort().argsort().astype("u4") for table in tables],
    }


def _set_order(iterator: Any, order: Mapping[str, Any]) -> None:
    for name, state in order["generators"].items():
        generator: Any = getattr(iterator, name, None)
        if hasattr(generator, "bit_generator"):
            generator.bit_generator.state = state
        elif generator is not None:
            generator.__setstate__(state)
    for name, index in order["indices"].items():
        setattr(iterator, name, copy.copy(index))
    for table, ranks in zip(_tables_of(iterator), order["ranks"]):
        rows = _row_keys(table)[0].argsort()[ranks]
        for field in table:
            sparse = is_csr(field) and mx.nd.take(field, mx.nd.array(rows, dtype="int64"))
            field[:] = as_numpy(field)[rows] if sparse is False else sparse


def _is_index(iterator: Any, name: str) -> bool:
    """Whether an attribute counts epochs, or lists the rows in their order."""
    value = vars(iterator)[name]
    if not isinstance(value, (list, np.ndarray)):
        return name.strip("_") == "epoch" and type(value) is int
    if isinstance(iterator, (mx.image.ImageIter, BucketSentenceIter)):
        return name in ("idx", "seq")
    named = re.search("idx|index|indices|order|perm", name) and len_of(value)
    return bool(named and isinstance(value[0], Integral) and set(value) == set(range(len(value))))


def _state_of(rng: Any) -> Any:
    return rng.bit_generator.state if hasattr(rng, "bit_generator") else rng.__getstate__()


@in_legacy_mode
def describe(train: OpenSource) -> dict[str, Any]:
    """What tells this data from other data. An adapter's own state holds more of its settings."""
    source, inner = train.source, train.innermost
    found: dict[str, Any] = {"the training data": type(source).__name__}
    if train.is_direct:
        found["fields"] = [f"{d.name} {tuple(d.shape)}" for side in train.fields for d in side]
        found["the data's length"] = getattr(source, "num_data", None) or len_of(source)
    tables = [table for each in nested_in(inner, resized=True) for table in _tables_of(each)]
    found["the data's fingerprint"] = [size for table in tables for size in _row_keys(table)[1]]
    with contextlib.suppress(Unknown):
        found["the data's fingerprint"].append(_digest(getattr(inner, "_dataset", inner)))
    return found


def _tables_of(iterator: Any) -> list[Sequence[Any]]:
    """The rows that one of MXNet's iterators holds in memory. A table is a list of fields."""
    if type(iterator) is BucketSentenceIter:
        buckets = zip(iterator.data, iterator.nddata, iterator.ndlabel)
        return [bucket for bucket in buckets if len(bucket[0])]
    if not (isinstance(iterator, NDArrayIter) and hasattr(iterator, "data_list")):
        return []
    fields = [array for _, array in iterator.data + iterator.label]
    return [fields] if all(isinstance(each, mx.nd.NDArray) for each in fields) else []


def _digest(data: Any, most: int = 64) -> float:
    """A number for a dataset, a sample or a batch. Of what lies on a disk, it reads a few rows."""
    if isinstance(data, (bytes, memoryview)):
        return zlib.crc32(data) / 2**32
    if isinstance(data, (DataBatch, dict)):
        data = [*data.values()] if isinstance(data, dict) else [data.data, data.label]
    if isinstance(data, (Number, np.ndarray)) or type(data) in DENSE:
        values = np.atleast_1d(as_numpy(data))
        values = values[:: 1 + len(values) // most] if type(data) is np.memmap else values
        numbers: Any = np.log1p(abs(_projected(values, 0))) if values.dtype.kind in "biuf" else []
    elif (images := encoded_images(data := Layers(data).base)) or type(data) in _STORED:
        read, rows = images.read if images else data.__getitem__, range(len(data))
        numbers = [_digest(read(row), 2 + most // 8) for row in rows[:: 1 + len(rows) // most]]
    else:
        numbers = list(map(_digest, columns_of(data)))
    return float(np.dot(numbers, 2 + np.sin(range(len(numbers)))) / max(1, len(numbers)))


def _row_keys(table: Sequence[Any]) -> tuple[np.ndarray, list[float]]:
    """A number that tells each row from the others, and a few that describe the rows in any order.

    Unlike checksums, these numbers barely change with the data's last bits.
    """
    columns = [_projected(field, number) for number, field in enumerate(table)]
    sizes = [float(np.abs(column).mean()) for column in columns]
    keys = np.sum([column / (size or 1) for column, size in zip(columns, sizes)], axis=0)
    return keys, [*sizes, float(np.square(keys + 1).mean())]


def _projected(field: Any, seed: int) -> np.ndarray:
    """Each row's sum under random weights."""
    weights = np.random.RandomState(seed).standard_normal(int(np.prod(field.shape[1:])))
    if is_csr(field):
        values, columns, starts = csr_parts(field)
        rows = np.repeat(np.arange(len(field)), np.diff(starts))
        return np.bincount(rows, np.nan_to_num(values) * weights[columns], len(field))
    flat = as_numpy(field).reshape(len(field), len(weights))
    parts = np.array_split(flat, 1 + flat.size // 2**18)  # Each part is copied as float64.
    return np.concatenate([np.where(np.isfinite(part), part, 0) @ weights for part in parts])
