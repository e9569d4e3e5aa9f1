"""Runs transforms that take one image at a time, with the random draws that Gluon would make.

Gluon takes each sample through all the transforms. It is cheaper to take many samples through each
transform, and the draws are the same as long as no two transforms share a generator. So a chain is
cut into stages, with all the users of a generator in one stage.

Between steps, an image is a NumPy array or an NDArray, whichever the last step gave.
"""

from __future__ import annotations

import itertools
import random
from typing import Any, Callable, Iterable, Iterator, NamedTuple, Sequence

import mxnet as mx
import numpy as np
from mxnet.gluon import nn
from mxnet.gluon.data.vision import transforms as stock

from ..batch import arrays
from .collate import each
from .operators import NAMES, Operators, as_input
from .random_crop import RandomCrop

_CONTAINERS = (stock.Compose, nn.Sequential, nn.HybridSequential)
_FIXED = (stock.Cast, stock.ToTensor, stock.Normalize, stock.Resize, stock.CropResize)
_CROPS = (stock.CenterCrop, stock.RandomResizedCrop)
_PYTHON, _MXNET = frozenset(["random"]), frozenset(["mx.random"])
_ANY = _PYTHON | _MXNET | {"any other"}


class Stage(NamedTuple):
    generators: frozenset[str]
    on_image: Callable[[Any], Any]
    #: Given a batch's size, this gives a faster way for each group of its images in turn. That
    #: gives None to decline a group.
    for_batch: Callable[[int], Callable[[Any], Any]] = lambda count: lambda images: None

    def begin(self, count: int) -> Callable[[Any, int], Any]:
        """The stage for one batch, as a function of a group and its position in the batch."""
        on_images = self.for_batch(count)

        def run(images: Any, start: int) -> Any:
            results = on_images(images)
            return each(self.on_image, images, start) if results is None else results

        return run


def to_gluon(image: Any) -> Any:
    """The step that stands wherever a dataset would have made an NDArray of the image."""
    return as_input(image) if type(image) is np.ndarray else image


def apply(steps: Iterable[Any], array: Any) -> Any:
    """Gluon's steps, without a hybridized block's own graph, which is slow and not thread-safe."""
    for step in steps:
        array = as_input(array)
        array = step.hybrid_forward(mx.nd, array) if type(step) in _FIXED else step(array)
    return array


def flatten(transforms: Iterable[Any]) -> Iterator[Any]:
    for transform in transforms:
        if type(transform) in _CONTAINERS and not _has_hooks(transform):
            yield from flatten(transform._children.values())
        else:
            yield transform


def name_of(step: Any) -> str:
    return getattr(step, "__name__", type(step).__name__)


def why_foreign(step: Any) -> str | None:
    """Why a step can only be called as it is; None if we know what it does."""
    kind = type(step)
    if step is to_gluon:
        return None
    if kind not in (*_CONTAINERS, RandomCrop) and kind.__module__ != stock.__name__:
        return f"the transform {name_of(step)} is not one of Gluon's"
    if _has_hooks(step):
        return f"the transform {name_of(step)} has hooks"
    if kind.__name__ == "RandomApply":
        return next(filter(None, map(why_foreign, flatten([step.transforms]))), None)
    return None


def stages_of(steps: Sequence[Any], followed: bool) -> list[Stage]:
    """The steps as stages. ``followed`` says that one of Gluon's transforms comes after them."""
    stages: list[Stage] = []
    for stage in _each_step(steps, followed):
        sharing = [n for n, other in enumerate(stages) if other.generators & stage.generators]
        first = min(sharing, default=len(stages))
        stages[first:] = [_joined([*stages[first:], stage]) if sharing else stage]
    return stages


def _each_step(steps: Sequence[Any], followed: bool) -> Iterator[Stage]:
    runs = [(kind, list(run)) for kind, run in itertools.groupby(steps, _kind)]
    for number, (kind, run) in enumerate(runs):
        if kind == "foreign":
            yield _foreign(run, number > 0, followed or number < len(runs) - 1)
        elif kind == "operator":
            operators = Operators(run)
            yield Stage(_MXNET, operators.on_image, operators.for_batch)
        else:
            yield from (_known(step) for step in run if step is not to_gluon)


def _kind(step: Any) -> str:
    return "foreign" if why_foreign(step) else "operator" if type(step) in NAMES else "known"


def _known(step: Any) -> Stage:
    kind = type(step)
    if kind in _FIXED:

        def on_images(images: Any) -> Any:
            stacked = type(images) is np.ndarray and images.ndim == 4
            return arrays.as_numpy(apply([step], images)) if stacked else None

        return Stage(frozenset(), lambda image: apply([step], image), lambda count: on_images)
    if kind in _CROPS:
        return Stage(_PYTHON, lambda image: step.forward(_Croppable(image)))
    if kind is RandomCrop:
        return Stage(_PYTHON, step._crop, lambda count: step._crop_all)
    if kind.__name__ == "RandomApply":
        inner = _joined(stages_of(list(flatten([step.transforms])), followed=False))
        return Stage(
            _PYTHON | inner.generators,
            lambda image: image if step.p < random.random() else inner.on_image(image),
        )
    return Stage(_ANY, lambda image: apply([step], image))


def _foreign(steps: Sequence[Any], preceded: bool, followed: bool) -> Stage:
    def on_image(image: Any) -> Any:
        if preceded and isinstance(image, (np.ndarray, mx.nd.NDArray)):
            image = as_input(image)
        for step in steps:
            image = step(image)
        if not followed or type(image) not in (np.ndarray, *arrays.DENSE):
            return image
        # The function may refill this array for the next sample, before our next stage reads it.
        on_gpu = type(image) is not np.ndarray and image.context.device_type == "gpu"
        return (image if on_gpu else arrays.as_numpy(image)).copy()

    return Stage(_ANY, on_image)


def _joined(stages: Sequence[Stage]) -> Stage:
    def on_image(image: Any) -> Any:
        for stage in stages:
            image = stage.on_image(image)
        return image

    return Stage(frozenset().union(*(stage.generators for stage in stages)), on_image)


class _Croppable:
    """Lets Gluon's own crops choose the window, which NumPy then cuts far faster than MXNet."""

    def __init__(self, image: Any) -> None:
        self._image = arrays.as_numpy(image)
        self.shape = self._image.shape

    def __getitem__(self, window: Any) -> Any:
        return as_input(self._image[window])


def _has_hooks(block: Any) -> bool:
    patched = {"forward", "hybrid_forward"} & vars(block).keys()
    return bool(block._forward_hooks or block._forward_pre_hooks or patched)
