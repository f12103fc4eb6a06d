"""Policies' imagined episodes, and the returns that they add up to.

`runs` plans them, `recording` plays them in a model, and `returns` discounts what was recorded.
"""
