"""Experiments: grids of runs, in this process, in several, or on Ray Tune."""
