"""Read records from files as people really save them, in bounded memory."""

from trainwright.sources.records.model import Reading, Record

__all__ = ["Reading", "Record"]
