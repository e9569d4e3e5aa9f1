"""From a source's batches to a consumer's: names, buckets, last batches, prefetch and position."""

from .stats import Stats
from .stream import Options, Stream

__all__ = ["Options", "Stats", "Stream"]
