"""One script for each table or figure. `camix reproduce NAME` runs `NAME.py`."""
