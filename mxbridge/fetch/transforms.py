"""Runs Gluon's vision transforms faster, to the same bits, and adds the padded crop.

Each image goes through the steps in Gluon's order, so the random draws are Gluon's. The steps that
end a chain, such as ToTensor, run once for the batch. Between steps, an image is a NumPy array or
an NDArray, whichever the last step gave.
"""

from __future__ import annotations

import functools
import inspect
import itertools
import os
import random
import re
import threading
from typing import Any, Callable, Iterable, Iterator, List, Sequence, Tuple

import mxnet as mx
import numpy as np
from mxnet.gluon import nn
from mxnet.gluon.data.vision import transforms as stock

from ..batch import arrays, host
from ..batch.casting import to_ndarray
from ..batch.prepared import PreparedCall
from ..checks import whole
from .collate import as_input, collate, each

Step = Callable[[Any], Any]
Steps = Sequence[Any]
#: A dataset's transforms, innermost first, each with whether it takes only a sample's first field.
Transforms = List[Tuple[Step, bool]]

_CONTAINERS = (stock.Compose, nn.Sequential, nn.HybridSequential)
_POINTWISE = (stock.Cast, stock.ToTensor, stock.Normalize)
_FIXED = (*_POINTWISE, stock.Resize, stock.CropResize)
_CROPS = (stock.CenterCrop, stock.RandomResizedCrop)
_GLUONCV_CROP = "gluoncv.data.transforms.block.RandomCrop"
_FLIPS = {stock.RandomFlipLeftRight: np.s_[:, ::-1], stock.RandomFlipTopBottom: np.s_[::-1]}
_TONES = (stock.RandomBrightness, stock.RandomContrast, stock.RandomSaturation, stock.RandomHue)
_JITTERS = (*_TONES, stock.RandomColorJitter, stock.RandomLighting)
#: What follows the height and the width in an image's shape.
_CHANNELS = (1,), (3,)
# Images are worked on in groups of about this size, so that each pass finds them in the cache.
_GROUP_BYTES, _GROUP_IMAGES = 640 << 10, 128


class RandomCrop(mx.gluon.Block):
    """A Gluon transform that pads an image with zeros, and then crops it at a random position.

    It takes an image of shape (height, width, channels), so it goes before ``ToTensor``. Like
    Gluon's own crops, it draws from Python's ``random``.

    :param size: The crop's side, or its ``(width, height)``.
    :param pad: The number of pixels added on each of the four sides.
    """

    def __init__(self, size: int | tuple[int, int], pad: int = 0) -> None:
        super().__init__()
        sides = tuple(size) if isinstance(size, (tuple, list)) else (size, size)
        if len(sides) != 2:
            raise ValueError(f"size must be an integer or (width, height), but is {size!r}.")
        self._size, self._pad = [whole("size", side, 1) for side in sides], whole("pad", pad, 0)

    def forward(self, x: mx.nd.NDArray) -> mx.nd.NDArray:
        return as_input(self._crop(x))

    def _crop(self, image: Any) -> np.ndarray:
        (width, height), pad, shape = self._size, self._pad, image.shape
        if len(shape) != 3 or shape[0] + 2 * pad < height or shape[1] + 2 * pad < width:
            raise ValueError(
                f"RandomCrop can't cut {width} x {height} pixels from an image of shape {shape} "
                f"with pad={pad}. It takes (height, width, channels), so put it before ToTensor. "
                "For images that are too small, put a Resize before it or raise pad."
            )
        padded = _padded(image, pad, image.dtype)
        left = int(random.random() * (padded.shape[1] - width + 1))
        top = int(random.random() * (padded.shape[0] - height + 1))
        return padded[top : top + height, left : left + width]


