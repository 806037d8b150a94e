"""Data sets: one reader for each source, the splits, and corruptions. All on the host."""

from camix.data.source import Source, Split
from camix.data.sources import fashion_mnist  # For readers that derive a set from it.

__all__ = ["Source", "Split", "fashion_mnist"]
