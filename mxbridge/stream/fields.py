"""An adapter's options, and the fields that they pick from each batch, as checked NDArrays."""

from __future__ import annotations

import contextlib
import copy
from typing import Any, Hashable, Mapping, NamedTuple, Sequence

import numpy as np

from ..batch.casting import checked_dtype, to_ndarray
from ..batch.placing import contexts
from ..batch.record import Batch, Shape, common_rows, is_numeric, is_text, refuse_unstacked
from ..batch.shares import work_loads
from ..checks import whole
from ..sources.base import Description, Stated
from .sequences import Buckets


class Wanted(NamedTuple):
    name: Hashable
    #: The source's name or position for the field.
    key: Hashable
    is_label: bool
    #: The key came from a mapping, so no other field will do.
    exact: bool
    #: For prediction: the labels may be missing, and other fields may be there.
    lenient: bool = False


class IfPresent(list):
    """As ``label_name``: these labels if the first batch has them, and otherwise none."""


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
        wanted = options.wanted or _every_field(first, source.labels)
        asked = [each.name for each in wanted] + [options.length_name] * bool(options.length_name)
        self._wanted = wanted = _settle(wanted, first)
        self._seen, self._places = first.names, _match(wanted, first)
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
        self._length_name = options.length_name
        if options.length_name is not None:
            names.insert(self.data_count, options.length_name)
            layouts.insert(self.data_count, "N")
            self.data_count += 1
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
        self._text = {each.name for each, value in zip(wanted, values) if text and is_text(value)}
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
        padded = self._buckets.widest if self._buckets else ()
        self._conversions = [
            (name, _copy_text if name in self._text else to_ndarray, dtype, name in padded)
            for name, dtype in zip(self.names, dtypes)
        ]

    def prepare(self, raw: Batch) -> None:
        """Turn the source's record into the consumer's record, in place."""
        if raw.names != self._seen:
            self._seen, self._places = raw.names, _match(self._wanted, raw)
        values = [raw.arrays[place] for place in self._places]
        if self._buckets is not None:
            values, raw.bucket_key, lengths = self._buckets.pad(values)
            if self._length_name is not None:
                values.insert(self.data_count - 1, lengths)
        arrays, shapes = [], []
        for value, (name, convert, dtype, is_padded) in zip(values, self._conversions):
            array, shape = convert(name, value, dtype, is_padded or raw.owned)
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


def parse_names(data_name: Any, label_name: Any) -> list[Wanted]:
    data, labels = _parse(data_name, "data_name"), _parse(label_name, "label_name")
    names = [wanted.name for wanted in data + labels]
    if not data or len(set(names)) < len(names):
        raise ValueError(
            "data_name needs at least one name, and no name may appear twice, but got "
            f"data_name={data_name!r} and label_name={label_name!r}."
        )
    lenient = isinstance(label_name, IfPresent)
    return [each._replace(lenient=lenient) for each in data + labels]


def _settle(wanted: list[Wanted], batch: Batch) -> list[Wanted]:
    """What to take from this source, once its first batch has shown what it has."""
    if not wanted[0].lenient:
        return wanted
    with contextlib.suppress(ValueError):
        if all(is_numeric(batch.arrays[place]) for place in _match(wanted, batch)):
            return wanted
    data = [each._replace(exact=True) for each in wanted if not each.is_label]
    named = any(each.key in batch.names for each in data)
    if named or not batch.ordered or len(data) > len(batch.names):
        return data
    return [each._replace(key=key) for each, key in zip(data, batch.names)]


def _every_field(batch: Batch, labels: frozenset[Hashable]) -> list[Wanted]:
    """All of a tuple's fields, or a dict's arrays and strings: data first, then labels."""
    found = [
        Wanted(name, name, name in labels, False)
        for name, value in zip(batch.names, batch.arrays)
        if batch.ordered or isinstance(name, int) or is_numeric(value) or is_text(value)
    ]
    if not found:
        raise TypeError(
            f"a batch must hold an array of numbers, but its fields {list(batch.names)} hold only "
            "other objects. Encode them as numbers in the source."
        )
    return sorted(found, key=lambda wanted: wanted.is_label)


def _match(wanted: list[Wanted], batch: Batch) -> list[int]:
    """Where each wanted field is: by key, or else in the order of the unnamed fields."""
    places = {name: place for place, name in enumerate(batch.names)}
    if len(places) < len(batch.names):
        raise ValueError(f"a batch's fields need different names, but are {list(batch.names)}.")
    found = [places.get(each.key) for each in wanted]
    loose = [each for each, place in zip(wanted, found) if place is None]
    unnamed = [
        place for name, place in places.items() if isinstance(name, int) and place not in found
    ]
    if not any(each.exact for each in loose):
        if len(loose) == len(unnamed) or (not loose and any(each.exact for each in wanted)):
            rest = iter(unnamed)
            return [next(rest) if place is None else place for place in found]
        # A namedtuple under other names goes by position, unless that would swap two inputs.
        in_place = all(place in (None, number) for number, place in enumerate(found))
        if batch.ordered and len(wanted) == len(places) and in_place:
            return list(range(len(wanted)))
    raise _mismatch(wanted, batch)


def _parse(given: Any, argument: str) -> list[Wanted]:
    is_label = argument == "label_name"
    try:
        names = [] if given is None else [given] if isinstance(given, str) else list(given)
    except TypeError:
        names = [given]
    if isinstance(given, (set, frozenset)) or not all(isinstance(name, str) for name in names):
        raise TypeError(
            f"{argument} must be a name, a list of names, or a dict from the symbol's names to the "
            f"source's keys, but is {given!r}."
        )
    mapped = isinstance(given, Mapping)
    return [Wanted(name, given[name] if mapped else name, is_label, mapped) for name in names]


def _mismatch(wanted: list[Wanted], batch: Batch) -> ValueError:
    fields = ", ".join(
        f"{name!r} {tuple(value.shape)}" if hasattr(value, "shape") else repr(name)
        for name, value in zip(batch.names, batch.arrays)
    )
    if all(isinstance(name, int) for name in batch.names):
        advice = "Give data_name and label_name one name for each field"
    else:
        lost = next((each for each in wanted if each.key not in batch.names), wanted[0])
        spare = [name for name in batch.names if name not in [each.key for each in wanted]]
        example = {lost.name: (spare or batch.names)[-1 if lost.is_label else 0]}
        advice = f"Map them, as in {'label_name' if lost.is_label else 'data_name'}={example}"
    return ValueError(
        f"the names {[each.key for each in wanted]} don't match the batch's {len(batch.names)} "
        f"field(s): {fields}.\n{advice}; label_name=None means no labels."
    )
