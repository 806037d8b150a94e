"""Scoring and calibrating any model's predictions, with prediction sets and abstention."""
