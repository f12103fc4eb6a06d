"""Batches, passes over a log, sums, the solve and its adjoint, and intervals."""
