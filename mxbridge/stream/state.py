"""The saved form of a position. ``docs/protocol.rst`` describes the format."""

from __future__ import annotations

import json
import math
from dataclasses import dataclass
from typing import Any, Mapping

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


def dump(position: Position, pipeline: Pipeline) -> dict[str, Any]:
    plan, offset, cut = position.place or (pipeline.source.plan(), 0, 0)
    return _as_json(
        {
            "version": VERSION,
            "epoch": position.epoch,
            "step": position.step,
            "settings": settings(pipeline),
            "lap": plan,
            "offset": offset,
            "skip": int(cut != 0),
            "cut": cut,
        }
    )


def parse(state: Mapping[str, Any], pipeline: Pipeline) -> Position:
    if not isinstance(state, Mapping) or not isinstance(state.get("version"), int):
        raise _foreign(state)
    if state["version"] != VERSION:
        raise ValueError(
            f"the state has format version {state['version']}, but this mxbridge reads version "
            f"{VERSION}. Load it with the release that saved it, or a later one."
        )
    # Release 0.2 saved no cut, but a skip of 1 where the devices' needs decide the cut.
    cut = state.get("cut", -state["skip"] if state.get("skip") in (0, 1) else None)
    counts = [state.get("epoch"), state.get("step"), state.get("offset")]
    if not (
        all(isinstance(count, int) and count >= 0 for count in counts)
        and isinstance(cut, int)
        and all(isinstance(state.get(key), Mapping) for key in ("settings", "lap"))
    ):
        raise _foreign(state)
    if differences := _differences(state, pipeline):
        raise ValueError(
            f"the state is from other data or settings: {'; '.join(differences)}. Load it into an "
            "adapter made as the one that saved it, or start without it."
        )
    if state["step"] >= (pipeline.options.num_batches or math.inf):
        raise _foreign(state)
    try:
        plan = _as_json(state["lap"])
        pipeline.source.read(plan, state["offset"])
    except (LookupError, TypeError, ValueError) as error:
        raise ValueError(
            f"the state's position doesn't fit this source ({type(error).__name__}: {error}). "
            "load_state_dict() takes the whole dict that state_dict() gave, unchanged."
        ) from None
    return Position(state["epoch"], state["step"], (plan, state["offset"], cut))


def settings(pipeline: Pipeline) -> dict[str, object]:
    source, size, fields = pipeline.description, pipeline.last_batch.size, pipeline.fields
    rows = {
        str(name): shape[:axis] + shape[axis + 1 :] if axis >= 0 else shape
        for name, shape, axis in zip(fields.names, pipeline.last_batch.shapes, fields.axes)
        if name not in fields.unsaved
    }
    return {
        "source": source.name,
        "fields": list(rows),
        # A size that the first batches gave may be another under another shuffle.
        "batch_size": source.batch_size and size,
        "last_batch": pipeline.options.last_batch,
        "num_batches": pipeline.options.num_batches,
        # In batches of one, samples of several shapes stack too.
        "row shapes": list(rows.values()) if source.steady and size > 1 else None,
        **source.identity,
    }


def _differences(state: Mapping[str, Any], pipeline: Pipeline) -> list[str]:
    saved, own = {**state["settings"]}, _as_json(settings(pipeline))
    #: Settings, an inner adapter's included, that count only if both sides have them.
    optional = ("row shapes", "batch_size")
    if "cut" not in state:  # From release 0.2.
        saved["row shapes"] = state.get("row shapes", saved.get("row shapes"))
        if state["skip"]:
            own["cut for"] = [pipeline.last_batch.size, *pipeline.options.loads]
        if not pipeline.description.seeks or "checksum" in state["lap"]:
            # That release went by the source's attribute. The checksum shows another size.
            saved = {key: saved[key] for key in saved if not key.endswith("batch_size")}
    pairs = [(key, own.get(key), saved.get(key)) for key in {**saved, **own}]
    return [
        f"{key} is {here!r} here and {there!r} in the state"
        for key, here, there in pairs
        if here != there and not (key.endswith(optional) and None in (here, there))
        if not (here == "auto" and there in ("pad", "keep"))  # All three deliver the same rows.
    ]


def _as_json(value: Mapping[str, object]) -> dict[str, Any]:
    return dict(json.loads(json.dumps(value, default=int)))


def _foreign(state: object) -> ValueError:
    return ValueError(
        f"load_state_dict() takes the whole dict that state_dict() gave, not {state!r:.80}. "
        "If it was saved as JSON, pass it through json.load() first."
    )
