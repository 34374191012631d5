"""Turns what `data.path` names into rows. docs/inputs.md gives the rules."""

from jobs.reader.source import open_source

__all__ = ["open_source"]
