"""Pads sequences to the width of their bucket, so that there is one executor for each bucket."""

from __future__ import annotations

import bisect
from typing import TYPE_CHECKING, Any, Hashable, Sequence

import numpy as np

from ..batch import host
from ..batch.arrays import with_length
from ..batch.casting import to_numpy
from ..batch.record import Samples, Shape
from ..checks import whole

if TYPE_CHECKING:
    from .fields import AdapterOptions


class Buckets:
    """:param fields: Each field's name, layout, pad value, and value in the first batch."""

    def __init__(
        self,
        keys: Sequence[int],
        fields: Sequence[tuple[Hashable, str | None, float | None, object]],
        batch_major: bool,
        options: AdapterOptions,
    ) -> None:
        keys = list(keys) if hasattr(keys, "__iter__") else []
        if not keys:
            raise ValueError("bucket_keys must list the buckets' widths, as in [10, 20, 40].")
        self.keys = sorted({whole("each of bucket_keys", key, 1, ValueError) for key in keys})
        self._names, layouts, self._pad_values, first = zip(*fields)
        self._batch_major, self._casts = batch_major, options.dtype is not None
        self._axes = list(map(_axes, layouts))
        # Without a layout of its own, a field is a sequence if its lengths are the first field's.
        self._guessed = [isinstance(options.layout, str) or own is None for own in layouts]
        self._ragged = [isinstance(value, Samples) for value in first]
        samples, lengths = self._measure(first)
        self._row_shapes = [np.shape(rows[0]) for rows in samples]
        self.sequences = [
            field
            for field, layout in enumerate(layouts)
            if lengths[field]
            and "T" in (layout or "T")
            and (not self._guessed[field] or self._ragged[field] or lengths[field] == lengths[0])
        ]
        self.widest = {
            self._names[field]: self._shape(field, samples[field], self.keys[-1])
            for field in self.sequences
        }
        if 0 not in self.sequences:
            raise ValueError(
                f"buckets need sequences in the first field, but {self._names[0]!r} has no time "
                "axis. Put the sequences first, and mark their axis with T in layout."
            )
        if options.length_name in self._names:
            raise ValueError(f"length_name {options.length_name!r} is taken: pick another.")
        if options.length_name is not None and not batch_major:
            raise ValueError(
                "length_name needs the samples as they are, but this source has padded them "
                "already. Use a Gluon loader without a batchify_fn, or have the source give the "
                "lengths, as GluonNLP's Pad(ret_length=True) does."
            )

    def pad(self, values: list[Any]) -> tuple[list[Any], int, np.ndarray]:
        """The padded fields, their bucket's key, and the lengths that the first field had."""
        samples, lengths = self._measure(values)
        for field, (name, value) in enumerate(zip(self._names, values)):
            ragged = isinstance(value, Samples)
            if field in self.sequences:
                as_guessed = ragged or self._ragged[field] or lengths[field] == lengths[0]
            else:
                as_guessed = not ragged and np.shape(samples[field][0]) == self._row_shapes[field]
            if self._guessed[field] and not as_guessed:
                raise ValueError(
                    f"the first batch didn't show if {name!r} is a sequence. Say so with "
                    f"layout={{{name!r}: 'NT'}}, or 'NC' if it is not."
                )
        longest = max(max(lengths[field]) for field in self.sequences)
        if longest > self.keys[-1]:
            raise ValueError(
                f"a sequence has length {longest}, but the largest bucket is {self.keys[-1]}. Add "
                "a larger bucket, or give the sampler each sample's longest field as its length."
            )
        key = self.keys[bisect.bisect_left(self.keys, longest)]
        for field in self.sequences:
            values[field] = self._stack(field, samples[field], lengths[field], key)
        return values, key, np.array(lengths[0], np.int32)

    def _measure(self, values: Sequence[object]) -> tuple[list[Any], list[list[int]]]:
        """Each field's samples, and their lengths if the samples have a time axis."""
        samples, lengths = [], []
        for name, value, (axis, time) in zip(self._names, values, self._axes):
            if isinstance(value, Samples):
                rows: Any = [to_numpy(name, sample) for sample in value]
            else:
                rows = to_numpy(name, value)
                rows = rows if self._batch_major or rows.ndim < 2 else np.moveaxis(rows, axis, 0)
            samples.append(rows)
            lengths.append([row.shape[time] for row in rows] if np.ndim(rows[0]) > time else [])
        return samples, lengths

    def _shape(self, field: int, rows: Sequence[np.ndarray], width: int) -> Shape:
        axis, time = self._axes[field]
        sample = with_length(rows[0].shape, time, width)
        return (*sample[:axis], len(rows), *sample[axis:])

    def _stack(self, field: int, rows: Any, lengths: list[int], width: int) -> np.ndarray:
        name, value, (axis, time) = self._names[field], self._pad_values[field], self._axes[field]
        if value is None and not self._batch_major and max(lengths) < width:
            raise ValueError(
                f"field {name!r} is {max(lengths)} wide and its bucket {width}. Pass pad_value, "
                "with the value that the batchify_fn pads with."
            )
        # An empty list has no type of its own.
        dtype = np.result_type(*({row.dtype for row in rows if row.size} or {rows[0].dtype}))
        if dtype.kind not in "biuf":
            return np.asarray(max(rows, key=len))  # The cast will say what is wrong with it.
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
        for row, length, target in zip(rows, lengths, np.moveaxis(out, axis, 0)):
            target = target[(*[slice(None)] * time, slice(length))]
            if target.shape != row.shape:
                raise ValueError(
                    f"field {name!r} is ragged along more than its time axis: it has samples of "
                    f"shape {rows[0].shape} and {row.shape}. Resize them, or move T in layout."
                )
            target[...] = row
        return out


def _axes(layout: str | None) -> tuple[int, int]:
    """The batch axis in a batch, and the time axis in a sample."""
    axis = max(0, (layout or "N").find("N"))
    time = layout.find("T") if layout and "T" in layout else int(not axis)
    return axis, time - (axis < time)
