"""Other frameworks' prediction files, and their scorecard."""
