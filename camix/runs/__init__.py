"""A run: its config, which stops here and becomes plain values; its identity; and its folder."""
