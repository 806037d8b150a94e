"""What a run is: its config, its identity and its folder."""
