"""What the stream needs to know of any source."""

from __future__ import annotations

import warnings
from typing import Any, Callable, Dict, Hashable, Iterator, Mapping, NamedTuple, Optional, Sequence

from ..batch.record import Batch, is_numeric

#: What a source needs to give one of its passes again. It is saved as JSON.
PassPlan = Dict[str, Any]
#: The layout that the consumer gave for a field, from the field's key and value.
Stated = Callable[[Hashable, Any], Optional[str]]


class Length(NamedTuple):
    """The batches in a pass and the real rows of the last one, each None if unknown."""

    batches: int | None = None
    last_rows: int | None = None

    @classmethod
    def of(cls, rows: int, batch_size: int) -> Length:
        return cls(-(-rows // batch_size), (rows - 1) % batch_size + 1)


class Traits(NamedTuple):
    """What a source says of its batches. Those about fields hold once one has been read."""

    name: str
    #: Rows in a full batch, where the source declares them.
    batch_size: int | None = None
    #: The batch size in saved states, where that is not the one above.
    saved_batch_size: int | None = None
    #: Rows in all, where a smaller total should make the batch size smaller too.
    total_rows: int | None = None
    labels: frozenset[Hashable] = frozenset()
    #: Fields that are made up for each batch, and say nothing of the order.
    generated: frozenset[Hashable] = frozenset()
    layouts: Mapping[Hashable, str] = {}
    #: Every batch has the same shapes, apart from its rows.
    steady: bool = False
    #: Samples are stacked along axis 0, whatever layout the consumer asks for.
    batch_major: bool = False
    #: A loop over the bare loader would get strings as they are, so a Gluon loop does too.
    text: bool = False
    bucket_keys: Sequence[int] | None = None
    #: For a source that makes its own buckets: the largest one's key and shapes.
    default_bucket: tuple[Any, Mapping[Hashable, tuple[int, ...]]] | None = None
    #: Other processes take the same steps, and hang if this one leaves any out.
    lockstep: bool = False
    endless: bool = False
    #: A pass goes on from where the one before stopped, which a new process can't repeat.
    continues: bool = False
    #: It can skip batches without loading them.
    seeks: bool = False
    #: It relies on threads or workers, which a forked process doesn't have.
    background: bool = False
    #: Batches that the foreign object would have read ahead in a thread.
    prefetch: int = 0
    path: str = "ordinary"
    reason: str = ""


class Source:
    """A foreign loader or iterator, read one pass at a time.

    A subclass gives :meth:`read`, and whichever other answers it knows. A pass may be dropped at
    any point, so whatever it leaves behind is cleared when the next one starts.
    """

    #: Overrides the traits' layouts, wherever the source has to count or cut rows.
    stated: Stated | None = None

    def __init__(self, name: str, **traits: Any) -> None:
        self._traits = Traits(name, reason=f"{name} makes its own batches")._replace(**traits)

    @property
    def traits(self) -> Traits:
        return self._traits

    def learn(self, **traits: Any) -> None:
        """Replace the traits that reading has revealed."""
        self._traits = self._traits._replace(**traits)

    def read(self, plan: PassPlan, skip: int) -> Iterator[Batch]:
        """One pass, without filler. ``skip``, the batches to leave out, is 0 unless it seeks."""
        raise NotImplementedError

    def plan_pass(self) -> PassPlan:
        """Describe the pass that would start now, without starting it."""
        return {}

    def check(self, plan: PassPlan, skip: int) -> None:
        """Raise an error, changing nothing, if this source can't have saved such a place."""

    def restore(self, plan: PassPlan) -> None:
        """Make a saved pass the next one."""

    def length(self) -> Length:
        return Length()

    def identity(self) -> dict[str, Any]:
        """What must be equal for a saved position to mean the same rows here."""
        return {}

    def epochs(self) -> dict[str, int]:
        """The epoch being read from each of our shuffling samplers, by its settings."""
        return {}

    def disturbed(self) -> bool:
        """Whether someone else has used the foreign object since we last did."""
        return False

    def close(self) -> None:
        """End the pass, and whatever was started for it. Another thread may be reading."""

    def state_layouts(self, stated: Stated) -> None:
        self.stated = stated

    def axis_of(self, name: Hashable, value: Any) -> int:
        """The axis that counts a field's rows as the source gives it, or -1 if none does."""
        traits = self.traits
        stated = self.stated(name, value) if self.stated and not traits.batch_major else None
        layout = stated or traits.layouts.get(name)
        return 0 if layout is None else layout.find("N")

    def axes_of(self, batch: Batch) -> list[int]:
        return list(map(self.axis_of, batch.names, batch.arrays))

    def count_rows(self, names: Sequence[Hashable], values: Sequence[Any]) -> int:
        """The rows of the first field of numbers."""
        for name, value in zip(names, values):
            if is_numeric(value) and (axis := self.axis_of(name, value)) >= 0:
                return int(value.shape[axis]) if hasattr(value, "shape") else len(value)
        return 0


def len_of(thing: Any) -> int | None:
    try:
        return len(thing)
    except (TypeError, NotImplementedError):
        return None


def too_short(name: str, skip: int) -> ValueError:
    return ValueError(
        f"the state was saved after {skip} batches, but this {name} has fewer. Load it into an "
        "adapter over the same data."
    )


def check_order(name: str, plan: PassPlan, skip: int, checksum: int) -> None:
    """Note how a pass begins, and warn if it began differently when it was saved."""
    if skip and plan.get("checksum", checksum) != checksum:
        warn_of_other_order(name)
    plan["checksum"] = checksum


def warn_of_other_order(name: str) -> None:
    warnings.warn(
        f"this {name} can't reproduce the order it had when the state was saved, so the rest of "
        "this epoch may repeat or miss rows. A Gluon loader with an EpochSampler resumes exactly.",
        stacklevel=2,
    )


def taken_over(name: str) -> RuntimeError:
    return RuntimeError(
        f"this {name} was read by something else in the middle of a pass, and it can be at one "
        "place only. Give each reader an iterator of its own."
    )
