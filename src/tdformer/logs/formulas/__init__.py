"""Rewards, costs and outcomes that are given as formulas in a row's state and action."""
