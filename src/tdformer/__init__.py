"""Policy values with intervals from logged trajectories."""
