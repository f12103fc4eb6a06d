"""The model that is learned from continuous states or actions.

It has three parts: the `moves` from one observation to the next, the chance of `endings`, and the
mean `amounts` that a step pays. `model` joins them, and `fitting` makes them.
"""
