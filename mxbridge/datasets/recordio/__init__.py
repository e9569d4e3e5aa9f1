"""Readers of MXNet's RecordIO files. Nothing here imports MXNet."""

from .file import RecordFile
from .images import ImageRecords

__all__ = ["ImageRecords", "RecordFile"]