class Chain:
    """A series of transforms: some per sample, in their order, and the rest per batch."""

    def __init__(self, transforms: Iterable[Step], one_shape: bool) -> None:
        # Images of many sizes shrink one by one, so that the originals aren't all held at once.
        batchable = _FIXED if one_shape else _POINTWISE
        self._steps, self._per_batch = _split_off(tuple(_flatten(transforms)), batchable)
        per_sample = [step for step in self._steps if step is not to_gluon]
        reasons = list(map(_why_foreign, per_sample))
        #: Why the first of the user's own steps is called as it is, if there is one.
        self.foreign = next(filter(None, reasons), None)
        #: Some step runs faster than it does in Gluon.
        self.gains = bool(self._per_batch) or None in reasons
        self.quick = not per_sample and all(type(step) in _POINTWISE for step in self._per_batch)
        groups = ("per sample", per_sample), ("per batch", self._per_batch)
        #: What runs how, for ``stats``.
        self.how = [f"{', '.join(map(_name, group))} {how}" for how, group in groups if group]

        # MXNet's draws can be made for many images at once if no other step draws between them.
        drawing = [s for s in per_sample if type(s) not in (*_FIXED, *_CROPS) and not _cropper(s)]
        earlier, last = _split_off(self._steps, (*_FLIPS, *_JITTERS))
        only_flips = not self.foreign and all(type(step) in _FLIPS for step in drawing)
        self._flips = len(drawing) if only_flips else 0
        self._jitters = last if drawing == [*last] and not (only_flips or self.foreign) else []
        self._steps = earlier if self._jitters else self._steps if per_sample else []

    def on_stacked(self, samples: Any) -> Any:
        """The batch from an array in which the samples are stacked."""
        if not self._steps and not self._jitters:
            return self._finish(samples)
        return self.on_groups([_on_host(samples)], len(samples))

    def on_groups(self, groups: Iterable[Any], count: int) -> Any:
        """The batch from ``count`` samples. Each group is finished while the next is decoded."""
        coins, steps = _toss(count * self._flips) if self._flips else None, self._per_batch
        transform = _compile(self._steps, bool(self._jitters or steps), coins)
        floats: np.ndarray | None = None
        done: list[Any] = []
        for group in groups:
            start, images = len(done), each(transform, group, len(done))
            images = _jitter(self._jitters, images, start) if self._jitters else images
            if len(images) == count:
                return self._finish(images)
            images, shape, dtype = _form(images, start)
            direct = _steps_in_numpy(steps, shape, dtype) == len(steps) > 0
            if direct and not start:
                floats = host.new_field((count, shape[2], *shape[:2]), np.float32)
            if direct and floats is not None and floats.shape[1:] == (shape[2], *shape[:2]):
                done.extend(_to_floats(steps, images, floats[start : start + len(images)]))
            else:
                floats = None
                done.extend(_on_host(self._finish(images)) if steps else images)
        return _stack(done) if floats is None else floats

    def _finish(self, images: Any) -> Any:
        """Run the per-batch steps on a list of images, or on stacked images."""
        steps = self._per_batch
        while steps:
            images, shape, dtype = _form(images)
            # With any other number of axes, the operators would take the batch for one image.
            if dtype is None or (len(shape) != 3 and type(steps[0]) is not stock.Cast):
                images = images if type(images) is list else as_input(images)
                return _stack(each(_compile(steps), images))
            if count := _steps_in_numpy(steps, shape, dtype):
                floats = host.new_field((len(images), shape[2], *shape[:2]), np.float32)
                images, steps = _to_floats(steps[:count], _on_host(images), floats), steps[count:]
            else:
                images, steps = _faster(steps[0])(_stack(images)), steps[1:]
        return _stack(images)


def to_gluon(image: Any) -> Any:
    """The step that stands wherever a dataset would have made an NDArray of the image."""
    return as_input(image) if isinstance(image, (np.ndarray, mx.nd.NDArray)) else image


def mended(transform: Step) -> Step:
    """A transform for one sample at a time, which keeps the pixels that MXNet would leave out."""
    steps = [*_flatten([transform])]
    if not any(type(s) in (*_FLIPS, *_JITTERS) or _name(s) == "RandomApply" for s in steps):
        return transform
    run = _compile(steps)
    return run if _why_foreign(steps[-1]) else lambda image: to_gluon(run(image))


def _flatten(transforms: Iterable[Any]) -> Iterator[Step]:
    for transform in transforms:
        if type(transform) in _CONTAINERS and not _has_hooks(transform):
            yield from _flatten(transform._children.values())
        else:
            yield transform


def _split_off(steps: Steps, kinds: Sequence[type]) -> tuple[Steps, Steps]:
    """Split the steps in two, so that the second part is the longest run of these kinds."""
    cut = len(steps)
    while cut and type(steps[cut - 1]) in kinds and not _why_foreign(steps[cut - 1]):
        cut -= 1
    return steps[:cut], steps[cut:]


def _name(step: Step) -> str:
    return getattr(step, "__name__", type(step).__name__)


def _why_foreign(step: Any) -> str | None:
    """Why a step can only be called as it is; None if we know what it does."""
    kind = type(step)
    if step is to_gluon:
        return None
    if kind not in _CONTAINERS and kind.__module__ != stock.__name__ and not _cropper(step):
        return f"the transform {_name(step)} is not one of Gluon's"
    if _has_hooks(step):
        return f"the transform {_name(step)} has hooks"
    if kind.__name__ == "RandomApply":
        return next(filter(None, map(_why_foreign, _flatten([step.transforms]))), None)
    return None


