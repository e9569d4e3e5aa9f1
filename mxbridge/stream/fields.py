"""Picks the wanted fields from a source's batch, as checked NDArrays of the right type."""

from __future__ import annotations

import copy
from typing import Any, Hashable, Mapping, Sequence

from ..batch.casting import checked_dtype, to_ndarray
from ..batch.record import Batch, is_text, refuse_unstacked
from ..sources.base import Stated, Traits
from .naming import Wanted, every_field, match, settle
from .options import Options
from .sequences import Buckets


class Fields:
    """Learns the fields from the first batch, and holds every later batch to them."""

    def __init__(self, source: Traits, first: Batch, options: Options) -> None:
        refuse_unstacked(first)
        wanted = options.wanted or every_field(first, source.labels)
        asked = [each.name for each in wanted] + [options.length_name] * bool(options.length_name)
        wanted = settle(wanted, first)
        self._wanted: list[Wanted] = wanted
        self._seen, self._places = first.names, match(wanted, first)
        keys = [first.names[place] for place in self._places]
        values = [first.arrays[place] for place in self._places]
        names = [each.name for each in wanted]
        self.generated = {name for name, key in zip(names, keys) if key in source.generated}
        self.data_count = sum(not each.is_label for each in wanted)

        given = _by_name("layout", options.layout, names, asked, None)
        layouts = [
            _layout(name, layout or source.layouts.get(key), value, isinstance(options.layout, str))
            for name, key, layout, value in zip(names, keys, given, values)
        ]
        #: The key and the shapes of the largest bucket, where batches come in buckets.
        self.default_bucket_key: Any = None
        self.widest: dict[Hashable, tuple[int, ...]] = {}
        self._buckets = None
        bucket_keys = source.bucket_keys if options.bucket_keys is None else options.bucket_keys
        if bucket_keys is not None:
            pad_values = _by_name("pad_value", options.pad_value, names, asked, None)
            self._buckets = Buckets(
                bucket_keys,
                names,
                layouts,
                values,
                pad_values,
                source.batch_major,
                options.dtype is not None,
                isinstance(options.layout, str),
            )
            self.default_bucket_key, self.widest = self._buckets.keys[-1], self._buckets.widest
            if isinstance(options.layout, str) and source.batch_major:
                layouts = [lay if name in self.widest else "N" for name, lay in zip(names, layouts)]
        elif options.pad_value is not None or options.length_name is not None:
            raise ValueError(
                "pad_value and length_name apply to buckets. Give the loader a BucketSampler, or "
                "pass bucket_keys."
            )
        elif source.default_bucket:
            self.default_bucket_key, shapes = source.default_bucket
            self.widest = {name: shapes[key] for name, key in zip(names, keys) if key in shapes}

        self._length_place = None
        if options.length_name is not None:
            if options.length_name in names:
                raise ValueError(f"length_name {options.length_name!r} is taken: pick another.")
            if not source.batch_major:
                raise ValueError(
                    "length_name needs the samples as they are, but this source has padded them "
                    "already. Use a Gluon loader without a batchify_fn, or have the source give "
                    "the lengths, as GluonNLP's Pad(ret_length=True) does."
                )
            self._length_place = self.data_count
            names.insert(self.data_count, options.length_name)
            layouts.insert(self.data_count, "N")
            self.data_count += 1
        self.names = tuple(names)
        self.layouts = layouts
        self.axes = [0 if layout is None else layout.find("N") for layout in layouts]
        if self.axes[0] < 0:
            raise ValueError(
                f"the layout of {names[0]!r} must mark the batch axis with N, as in 'NCHW' or "
                f"'TNC', but is {layouts[0]!r}."
            )
        dtypes = _by_name("dtype", options.dtype, names, asked, "float32")
        # A Gluon loop gets strings as they are.
        text = source.text and not options.for_module and not all(map(is_text, values))
        self._text = {name for name, value in zip(names, values) if text and is_text(value)}
        self.keep_types([dtype if dtype is None else checked_dtype(dtype) for dtype in dtypes])
        # A Gluon loop can take a batch without boxes, but Module has no shape to bind for it.
        self._filled = len(names) if options.for_module else 1
        #: The shapes that were last found to agree, and their rows.
        self._checked: list[tuple[int, ...]] = []
        self._rows = 0

    def keep_types(self, dtypes: Sequence[Any]) -> None:
        """Cast later batches to these types, with the usual checks. Module would cast unchecked."""
        self._conversions = [
            (name, _copy_text if name in self._text else to_ndarray, dtype)
            for name, dtype in zip(self.names, dtypes)
        ]

    def prepare(self, raw: Batch) -> Batch:
        """Turn the source's record into the consumer's, in place."""
        if raw.names != self._seen:
            self._seen, self._places = raw.names, match(self._wanted, raw)
        given, key = raw.arrays, raw.bucket_key
        if self._buckets is None:
            values, places, owned = given, self._places, raw.owned
        else:
            values, key, lengths = self._buckets.pad([given[place] for place in self._places])
            padded = self._buckets.sequences
            owned = [f in padded or raw.owns(place) for f, place in enumerate(self._places)]
            if self._length_place is not None:
                values.insert(self._length_place, lengths)
                owned.insert(self._length_place, True)
            places = list(range(len(values)))
        arrays, shapes = [], []
        for place, (name, convert, dtype) in zip(places, self._conversions):
            ours = owned if type(owned) is bool else owned[place]
            array, shape = convert(name, values[place], dtype, ours)
            arrays.append(array)
            shapes.append(shape)
        if shapes != self._checked:
            self._rows, self._checked = self._count_rows(shapes), shapes
        raw.names, raw.arrays, raw.rows = self.names, arrays, self._rows
        raw.shapes, raw.bucket_key = shapes, key
        return raw

    def _count_rows(self, shapes: list[tuple[int, ...]]) -> int:
        try:
            rows = shapes[0][self.axes[0]]
            if any(axis >= 0 and shape[axis] != rows for shape, axis in zip(shapes, self.axes)):
                raise IndexError
            if rows and any(0 in shape for shape in shapes[: self._filled]):
                raise IndexError
        except IndexError:
            raise self._misshapen(shapes) from None
        return rows

    def _misshapen(self, shapes: Sequence[tuple[int, ...]]) -> ValueError:
        for field, (name, shape, axis) in enumerate(zip(self.names, shapes, self.axes)):
            if axis >= len(shape):
                return ValueError(
                    f"field {name!r} has shape {shape}, with no batch axis {axis}. A source must "
                    "give batches, not single samples, and layout must fit each field."
                )
            if 0 in shape and shape[axis] and field < self._filled:
                return ValueError(
                    f"field {name!r} has shape {shape}: its rows hold no values. Leave it out: a "
                    "DataLoaderIter takes only the fields that you name, and can be wrapped."
                )
        rows = ", ".join(
            f"{name!r} has {shape[axis]} (shape {shape})"
            for name, shape, axis in zip(self.names, shapes, self.axes)
            if axis >= 0
        )
        return ValueError(
            f"a batch's fields must have the same number of rows, but {rows}.\nIf a field is "
            f"time-major, say so with layout={{{self.names[0]!r}: 'TNC'}}."
        )


