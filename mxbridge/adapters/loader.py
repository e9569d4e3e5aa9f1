"""The Gluon adapter."""

from __future__ import annotations

import functools
from collections import OrderedDict, deque
from typing import Any, Iterator, Mapping, Sequence

from mxnet import Context
from mxnet.gluon.data import DataLoader
from mxnet.ndarray import NDArray

from ..batch import host
from ..batch.placing import for_gluon, send
from ..batch.record import Batch
from ..batch.shares import fair_shares
from ..stream import Stream
from ..stream.fields import AdapterOptions
from .base import Adapter, AdapterSource


class DataIterLoader(Adapter, DataLoader):
    """Any source of batches as a Gluon ``DataLoader``: each row once in a pass, and no filler.

    A batch is a flat tuple, data then labels, or a bare array if there is only one field. The
    arrays keep the source's types, and are ``mx.np`` arrays under ``npx.set_np()``.

    :param data_iter: A ``DataIter``, a Gluon ``DataLoader``, or any iterable of batches.
    :param last_batch: ``"keep"`` a short last batch, or ``"discard"`` it.
    :param ctx: A list makes each field a list of per-device slices; one context puts it there.
    :param work_load_list: Each device's relative share of a batch.
    :param as_dict: Yield ordered dicts from name to array.
    :param num_batches: Makes every pass this long; the next goes on where the last one stopped.
    :param num_samples: The rows in a pass, for a source that doesn't report its filler.
    :param layout: Such as ``"TNC"``, where the source doesn't say which axis counts the rows.
    :param pad_value: What a ``BucketSampler``'s sequences are padded with; or a dict by field.
    :param length_name: Adds a data field of this name with each sequence's true length.
    :param prefetch: How many batches a thread reads ahead.
    :param progress: Show a progress bar for each pass.
    """

    # DataLoader's constructor isn't run, as there is no dataset. Its __del__ reads this.
    _worker_pool = None

    def __init__(
        self,
        data_iter: object,
        *,
        last_batch: str = "keep",
        ctx: Context | Sequence[Context] | None = None,
        work_load_list: Sequence[float] | None = None,
        as_dict: bool = False,
        num_batches: int | None = None,
        num_samples: int | None = None,
        layout: str | Mapping[Any, str] | None = None,
        pad_value: float | Mapping[Any, float] | None = None,
        length_name: str | None = None,
        prefetch: int = 0,
        progress: bool = False,
    ) -> None:
        options = AdapterOptions(locals(), None)
        self._stream = Stream(data_iter, options)
        self._shares = functools.lru_cache(16)(functools.partial(fair_shares, loads=options.loads))
        self._as_dict, self._one_context = as_dict, isinstance(ctx, Context)
        #: The shares of the last two batches, which the devices may have yet to work on.
        self._in_flight: deque[list[NDArray]] = deque()

    def __iter__(self) -> Iterator[Any]:
        next_batch = functools.partial(self._stream.next, self._stream.take_pass())
        return (self._present(batch) for batch in iter(next_batch, None))

    def peek(self) -> Any:
        """The batch that comes next, without consuming it."""
        return self._present(self._stream.peek())

    def refresh(self) -> None:
        """Nothing to do: DataLoader starts its workers here, and ours start by themselves."""

    def close(self) -> None:
        """End this adapter's thread and workers. The source stays usable."""
        super().close()
        self._in_flight.clear()

    def _present(self, batch: Batch) -> Any:
        fields: list[Any]
        if self._stream.options.devices:
            sent = self._send(batch)
            fields = [shares[0] for shares in sent] if self._one_context else sent
        else:
            fields = for_gluon(batch.arrays)
        if self._as_dict:
            return OrderedDict(zip(batch.names, fields))
        return fields[0] if len(fields) == 1 else tuple(fields)

    def _send(self, batch: Batch) -> list[list[Any]]:
        """MXNet queues work without limit, and each queued step keeps its batch on the device."""
        for array in self._in_flight.popleft() if len(self._in_flight) == 2 else ():
            host.wait_until_unused(array)
        options, axes = self._stream.options, self._stream.pipeline.fields.axes
        shares = self._shares(batch.rows)
        fields = zip(batch.names, batch.arrays, axes)
        sent = [send(*field, shares, options.devices, owned=True) for field in fields]
        self._in_flight.append([a for field in sent for a in field if isinstance(a, NDArray)])
        return sent

    def _as_source(self) -> AdapterSource:
        return AdapterSource("DataIterLoader", self._stream, ordered=not self._as_dict)
