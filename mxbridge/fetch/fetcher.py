"""Chooses how a loader's batches are made, and makes them."""

from __future__ import annotations

from typing import Any, Callable

import numpy as np

from ..batch.record import Batch, unpack
from .collate import collate, is_default
from .datasets import Layers, Reader, Unknown, gives_new_samples
from .transforms import Chain


class Fetcher:
    def __init__(self, dataset: Any, batchify_fn: Any) -> None:
        self._dataset = dataset
        #: Fields are the samples stacked along axis 0, in new arrays.
        self.stacks = is_default(batchify_fn)
        self._batchify_fn = batchify_fn
        #: Faster in this process than the hand-over from a worker would be.
        self.quick = False
        self._whole: Callable[[np.ndarray], Any] | None = None
        try:
            if not self.stacks:
                raise Unknown("the loader has a batchify_fn of its own")
            self._layers = Layers(dataset)
            self.path, self.reason = "whole-batch", self._plan(self._layers)
        except Unknown as why:
            self.path, self.reason = "ordinary", str(why)

    def fetch(self, indices: Any) -> Batch:
        samples: list[Any] | None = None
        try:
            if self._whole is not None and (rows := self._layers.locate(indices)) is not None:
                return unpack(self._whole(rows), len(rows), True)
            samples, dataset = [], self._dataset
            for index in indices:
                samples.append(dataset[index])
            return unpack(self._batchify(samples), len(samples), self.stacks)
        except Exception as error:
            where = loading(indices, None if samples is None else len(samples))
            raise blame(type(error), f"{error}\n{where}") from error

    def _batchify(self, samples: list[Any]) -> Any:
        if self.stacks:
            return collate(samples) if samples else np.empty(0)
        return self._batchify_fn(samples)

    def _plan(self, layers: Layers) -> str:
        base, transforms = layers.base, [transform for transform, _ in layers.transforms]
        first_only = all(first for _, first in layers.transforms)
        if transforms and first_only and gives_new_samples(base):
            chain = Chain(transforms, one_shape=False)
            if not chain.per_batch:
                raise Unknown("the transforms don't end with Cast, ToTensor or Normalize")

            def whole(rows: np.ndarray) -> Any:
                samples = [_on_first(chain.on_sample, base[row]) for row in rows.tolist()]
                return _on_first(chain.finish, collate(samples))

            self._whole = whole
            return f"samples are read one by one; {_names(chain)}"

        reader = Reader(base)
        if not transforms:
            self._whole, self.quick = reader.read, reader.quick
            return f"batches come from {reader.how}"
        chain = Chain(transforms, one_shape=True)
        if not (first_only or reader.lone):
            raise Unknown("a transform takes several fields; transform_first() can be batched")
        self._whole = lambda rows: _on_first(chain.on_stacked, reader.read(rows))
        self.quick = reader.quick and chain.quick
        return f"batches come from {reader.how}; {_names(chain)}"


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


class _Verbatim(str):
    def __repr__(self) -> str:
        return str(self)  # KeyError prints the repr of its message.


def _on_first(function: Callable[[Any], Any], fields: Any) -> Any:
    return (function(fields[0]), *fields[1:]) if isinstance(fields, tuple) else function(fields)


def _names(chain: Chain) -> str:
    groups = {"per sample": chain.per_sample, "per batch": chain.per_batch}
    return "; ".join(
        f"{', '.join(type(step).__name__ for step in steps)} {how}"
        for how, steps in groups.items()
        if steps
    )
