"""Matches the names that the consumer asks for with a batch's fields."""

from __future__ import annotations

import contextlib
from typing import Any, Hashable, Mapping, NamedTuple

from ..batch.record import Batch, is_numeric, is_text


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


def settle(wanted: list[Wanted], batch: Batch) -> list[Wanted]:
    """What to take from this source, once its first batch has shown what it has."""
    if not wanted[0].lenient:
        return wanted
    with contextlib.suppress(ValueError):
        if all(is_numeric(batch.arrays[place]) for place in match(wanted, batch)):
            return wanted
    data = [each._replace(exact=True) for each in wanted if not each.is_label]
    named = any(each.key in batch.names for each in data)
    if named or not batch.ordered or len(data) > len(batch.names):
        return data
    return [each._replace(key=key) for each, key in zip(data, batch.names)]


def every_field(batch: Batch, labels: frozenset[Hashable]) -> list[Wanted]:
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


def match(wanted: list[Wanted], batch: Batch) -> list[int]:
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
