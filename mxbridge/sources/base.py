"""What a source is: three methods and one frozen description."""

from __future__ import annotations

from typing import Any, Callable, Dict, Hashable, Iterator, Mapping, NamedTuple, Optional, Sequence

from ..batch.record import Batch, Shape
from .inspection import lock_on, notes_on

#: What a source needs to give one of its passes again. A state saves the plan as JSON.
PassPlan = Dict[str, Any]
#: The layout that the adapter's user gave for a field, from the field's key and value.
Stated = Callable[[Hashable, Any], Optional[str]]


class Length(NamedTuple):
    """The batches in a pass and the real rows of the last batch, each None if unknown."""

    batches: int | None = None
    last_rows: int | None = None

    @classmethod
    def of(cls, rows: int, batch_size: int) -> Length:
        return cls(-(-rows // batch_size), (rows - 1) % batch_size + 1)


class Description(NamedTuple):
    """What is known of a source. The entries about fields are complete after its first batch."""

    name: str
    length: Length = Length()
    #: What must be equal for a saved position to mean the same rows here.
    identity: Mapping[str, object] = {}
    #: The rows of a full batch, where the source declares them.
    batch_size: int | None = None
    #: The rows in all, where a smaller total should make the batch size smaller too.
    total_rows: int | None = None
    #: The rows of the smallest batch, where that needn't be the last batch.
    fewest_rows: int | None = None
    labels: frozenset[Hashable] = frozenset()
    #: Fields that are made up for each batch, and say nothing of the order.
    generated: frozenset[Hashable] = frozenset()
    layouts: Mapping[Hashable, str] = {}
    #: Every batch has the same shapes, apart from its rows.
    steady: bool = False
    #: Samples are stacked along axis 0, whatever layout the consumer asks for.
    batch_major: bool = False
    bucket_keys: Sequence[int] | None = None
    #: For a source that makes its own buckets: the largest bucket's key and shapes.
    default_bucket: tuple[object, Mapping[Hashable, Shape]] | None = None
    #: The settings of the shuffling sampler of ours that decides the order, and its epoch.
    order: tuple[str, int] | None = None
    #: The source is known to draw an order of its own, which no other source shares.
    shuffles: bool = False
    #: Some process gets batches that are ``repeated``.
    repeats: bool = False
    #: An extra pass is cheap, and changes no later pass.
    rereads: bool = False
    #: Other processes take the same steps, and hang if this process leaves a step out.
    lockstep: bool = False
    endless: bool = False
    #: A pass goes on from where the last pass stopped, which a new process can't repeat.
    continues: bool = False
    #: The source can skip batches without loading them.
    seeks: bool = False
    #: The source relies on threads or workers, which a forked process doesn't have.
    background: bool = False
    #: The batches that the foreign object would have read ahead in a thread.
    prefetch: int = 0
    #: For ``Stats``.
    path: str = "ordinary"
    reason: str = "the source makes its own batches"

    def batch_axis(self, name: Hashable, value: object, stated: Stated | None) -> int:
        """The axis that counts a field's rows as the source gives the field, or -1 if none does."""
        layout = stated(name, value) if stated and not self.batch_major else None
        return (layout or self.layouts.get(name, "N")).find("N")


class Source:
    """A foreign loader or iterator, read one pass at a time. Making a source reads nothing."""

    @property
    def description(self) -> Description:
        raise NotImplementedError

    def plan(self) -> PassPlan:
        """Describe the pass that would start now, without starting that pass."""
        return {}

    def read(self, plan: PassPlan, skip: int) -> Iterator[Batch]:
        """The planned pass without filler, after ``skip`` batches if the source seeks.

        The call only checks the plan and ``skip``, which may come from a damaged state. The pass
        starts when its first batch is asked for, and may be dropped at any point.
        """
        raise NotImplementedError

    def close(self) -> None:
        """End whatever reading has started. Another thread may still be reading."""


def in_turn(
    name: str, shared: object, batches: Iterator[Batch], place: Callable[[], object]
) -> Iterator[Batch]:
    """A pass over an object that keeps its own place. Another reader would take rows unseen.

    :param place: Gives a value that changes when the object is read, where that can be seen.
    """
    # The lock keeps out the prefetch thread of an adapter that was left in mid-pass.
    notes, lock, left_at = notes_on(shared), lock_on(shared), None
    while True:
        with lock:
            if left_at is None:
                notes["pass"] = object()
            elif left_at != (notes["pass"], place()):
                raise taken_over(name)
            batch = next(batches, None)
            left_at = notes["pass"], place()
        if batch is None:
            return
        yield batch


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


def other_order(name: str) -> ValueError:
    return ValueError(
        f"this {name} can't reproduce the order it had when the state was saved, so going on would "
        "repeat or miss rows. Start the epoch again, without the state. A Gluon loader with an "
        "EpochSampler resumes exactly."
    )


def check_order(name: str, plan: PassPlan, skip: int, **checksums: int) -> None:
    """Note how a pass begins, and refuse a position in a pass that began differently."""
    if skip and any(plan.get(key, own) != own for key, own in checksums.items()):
        raise other_order(name)
    plan.update(checksums)


def taken_over(name: str) -> RuntimeError:
    return RuntimeError(
        f"this {name} was read by something else in the middle of a pass, and it can be at one "
        "place only. Give each reader an iterator of its own."
    )
