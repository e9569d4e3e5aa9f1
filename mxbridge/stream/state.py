"""The saved form of a position. ``docs/resuming.rst`` describes it for users."""

from __future__ import annotations

import json
import math
from dataclasses import dataclass
from typing import Any, Mapping

from .options import Options
from .pipeline import Pipeline, Place

VERSION = 1


@dataclass(eq=False)
class Position:
    """A point between two batches."""

    epoch: int
    #: Batches delivered in this epoch.
    step: int
    #: None at the start of a pass that hasn't begun.
    place: Place | None


def dump(position: Position, pipeline: Pipeline, options: Options) -> dict[str, Any]:
    plan, offset, skip = position.place or (pipeline.source.plan_pass(), 0, 0)
    return _as_json(
        {
            "version": VERSION,
            "epoch": position.epoch,
            "step": position.step,
            "settings": settings(pipeline, options, skip),
            "lap": plan,
            "offset": offset,
            "skip": skip,
            **_optional(pipeline),
        }
    )


def parse(state: Any, pipeline: Pipeline, options: Options) -> Position:
    if not isinstance(state, Mapping) or not isinstance(state.get("version"), int):
        raise _foreign(state)
    if state["version"] != VERSION:
        raise ValueError(
            f"the state has format version {state['version']}, but this mxbridge reads version "
            f"{VERSION}. Load it with the release that saved it, or a later one."
        )
    counts = [state.get(key) for key in ("epoch", "step", "offset", "skip")]
    if not all(isinstance(count, int) and count >= 0 for count in counts) or not all(
        isinstance(state.get(key), Mapping) for key in ("settings", "lap")
    ):
        raise _foreign(state)
    saved, own = dict(state["settings"]), _as_json(settings(pipeline, options, state["skip"]))
    for key, value in _as_json(_optional(pipeline)).items():
        if key in state:
            saved[key], own[key] = state[key], value
    differences = [
        f"{key} is {own.get(key)!r} here and {saved.get(key)!r} in the state"
        for key in {**saved, **own}
        if saved.get(key) != own.get(key)
    ]
    if differences:
        raise ValueError(
            f"the state is from other data or settings: {'; '.join(differences)}. Load it into an "
            "adapter made as the one that saved it, or start without it."
        )
    if state["skip"] > 1 or state["step"] >= (options.num_batches or math.inf):
        raise _foreign(state)
    try:
        place = _as_json(state["lap"]), state["offset"], state["skip"]
        pipeline.source.check(place[0], place[1])
    except (LookupError, TypeError, ValueError) as error:
        raise ValueError(
            f"the state's position doesn't fit this source ({type(error).__name__}: {error}). "
            "load_state_dict() takes the whole dict that state_dict() gave, unchanged."
        ) from None
    return Position(state["epoch"], state["step"], place)


def settings(pipeline: Pipeline, options: Options, skip: int) -> dict[str, Any]:
    source = pipeline.source
    found = {
        "source": source.traits.name,
        "fields": [str(name) for name in pipeline.fields.names],
        "batch_size": source.traits.saved_batch_size or pipeline.last_batch.size,
        "last_batch": options.last_batch,
        "num_batches": options.num_batches,
        **source.identity(),
    }
    if source.traits.steady:
        found["row shapes"] = _row_shapes(pipeline)
    if skip:
        # The position lies between two batches that were cut anew for these devices.
        found["cut for"] = [pipeline.last_batch.size, *map(float, options.loads)]
    return found


def _optional(pipeline: Pipeline) -> dict[str, Any]:
    """Checks that a state may lack. An entry in ``settings`` would refuse every older one."""
    traits = pipeline.source.traits
    # Samples that stack have one shape, unless each batch holds just one of them.
    alike = traits.batch_major and not traits.steady and pipeline.last_batch.size > 1
    return {"row shapes": _row_shapes(pipeline)} if alike else {}


def _row_shapes(pipeline: Pipeline) -> list[tuple[int, ...]]:
    shapes = zip(pipeline.shapes, pipeline.fields.axes)
    return [shape[:axis] + shape[axis + 1 :] if axis >= 0 else shape for shape, axis in shapes]


def _as_json(value: Any) -> dict[str, Any]:
    return dict(json.loads(json.dumps(value, default=int)))


def _foreign(state: Any) -> ValueError:
    return ValueError(
        f"load_state_dict() takes the whole dict that state_dict() gave, not {state!r:.80}. "
        "If it was saved as JSON, pass it through json.load() first."
    )
