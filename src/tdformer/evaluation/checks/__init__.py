"""Measures of what a log does not show."""
