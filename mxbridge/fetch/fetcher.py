"""Chooses how a loader's batches are made, and makes them."""

from __future__ import annotations

import functools
from typing import Any, Callable, Sequence

import mxnet as mx
import numpy as np

from ..batch.record import Batch, unpack
from . import images
from .collate import SampleError, collate, each, is_default
from .datasets import Layers, Reader, Unknown, holds_a_list
from .steps import to_gluon
from .transforms import Chain


class Fetcher:
    def __init__(self, dataset: Any, batchify_fn: Any) -> None:
        self._dataset = dataset
        #: Fields are the samples stacked along axis 0, in new arrays.
        self.stacks = is_default(batchify_fn)
        self._batchify = _stacked if self.stacks else batchify_fn
        #: Faster in this process than the hand-over from a worker would be.
        self.quick = False
        self._whole: Callable[[np.ndarray], Any] | None = None
        try:
            self._layers = Layers(dataset)
            self.path, self.reason = "whole-batch", self._plan(self._layers)
        except Unknown as why:
            self.path, self.reason = "ordinary", str(why)

    def fetch(self, indices: Any) -> Batch:
        try:
            if self._whole is not None and (rows := self._layers.locate(indices)) is not None:
                return unpack(self._whole(rows), len(rows), self.stacks)
            samples = each(self._dataset.__getitem__, indices)
            return unpack(self._batchify(samples), len(samples), self.stacks)
        except SampleError as failed:
            raise _while_loading(failed.__cause__, indices, failed.position) from failed.__cause__
        except Exception as error:
            raise _while_loading(error, indices) from error

    def _plan(self, layers: Layers) -> str:
        """Choose how whole batches are made, and say how. Raise ``Unknown`` if they can't be."""
        encoded = images.encoded_images(layers.base)
        if encoded is not None:
            return self._plan_images(encoded, [*encoded.transforms, *layers.transforms])
        if not self.stacks:
            raise Unknown("the loader has a batchify_fn of its own")
        if layers.transforms and holds_a_list(layers.base):
            return self._plan_list(layers.base, layers.transforms)
        return self._plan_arrays(Reader(layers.base), layers.transforms)

    def _plan_images(self, encoded: images.Encoded, transforms: list[tuple[Any, bool]]) -> str:
        if not (self.stacks and all(first for _, first in transforms)):
            transform, batchify = functools.partial(_transformed, transforms), self._batchify

            def by_sample(rows: np.ndarray) -> Any:
                samples: list[Any] = []
                labels: list[Any] = []
                with encoded.load(rows, labels) as groups:
                    for group in groups:
                        start = len(samples)
                        samples += each(transform, zip(group, labels[start:]), start)
                return batchify(samples)

            self._whole = by_sample
            return f"{encoded.how}; the loader's own functions take each sample"

        chain = Chain([transform for transform, _ in transforms], one_shape=False)

        def whole(rows: np.ndarray) -> Any:
            labels: list[Any] = []
            with encoded.load(rows, labels) as groups:
                return chain.on_groups(groups, len(rows)), collate(labels)

        self._whole = whole
        return "; ".join([encoded.how, *chain.how])

    def _plan_list(self, base: Any, transforms: list[tuple[Any, bool]]) -> str:
        chain = _chain(transforms, one_shape=False, lone=False)
        if chain.foreign and len(transforms) > 1:
            raise Unknown(chain.foreign)

        def whole(rows: np.ndarray) -> Any:
            samples = each(base.__getitem__, rows.tolist())
            if not isinstance(samples[0], tuple) or len(samples[0]) == 1:
                return chain.on_samples(each(_lone, samples))
            rest = collate([sample[1:] for sample in samples])
            return (chain.on_samples([sample[0] for sample in samples]), *rest)

        self._whole = whole
        return "; ".join(["samples are read one by one", *chain.how])

    def _plan_arrays(self, reader: Reader, transforms: list[tuple[Any, bool]]) -> str:
        if not transforms:
            self._whole, self.quick = reader.read, reader.quick
            return f"batches come from {reader.how}"
        from_gluon = reader.holder is not None and issubclass(reader.holder, mx.nd.NDArray)
        marker = [(to_gluon, True)] if from_gluon else []
        chain = _chain([*marker, *transforms], one_shape=True, lone=reader.lone)
        # A function of the user's must get the type that it would have got. If it makes a tuple of
        # a lone field, the next transform takes that tuple for several fields.
        if chain.foreign and (reader.holder is None or (reader.lone and len(transforms) > 1)):
            raise Unknown(chain.foreign)
        self._whole = lambda rows: _on_first(chain.on_samples, reader.read(rows))
        self.quick = reader.quick and chain.quick
        return "; ".join([f"batches come from {reader.how}", *chain.how])


def loading(indices: Any, done: int | None = None) -> str:
    shown = [index.item() if isinstance(index, np.generic) else index for index in indices]
    more = f" and {len(shown) - 128} more" if len(shown) > 128 else ""
    at = "" if done is None or done >= len(shown) else f", at sample {shown[done]}"
    return f"This happened while loading samples {shown[:128]}{more}{at}."


def blame(kind: type[BaseException], message: str) -> BaseException:
    """An error with more to say, of the same type as the original wherever that is possible."""
    if issubclass(kind, StopIteration):
        # A loop would take it for the end of the epoch.
        return RuntimeError(
            f"the dataset raised StopIteration instead of giving a sample. {message}"
        )
    try:
        error = kind(_Verbatim(message))
        if message in str(error):
            return error
    except Exception:
        pass
    return RuntimeError(f"{kind.__name__}: {message}")


def _while_loading(error: Any, indices: Any, position: int | None = None) -> BaseException:
    return blame(type(error), f"{error}\n{loading(indices, position)}")


class _Verbatim(str):
    def __repr__(self) -> str:
        return str(self)  # KeyError prints the repr of its message.


def _chain(transforms: Sequence[tuple[Any, bool]], one_shape: bool, lone: bool) -> Chain:
    chain = Chain([transform for transform, _ in transforms], one_shape)
    if chain.foreign and not chain.gains:
        raise Unknown(chain.foreign)
    if not (lone or all(first for _, first in transforms)):
        raise Unknown("a transform takes several fields; transform_first() can be batched")
    return chain


def _stacked(samples: list[Any]) -> Any:
    return collate(samples) if samples else np.empty(0)


def _on_first(function: Callable[[Any], Any], fields: Any) -> Any:
    return (function(fields[0]), *fields[1:]) if isinstance(fields, tuple) else function(fields)


def _lone(sample: Any) -> Any:
    return sample[0] if isinstance(sample, tuple) else sample


def _transformed(transforms: Sequence[tuple[Any, bool]], sample: Any) -> Any:
    """A sample after each transform, which is called as a Gluon dataset calls it."""
    for transform, first in transforms:
        fields = sample if isinstance(sample, tuple) else (sample,)
        if not first:
            sample = transform(*fields)
        else:
            sample = _on_first(transform, fields if len(fields) > 1 else fields[0])
    return sample
