"""Adapts a calibration to distribution shift. `adjustments.py` has the method."""
