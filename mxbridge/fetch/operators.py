"""Runs MXNet's random image operators over many images, with the draws that Gluon would make.

These operators draw from a generator that Python can't read, so the real ones always run. What is
saved is the cost of calling them: one graph holds them for many images, in the images' order.
"""

from __future__ import annotations

import functools
import itertools
import os
import threading
from typing import Any, Callable, Iterator, Sequence

import mxnet as mx
import numpy as np
from mxnet.gluon.data.vision import transforms as stock
from mxnet.util import is_np_array

from ..batch import arrays, host
from ..batch.casting import to_ndarray
from . import flips

NAMES = {
    stock.RandomFlipLeftRight: "random_flip_left_right",
    stock.RandomFlipTopBottom: "random_flip_top_bottom",
    stock.RandomBrightness: "random_brightness",
    stock.RandomContrast: "random_contrast",
    stock.RandomSaturation: "random_saturation",
    stock.RandomHue: "random_hue",
    stock.RandomColorJitter: "random_color_jitter",
    stock.RandomLighting: "random_lighting",
}

# Above this many pixels, the call is a small part of the cost, and a graph would only add copies.
_SMALL_IMAGE = 128 * 128
_LARGEST_GRAPH = 128


class Operators:
    """Random flips, jitters and lighting that follow each other in a chain."""

    def __init__(self, steps: Sequence[Any]) -> None:
        self._calls = tuple((NAMES[type(step)], _arguments(step)) for step in steps)

    def on_image(self, image: Any) -> Any:
        for call in self._calls:
            if "flip" in call[0] and _is_image(getattr(image, "shape", ())):
                image = arrays.as_numpy(image)[flips.TURNS[flips.draw([call[0]], 1)[0]]]
            else:
                image = _as_legacy(image)
                out = image.copy() if _leaves_gaps(call, host.shape_of(image)) else None
                image = getattr(mx.nd.image, call[0])(image, *call[1], out=out)
        return image

    def for_batch(self, count: int) -> Callable[[Any], Any]:
        """The same for each group of a batch's images. It gives None if they don't suit."""
        if not all("flip" in name for name, _ in self._calls):
            return self._on_images
        turns = iter(flips.draw([name for name, _ in self._calls], count))
        return lambda images: _turned(images, list(itertools.islice(turns, len(images))))

    def _on_images(self, images: Any) -> Any:
        forms = forms_of(images)
        if len(forms) != 1:
            return None
        shape, dtype = forms.pop()
        if not _is_image(shape) or shape[0] * shape[1] > _SMALL_IMAGE:
            return None
        if any(_leaves_gaps(call, shape) for call in self._calls):
            return None
        images = images if type(images) is np.ndarray else list(map(arrays.as_numpy, images))
        results = np.empty((len(images), *shape), dtype)
        for part in _parts(len(images)):
            graph = _graph(_user(), self._calls, results[part].shape, dtype)
            results[part] = graph.run(images[part])
        return results


def _turned(images: Any, turns: list[int]) -> Any:
    forms = forms_of(images)
    if not forms or not all(_is_image(shape) for shape, _ in forms):
        return None
    if type(images) is np.ndarray:
        return flips.turn_all(images, turns)
    return [arrays.as_numpy(image)[flips.TURNS[turn]] for image, turn in zip(images, turns)]


class _Images:
    """A graph over the rows of two buffers, since MXNet takes longer to stack than to jitter."""

    def __init__(self, calls: Any, shape: tuple[int, ...], dtype: Any) -> None:
        self._input, self._output = (_as_legacy(np.zeros(shape, dtype)) for _ in range(2))
        self._inputs = list(self._input)
        self._outputs = [_as_legacy(np.zeros(1, np.int64)), *self._output]
        images = [mx.sym.var(f"image{row}") for row in range(shape[0])]
        results = [_apply(calls, image) for image in images]
        # An operator that writes an output is a task of its own, and splits the others' task. So
        # a first output needs every result, and the real ones are copies that come after it.
        first = mx.sym.add_n(*map(mx.sym.size_array, results))
        symbol = mx.sym.Group([mx.sym.identity(each) for each in [first, *results]])
        # As parameters, the inputs are bound once and not at each call.
        flags = {"data_indices": [], "param_indices": list(range(shape[0]))}
        static = {"static_alloc": True, "static_shape": True}
        self._graph = mx.nd.CachedOp(symbol, [*static.items(), *flags.items()])

    def run(self, images: Any) -> np.ndarray:
        host.wait_until_unused(self._input)
        host.view(self._input)[...] = images
        self._graph(*self._inputs, out=self._outputs)
        return host.view(self._output)


@functools.lru_cache(maxsize=32)
def _graph(user: tuple[int, int], *arguments: Any) -> _Images:
    # A scope of our own, so that the program's unnamed symbols keep their numbers.
    with mx.name.NameManager():
        return _Images(*arguments)


def _user() -> tuple[int, int]:
    """A graph has buffers, so each thread of each process needs its own."""
    return os.getpid(), threading.get_ident()


def _parts(count: int) -> Iterator[slice]:
    """Slices whose lengths are powers of two, so that a few graphs serve batches of every size."""
    start = 0
    while start < count:
        length = min(1 << ((count - start).bit_length() - 1), _LARGEST_GRAPH)
        yield slice(start, start + length)
        start += length


def forms_of(images: Any) -> set[tuple[tuple[int, ...], np.dtype]]:
    """The shapes and types among some images; none if one of them isn't an array."""
    if type(images) is np.ndarray:
        return {(images.shape[1:], images.dtype)}
    if not {*map(type, images)} <= {np.ndarray, *arrays.DENSE}:
        return set()
    return {(image.shape, np.dtype(image.dtype)) for image in images}


def as_input(array: Any) -> Any:
    """An array as Gluon's transforms take it in the current NumPy mode."""
    array = _as_legacy(array)
    return array.as_np_ndarray() if is_np_array() else array


def _as_legacy(array: Any) -> Any:
    if isinstance(array, mx.nd.NDArray):
        return arrays.as_legacy(array)
    return to_ndarray(0, array, None, True)[0]


def _arguments(step: Any) -> tuple[Any, ...]:
    return (step._alpha,) if type(step) is stock.RandomLighting else getattr(step, "_args", ())


def _apply(calls: Any, image: Any) -> Any:
    for name, arguments in calls:
        image = getattr(mx.sym.image, name)(image, *arguments)
    return image


def _leaves_gaps(call: tuple[str, Any], shape: tuple[int, ...]) -> bool:
    """Whether the operator may skip pixels that it wouldn't change, even in a new array."""
    name, arguments = call
    if "flip" in name:
        return bool(shape[1 if "left" in name else 0] % 2)
    if name == "random_color_jitter" and not any(arguments):
        return True
    return shape[2:] == (1,) and name in ("random_hue", "random_color_jitter", "random_lighting")


def _is_image(shape: tuple[int, ...]) -> bool:
    return len(shape) == 3 and shape[2] in (1, 3)
