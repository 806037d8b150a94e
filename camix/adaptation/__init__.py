"""What to do when new inputs differ from validation's. docs/shift.md gives the method."""
