"""Models of the process that made a log, and the one loop that rolls a policy out in them.

A model knows nothing of discounts, values or intervals. `base` has the interface.
"""
