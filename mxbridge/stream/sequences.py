"""Pads sequences to the width of their bucket, so that there is one executor for each bucket."""

from __future__ import annotations

import bisect
from typing import Any, Hashable, Sequence

import numpy as np

from ..batch import host
from ..batch.casting import to_numpy
from ..batch.record import Samples
from ..checks import whole


class Buckets:
    def __init__(
        self,
        keys: Any,
        names: Sequence[Hashable],
        layouts: Sequence[str | None],
        first: Sequence[Any],
        pad_values: Sequence[Any],
        batch_major: bool,
        casts: bool,
        shared_layout: bool,
    ) -> None:
        keys = list(keys) if hasattr(keys, "__iter__") else []
        if not keys:
            raise ValueError("bucket_keys must list the buckets' widths, as in [10, 20, 40].")
        self.keys = sorted({whole("each of bucket_keys", key, 1, ValueError) for key in keys})
        self._names = list(names)
        self._pad_values = pad_values
        self._batch_major = batch_major
        #: The fields get another type later, so that theirs needn't hold the pad value.
        self._casts = casts
        self._axes = [_axes(layout) for layout in layouts]

        # Without a layout of its own, a field is a sequence if its lengths are the first field's.
        self._guessed = [shared_layout or layout is None for layout in layouts]
        samples = [self._samples(field, value) for field, value in enumerate(first)]
        lengths = [self._lengths(field, rows) for field, rows in enumerate(samples)]
        self.sequences = [
            field
            for field, (layout, value) in enumerate(zip(layouts, first))
            if lengths[field]
            and (layout is None or "T" in layout)
            and (not self._guessed[field] or _alike(value, lengths[field], lengths[0]))
        ]
        if 0 not in self.sequences:
            raise ValueError(
                f"buckets need sequences in the first field, but {names[0]!r} has no time axis. "
                "Put the sequences first, and mark their axis with T in layout."
            )
        self.widest = {
            names[field]: self._shape(field, samples[field], self.keys[-1])
            for field in self.sequences
        }
        self._ragged = {field for field, value in enumerate(first) if isinstance(value, Samples)}
        self._row_shapes = [getattr(rows[0], "shape", ()) for rows in samples]

    def pad(self, values: list[Any]) -> tuple[list[Any], int, np.ndarray]:
        """The padded fields, their bucket's key, and the lengths that the first field had."""
        samples = [self._samples(field, value) for field, value in enumerate(values)]
        lengths = {field: self._lengths(field, samples[field]) for field in self.sequences}
        for field, rows in enumerate(samples):
            if self._guessed[field] and not self._as_guessed(field, values[field], rows, lengths):
                raise ValueError(
                    f"the first batch didn't show if {self._names[field]!r} is a sequence. Say "
                    f"so with layout={{{self._names[field]!r}: 'NT'}}, or 'NC' if it is not."
                )
        longest = max(max(each) for each in lengths.values())
        if longest > self.keys[-1]:
            raise ValueError(
                f"a sequence has length {longest}, but the largest bucket is {self.keys[-1]}. Add "
                "a larger bucket, or give the sampler each sample's longest field as its length."
            )
        key = self.keys[bisect.bisect_left(self.keys, longest)]
        padded = list(values)
        for field in self.sequences:
            padded[field] = self._stack(field, samples[field], lengths[field], key)
        return padded, key, np.array(lengths[0], np.int32)

    def _as_guessed(self, field: int, value: Any, rows: Any, lengths: dict[int, list[int]]) -> bool:
        if field in lengths:
            return _alike(value, lengths[field], lengths[0]) or field in self._ragged
        return not isinstance(value, Samples) and np.shape(rows[0]) == self._row_shapes[field]

    def _samples(self, field: int, value: Any) -> Any:
        """A field's samples, one after the other along axis 0."""
        name = self._names[field]
        if isinstance(value, Samples):
            return [to_numpy(name, sample) for sample in value]
        array = to_numpy(name, value)
        batch_axis = 0 if self._batch_major or array.ndim < 2 else self._axes[field][0]
        return np.moveaxis(array, batch_axis, 0)

    def _lengths(self, field: int, rows: Any) -> list[int]:
        axis = self._time_in_sample(field)
        return [row.shape[axis] for row in rows] if np.ndim(rows[0]) > axis else []

    def _time_in_sample(self, field: int) -> int:
        batch_axis, time_axis = self._axes[field]
        return time_axis - (batch_axis < time_axis)

    def _shape(self, field: int, rows: Any, width: int) -> tuple[int, ...]:
        shape = list(rows[0].shape)
        shape[self._time_in_sample(field)] = width
        shape.insert(self._axes[field][0], len(rows))
        return tuple(shape)

    def _stack(self, field: int, rows: Any, lengths: list[int], width: int) -> np.ndarray:
        name, value = self._names[field], self._pad_values[field]
        if value is None and not self._batch_major and max(lengths) < width:
            raise ValueError(
                f"field {name!r} is {max(lengths)} wide and its bucket {width}. Pass pad_value, "
                "with the value that the batchify_fn pads with."
            )
        # An empty list has no type of its own.
        dtype = np.result_type(*({row.dtype for row in rows if row.size} or {rows[0].dtype}))
        if dtype.kind not in "biuf":
            return np.asarray(max(rows, key=len))  # The conversion says what is wrong with it.
        filler = np.array(value or 0)
        if dtype.kind != "f" and filler.astype(dtype) != filler:
            if not self._casts:
                raise ValueError(
                    f"field {name!r} is {dtype}, which can't hold the pad_value {value}. Pick "
                    "another value, or give the samples a wider type."
                )
            dtype = np.result_type(dtype, filler.dtype)
        out = host.empty(self._shape(field, rows, width), dtype)
        out[...] = filler
        time = self._time_in_sample(field)
        for row, length, target in zip(rows, lengths, np.moveaxis(out, self._axes[field][0], 0)):
            target = target[(*[slice(None)] * time, slice(length))]
            if target.shape != row.shape:
                raise ValueError(
                    f"field {name!r} is ragged along more than its time axis: it has samples of "
                    f"shape {rows[0].shape} and {row.shape}. Resize them, or move T in layout."
                )
            target[...] = row
        return out


def _axes(layout: str | None) -> tuple[int, int]:
    """The batch axis and the time axis."""
    batch_axis = max(0, (layout or "N").find("N"))
    return batch_axis, layout.find("T") if layout and "T" in layout else int(not batch_axis)


def _alike(value: Any, lengths: list[int], first: list[int]) -> bool:
    return isinstance(value, Samples) or lengths == first
