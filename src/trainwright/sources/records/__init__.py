"""Read records from files as people really save them, in bounded memory."""

from trainwright.sources.files import find_files
from trainwright.sources.records.model import Reading, Record
from trainwright.sources.records.reader import read_records

__all__ = ["Reading", "Record", "find_files", "read_records"]
