"""What to do when new inputs differ from validation's. `steps.py` has the method."""