def _has_hooks(block: mx.gluon.Block) -> bool:
    patched = {"forward", "hybrid_forward"} & vars(block).keys()
    return bool(block._forward_hooks or block._forward_pre_hooks or patched)


def _compile(steps: Steps, followed: bool = False, coins: Iterator[int] | None = None) -> Step:
    """The steps as one function of an image. ``followed`` says that steps of ours come next."""
    functions: list[Step] = []
    runs = [(own, [*run]) for own, run in itertools.groupby(steps, lambda s: bool(_why_foreign(s)))]
    for number, (foreign, run) in enumerate(runs, 1):
        if foreign:
            functions += [to_gluon, *run] if number > 1 else run
            functions += [_copy] if followed or number < len(runs) else []
        else:
            functions += [_faster(step, coins) for step in run if step is not to_gluon]
    return lambda image: functools.reduce(lambda x, function: function(x), functions, image)


def _faster(step: Any, coins: Iterator[int] | None = None) -> Step:
    """A function that does what a known step does. Flips use ``coins`` if those are given."""
    kind = type(step)
    if kind in _FIXED:  # A hybridized block's own graph is slow, and not thread-safe.
        return lambda image: step.hybrid_forward(mx.nd, as_input(image))
    if kind in _CROPS:
        return lambda image: step.forward(arrays.as_numpy(image).view(_Croppable))
    if kind in _FLIPS:
        return functools.partial(_flip, step, coins)
    if kind in _JITTERS:
        return functools.partial(_operate, step)
    if kind.__name__ == "RandomApply":
        inner = _compile([*_flatten([step.transforms])])
        return lambda image: image if step.p < random.random() else inner(image)
    return _cropper(step) or (lambda image: step(as_input(image)))


def _cropper(step: Any) -> Step | None:
    """Our ``RandomCrop`` or GluonCV's, in NumPy; None for any other step."""
    if f"{type(step).__module__}.{type(step).__name__}" == _GLUONCV_CROP:
        pad = np.ravel(step.pad or 0)[0].item()
        even = not step.pad or step.pad == ((pad, pad), (pad, pad), (0, 0))
        return functools.partial(_crop_as_gluoncv, step, pad) if even else None
    return step._crop if type(step) is RandomCrop else None


def _crop_as_gluoncv(step: Any, pad: int, image: Any) -> Any:
    (width, height), shape = step._args[0], image.shape
    if len(shape) != 3 or shape[0] + 2 * pad < height or shape[1] + 2 * pad < width:
        return step(as_input(image))  # It resizes the image, or raises.
    padded = _padded(image, pad, np.float32 if step.pad else image.dtype)
    left = random.randint(0, padded.shape[1] - width)
    top = random.randint(0, padded.shape[0] - height)
    return padded[top : top + height, left : left + width]


def _padded(image: Any, pad: int, dtype: Any) -> np.ndarray:
    height, width, channels = image.shape
    padded = np.zeros((height + 2 * pad, width + 2 * pad, channels), dtype)
    padded[pad : pad + height, pad : pad + width] = arrays.as_numpy(image)
    return padded


def _copy(image: Any) -> Any:
    """The user's function may refill its result for the next sample, before our steps read it."""
    if type(image) in arrays.DENSE and image.context.device_type != "gpu":
        image = host.view(image)
    return image.copy() if type(image) in (np.ndarray, *arrays.DENSE) else image


class _Croppable(np.ndarray):
    """Lets Gluon's own crops choose the window, which NumPy then cuts far faster than MXNet."""

    def __getitem__(self, window: Any) -> mx.nd.NDArray:
        return as_input(self.view(np.ndarray)[window])


def _flip(step: Step, coins: Iterator[int] | None, image: Any) -> Any:
    """MXNet's own flips are slow, and leave the middle of an odd side uninitialised."""
    pixels = image if type(image) is np.ndarray else arrays.as_numpy(image)
    if pixels.shape[2:] not in _CHANNELS:
        return _operate(step, image)  # It raises MXNet's error.
    return pixels[_FLIPS[type(step)]] if next(coins or _toss(1)) else pixels


def _toss(count: int) -> Iterator[int]:
    """Whether each of MXNet's next ``count`` flips happens."""
    # A flip draws one double from the image operators' generator, and happens unless that is below
    # a half. This is the only operator that makes many such draws, and it must get its chances
    # as an array, or it draws once more for each of them.
    chances, sides = host.duplicate(np.full(2, 0.5)), host.empty((count, 2), "i8")
    results = host.owner(sides)
    PreparedCall("_npi_multinomial", [host.owner(chances)], [results], n=1, size=(count,))()
    return iter(host.view(results)[:, 1].tolist())


