"""Measures of what a log does not show, and the warnings that follow from them."""
