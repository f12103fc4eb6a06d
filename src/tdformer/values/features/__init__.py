"""The spaces in which values are fitted: a table's counts, and kernels on states and on pairs."""