def _operator(step: Any) -> tuple[str, tuple[float, ...]]:
    """The name and the arguments of the image operator that a flip or a jitter calls."""
    name = re.sub(r"\B([A-Z])", r"_\1", type(step).__name__).lower()
    return name, (step._alpha,) if name == "random_lighting" else getattr(step, "_args", ())


def _operate(step: Step, image: Any) -> mx.nd.NDArray:
    """In place on a copy, since some operators leave out the pixels that they wouldn't change."""
    (name, arguments), image = _operator(step), to_ndarray(0, image, None, False)[0]
    return getattr(mx.nd.image, name)(image, *arguments, out=image)


def _jitter(steps: Steps, images: list[Any], start: int) -> list[Any]:
    """Flips and jitters for a group of images, through prepared calls if they have one shape."""
    images, shape, dtype = _form(images, start)
    if shape[2:] not in _CHANNELS or dtype not in host.TYPE_CODES or len(images) < 2:
        return each(_compile(steps), images, start)
    rows = max(1, min(_GROUP_BYTES // max(1, images[0].nbytes), _GROUP_IMAGES))
    thread, operators = (os.getpid(), threading.get_ident()), tuple(map(_operator, steps))
    buffer, calls = _prepared(thread, operators, (rows, *shape), dtype)
    results: list[np.ndarray] = []
    for some in (images[first : first + rows] for first in range(0, len(images), rows)):
        (pixels := host.view(buffer)[: len(some)])[...] = some
        with mx.engine.bulk(len(calls) + 1):  # As one task, which wakes the engine once.
            for call in calls[: len(some) * len(steps)]:
                call()
        buffer.wait_to_read()
        results.extend(pixels.copy())
    return results


@functools.lru_cache(maxsize=32)
def _prepared(thread: object, operators: Any, shape: Any, dtype: Any) -> tuple[Any, list[Any]]:
    """A buffer for this ``thread``, and the calls that work in place on each of its rows."""
    buffer, calls = mx.nd.empty(shape, mx.cpu(), dtype), []
    for row, (name, arguments) in itertools.product(buffer, operators):
        keywords = inspect.getfullargspec(getattr(mx.nd.image, name)).args[1:]
        calls.append(PreparedCall(f"_image_{name}", [row], [row], **dict(zip(keywords, arguments))))
    return buffer, calls


def _to_floats(steps: Steps, images: Any, batch: np.ndarray) -> np.ndarray:
    """A ToTensor and any Normalizes after it, in NumPy, written straight into the batch."""
    constants = [[np.float32(x).reshape(-1, 1, 1) for x in (s._mean, s._std)] for s in steps[1:]]
    count = max(1, _GROUP_BYTES // max(1, batch[0].nbytes))
    with np.errstate(all="ignore"):
        for start in range(0, len(batch), count):
            part = batch[start : start + count]
            part.transpose(0, 2, 3, 1)[...] = images[start : start + count]
            part /= np.float32(255)
            for mean, std in constants:
                part -= mean
                part /= std
    return batch


@functools.lru_cache(maxsize=32)
def _steps_in_numpy(steps: Steps, shape: tuple[int, ...], dtype: np.dtype | None) -> int:
    """How many steps :func:`_to_floats` can take, with MXNet's bits for all 256 grey levels."""
    suits = shape[2:] in _CHANNELS and dtype in (np.uint8, np.float32)
    if not (steps and type(steps[0]) is stock.ToTensor and suits):
        return 0
    run = [steps[0], *itertools.takewhile(lambda step: type(step) is stock.Normalize, steps[1:])]
    levels = np.arange(256, dtype=dtype).repeat(shape[2]).reshape(256, 1, -1)
    theirs = host.view(_compile(run)(levels))
    ours = _to_floats(run, [levels], np.empty_like(theirs[None]))
    return len(run) if ours.tobytes() == theirs.tobytes() else 0


def _stack(images: Any) -> Any:
    return collate(_form(images)[0]) if type(images) is list else images


def _form(images: Any, start: int = 0) -> tuple[Any, tuple[int, ...], Any]:
    """The images, with the shape and the type that all share, or else with ``()`` and None."""
    if type(images) is not list:
        return images, images.shape[1:], np.dtype(images.dtype)
    images = each(_on_host, images, start)
    forms = {(x.shape, x.dtype) if type(x) is np.ndarray else ((), None) for x in images}
    return (images, *forms.pop()) if len(forms) == 1 else (images, (), None)


def _on_host(image: Any) -> Any:
    return host.view(image) if type(image) in arrays.DENSE else image
