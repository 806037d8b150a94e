"""Tables, figures and the HTML page, from run folders alone."""

from camix.report.formats import Table
from camix.report.study import Row, Run, Study

__all__ = ["Row", "Run", "Study", "Table"]
