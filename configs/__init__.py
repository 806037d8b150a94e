"""Recipes. Each file's `get_config(kind)` returns the config for that kind of ensemble."""