def _copy_text(name: object, value: Any, dtype: Any, owned: bool) -> tuple[Any, tuple[int, ...]]:
    return copy.copy(value), (len(value),)


def stated_layouts(options: Options) -> Stated:
    """The ``layout`` option by the source's keys, for a source that hasn't given a batch yet."""
    given, wanted = options.layout, options.wanted or []
    names: dict[Hashable, Hashable] = {place: each.name for place, each in enumerate(wanted)}
    names.update((each.key, each.name) for each in wanted)

    def layout_of(key: Hashable, value: Any) -> str | None:
        name = names.get(key, key)
        layout = given.get(name) if isinstance(given, Mapping) else given
        return _layout(name, layout, value, isinstance(given, str))

    return layout_of


def _by_name(
    option: str, given: Any, names: Sequence[Hashable], known: Sequence[Hashable], default: Any
) -> list[Any]:
    if not isinstance(given, Mapping):
        return [given] * len(names)
    unknown = [name for name in given if name not in known]
    if unknown:
        raise ValueError(f"{option} names {unknown}, but the fields are {list(names)}.")
    return [given.get(name, default) for name in names]


def _layout(name: Hashable, layout: Any, value: Any, shared: bool) -> str | None:
    if layout is not None and not isinstance(layout, str):
        raise TypeError(f"the layout of {name!r} must be a string such as 'TNC', not {layout!r}.")
    # One label for each sequence has no time axis for a shared 'TNC' to describe.
    lone_axis = len(getattr(value, "shape", ())) == 1
    return "N" if shared and lone_axis and layout and layout.find("N") > 0 else layout
