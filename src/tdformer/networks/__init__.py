"""Ensembles of small ReLU networks, their losses, and how they are trained."""
