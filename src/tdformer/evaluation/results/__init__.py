"""Results and comparisons: their fields, their printing and their files."""
