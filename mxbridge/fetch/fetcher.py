"""Chooses how a loader's batches are made, and makes them."""

from __future__ import annotations

import contextlib
import functools
import itertools
from typing import Any, Callable, Iterable

import numpy as np
from mxnet.gluon.data.dataloader import default_batchify_fn, default_mp_batchify_fn
from mxnet.gluon.data.dataset import _TransformFirstClosure

from ..batch import arrays
from ..batch.record import Batch, unpack
from . import datasets
from .collate import SampleError, collate, each, faster
from .datasets import EncodedImages, Layers, Unknown
from .transforms import Chain, Transforms, mended, to_gluon


class Fetcher:
    def __init__(self, dataset: Any, batchify_fn: Any) -> None:
        dataset = datasets.by_position(dataset)
        self._sample: Callable[[Any], Any] = dataset.__getitem__
        #: Fields are the samples stacked along axis 0, in new arrays.
        self.stacks = batchify_fn in (default_batchify_fn, default_mp_batchify_fn)
        ours = collate if self.stacks else faster(batchify_fn)
        self._batchify, self._owned = ours or batchify_fn, ours is not None
        #: Faster in this process than the hand-over from a worker would be.
        self.quick = False
        self._whole: Callable[[np.ndarray], Any] | None = None
        try:
            self._layers = layers = Layers(dataset)
            if (own := _mended(layers.transforms)) != layers.transforms:
                self._sample = lambda index: _transformed(own, layers.sample(index))
            self.path, self.reason = "whole-batch", "; ".join(self._plan(layers))
        except Unknown as why:
            self.path, self.reason = "ordinary", str(why)

    def fetch(self, indices: Any) -> Batch:
        try:
            if self._whole is not None and (rows := self._layers.locate(indices)) is not None:
                return unpack(self._whole(rows), len(rows), self._owned)
            samples = each(self._sample, indices)
            return unpack(self._batchify(samples), len(samples), self._owned)
        except Exception as error:
            cause, at = (error.__cause__, error.args) if type(error) is SampleError else (error, ())
            raise blame(type(cause), f"{cause}\n{loading(indices, *at)}") from cause

    def _plan(self, layers: Layers) -> list[str]:
        """Choose how whole batches are made, and say how. Raise ``Unknown`` if they can't be."""
        base, transforms = layers.base, layers.transforms
        if (encoded := datasets.encoded_images(base)) is not None:
            return self._plan_images(encoded, [*encoded.transforms, *transforms])
        if not self.stacks:
            raise Unknown("the loader has a batchify_fn of its own")
        holders = [type(column) for column in datasets.columns_of(base)]
        # A list's items are the dataset's own, so that none is refilled for the next sample.
        if transforms and holders[:1] == [list]:
            chain = _chain(transforms, one_shape=False, lone=False, allow_own=len(transforms) == 1)
            get = base.__getitem__
            self._whole = lambda rows: _in_groups(chain, [each(get, rows.tolist())], len(rows))
            return ["samples are read one by one", *chain.how]
        read, lone = datasets.batch_reader(base), len(holders) == 1
        how = f"batches come from {type(base).__name__}{'' if holders else '.__getbatch__'}"
        quick = bool(holders) and np.memmap not in holders
        if not transforms:
            self._whole, self.quick = read, quick
            return [how]
        # A function of the user's must get the type that it would have got. If it makes a tuple of
        # a lone field, the next transform takes that tuple for several fields.
        allow_own = bool(holders) and not (lone and len(transforms) > 1)
        marker = [(to_gluon, True)] if holders and holders[0] in arrays.DENSE else []
        chain = _chain([*marker, *transforms], True, lone, allow_own)
        self._whole = lambda rows: _transformed([(chain.on_stacked, True)], read(rows))
        self.quick = quick and chain.quick
        return [how, *chain.how]

    def _plan_images(self, encoded: EncodedImages, transforms: Transforms) -> list[str]:
        chained = self.stacks and all(first for _, first in transforms)
        chain = Chain([step for step, _ in transforms], one_shape=False)
        transform, batchify = functools.partial(_transformed, _mended(transforms)), self._batchify

        def whole(rows: np.ndarray) -> Any:
            with contextlib.closing(encoded.load(rows.tolist())) as groups:
                if chained:
                    return _in_groups(chain, groups, len(rows))
                return batchify(each(transform, itertools.chain.from_iterable(groups)))

        self._whole = whole
        return [encoded.how, *(chain.how if chained else ["your functions take each sample"])]


def loading(indices: Any, done: int | None = None) -> str:
    shown = [index.item() if isinstance(index, np.generic) else index for index in indices]
    more = f" and {len(shown) - 128} more" if len(shown) > 128 else ""
    at = "" if done is None or done >= len(shown) else f", at sample {shown[done]}"
    return f"This happened while loading samples {shown[:128]}{more}{at}."


def blame(kind: type[Any], message: str) -> BaseException:
    """An error with more to say, of the same type as the original wherever that is possible."""
    if issubclass(kind, StopIteration):  # A loop would take it for the end of the epoch.
        return RuntimeError(f"the dataset raised StopIteration and gave no sample. {message}")
    with contextlib.suppress(Exception):
        if message in str(error := kind(_Verbatim(message))):
            return error
    return RuntimeError(f"{kind.__name__}: {message}")


class _Verbatim(str):
    def __repr__(self) -> str:
        return str(self)  # KeyError prints the repr of its message.


def _chain(transforms: Transforms, one_shape: bool, lone: bool, allow_own: bool) -> Chain:
    chain = Chain([step for step, _ in transforms], one_shape)
    if chain.foreign and not (chain.gains and allow_own):
        raise Unknown(chain.foreign)
    if not (lone or all(first for _, first in transforms)):
        raise Unknown("a transform takes several fields; transform_first() can be batched")
    return chain


def _in_groups(chain: Chain, groups: Iterable[list[Any]], count: int) -> Any:
    """The batch from groups of samples, whose first fields go through the chain."""
    others: list[tuple[Any, ...]] = []

    def firsts(samples: list[Any]) -> list[Any]:
        others.extend(sample[1:] if isinstance(sample, tuple) else () for sample in samples)
        return [sample[0] if isinstance(sample, tuple) else sample for sample in samples]

    images = chain.on_groups(map(firsts, groups), count)
    return (images, *collate(others)) if any(others) else images


def _mended(transforms: Transforms) -> Transforms:
    return [(mended(transform), first) for transform, first in transforms]


def _transformed(transforms: Transforms, sample: Any) -> Any:
    """A sample after each transform, which is called as a Gluon dataset calls it."""
    for transform, first in transforms:
        function = _TransformFirstClosure(transform) if first else transform
        sample = function(*sample) if isinstance(sample, tuple) else function(sample)
    return sample
