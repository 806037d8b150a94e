"""Data sets: one reader for each source, the splits, and corruptions. All on the host."""

from camix.data.source import Source, Split

__all__ = ["Source", "Split"]
