"""From a source's batches to a consumer's: names, buckets, last batches, prefetch and position."""

from .fields import AdapterOptions
from .stream import Stats, Stream

__all__ = ["AdapterOptions", "Stats", "Stream"]
