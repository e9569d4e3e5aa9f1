"""Readers and a writer of MXNet's RecordIO files. Nothing here imports MXNet."""

from .file import RecordFile as RecordFile
from .file import RecordWriter as RecordWriter
from .images import ImageRecords as ImageRecords
