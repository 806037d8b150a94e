"""Reads Parquet, JSON and JSON Lines into the frame that a table's columns would give."""

import json
from pathlib import Path

import numpy as np
import pandas as pd

from camix.data import limits
from camix.errors import InputError

_PARQUET, _JSON_LINES = (".parquet", ".pq"), (".jsonl", ".ndjson", ".json")


def holds_records(path: Path) -> bool:
    """Whether the file is one of these kinds, by its name."""
    return path.suffix.lower() in (*_PARQUET, *_JSON_LINES)


def read(path: Path) -> pd.DataFrame:
    """The rows, counted from 1. A list in a cell becomes text, and an object several columns."""
    try:
        frame = _read_parquet(path) if path.suffix.lower() in _PARQUET else _read_json_lines(path)
    except InputError:
        raise
    except (ValueError, OSError, TypeError, AttributeError) as error:
        raise InputError(f"Cannot read {path}: {error}") from error
    if frame.empty:
        raise InputError(f"{path} has no rows.")
    frame = frame.reset_index(drop=frame.index.names == [None]).rename(columns=str)
    for name, first in frame.iloc[0].items():
        if isinstance(first, dict):
            frame = frame.join(pd.json_normalize(list(frame.pop(name))).add_prefix(f"{name}."))
        elif isinstance(first, list | np.ndarray):
            frame[name] = frame[name].map(lambda cell: json.dumps(np.asarray(cell).tolist()))
    return frame.set_axis(pd.RangeIndex(1, len(frame) + 1))


def as_text(path: Path, skipped: list[str]) -> list[tuple[str, np.ndarray]]:
    """Each column that is not `skipped`, as text."""
    frame = read(path).drop(columns=skipped, errors="ignore").convert_dtypes().astype(object)
    return [(name, x.where(x.notna(), "").to_numpy().astype(str)) for name, x in frame.items()]


def _read_parquet(path: Path) -> pd.DataFrame:
    import pyarrow.parquet

    about = pyarrow.parquet.read_metadata(path)
    parts = (about.row_group(i) for i in range(about.num_row_groups))
    values = sum(x.column(i).num_values for x in parts for i in range(x.num_columns))
    limits.check_bytes(str(path), 8 * values, limits.TABLE_BYTES, "Save it as .npz.")
    return pd.read_parquet(path)


def _read_json_lines(path: Path) -> pd.DataFrame:
    limits.check_bytes(str(path), path.stat().st_size, limits.TABLE_BYTES, "Save it as .npz.")
    as_written = {"dtype": False, "convert_dates": False, "precise_float": True}
    lines = path.suffix.lower() != ".json"
    return pd.read_json(path, lines=lines, encoding="utf-8-sig", **as_written)
