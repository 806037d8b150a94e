"""Corrupted copies of a test set, generated or read from the published files."""

from camix.data.corruptions.generate import SEVERITIES, TYPES, corrupt

__all__ = ["SEVERITIES", "TYPES", "corrupt"]
