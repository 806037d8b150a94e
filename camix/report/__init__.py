"""Tables, figures and the HTML page, from run folders alone.

The public names load on first use, so that `camix score` need not import what trains.
"""

import importlib
from typing import TYPE_CHECKING, Any

from camix.report.formats import Table

if TYPE_CHECKING:
    from camix.report.study import Row, Run, Study

__all__ = ["Row", "Run", "Study", "Table"]


def __getattr__(name: str) -> Any:
    if name in __all__:
        return getattr(importlib.import_module("camix.report.study"), name)
    raise AttributeError(f"module 'camix.report' has no attribute {name!r}")
