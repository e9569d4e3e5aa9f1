"""Readers and a writer of MXNet's RecordIO files. Nothing here imports MXNet."""

from .file import RecordFile, RecordWriter
from .images import ImageRecords

__all__ = ["ImageRecords", "RecordFile", "RecordWriter"]
