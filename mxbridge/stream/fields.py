"""An adapter's options, and the fields that they pick from each batch, as checked NDArrays."""

from __future__ import annotations

import copy
from typing import Any, Hashable, Mapping, Sequence

import numpy as np

from ..batch.casting import checked_dtype, to_ndarray
from ..batch.placing import contexts
from ..batch.record import Batch, Shape, common_rows, is_text, refuse_unstacked
from ..batch.shares import work_loads
from ..checks import whole
from ..sources.base import Description, Stated
from .naming import Wanted, every_field, match, settle
from .sequences import Buckets


class AdapterOptions:
    """An adapter's arguments, checked before any data is read.

    :param given: The arguments by name. The adapters' docstrings describe them.
    :param wanted: The fields that Module takes, or None for a Gluon loop.
    """

    def __init__(self, given: Mapping[str, Any], wanted: list[Wanted] | None) -> None:
        self.wanted, self.for_module = wanted, wanted is not None
        self.dtype, self.bucket_keys = given.get("dtype"), given.get("bucket_keys")
        self.layout, self.progress = given["layout"], given["progress"]
        self.pad_value, self.length_name = given["pad_value"], given["length_name"]
        self.devices = [] if given["ctx"] is None else contexts(given["ctx"])
        self.loads = work_loads(len(self.devices) or 1, given["work_load_list"])
        depth = given["prefetch"]
        self.prefetch = whole("prefetch", +depth if type(depth) is bool else depth, 0, ValueError)
        self.num_batches, self.num_samples = (
            None if given[name] is None else whole(name, given[name], 1, ValueError)
            for name in ("num_batches", "num_samples")
        )
        self.last_batch = policy = given["last_batch"]
        if policy not in (policies := ["auto", "pad"] * self.for_module + ["keep", "discard"]):
            hint = " Give it to the loader instead." if "roll" in str(policy) else ""
            raise ValueError(f"last_batch must be one of {policies}, not {policy!r}.{hint}")
        #: Rows may move between two batches, which then aren't the source's batches one for one.
        self.lends = policy == "keep" and len(self.loads) > 1

    def stated_layouts(self) -> Stated | None:
        """The ``layout`` option by the source's keys, for a source that counts or cuts rows."""
        given, wanted = self.layout, self.wanted or []
        names: dict[Hashable, Hashable] = {place: each.name for place, each in enumerate(wanted)}
        names.update((each.key, each.name) for each in wanted)

        def layout_of(key: Hashable, value: object) -> str | None:
            name = names.get(key, key)
            layout = given.get(name) if isinstance(given, Mapping) else given
            return _layout(name, layout, value, isinstance(given, str))

        return None if given is None else layout_of


class FieldPicker:
    """Learns the fields from the first batch, and holds every later batch to those fields."""

    def __init__(self, source: Description, first: Batch, options: AdapterOptions) -> None:
        refuse_unstacked(first)
        wanted = options.wanted or every_field(first, source.labels)
        asked = [each.name for each in wanted] + [options.length_name] * bool(options.length_name)
        self._wanted = wanted = settle(wanted, first)
        self._seen, self._places = first.names, match(wanted, first)
        keys = [first.names[place] for place in self._places]
        values = [first.arrays[place] for place in self._places]
        names = [each.name for each in wanted]
        self.generated = {name for name, key in zip(names, keys) if key in source.generated}
        self.data_count = sum(not each.is_label for each in wanted)

        given = _by_name("layout", options.layout, names, asked, None)
        shared = isinstance(options.layout, str)
        layouts = [
            _layout(name, layout or source.layouts.get(key), value, shared)
            for name, key, layout, value in zip(names, keys, given, values)
        ]
        #: The key and the shapes of the largest bucket, where batches come in buckets.
        self.default_bucket, self._buckets = source.default_bucket, None
        bucket_keys = source.bucket_keys if options.bucket_keys is None else options.bucket_keys
        if bucket_keys is not None:
            pads = _by_name("pad_value", options.pad_value, names, asked, None)
            fields = list(zip(names, layouts, pads, values))
            self._buckets = Buckets(bucket_keys, fields, source.batch_major, options)
            self.default_bucket = self._buckets.keys[-1], (widest := self._buckets.widest)
            if shared and source.batch_major:
                layouts = [own if name in widest else "N" for name, own in zip(names, layouts)]
        elif options.pad_value is not None or options.length_name is not None:
            raise ValueError(
                "pad_value and length_name apply to buckets. Give the loader a BucketSampler, or "
                "pass bucket_keys."
            )
        elif source.default_bucket:
            largest, shapes = source.default_bucket
            widest = {name: shapes[key] for name, key in zip(names, keys) if key in shapes}
            self.default_bucket = largest, widest
        self._length_place = None
        if options.length_name is not None:
            self._length_place, self.data_count = self.data_count, self.data_count + 1
            names.insert(self._length_place, options.length_name)
            layouts.insert(self._length_place, "N")
        self.names, self.layouts = tuple(names), layouts
        self.axes = [0 if layout is None else layout.find("N") for layout in layouts]
        if self.axes[0] < 0:
            raise ValueError(
                f"the layout of {names[0]!r} must mark the batch axis with N, as in 'NCHW' or "
                f"'TNC', but is {layouts[0]!r}."
            )
        dtypes = _by_name("dtype", options.dtype, names, asked, "float32")
        # A Gluon loop gets strings as they are.
        text = not options.for_module and not all(map(is_text, values))
        self._text = {name for name, value in zip(names, values) if text and is_text(value)}
        #: A dict's strings, which a saved state doesn't list among its fields.
        self.unsaved = {n for n in self._text if not (first.ordered or isinstance(n, int))}
        self.keep_types([dtype if dtype is None else checked_dtype(dtype) for dtype in dtypes])
        # A Gluon loop can take a batch without boxes, but Module has no shape to bind for it.
        self._filled = len(names) if options.for_module else 1
        #: The shapes that were last found to agree, and their rows.
        self._checked: list[Shape] = []
        self._rows = 0

    def keep_types(self, dtypes: Sequence[np.dtype | None]) -> None:
        """Cast later batches to these types, with the usual checks. Module would cast unchecked."""
        self._conversions = [
            (name, _copy_text if name in self._text else to_ndarray, dtype)
            for name, dtype in zip(self.names, dtypes)
        ]

    def prepare(self, raw: Batch) -> None:
        """Turn the source's record into the consumer's record, in place."""
        if raw.names != self._seen:
            self._seen, self._places = raw.names, match(self._wanted, raw)
        values, places, owned = raw.arrays, self._places, raw.owned
        if self._buckets is not None:
            values, raw.bucket_key, lengths = self._buckets.pad([values[at] for at in places])
            owned = [f in self._buckets.sequences or raw.owns(at) for f, at in enumerate(places)]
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
        raw.names, raw.arrays, raw.rows, raw.shapes = self.names, arrays, self._rows, shapes

    def _count_rows(self, shapes: list[Shape]) -> int:
        rows = common_rows(self.names, shapes, self.axes)
        for name, shape in zip(self.names[: self._filled], shapes):
            if rows and 0 in shape:
                raise ValueError(
                    f"field {name!r} has shape {shape}: its rows hold no values. Leave it out: a "
                    "DataLoaderIter takes only the fields that you name, and can be wrapped."
                )
        return rows


def _copy_text(name: object, value: Any, dtype: object, owned: bool) -> tuple[Any, Shape]:
    return copy.copy(value), (len(value),)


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
